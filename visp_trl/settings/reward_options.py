"""`reward_options`: its form, the built-in rewards' options, and which values may be shown or saved."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from visp_trl.errors import UserError, did_you_mean
from visp_trl.settings.nesting import TOO_DEEP, is_too_deep
from visp_trl.settings.schema import Section, setting
from visp_trl.settings.yaml_text import parse_yaml

Options = Mapping[str, Any]
RewardOptions = Mapping[str, Options]
Checked = TypeVar("Checked", bound=Section)

LLM_JUDGE = "llm_judge"
JUDGE = "judge"
"""The name under which the report's --judge has its options."""
TEACHER = "llm"
"""The prefix of `visp generate --model llm:MODEL`, and the name under which that model has its options."""

_SECRET = re.compile(r"(.*_)?(\w*key|token|secret|passw(or)?d|pwd|auth\w*|credentials?|cookies?|headers?)(_.*)?")
_ADDRESS = re.compile(r"(.*_)?(url|uri|endpoint|host|server|address|api_base)")


class ClassOptions(Section):
    label: str | None = setting(None, "The class whose probability is the score.")


class ColumnOptions(Section):
    column: str = setting("target", "The column that the completion is compared with.")


class LengthOptions(Section):
    min_words: int | None = setting(None, "The fewest words, in place of what the prompt asks for.", ge=0)
    max_words: int | None = setting(None, "The most words, likewise.", ge=0)


class Connection(Section):
    """How an endpoint is reached. None of it changes an answer."""

    api_key_env: str | None = setting(None, "The environment variable that holds the key.")
    concurrency: int = setting(8, "Requests in flight.", ge=1, le=256)
    retries: int = setting(5, "Further tries of a request that failed.", ge=0, le=20)
    backoff: float = setting(1.0, "Seconds before the first of them; each wait is twice the last.", ge=0)
    timeout: float = setting(120.0, "Seconds to wait for an answer.", gt=0)
    cache: bool = setting(True, "Keep answers on disk.")


class EndpointOptions(Connection):
    picture: bool | None = setting(None, "Show the image. By default, wherever the model and the row allow.")
    picture_size: int = setting(512, "Pixels on its longer side, at most.", ge=32)
    url: str | None = setting(None, "An OpenAI-compatible endpoint, in place of a local model.")
    request: dict[str, Any] = setting({}, "Further fields of each request; null removes one.")


class JudgeOptions(EndpointOptions):
    rubric: str = setting(
        "Rate how sarcastic and apt the comment is, as a remark on the post.", "What to rate.", min_length=1
    )
    scale: int = setting(5, "Ratings run from 1 to this.", ge=2, le=100)


# A saved model neither tells where its maker's judge was, nor has a say in where its user's images and key go.
USER_ONLY_OPTIONS = frozenset({*Connection.model_fields, "url", "request"})


def read_options(given: Any) -> dict[str, dict[str, Any]]:
    """Read `reward_options` from a mapping, JSON or YAML. No message quotes a value, which may be a secret."""
    if isinstance(given, str):
        given = _parsed(given)
    if is_too_deep({"reward_options": given}):  # as a config holds them
        raise UserError(f"--reward_options {TOO_DEEP}. Flatten it.")
    given = {} if given is None else given
    if not (isinstance(given, Mapping) and all(isinstance(options, Mapping | None) for options in given.values())):
        raise UserError("--reward_options must map each reward's name to its options, as in '{brief: {limit: 12}}'.")
    try:
        return json.loads(json.dumps({name: dict(options or {}) for name, options in given.items()}, allow_nan=False))
    except (TypeError, ValueError):
        raise UserError(
            "--reward_options may hold only text, finite numbers, true, false, null, lists and mappings. Give a date "
            "or a path as text."
        ) from None


def _parsed(text: str) -> Any:
    try:
        # YAML alone would refuse JSON that is indented with tabs, and split an escaped emoji in two.
        return json.loads(text, object_pairs_hook=_with_unique_keys)
    except RecursionError:
        raise UserError(f"--reward_options {TOO_DEEP}. Flatten it.") from None
    except UserError:
        raise
    except ValueError:
        pass
    try:
        return parse_yaml(text, "--reward_options")
    except yaml.YAMLError:
        raise UserError("--reward_options is neither JSON nor YAML. Write it as '{brief: {limit: 12}}'.") from None


def _with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise UserError(f"--reward_options has the key `{repeated[0]}` twice. Keep one.")
    return dict(pairs)


def checked(model: type[Checked], options: Options, reward: str) -> Checked:
    """Validate one reward's options as `model`."""
    refuse_unknown(options, model.model_fields, reward)
    try:
        return model(**options)
    except ValidationError as error:
        found = error.errors()[0]
        advice = " Put a word such as yes or no in quotes." if found["type"] == "string_type" else ""
        raise UserError(f"The option `{found['loc'][0]}` of `{reward}` is wrong. {found['msg']}.{advice}") from None


def refuse_unknown(given: Iterable[str], known: Collection[str], reward: str, advice: str = "") -> None:
    for name in given:
        if name not in known:
            takes = f"It takes {', '.join(known)}." if known else "It takes none."
            raise UserError(f"`{reward}` has no option `{name}`.{did_you_mean(name, known)} {takes}{advice}")


def refuse_unknown_rewards(options: RewardOptions, names: Collection[str]) -> None:
    for name in options:
        if name not in names:
            known = f"Choose from {', '.join(dict.fromkeys(names))}" if names else "There is none, so drop the flag"
            raise UserError(
                f"--reward_options names `{name}`, which is not among the rewards.{did_you_mean(name, names)} {known}. "
                f"The options of a report's --judge go under `{JUDGE}`."
            )


def deciding(options: RewardOptions) -> dict[str, dict[str, Any]]:
    """The options that decide scores: without an LLM judge's connection, which a stopped job may change."""
    kept = {}
    for reward, given in options.items():
        is_judge = re.fullmatch(rf"{JUDGE}|{LLM_JUDGE}(_\d+|:.*)?", reward)
        kept[reward] = {name: given[name] for name in given if not (is_judge and name in Connection.model_fields)}
    return {reward: given for reward, given in kept.items() if given}


def texts_in(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each text, however deep, with the names above it."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from texts_in(item, f"{name} {key}")
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item, name)


def is_private(name: str, value: Any) -> bool:
    """Whether a plug-in's option looks like a secret or an address."""
    return any(
        "://" in text or any(_SECRET.fullmatch(word) or _ADDRESS.fullmatch(word) for word in _snake(names).split())
        for names, text in texts_in(value, name)
    )


def public_options(options: RewardOptions) -> dict[str, dict[str, Any]]:
    """The options as a card may show them: numbers and switches alone, since any text could be a secret or a path."""
    return {
        re.split(r"[/\\]", reward.rstrip("/\\"))[-1]: {
            name: value if isinstance(value, int | float | None) and not is_private(name, "") else "(not shown)"
            for name, value in given.items()
        }
        for reward, given in options.items()
    }


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
