"""The commands' flags."""

import argparse
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from visp_trl import __version__
from visp_trl.errors import UserError, did_you_mean
from visp_trl.settings.baselines import BaselineSettings, baseline_presets
from visp_trl.settings.loading import DEFAULT_PRESET, flat_fields, presets
from visp_trl.settings.schema import PARTS, HubSettings, InferenceSettings, Precision, ReportSettings, RunSettings


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="visp", description="Train and use a model that writes sarcastic comments on images.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_flags) in _COMMANDS.items():
        add_flags(commands.add_parser(name, help=summary, description=summary))
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        word, flags = unknown[0].partition("=")[0], commands.choices[arguments.command]._option_string_actions
        raise UserError(
            f"`visp {arguments.command}` does not take {word}.{did_you_mean(word, flags) or ' See its --help.'}"
        )
    return arguments


def _add_settings(parser: argparse.ArgumentParser, fields: Mapping[str, FieldInfo], defaults: bool = True) -> None:
    """A flag that is not given is left out of the result, so that a preset or a saved model can speak."""
    for name, field in fields.items():
        annotation = field.annotation
        options: dict[str, Any] = {}
        if get_origin(annotation) is list:
            options = {"nargs": "*", "action": "extend"}
        elif annotation is bool:
            options = {"nargs": "?", "const": True}
        choices = [
            choice
            for kind in (annotation, *get_args(annotation))
            if get_origin(kind) is Literal
            for choice in get_args(kind)
        ]
        default = (
            f" (default: {field.default})"
            if defaults and not field.is_required() and field.default not in (None, [])
            else ""
        )
        parser.add_argument(
            f"--{name}",
            default=argparse.SUPPRESS,
            metavar="|".join(choices) or {bool: "BOOL", int: "N", float: "X"}.get(annotation, "VALUE"),  # type: ignore[arg-type]
            help=f"{field.description}{default}",
            **options,
        )


def _add_config(parser: argparse.ArgumentParser, default: str | None) -> None:
    parser.add_argument(
        "--config",
        default=default,
        metavar="PRESET|FILE",
        help=f"{', '.join(presets())} or a YAML file: it beats the defaults; a flag beats it. (default: {default})",
    )


def _add_table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns", nargs="+", action="extend", default=[], metavar="OURS=YOURS", help="Map column names."
    )
    parser.add_argument(
        "--skip_bad_rows", action="store_true", help="Leave out, and list, the rows that cannot be used."
    )


def _add_machine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mixed_precision", choices=get_args(Precision), default="auto", help="auto is bf16 where native."
    )
    parser.add_argument("--use_cpu", action="store_true", help="Leave the GPU unused.")


def _add_extractors(parser: argparse.ArgumentParser) -> None:
    fields = flat_fields()
    for part in PARTS:
        tools = str(fields[f"{part}_extractor"].description).partition(".")[0]
        parser.add_argument(f"--{part}_extractor", metavar="TOOL[:WEIGHTS]", help=f"{tools}.")


def _add_inference(parser: argparse.ArgumentParser) -> None:
    _add_settings(parser, InferenceSettings.model_fields, defaults=False)
    _add_table(parser)
    _add_generator(parser)


def _add_generator(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reward",
        nargs="+",
        action="extend",
        default=[],
        metavar="SPEC",
        help="The model's plug-ins, or another ranker.",
    )
    _add_extractors(parser)
    _add_machine(parser)


def _add_scored_posts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, metavar="PATH")
    parser.add_argument(
        "--split",
        choices=("train", "validation", "test", "all"),
        help="By default test; or all, for predictions on a table that has no split column.",
    )
    parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seed", type=_seed, default=42, help="Seeds the split and every random draw. (default: 42)")


def _train(parser: argparse.ArgumentParser) -> None:
    _add_config(parser, DEFAULT_PRESET)
    _add_settings(parser, flat_fields())


def _train_dip(parser: argparse.ArgumentParser) -> None:
    _add_config(parser, None)
    _add_settings(parser, flat_fields(RunSettings) | flat_fields(HubSettings))


def _generate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR|HUB_ID")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--image", metavar="FILE", help="One picture; give --target too.")
    source.add_argument("--data", metavar="PATH", help="A table of image and target; give --output too.")
    parser.add_argument("--target", metavar="TEXT", help="What the comment mocks.")
    parser.add_argument("--ocr", metavar="TEXT", help="The picture's text, in place of reading it.")
    parser.add_argument("--caption", metavar="TEXT", help="Its caption, in place of writing one.")
    parser.add_argument("--objects", nargs="*", metavar="NAME", help="Its objects, in place of detecting them.")
    parser.add_argument("--split", choices=("train", "validation", "test"), help="Only these rows of --data.")
    parser.add_argument("--output", metavar="FILE", help="JSON Lines of id and prediction.")
    parser.add_argument("--overwrite", action="store_true", help="Replace --output if it exists.")
    parser.add_argument("--json", action="store_true", help="Give every candidate with its scores.")
    parser.add_argument("--seed", type=_seed, help="By default each call writes new comments.")
    _add_inference(parser)


