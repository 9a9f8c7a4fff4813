"""`visp generate`."""

import json
import logging
from argparse import ArgumentParser, Namespace
from functools import partial

from visp_trl.cli.flags import add_inference, add_overwrite, add_show_toxic, seed_number
from visp_trl.cli.options import given_flags, refuse_flags, saved_model, table_options
from visp_trl.errors import UserError
from visp_trl.settings.schema import PARTS

logger = logging.getLogger(__name__)

_TABLE_FLAGS = ("output", "overwrite", "split", "columns", "skip_bad_rows")
_IMAGE_FLAGS = ("target", "field", *PARTS)


def generate_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR|HUB_ID")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--image", metavar="FILE", help="One picture.")
    source.add_argument("--data", metavar="PATH", help="A table, or a folder of photos; give --output too.")
    parser.add_argument("--target", metavar="TEXT", help="What the comment is about, if the model needs one.")
    meaning = "Fills {NAME} in the model's prompt template."
    parser.add_argument("--field", action="append", default=[], metavar="NAME=VALUE", help=meaning)
    parser.add_argument("--ocr", metavar="TEXT", help="The picture's text, in place of reading it.")
    parser.add_argument("--caption", metavar="TEXT", help="Its caption, in place of writing one.")
    parser.add_argument("--objects", nargs="*", metavar="NAME", help="Its objects, in place of detecting them.")
    parser.add_argument("--split", choices=("train", "validation", "test"), help="Only these rows of --data.")
    parser.add_argument("--output", metavar="FILE", help="JSON Lines of id and prediction.")
    add_overwrite(parser)
    parser.add_argument("--json", action="store_true", help="Give every candidate with its scores.")
    parser.add_argument("--seed", type=seed_number, help="By default each call writes new comments.")
    add_show_toxic(parser)
    add_inference(parser)


def generate(arguments: Namespace) -> None:
    """Write comments with a trained model."""
    (_generate_for_image if arguments.image else _generate_for_table)(arguments)


def _generate_for_image(arguments: Namespace) -> None:
    refuse_flags(arguments, _TABLE_FLAGS, "goes with --data. --image takes one picture, and prints its comment.")
    from visp_trl.data.images import load_image

    load_image(arguments.image)  # a bad file is refused before the wait for torch
    model = saved_model(arguments)
    from visp_trl.generation.saved_model import generate_for_image
    from visp_trl.generation.selection import withheld_note

    row = {name: getattr(arguments, name) for name in ("image", "target", *PARTS)}
    candidates = generate_for_image(model, row, arguments.field, arguments.seed)
    if arguments.json:
        print(json.dumps(candidates.as_prediction(with_candidates=True), ensure_ascii=False, indent=2))
    best = candidates.best()  # with none left the command fails, once the JSON has given the count
    if candidates.is_filtered:
        logger.info(withheld_note(candidates.withheld, candidates.generated))
    if not arguments.json:
        print(best.text)


def _generate_for_table(arguments: Namespace) -> None:
    refuse_flags(arguments, _IMAGE_FLAGS, "goes with --image. With --data, give it as a column of the table.")
    if not arguments.output:
        raise UserError("--data goes with --output, the file for the comments.")
    model = saved_model(arguments)
    from visp_trl.generation.saved_model import generate_for_table

    options = given_flags(arguments, ["seed", "overwrite"]) | table_options(arguments)
    if arguments.split:
        from visp_trl.reports.evaluate import rows_of_split

        options["select"] = partial(rows_of_split, model=model, **given_flags(arguments, ["data", "split", "seed"]))
    generate_for_table(model, arguments.data, arguments.output, with_candidates=arguments.json, **options)
