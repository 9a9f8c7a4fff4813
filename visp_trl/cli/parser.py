"""The list of commands."""

import argparse
from argparse import ArgumentParser
from typing import Any, NoReturn

from visp_trl import __version__
from visp_trl.cli import evaluating, learning, preparing, sharing, training, writing
from visp_trl.errors import UserError, did_you_mean

_COMMANDS = {
    "train": (
        "Train DIP if it is a reward, then SFT, then PPO or another algorithm.",
        training.train_flags,
        training.train,
    ),
    "train-dip": ("Train the sarcasm detector alone.", training.train_dip_flags, training.train_dip),
    "train-reward": ("Learn a reward from pairs or ratings.", learning.train_reward_flags, learning.train_reward),
    "generate": ("Write comments with a trained model.", writing.generate_flags, writing.generate),
    "score": ("Score a table's comments with rewards.", writing.score_flags, writing.score),
    "prepare": (
        "Turn a table of pictures, or the public sources, into training data.",
        preparing.prepare_flags,
        preparing.prepare,
    ),
    "evaluate": (
        "Score a model or predictions beside floors and a judge.",
        evaluating.evaluate_flags,
        evaluating.evaluate,
    ),
    "train-judge": ("Train the independent judge.", evaluating.train_judge_flags, evaluating.train_judge),
    "rating-sheet": (
        "Write a blinded sheet on which people rate comments.",
        evaluating.rating_sheet_flags,
        evaluating.rating_sheet,
    ),
    "import-ratings": (
        "Unblind and sum up the filled sheets.",
        evaluating.import_ratings_flags,
        evaluating.import_ratings,
    ),
    "baselines": ("Run a baseline of the paper's Table 2.", training.baselines_flags, training.baselines),
    "ablations": ("Run the ablations of the paper's Table 3.", training.ablations_flags, training.ablations),
    "adversarial": (
        "Train a run's detector and its policy against each other, in rounds.",
        training.adversarial_flags,
        training.adversarial,
    ),
    "serve": ("Try a model on a local web page.", writing.serve_flags, writing.serve),
    "push": ("Upload a run or a model to the Hugging Face Hub.", sharing.push_flags, sharing.push),
}


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def format_help(self) -> str:
        brief = self.get_default("brief_help")
        return brief(self.prog) if brief else super().format_help()

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="visp", description="Train and use a model that writes sarcastic comments on images.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_flags, run) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        add_flags(command)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        word, flags = unknown[0].partition("=")[0], commands.choices[arguments.command]._option_string_actions
        raise UserError(
            f"`visp {arguments.command}` does not take {word}.{did_you_mean(word, flags) or ' See its --help.'}"
        )
    return arguments
