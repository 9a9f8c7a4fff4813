"""The one limit on lists and objects inside each other, in tables and in settings."""

from collections.abc import Mapping

MAX_DEPTH = 50
TOO_DEEP = f"is nested over the limit of {MAX_DEPTH} lists or objects inside each other"


def is_too_deep(value: object, limit: int = MAX_DEPTH) -> bool:
    """Whether lists and mappings nest beyond `limit`. It does not recurse, so any depth can be measured."""
    level = [value]
    for _ in range(limit + 1):
        containers = {id(item): item for item in level if isinstance(item, Mapping | list | tuple)}
        if not containers:
            return False
        level = [
            item for held in containers.values() for item in (held.values() if isinstance(held, Mapping) else held)
        ]
    return True
