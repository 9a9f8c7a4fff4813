"""Flags that several commands take."""

from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from collections.abc import Mapping
from contextlib import suppress
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from visp_trl.settings.loading import flat_fields, presets
from visp_trl.settings.schema import PARTS, InferenceSettings, Precision

PROMPTING = ("prompt_template", "system_prompt", "max_image_tokens", "max_prompt_length", "max_new_tokens")
_RANKING = "The rewards that rank completions: the model's own plug-ins, or others in place of its ranker."


class _Once(Action):
    """Refuses a flag that is given twice, where argparse would drop all but the last mapping."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: object, flag: object = None) -> None:
        if getattr(namespace, self.dest, None) is not None:
            parser.error(f"{flag} is given twice. Put everything in one mapping, as in '{{first: ..., second: ...}}'")
        setattr(namespace, self.dest, values)


_PARSING: dict[Any, dict[str, Any]] = {
    list: {"nargs": "*", "action": "extend"},
    tuple: {"nargs": "*", "action": "extend"},
    bool: {"nargs": "?", "const": True},
    dict: {"action": _Once},
}


def add_settings(parser: _ActionsContainer, fields: Mapping[str, FieldInfo], defaults: bool = True) -> None:
    """Add a flag for each setting. One that is not given stays unset, so a preset or a saved model decides it."""
    for name, field in fields.items():
        meaning = str(field.description)
        if defaults and not field.is_required() and field.default not in (None, [], {}):
            meaning += f" (default: {field.default})"
        kinds = [kind for kind in get_args(field.annotation) if kind is not NoneType]
        annotation = kinds[0] if len(kinds) == 1 and NoneType in get_args(field.annotation) else field.annotation
        options = _PARSING.get(get_origin(annotation) or annotation, {})
        shown: dict[str, Any] = {"metavar": _metavar(annotation), "help": meaning.replace("%", "%%")}
        parser.add_argument(f"--{name}", default=SUPPRESS, **shown, **options)


def _metavar(annotation: Any) -> str:
    literals = [kind for kind in (annotation, *get_args(annotation)) if get_origin(kind) is Literal]
    choices = [str(choice) for literal in literals for choice in get_args(literal)]
    return "|".join(choices) or {bool: "BOOL", int: "N", float: "X"}.get(annotation, "VALUE")


def add_list(parser: ArgumentParser, flag: str, metavar: str, **options: Any) -> None:
    """Add a flag that takes several values, and may be repeated."""
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar=metavar, **options)


def add_config(parser: ArgumentParser, default: str | None) -> None:
    meaning = f"{', '.join(presets())} or a YAML file: it beats the defaults; a flag beats it. (default: {default})"
    parser.add_argument("--config", default=default, metavar="PRESET|FILE", help=meaning)


def add_table(parser: ArgumentParser) -> None:
    """Add the flags for reading a table."""
    add_list(parser, "--columns", "OURS=YOURS", help="Your table's names for our columns.")
    meaning = "Leave out, and list, the rows that cannot be used."
    parser.add_argument("--skip_bad_rows", action="store_true", help=meaning)
    parser.add_argument("--fetch_images", action="store_true", help="Download the images that the table gives as URLs.")


def add_metrics(parser: ArgumentParser) -> None:
    meaning = (
        "The columns of the tables, such as bleu4 rougeL reward/dip. By default the chief metrics and the rewards."
    )
    add_list(parser, "--metrics", "KEY", help=meaning)


def add_overwrite(parser: ArgumentParser) -> None:
    meaning = "Replace a finished --output, or another job's part of one."
    parser.add_argument("--overwrite", action="store_true", help=meaning)


def add_machine(parser: ArgumentParser) -> None:
    choices = get_args(Precision)
    parser.add_argument("--mixed_precision", choices=choices, default="auto", help="auto is bf16 where native.")
    add_device(parser)


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--use_cpu", action="store_true", help="Leave the GPU unused.")
    parser.add_argument("--threads", type=whole_number, metavar="N", help="CPU threads. By default, one for each core.")


def add_extractors(parser: ArgumentParser) -> None:
    fields = flat_fields()
    for part in PARTS:
        tools = str(fields[f"{part}_extractor"].description).partition(".")[0]
        parser.add_argument(f"--{part}_extractor", metavar="TOOL[:WEIGHTS]", help=f"{tools}.")


def add_inference(parser: ArgumentParser, reward_help: str = _RANKING) -> None:
    """Add the flags for generating on a table: decoding, and those of `add_table` and `add_generator`."""
    add_settings(parser, InferenceSettings.model_fields, defaults=False)
    add_table(parser)
    add_generator(parser, reward_help)


def add_generator(parser: ArgumentParser, reward_help: str = _RANKING) -> None:
    """Add the flags for loading a saved model: its ranker, its extractors and its device."""
    add_list(parser, "--reward", "SPEC", help=reward_help)
    add_reward_options(parser)
    add_extractors(parser)
    add_machine(parser)


def add_prompting(parser: ArgumentParser) -> None:
    """Add the flags that replace a saved model's limits and system prompt, and give a stock model its own."""
    add_settings(parser, {name: flat_fields()[name] for name in PROMPTING}, defaults=False)


def add_show_toxic(parser: ArgumentParser) -> None:
    parser.add_argument("--show_toxic", action="store_true", help="Turn the model's toxicity filter off.")


def add_reward_options(parser: ArgumentParser) -> None:
    meaning = flat_fields()["reward_options"].description
    parser.add_argument("--reward_options", action=_Once, metavar="TEXT", help=meaning)


def port_number(text: str) -> int:
    if whole_number(text) > 65535:
        raise ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def whole_number(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def seed_number(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**32):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2^32 - 1")
    return int(text)


def positive_number(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < float("inf"):
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number above 0")
