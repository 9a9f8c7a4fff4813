"""A plug-in with its options."""

import inspect
import re
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from visp_trl.errors import UserError
from visp_trl.scoring.columns import CONTRACT, reads_of
from visp_trl.scoring.mix import RewardFunction
from visp_trl.settings.reward_options import Options, refuse_unknown

CHAT = "chat"

_ROLES = {"prompts": "user", "completions": "assistant"}


def with_options(function: RewardFunction, options: Options, file: Path) -> RewardFunction:
    """Each call gets them as keywords, but for `chat`, which turns its texts into messages."""
    if not options:
        return function
    _check(function, options, file)
    keywords = {name: value for name, value in options.items() if name != CHAT}

    def call(**arguments: Any) -> Any:
        if options.get(CHAT):
            arguments |= {name: _messages(arguments[name], role) for name, role in _ROLES.items() if name in arguments}
        return function(**arguments | deepcopy(keywords))

    vars(call).update(reads=reads_of(function).without(keywords), __wrapped__=function)
    return call


def _check(function: RewardFunction, options: Options, file: Path) -> None:
    """Every reward has **kwargs, which would swallow a misspelt option. So the file must name each one."""
    if not isinstance(options.get(CHAT, False), bool):
        raise UserError(f"The option `{CHAT}` of `{file.stem}` is true or false.")
    parameters = inspect.signature(function).parameters.values()
    named = [one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    source = file.read_text(encoding="utf-8", errors="replace")
    read = [name for name in options if re.search(rf"""["']{re.escape(name)}["']""", source)]
    known = [name for name in dict.fromkeys([CHAT, *named, *read]) if name not in CONTRACT]
    refuse_unknown(options, known, file.stem, f" For another, give `reward` in {file} a parameter of that name.")


def _messages(texts: list[Any], role: str) -> list[list[Mapping[str, Any]]]:
    return [[{"role": role, "content": text}] if isinstance(text, str) else text for text in texts]
