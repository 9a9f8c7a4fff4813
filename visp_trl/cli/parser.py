"""The list of commands, and the parser made from it."""

import argparse
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from visp_trl import __version__
from visp_trl.cli import evaluate, experiments, generate, prepare, push, score, serve, train
from visp_trl.cli.flags import add_settings
from visp_trl.cli.train_help import common_help
from visp_trl.errors import UserError, did_you_mean
from visp_trl.settings.trl_names import our_name_for

_DESCRIPTION = """\
Train vision-language models with SFT and then RL, on top of TRL.

the ViSP paper's recipe, for sarcastic comments on images:
  visp train --config demo
TRL's GRPO, RLOO and DPO trainers made faster, in your own script:
  from visp_trl import GRPOTrainer
SFT then RL for any task, with your own data and reward:
  visp train --config vlm --data chats.jsonl --reward my_reward.py"""
# Each command's flags and its function, whose docstring is its summary in `--help`.
_COMMANDS = {
    "train": (train.train_flags, train.train),
    "train-dip": (train.train_dip_flags, train.train_dip),
    "train-reward": (train.train_reward_flags, train.train_reward),
    "generate": (generate.generate_flags, generate.generate),
    "score": (score.score_flags, score.score),
    "prepare": (prepare.prepare_flags, prepare.prepare),
    "evaluate": (evaluate.evaluate_flags, evaluate.evaluate),
    "train-judge": (train.train_judge_flags, train.train_judge),
    "rating-sheet": (evaluate.rating_sheet_flags, evaluate.rating_sheet),
    "import-ratings": (evaluate.import_ratings_flags, evaluate.import_ratings),
    "baselines": (experiments.baselines_flags, experiments.baselines),
    "ablations": (experiments.ablations_flags, experiments.ablations),
    "adversarial": (experiments.adversarial_flags, experiments.adversarial),
    "serve": (serve.serve_flags, serve.serve),
    "push": (push.push_flags, push.push),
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


def parse(argv: list[str], recipe_flags: Mapping[str, FieldInfo] | None = None) -> argparse.Namespace:
    """Parse a command line. `run` in the result is the function of its command. `train` takes a recipe's flags too."""
    parser = _Parser(prog="visp", description=_DESCRIPTION, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_flags, run) in _COMMANDS.items():
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        add_flags(command)
    if recipe_flags:
        add_settings(commands.choices["train"], recipe_flags)
        commands.choices["train"].set_defaults(brief_help=partial(common_help, recipe_flags=recipe_flags))
    arguments, unknown = parser.parse_known_args(argv)
    if hasattr(arguments, "recipe_class"):  # --recipe has added its flags
        arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        words = [word.partition("=")[0] for word in (unknown[0], *filter(lambda word: word[:2] == "--", unknown[1:]))]
        raise UserError("\n".join(_not_taken(word, commands.choices[arguments.command]) for word in words))
    return arguments


def _not_taken(word: str, command: ArgumentParser) -> str:
    flags = command._option_string_actions
    known = [flag.removeprefix("--") for flag in flags]
    hint = our_name_for(word[2:], known) if word.startswith("--") and "ppo_k" in known else ""
    return f"`{command.prog}` does not take {word}.{hint or did_you_mean(word, flags) or ' See its --help.'}"
