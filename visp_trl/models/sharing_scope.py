"""A scope within which the models that are loaded hold their common weights once."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from visp_trl.scopes import set_to

Loaded = TypeVar("Loaded")

_LOADED: ContextVar[dict[Hashable, Any] | None] = ContextVar("loaded", default=None)


@contextmanager
def sharing_weights() -> Iterator[None]:
    """Let the models that are loaded within share weights. Only their adapters and heads may be changed afterwards."""
    with set_to(_LOADED, {} if _LOADED.get() is None else _LOADED.get()):
        yield


def is_sharing() -> bool:
    return _LOADED.get() is not None


def once_in_scope(key: Hashable, load: Callable[[], Loaded]) -> Loaded:
    """What `load` gave for this key earlier in the scope. Outside any, it is always called."""
    if (loaded := _LOADED.get()) is None:
        return load()
    if key not in loaded:
        loaded[key] = load()
    return loaded[key]
