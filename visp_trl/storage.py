"""The cache folder, content hashes, format versions, and writes that a kill cannot leave half done."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from visp_trl import __version__
from visp_trl.errors import UserError, failed_write

FORMAT_VERSION = 2
# Every stored file says which release wrote it. Format 1, of 0.1.0 and 0.2.0, has the number alone.
STAMP: Mapping[str, Any] = {"format_version": FORMAT_VERSION, "visp_trl_version": __version__}


class DamagedFile(UserError):
    """A file that cannot be read as what it should be."""


def check_format(version: int, source: object) -> None:
    """Refuse what a later release stored. `source` names it in the message."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{source} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade visp-trl."
        )


def cache_dir(*parts: str) -> Path:
    """Return a folder of the package's cache, which `VISP_CACHE` can move, and create it if need be."""
    folder = Path(os.environ.get("VISP_CACHE") or Path.home() / ".cache" / "visp_trl", *parts).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*values: object) -> str:
    """Hash values by their JSON, so that the hash is the same in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]


def file_digest(path: str | Path) -> str:
    """Hash a file's content. It is read again only if its size or time has changed."""
    status = Path(path).stat()
    return _file_digest(str(path), status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=1 << 18)
def _file_digest(path: str, modified: int, size: int) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full or read-only disk into an `OSError` that names `path`, whichever library met it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if failure := failed_write(error):
            raise OSError(failure.errno, failure.strerror, failure.filename or str(path)) from error
        raise


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, for a file or a new folder, that replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        with writing(path):
            yield scratch
        scratch.replace(path)
    finally:
        remove(scratch)


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    """Write a JSON file atomically."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """Read a JSON file, and raise `DamagedFile` if it is not valid."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise DamagedFile(f"{path} is damaged: it is not valid JSON ({error}). Restore it, or make it again.") from None


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    """Format rows as JSON Lines."""
    return "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
