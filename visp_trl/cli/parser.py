"""The list of commands, each with its summary, its flags and its function, and the parser made from it."""

import argparse
from argparse import ArgumentParser
from typing import Any, NoReturn

from visp_trl import __version__
from visp_trl.cli import evaluate, experiments, generate, prepare, push, score, serve, train
from visp_trl.errors import UserError, did_you_mean

_COMMANDS = {
    "train": (
        "Train DIP if it is a reward, then SFT, then PPO or another algorithm.",
        train.train_flags,
        train.train,
    ),
    "train-dip": ("Train the sarcasm detector alone.", train.train_dip_flags, train.train_dip),
    "train-reward": ("Learn a reward from pairs or ratings.", train.train_reward_flags, train.train_reward),
    "generate": ("Write comments with a trained model.", generate.generate_flags, generate.generate),
    "score": ("Score a table's comments with rewards.", score.score_flags, score.score),
    "prepare": (
        "Turn a table of pictures, or the public sources, into training data.",
        prepare.prepare_flags,
        prepare.prepare,
    ),
    "evaluate": (
        "Score a model or predictions beside floors and a judge.",
        evaluate.evaluate_flags,
        evaluate.evaluate,
    ),
    "train-judge": ("Train the independent judge.", train.train_judge_flags, train.train_judge),
    "rating-sheet": (
        "Write a blinded sheet on which people rate comments.",
        evaluate.rating_sheet_flags,
        evaluate.rating_sheet,
    ),
    "import-ratings": (
        "Unblind and sum up the filled sheets.",
        evaluate.import_ratings_flags,
        evaluate.import_ratings,
    ),
    "baselines": ("Run a baseline of the paper's Table 2.", experiments.baselines_flags, experiments.baselines),
    "ablations": ("Run the ablations of the paper's Table 3.", experiments.ablations_flags, experiments.ablations),
    "adversarial": (
        "Train a run's detector and its policy against each other, in rounds.",
        experiments.adversarial_flags,
        experiments.adversarial,
    ),
    "serve": ("Try a model on a local web page.", serve.serve_flags, serve.serve),
    "push": ("Upload a run or a model to the Hugging Face Hub.", push.push_flags, push.push),
}


class _Parser(ArgumentParser):
    """Takes no abbreviations, raises `UserError`, and lets a command give a shorter help."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def format_help(self) -> str:
        brief = self.get_default("brief_help")
        return brief(self.prog) if brief else super().format_help()

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: list[str]) -> argparse.Namespace:
    """Parse a command line. `run` in the result is the function of its command."""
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
