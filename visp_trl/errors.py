"""Errors that the commands show as one message, without a traceback."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class UserError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix."""


class Interrupted(Exception):
    """Training stopped on a signal, after saving a checkpoint."""


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    """An error in one line, with the status and the reason that the Hub gave if it came from there."""
    lines = re.sub(r"\((Request|Amzn Trace|Amz CF) ID: [^)]*\)", "", str(error)).strip().splitlines()
    line = lines[0].strip() if lines else type(error).__name__
    cause: Any = error
    while cause and not hasattr(cause, "server_message"):
        cause = cause.__cause__
    if not cause:
        return line
    status, reason = str(cause.response.status_code), " ".join((cause.server_message or "").split())
    return line if status in line and reason in line else f"{line} (The Hub answered {status} {reason}".rstrip() + ".)"
