"""Lists in messages, which stay short however many rows they are about."""

from collections.abc import Sequence

from visp_trl.storage import cache_dir, digest

_MAX_SHOWN = 20


def listed(items: Sequence[str], separator: str = "\n") -> str:
    """Join the first items for a message. If there are more, write all to a file, and name that."""
    if len(items) <= _MAX_SHOWN:
        return separator.join(items)
    path = cache_dir("messages") / f"{digest(items)[:12]}.txt"
    path.write_text("".join(f"{item.strip()}\n" for item in items), encoding="utf-8", errors="backslashreplace")
    indent = " " * (len(items[0]) - len(items[0].lstrip()))
    return separator.join([*items[:_MAX_SHOWN], f"{indent}and {len(items) - _MAX_SHOWN} more (all are in {path})"])
