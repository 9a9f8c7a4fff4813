"""`visp push`."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from visp_trl.cli.options import given_settings
from visp_trl.settings.schema import HubSettings


def push_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="A run's folder, or one model's.")
    parser.add_argument("hub_model_id", metavar="REPO", help="owner/name")
    visibility = parser.add_mutually_exclusive_group()
    add = partial(visibility.add_argument, dest="hub_private_repo", default=SUPPRESS)
    add("--public", action="store_false", help="Create the repository as public, or upload to one that is.")
    add("--private", action="store_true", help="Refuse a public repository. A new one is private by default.")
    meaning = "As in `visp train`: true is --private, and false is --public."
    add("--hub_private_repo", nargs="?", const=True, choices=("true", "false"), type=str.lower, help=meaning)
    meaning = "Replace another run's model in the repository."
    parser.add_argument("--hub_replace", "--replace", action="store_true", help=meaning)


def push(arguments: Namespace) -> None:
    """Upload a run or a model to the Hugging Face Hub."""
    from visp_trl.hub.upload import push

    push(Path(arguments.folder), given_settings(arguments, HubSettings))
