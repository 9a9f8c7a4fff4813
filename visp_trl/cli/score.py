"""`visp score`."""

from argparse import ArgumentParser, Namespace

from visp_trl.cli.flags import (
    add_machine,
    add_reward_options,
    add_table,
)
from visp_trl.cli.options import (
    chosen_machine,
    quiet_libraries,
    refuse_flags,
    table_options,
)


def score_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--reward", nargs="+", action="extend", required=True, metavar="SPEC[=WEIGHT]")
    add_reward_options(parser)
    parser.add_argument(
        "--data", required=True, metavar="PATH", help="A table with text, and image if a reward needs it."
    )
    parser.add_argument(
        "--model", metavar="DIR|HUB_ID", help="Gives `dip`, `reader`, the prompts and completion_ids their meaning."
    )
    parser.add_argument("--output", metavar="FILE", help="JSON Lines of id and score. By default they are printed.")
    parser.add_argument(
        "--overwrite", action="store_true", help="Replace a finished --output, or another job's part of one."
    )
    add_table(parser)
    add_machine(parser)
    parser.set_defaults(mixed_precision="no")


def score(arguments: Namespace) -> None:
    if not arguments.output:
        refuse_flags(arguments, ["overwrite"], "goes with --output. Without that, the scores are printed.")
    quiet_libraries()
    from visp_trl.scoring.tables import score_table

    score_table(
        arguments.data,
        arguments.reward,
        *chosen_machine(arguments),
        reward_options=arguments.reward_options,
        model=arguments.model,
        output=arguments.output,
        overwrite=arguments.overwrite,
        **table_options(arguments),
    )
