"""`visp score`."""

from argparse import ArgumentParser, Namespace

from visp_trl.cli.flags import add_list, add_machine, add_overwrite, add_reward_options, add_table
from visp_trl.cli.options import chosen_machine, given_flags, refuse_flags, table_options


def score_flags(parser: ArgumentParser) -> None:
    add_list(parser, "--reward", "SPEC[=WEIGHT]", required=True)
    add_reward_options(parser)
    add = parser.add_argument
    add("--data", required=True, metavar="PATH", help="A table with text, and image if a reward needs it.")
    add("--model", metavar="DIR|HUB_ID", help="Gives `dip`, `reader`, the prompts and completion_ids their meaning.")
    add("--output", metavar="FILE", help="JSON Lines of id and score. By default they are printed.")
    add_overwrite(parser)
    add_table(parser)
    add_machine(parser)
    parser.set_defaults(mixed_precision="no")


def score(arguments: Namespace) -> None:
    """Score a table's comments with rewards."""
    if not arguments.output:
        refuse_flags(arguments, ["overwrite"], "goes with --output. Without that, the scores are printed.")
    device, precision = chosen_machine(arguments)
    from visp_trl.scoring.tables import score_table

    options = given_flags(arguments, ["reward_options", "model", "output", "overwrite"]) | table_options(arguments)
    score_table(arguments.data, arguments.reward, device, precision, **options)
