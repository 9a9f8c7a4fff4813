"""`visp push`."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from visp_trl.cli.options import given_flags
from visp_trl.settings.schema import HubSettings


def push_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="A run's folder, or one model's.")
    parser.add_argument("hub_model_id", metavar="REPO", help="owner/name")
    visibility = parser.add_mutually_exclusive_group()
    visibility.add_argument(
        "--public",
        dest="hub_private_repo",
        action="store_false",
        default=SUPPRESS,
        help="Create the repository as public, or upload to one that is.",
    )
    visibility.add_argument(
        "--private",
        dest="hub_private_repo",
        action="store_true",
        default=SUPPRESS,
        help="Refuse a public repository. A new one is private by default.",
    )
    visibility.add_argument(
        "--hub_private_repo",
        nargs="?",
        const=True,
        default=SUPPRESS,
        choices=("true", "false"),
        type=str.lower,
        help="As in `visp train`: true is --private, and false is --public.",
    )
    parser.add_argument(
        "--hub_replace", "--replace", action="store_true", help="Replace another run's model in the repository."
    )


def push(arguments: Namespace) -> None:
    from visp_trl.hub.upload import push

    push(Path(arguments.folder), HubSettings(**given_flags(arguments, HubSettings)))
