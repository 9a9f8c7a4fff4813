"""Find the columns that a plain function reads, from its parameters and its source."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

from visp_trl.scoring.reward import Reads


def reads_of(function: Callable[..., Any]) -> Reads:
    """The function's own attribute `reads`; or else its parameters, and what its body looks up in `**kwargs`."""
    if isinstance(declared := getattr(function, "reads", None), Reads):
        return declared
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # compiled
        return Reads(may_read_more=True)
    named = [entry for entry in parameters if entry.kind in (entry.POSITIONAL_OR_KEYWORD, entry.KEYWORD_ONLY)]
    required = frozenset(entry.name for entry in named if entry.default is entry.empty)
    keys = _keys_looked_up(function)
    is_wrapped = hasattr(function, "__wrapped__")  # a decorator may read or fill in any argument
    optional = frozenset(filter(None, [*keys, *(entry.name for entry in named)]))
    reads = Reads(frozenset() if is_wrapped else required, optional, is_wrapped or None in keys)
    return reads.without(function.keywords) if isinstance(function, partial) else reads


def _keys_looked_up(function: Callable[..., Any]) -> list[str | None]:
    """A key for each use of `**kwargs`: None where that is not `kwargs["key"]` or `kwargs.get("key")`."""
    function = function.func if isinstance(function, partial) else function
    try:
        source = inspect.getsource(function if inspect.isroutine(function) else type(function).__call__)
        (definition,) = ast.parse(textwrap.dedent(source)).body
    except (OSError, TypeError, SyntaxError, ValueError):  # typed at a prompt, or a lambda in the middle of a line
        return [None]
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        return [None]
    keys: dict[ast.AST, str] = {}
    for node in ast.walk(definition):
        match node:
            case (
                ast.Subscript(value=holder, slice=ast.Constant(value=str(key)))
                | ast.Call(func=ast.Attribute(value=holder, attr="get"), args=[ast.Constant(value=str(key)), *_])
            ):
                keys[holder] = key
    kwargs = definition.args.kwarg and definition.args.kwarg.arg
    used = [node for node in ast.walk(definition) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    return [keys.get(node) for node in used if node.id == kwargs]
