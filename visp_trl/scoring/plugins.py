"""The user's own code: a plain function as a reward, the columns that it reads, and the loading of its file."""

import ast
import importlib.util
import inspect
import pkgutil
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from visp_trl.data.leaks.provenance import Provenance
from visp_trl.errors import UserError
from visp_trl.scoring.calling import also_for_trl
from visp_trl.scoring.reward import STANDARD_ARGUMENTS, Reads, Reward, RewardFunction
from visp_trl.settings.reward_options import Options, refuse_unknown
from visp_trl.storage import digest

CHAT = "chat"

_ROLES = {"prompts": "user", "completions": "assistant"}
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_folders: set[Path] = set()


class FunctionReward(Reward):
    """A plain function in TRL's convention, given in Python or as the `reward` of a plug-in file. It may be async."""

    kind = "plugin"
    is_user_code = True

    def __init__(self, function: RewardFunction) -> None:
        self.function, self.reads = function, _reads_of(function)
        inner = inspect.unwrap(function)
        self.waits = any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__)))

    @classmethod
    def load(cls, model: str, options: Options, device: torch.device, precision: str) -> Self:
        """Load the plug-in that `model` names as `FILE:FUNCTION`. `options` are the function's further keywords."""
        file, _, name = model.rpartition(":")
        function = load_function(Path(file), name, "prompts, completions, **kwargs")
        reward = cls(_with_options(function, options, Path(file)) if options else function)
        reward.waits |= bool(options.get("url"))
        return reward

    def __call__(self, **arguments: Any) -> Any:
        return self.function(**arguments)

    def provenance(self) -> Provenance:
        """What the function has learnt from, which is known only if it is itself a `Reward`."""
        return self.function.provenance() if isinstance(self.function, Reward) else Provenance()

    @property
    def code(self) -> RewardFunction:
        return self.function


def load_function(path: Path, name: str, parameters: str) -> Callable[..., Any]:
    """Load the function `name` from a Python file. The file may import the modules that lie beside it."""
    if not path.is_file():
        raise UserError(f"The file {path}, which is to define `{name}`, does not exist.")
    folder = path.resolve().parent
    # As a package, so that `from .helper import x` works too.
    package = f"visp_reward_{digest(path.absolute())}"
    spec = importlib.util.spec_from_file_location(package, path, submodule_search_locations=[str(folder)])
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # A file that turns gradients off for itself must not turn them off for training.
        with _siblings_first(folder), torch.set_grad_enabled(torch.is_grad_enabled()):
            spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"The file {path} failed to load: {type(error).__name__}: {error}") from error
    if not callable(getattr(module, name, None)):
        raise UserError(f"{path} must define `{name}({parameters})`.")
    return getattr(module, name)


@contextmanager
def _siblings_first(folder: Path) -> Iterator[None]:
    """Look for imports in `folder` first, as a script does. Afterwards it comes last, and so hides no library."""
    importlib.invalidate_caches()
    siblings = {sibling.name for sibling in pkgutil.iter_modules([str(folder)])}
    for name in [name for name in sys.modules if name.partition(".")[0] in siblings]:
        top = name.partition(".")[0]
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        if any(file == other / f"{top}.py" or file.is_relative_to(other / top) for other in _folders - {folder}):
            del sys.modules[name]  # another reward's helper of the same name
    _folders.add(folder)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def _with_options(function: RewardFunction, options: Options, file: Path) -> RewardFunction:
    """Give each call the options as keywords, but for `chat`, which turns texts into messages, or if false back."""
    _check_options(function, options, file)
    keywords = {name: value for name, value in options.items() if name != CHAT}
    called = also_for_trl(function) if options.get(CHAT) is False else function

    def call(**arguments: Any) -> Any:
        if options.get(CHAT):
            arguments |= {name: _messages(arguments[name], role) for name, role in _ROLES.items() if name in arguments}
        return called(**arguments | deepcopy(keywords))

    vars(call).update(reads=_reads_of(function).without(keywords), __wrapped__=function)
    return call


