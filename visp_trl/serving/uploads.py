"""The images that come inside a request, and their files while it runs."""

import base64
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

from visp_trl.data.images import SUFFIXES
from visp_trl.errors import UserError


class Upload(NamedTuple):
    """An image's bytes. `name` is what a message calls it, and gives a stored copy its suffix."""

    name: str
    content: bytes

    @classmethod
    def from_data_url(cls, url: str, name: str) -> Self:
        header, _, encoded = url.partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise UserError(
                f"The image {name} is not a data URL, and the server fetches no URL and opens no path. "
                "Send it as data:image/jpeg;base64, followed by the file in base64."
            )
        try:
            return cls(name, base64.b64decode("".join(unquote(encoded).split()), validate=True))
        except ValueError:
            raise UserError(f"The image {name} is not valid base64. In Python, use b64encode(...).decode().") from None


@contextmanager
def as_files(uploads: Sequence[Upload]) -> Iterator[list[str]]:
    """Yield a private file for each upload. An error in the block names the upload, and not that file."""
    with tempfile.TemporaryDirectory(prefix="visp-serve-") as folder:
        paths = [Path(folder, f"{index}-upload{_suffix(upload.name)}") for index, upload in enumerate(uploads)]
        for path, upload in zip(paths, uploads, strict=True):
            path.write_bytes(upload.content)
        try:
            yield list(map(str, paths))
        except UserError as error:
            message = str(error)
            for path, upload in zip(paths, uploads, strict=True):
                message = message.replace(str(path), upload.name)
            error.args = (f"The {message.rstrip('.')}." if message.startswith("image ") else message,)
            raise


def _suffix(name: str) -> str:
    suffix = Path(name).suffix.lower()
    return suffix if suffix in SUFFIXES else ""