def _score(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reward", nargs="+", action="extend", required=True, metavar="SPEC[=WEIGHT]")
    parser.add_argument(
        "--data", required=True, metavar="PATH", help="A table with text, and image if a reward needs it."
    )
    parser.add_argument(
        "--model", metavar="DIR|HUB_ID", help="Gives `dip`, the prompts and completion_ids their meaning."
    )
    parser.add_argument("--output", metavar="FILE", help="JSON Lines of id and score. By default they are printed.")
    parser.add_argument("--overwrite", action="store_true", help="Replace --output if it exists.")
    _add_table(parser)
    _add_machine(parser)
    parser.set_defaults(mixed_precision="no")  # so that a score does not depend on its batch, even by rounding


def _prepare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="PATH", help="Your table of image, target and text, a folder of tables, or a Hub data set.")
    add("--more_plus", type=Path, metavar="DIR", help="MORE+ as published, to rebuild M2SaG.")
    add("--msti", type=Path, metavar="DIR", help="MSTI as published, to rebuild M2SaG.")
    add("--images", type=Path, nargs="+", action="extend", default=[], metavar="DIR", help="Where the images are.")
    add("--output_dir", type=Path, required=True, metavar="DIR")
    add("--overwrite", action="store_true", help="Replace another data.jsonl there.")
    add(
        "--prompt_parts", nargs="*", choices=PARTS, default=["ocr"], help="What to read from the images. (default: ocr)"
    )
    _add_extractors(parser)
    _add_table(parser)
    add("--published_spelling", action="store_true", help="Keep the public sources' tokenisation.")
    add("--no_image_grouping", action="store_true", help="Let near-identical images fall in different splits.")
    add("--random_split", action="store_true", help="The paper's split: no merging and no grouping, so it leaks.")
    for split in ("train", "validation", "test"):
        add(f"--{split}_ids", type=Path, metavar="FILE", help="One id a line. Posts in no list are for training.")
    add("--dip", metavar="DIR|HUB_ID", help="Drop the posts that this detector scores below --dip_threshold.")
    add("--dip_threshold", type=float, default=0.5, metavar="X", help="(default: 0.5)")
    add("--seed", type=_seed, default=42, metavar="N", help="Seeds the split. (default: 42)")


def _evaluate(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--model", metavar="DIR|HUB_ID")
    subject.add_argument("--predictions", type=Path, nargs="+", metavar="FILE", help="Each has id and prediction.")
    _add_scored_posts(parser)
    parser.add_argument("--overwrite", action="store_true", help="Replace a report that is there.")
    parser.add_argument("--detector", metavar="DIR|HUB_ID", help="For the DIP score. By default the model's own.")
    _add_settings(parser, ReportSettings.model_fields)
    _add_inference(parser)


def _train_judge(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="TweetEval's irony folder.")
    parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR")
    parser.add_argument("--model", default="FacebookAI/roberta-base", help="(default: %(default)s)")
    parser.add_argument("--num_train_epochs", type=_positive, default=3, metavar="X", help="(default: %(default)s)")
    parser.add_argument("--learning_rate", type=_positive, default=3e-5, metavar="X", help="(default: %(default)s)")
    parser.add_argument("--seed", type=_seed, default=42, metavar="N")
    _add_machine(parser)


def _rating_sheet(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--predictions", type=Path, nargs="+", required=True, metavar="FILE")
    _add_scored_posts(parser)
    parser.add_argument("--posts", type=_count, default=50, metavar="N", help="Posts to draw. (default: 50)")
    _add_table(parser)
    parser.set_defaults(model=None)


def _import_ratings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="What `visp rating-sheet` wrote; gets ratings.json.")
    parser.add_argument("sheets", type=Path, nargs="+", metavar="SHEET", help="Each rater's copy, as .xlsx or CSV.")


def _baselines(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, metavar="PRESET", help=f"{', '.join(baseline_presets())}.")
    _add_settings(parser, BaselineSettings.model_fields)


def _ablations(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cases", nargs="+", default=[], metavar="PART[:CASE]", help="Of a to f, such as b or a:ocr. By default all."
    )
    parser.add_argument("--cases_file", type=Path, metavar="FILE", help="Your own parts, in place of a to f: YAML.")
    parser.add_argument("--seeds", nargs="+", type=_seed, metavar="N", help="Training seeds. By default --seed.")
    _train(parser)


def _adversarial(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--start", type=Path, required=True, metavar="DIR", help="A finished run. Its settings are the defaults.")
    add("--rounds", type=_count, default=2, metavar="N", help="(default: 2)")
    add("--posts", type=_count, default=1000, metavar="N", help="Comments that DIP sees in a round. (default: 1000)")
    _add_settings(parser, flat_fields(), defaults=False)


def _serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR|HUB_ID")
    parser.add_argument("--port", type=_port, default=7860, metavar="N", help="On 127.0.0.1. (default: 7860)")
    _add_generator(parser)


def _port(text: str) -> int:
    if _count(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**32):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2^32 - 1")
    return int(text)


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < float("inf"):
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _push(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="A run's folder, or one model's.")
    parser.add_argument("repo", metavar="REPO", help="owner/name")
    parser.add_argument(
        "--hub_private_repo", "--private", action="store_true", help="Create the repository as private."
    )


_COMMANDS = {
    "train": ("Train DIP, then SFT, then PPO.", _train),
    "train-dip": ("Train the sarcasm detector alone.", _train_dip),
    "generate": ("Write comments with a trained model.", _generate),
    "score": ("Score a table's comments with rewards.", _score),
    "prepare": ("Turn a table of pictures, or the public sources, into training data.", _prepare),
    "evaluate": ("Score a model or predictions beside floors and a judge.", _evaluate),
    "train-judge": ("Train the independent judge.", _train_judge),
    "rating-sheet": ("Write a blinded sheet on which people rate comments.", _rating_sheet),
    "import-ratings": ("Unblind and sum up the filled sheets.", _import_ratings),
    "baselines": ("Run a baseline of the paper's Table 2.", _baselines),
    "ablations": ("Run the ablations of the paper's Table 3.", _ablations),
    "adversarial": ("Train a run's detector and its policy against each other, in rounds.", _adversarial),
    "serve": ("Try a model on a local web page.", _serve),
    "push": ("Upload a run or a model to the Hugging Face Hub.", _push),
}
