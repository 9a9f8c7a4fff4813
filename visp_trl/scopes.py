"""Give a context variable a value for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Value = TypeVar("Value")


@contextmanager
def set_to(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    """Give `variable` this value within the block, and its former one afterwards."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
