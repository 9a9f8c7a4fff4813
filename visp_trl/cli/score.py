"""`visp score`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from visp_trl.cli.flags import add_list, add_machine, add_overwrite, add_reward_options, add_table
from visp_trl.cli.options import chosen_machine, given_flags, refuse_flags, table_options
from visp_trl.errors import UserError


def score_flags(parser: ArgumentParser) -> None:
    add_list(parser, "--reward", "SPEC[=WEIGHT]", required=True, help="The rewards to score with.")
    add_reward_options(parser)
    add = parser.add_argument
    add("--data", metavar="PATH", help="A table with text, and image if a reward needs it.")
    meaning = "Score this file of id and prediction, in place of the table's text. --data gives each id its columns."
    add("--predictions", type=Path, metavar="FILE", help=meaning)
    add("--model", metavar="DIR|HUB_ID", help="Gives `dip`, `reader`, the prompts and completion_ids their meaning.")
    add("--output", metavar="FILE", help="JSON Lines of id and score. By default they are printed.")
    add_overwrite(parser)
    add_table(parser)
    add_machine(parser)
    parser.set_defaults(mixed_precision="no")


def score(arguments: Namespace) -> None:
    """Score a table's completions, or a file of predictions, with rewards."""
    if not (arguments.data or arguments.predictions):
        raise UserError("`visp score` needs --data, --predictions or both.")
    if not arguments.data:
        refuse_flags(arguments, ["columns", "skip_bad_rows", "fetch_images"], "goes with --data.")
    if not arguments.output:
        refuse_flags(arguments, ["overwrite"], "goes with --output. Without that, the scores are printed.")
    device, precision = chosen_machine(arguments)
    from visp_trl.scoring.tables import score_table

    options = given_flags(arguments, ["predictions", "reward_options", "model", "output", "overwrite"]) | table_options(
        arguments
    )
    score_table(arguments.data, arguments.reward, device, precision, **options)
