"""Fingerprints of a user's function, and of the helpers and values that it uses, to notice changed code."""

import hashlib
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import cache, partial
from importlib.metadata import distributions
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from visp_trl.storage import digest

_PLAIN = (str, bytes, Number, type(None), PurePath, re.Pattern, Enum, range)
# Researchers install these from a clone, so their folder does not tell that they are libraries.
_FRAMEWORKS = {"accelerate", "datasets", "numpy", "peft", "torch", "transformers", "trl", "visp_trl"}
_LIBRARIES = sys.stdlib_module_names | _FRAMEWORKS

_Names = tuple[str, ...]
# The value is held too, so that no other takes its id.
_Seen = dict[tuple[int, _Names], tuple[Any, str]]


def source_digest(function: Callable[..., Any]) -> str:
    """Hash the source of a function, of a class, or of a callable object's class."""
    is_code = inspect.isroutine(function) or inspect.isclass(function)
    code = function if is_code else getattr(function, "func", type(function))
    try:
        return digest(inspect.getsource(code))
    except (OSError, TypeError):  # typed at a prompt, or compiled
        return digest(getattr(code, "__qualname__", ""))


def used_by(function: Callable[..., Any]) -> dict[str, str]:
    """Hash each helper and value that a function uses, by name. Do so before a call can change those values."""
    names = _names_in(function)
    return {
        name: _hash(value, names, {(id(function), names): (function, "")}) for name, value in _parts(function, names)
    }


def value_digest(value: object) -> str:
    """Hash a value with all of the user's code that it holds, alike in every process."""
    return _hash(value, (), {})


def _hash(value: Any, names: _Names, seen: _Seen) -> str:
    """Hash a value, alike in every process. `names` are the attributes that the code may read of `value`."""
    names = _names_in(value) or names
    if (key := (id(value), names)) not in seen:
        seen[key] = value, ""  # for whatever refers back to it
        seen[key] = value, digest(_contents(value, names, seen))
    return seen[key][1]


def _contents(value: Any, names: _Names, seen: _Seen) -> Any:
    inner = partial(_hash, names=names, seen=seen)
    if isinstance(value, _PLAIN):
        return repr(value)
    torch = _loaded_torch()
    if torch and isinstance(value, torch.nn.Parameter):  # it is drawn at random, or loaded, and then trained
        return list(value.shape)
    if torch and isinstance(value, torch.Tensor):
        return inner(value.detach().cpu().double().numpy())
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype == object else hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value))
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, dict):
        return sorted((inner(key), inner(item)) for key, item in value.items())
    label = getattr(value, "__qualname__", type(value).__qualname__)
    return [label, {name: inner(part) for name, part in _parts(value, names)}]


def _parts(value: Any, names: _Names) -> Iterator[tuple[str, Any]]:
    """Yield what a value is made of: all of the user's code, and of a library's object the attributes in `names`."""
    if isinstance(value, partial):
        yield from (("function", value.func), ("arguments", value.args), *value.keywords.items())
    elif inspect.ismethod(value):
        yield from (("function", value.__func__), ("self", value.__self__))
    elif isinstance(value, property):
        yield "getter", value.fget
    elif inspect.ismodule(value):
        yield from _attributes(vars(value), names) if _is_users(value.__name__) else ()
    elif inspect.isclass(value):
        for owner in (owner for owner in value.__mro__ if _is_users(owner.__module__)):
            members = vars(owner).items()
            yield from ((f"{owner.__name__}.{name}", member) for name, member in members if _is_written(name, member))
    elif inspect.isfunction(value) and _is_users(value.__globals__.get("__name__", "")):
        yield from _parts_of_function(value)
    elif "__wrapped__" in getattr(value, "__dict__", ()) or isinstance(value, staticmethod | classmethod):
        yield "function", value.__wrapped__
    elif (torch := _loaded_torch()) and isinstance(value, torch.nn.Module):
        bookkeeping = vars(torch.nn.Module())
        yield from (("class", type(value)), ("layers", dict(value.named_children())))
        yield "buffers", dict(value.named_buffers(recurse=False))
        yield from ((name, option) for name, option in vars(value).items() if name not in bookkeeping)
    elif _is_users(type(value).__module__) or isinstance(value, Namespace | SimpleNamespace):
        yield from (("class", type(value)), *getattr(value, "__dict__", {}).items())
        yield from ((name, getattr(value, name, None)) for name in getattr(value, "__slots__", ()))
    else:
        yield from _attributes(getattr(value, "__dict__", {}), names)


def _parts_of_function(function: Any) -> Iterator[tuple[str, Any]]:
    codes, names = list(_codes(function.__code__)), _names_in(function)
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    used |= dict(zip(function.__code__.co_freevars, map(_held_by, function.__closure__ or ()), strict=True))
    used |= {"defaults": (function.__defaults__, function.__kwdefaults__)}
    yield from used.items()
    try:
        yield "source", inspect.getsource(function.__code__)
    except OSError:  # typed at a prompt
        constants = [item for code in codes for item in code.co_consts if not isinstance(item, CodeType)]
        yield "source", ([code.co_code for code in codes], names, constants)


def _loaded_torch() -> ModuleType | None:
    """No value can be a tensor before torch is imported, so this package need not import it."""
    return sys.modules.get("torch")


def _names_in(value: Any) -> _Names:
    """The globals and attributes that a function names."""
    return tuple(name for code in _codes(value.__code__) for name in code.co_names) if inspect.isfunction(value) else ()


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def _held_by(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is assigned later
        return None


def _attributes(values: Mapping[str, Any], names: _Names) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in values.items() if name in names]


def _is_written(name: str, member: Any) -> bool:
    """Whether a class's member is its author's, and not Python's own bookkeeping."""
    return inspect.isfunction(member) or not (name.startswith("__") or name == "_abc_impl")


def _is_users(module: str) -> bool:
    if module.partition(".")[0] in _LIBRARIES:
        return False
    path = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    is_installed = {"site-packages", "dist-packages"} & set(path.parts) or any(map(_is_installed, path.parents))
    return not is_installed


@cache
def _is_installed(folder: Path) -> bool:
    """Whether pip made this folder, as `pip install --target` does anywhere."""
    installed = distributions(path=[str(folder.parent)])
    return any(f"\n{folder.name}/" in f"\n{each.read_text('RECORD')}" for each in installed)
