"""Errors that the commands show as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix."""


class Interrupted(Exception):
    """Training stopped on a signal, after saving a checkpoint."""


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
