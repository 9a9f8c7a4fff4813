"""Give a file to an image that a table holds as bytes, as a data URL or as an address on the web."""

import base64
import hashlib
import os
import re
import time
from pathlib import Path

from PIL import Image

from visp_trl.data.images import MAX_BYTES, ImageLike, image_problem
from visp_trl.errors import UserError, first_line
from visp_trl.storage import atomic, cache_dir, digest

FETCH_SECONDS = 30

_DATA_URL = re.compile(r"data:[\w/+.;=-]*;base64,", re.IGNORECASE)
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)


def is_url(source: object) -> bool:
    """Whether a cell is a data URL or an address on the web."""
    return isinstance(source, str) and bool(_DATA_URL.match(source) or _WEB_URL.match(source))


def image_file(source: object, may_fetch: bool) -> ImageLike:
    """The path of an image, from a path, bytes, a URL, or an object with one of those as `datasets` and OpenAI have."""
    if isinstance(source, Image.Image | os.PathLike):  # from Python
        return source
    if isinstance(source, dict):
        return image_file(source.get("bytes") or source.get("path") or source.get("url"), may_fetch)
    if isinstance(source, bytes):
        return cached_image(source)
    if not (isinstance(source, str) and source.strip()):
        raise UserError(f"{source!r:.60} is no image. Give a path, or a data URL")
    if start := _DATA_URL.match(source):
        try:
            return cached_image(base64.b64decode(source[start.end() :]))
        except ValueError:
            raise UserError("an image's data URL is cut short, or is not base64") from None
    if not _WEB_URL.match(url := source.strip()):
        return source.removeprefix("file://")
    if not may_fetch:
        raise UserError(f"image {url} is a URL, and none is fetched unless you pass --fetch_images")
    return _fetched(url)


def cached_image(image: bytes) -> str:
    """Store an embedded image in the cache, so that an image is always a path and none is held in memory."""
    path = cache_dir("images") / hashlib.sha256(image).hexdigest()[:32]
    if not path.exists() or path.read_bytes() != image:
        with atomic(path) as scratch:
            scratch.write_bytes(image)
    return str(path)


def _fetched(url: str) -> str:
    path = cache_dir("images") / f"url-{digest(url)}"
    if not path.exists():
        with atomic(path) as scratch:
            _download(url, scratch)
            if problem := image_problem(str(scratch)):  # an error page must not stay in the cache
                raise UserError(problem.replace(str(scratch), url))
    return str(path)


def _download(url: str, file: Path) -> None:
    import httpx2  # most tables have no URL

    deadline = time.monotonic() + FETCH_SECONDS
    try:
        with httpx2.stream("GET", url, timeout=FETCH_SECONDS, follow_redirects=True) as reply, file.open("wb") as saved:
            if not reply.is_success:
                raise UserError(f"image {url} cannot be fetched: the server answered {reply.status_code}")
            for chunk in reply.iter_bytes():
                saved.write(chunk)
                if saved.tell() > MAX_BYTES or time.monotonic() > deadline:
                    raise UserError(f"image {url} is over the limit of {MAX_BYTES // 10**6} MB or {FETCH_SECONDS} s")
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise UserError(f"image {url} cannot be fetched: {first_line(error)}") from None
