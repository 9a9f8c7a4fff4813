"""Errors that the commands show as one message, without a traceback."""

import errno
import os
import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR)
# PyTorch and `tempfile` give no number.
_NO_ROOM = re.compile("iostream error|PytorchStreamWriter failed|No space left on device|No usable temporary directory")


class UserError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix."""


class Interrupted(Exception):
    """Training stopped on a signal, after saving a checkpoint."""


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Suggest the closest of the `choices`, as a sentence to append to a message. Empty if none is close."""
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def failed_write(error: BaseException | None) -> OSError | None:
    """Find the full or read-only disk behind an error. safetensors, tokenizers and PyTorch give it only as text."""
    if error is None or (isinstance(error, OSError) and error.errno in _CANNOT_WRITE):
        return error
    numbers = map(int, re.findall(r"(?:\(os error|\[Errno) (\d+)", str(error)))
    if number := next((number for number in numbers if number in _CANNOT_WRITE), None):
        return OSError(number, os.strerror(number))
    if cause := failed_write(error.__cause__ or error.__context__):
        return cause
    return OSError(errno.ENOSPC, "The disk seems to be full") if _NO_ROOM.search(str(error)) else None


def first_line(error: BaseException) -> str:
    """Shorten an error to one line, with the Hub's status and reason if it came from there."""
    lines = re.sub(r"\((Request|Amzn Trace|Amz CF) ID: [^)]*\)", "", str(error)).strip().splitlines()
    line = lines[0].strip() if lines else type(error).__name__
    cause: Any = error
    while cause and not hasattr(cause, "server_message"):
        cause = cause.__cause__
    if not cause:
        return line
    status, reason = str(cause.response.status_code), " ".join((cause.server_message or "").split())
    return line if status in line and reason in line else f"{line} (The Hub answered {status} {reason}".rstrip() + ".)"
