"""Know a run's data by the fingerprint of an earlier release, which hashed the bytes of each description's card."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from visp_trl.data.descriptions import is_card, portable_digest
from visp_trl.data.rows import Row
from visp_trl.jobs.fingerprints import fingerprint_splits
from visp_trl.storage import file_digest

_END_CHUNK_BYTES = 12


def run_fingerprint(splits: Mapping[str, Iterable[Row]] | None, recorded: str | None) -> str | None:
    """The fingerprint of a run's data: the `recorded` one, if any release may have made that of these rows."""
    current = fingerprint_splits(splits, portable_digest)
    earlier = (fingerprint_splits(splits, hash_image) for hash_image in (file_digest, _digest_under_zlib))
    return recorded if recorded not in (None, current) and recorded in earlier else current


def _digest_under_zlib(image: str) -> str:
    """`file_digest`, with a card compressed as Pillow did on Linux before 13.1: by zlib, and not by zlib-ng."""
    if not is_card(image):
        return file_digest(image)
    png = Path(image).read_bytes()
    start = 8  # past the signature; a chunk has its length, its type, its data and a checksum
    while png[start + 4 : start + 8] not in (b"IDAT", b""):
        start += 12 + int.from_bytes(png[start : start + 4])
    compressor = zlib.compressobj(memLevel=9, strategy=zlib.Z_FILTERED)
    data = compressor.compress(zlib.decompressobj().decompress(png[start + 8 :])) + compressor.flush()
    chunk = len(data).to_bytes(4) + b"IDAT" + data + zlib.crc32(b"IDAT" + data).to_bytes(4)
    return hashlib.sha256(png[:start] + chunk + png[-_END_CHUNK_BYTES:]).hexdigest()[:32]