def _check_options(function: RewardFunction, options: Options, file: Path) -> None:
    """Refuse an option that the file does not name, since the reward's **kwargs would swallow a misspelt one."""
    if not isinstance(options.get(CHAT, False), bool):
        raise UserError(f"The option `{CHAT}` of `{file.stem}` is true or false.")
    source = file.read_text(encoding="utf-8", errors="replace")
    read = [name for name in options if re.search(rf"""["']{re.escape(name)}["']""", source)]
    known = [name for name in dict.fromkeys([CHAT, *_keywords(function), *read]) if name not in STANDARD_ARGUMENTS]
    refuse_unknown(options, known, file.stem, f" For another, give the reward in {file} a parameter of that name.")


def _messages(texts: list[Any], role: str) -> list[list[Mapping[str, Any]]]:
    return [[{"role": role, "content": text}] if isinstance(text, str) else text for text in texts]


def _reads_of(function: Callable[..., Any]) -> Reads:
    """The function's own attribute `reads`; or else its parameters, and what its body looks up in `**kwargs`."""
    if isinstance(declared := getattr(function, "reads", None), Reads):
        return declared
    try:
        named = _keywords(function)
    except (TypeError, ValueError):  # compiled
        return Reads(may_read_more=True)
    required = frozenset(name for name, entry in named.items() if entry.default is entry.empty)
    keys = _keys_looked_up(function)
    is_wrapped = hasattr(function, "__wrapped__")  # a decorator may read or fill in any argument
    optional = frozenset(filter(None, [*keys, *named]))
    reads = Reads(frozenset() if is_wrapped else required, optional, is_wrapped or None in keys)
    return reads.without(function.keywords) if isinstance(function, partial) else reads


def _keywords(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return {entry.name: entry for entry in parameters if entry.kind in _BY_KEYWORD}


def _keys_looked_up(
    function: Callable[..., Any], kwargs: str | None = None, callers: tuple[object, ...] = ()
) -> list[str | None]:
    """A key for each use of `**kwargs`: None where that is not `kwargs["key"]` or `kwargs.get("key")`.

    It follows `kwargs` into helpers, since a trial misses a look-up that only some completions lead to.
    """
    function = function.func if isinstance(function, partial) else function
    try:
        source = inspect.getsource(function if inspect.isroutine(function) else type(function).__call__)
        (definition,) = ast.parse(textwrap.dedent(source)).body
    except (OSError, TypeError, SyntaxError, ValueError):  # typed at a prompt, or a lambda in the middle of a line
        return [None]
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        return [None]
    keys: dict[ast.AST, str] = {}
    names = getattr(function if inspect.isroutine(function) else type(function).__call__, "__globals__", {})
    kwargs = kwargs or (definition.args.kwarg.arg if definition.args.kwarg else None)
    further: list[str | None] = []
    for node in ast.walk(definition):
        match node:
            case (
                ast.Subscript(value=holder, slice=ast.Constant(value=str(key)))
                | ast.Call(func=ast.Attribute(value=holder, attr="get"), args=[ast.Constant(value=str(key)), *_])
            ):
                keys[holder] = key
            case (
                ast.Subscript(value=ast.Name(id=name), slice=ast.Name(id=constant))
                | ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="get"), args=[ast.Name(id=constant), *_])
            ) if name == kwargs and isinstance(names.get(constant), str):
                further.append(names[constant])
            case ast.Call(func=ast.Name(id=name)) if inspect.isfunction(helper := names.get(name)):
                further += [] if helper in callers else _keys_of_helper(helper, node, kwargs, (*callers, helper))
    used = [node for node in ast.walk(definition) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    return [*(keys.get(node) for node in used if node.id == kwargs), *further]


def _keys_of_helper(
    helper: Callable[..., Any], call: ast.Call, kwargs: str | None, callers: tuple[object, ...]
) -> list[str | None]:
    """What a helper reads of the `kwargs` that a call hands to it, as one argument or spread out."""
    by_place = zip(inspect.signature(helper).parameters, call.args, strict=False)
    given = dict([*by_place, *((keyword.arg, keyword.value) for keyword in call.keywords)])
    keys: list[str | None] = []
    for parameter, value in given.items():
        if isinstance(value, ast.Name) and value.id == kwargs:
            keys += _keys_looked_up(helper, parameter, callers)
            keys += () if parameter else _keywords(helper).keys() - given.keys()
    return keys
