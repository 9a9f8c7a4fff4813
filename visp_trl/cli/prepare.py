"""`visp prepare`."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from visp_trl.cli.flags import add_device, add_extractors, add_list, add_table, seed_number
from visp_trl.cli.options import chosen_device, chosen_extractors, given_flags, table_options
from visp_trl.settings.schema import PARTS


def prepare_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="PATH", help="Your data: a table, a folder of tables or of photos, or a Hub data set.")
    add("--more_plus", type=Path, metavar="DIR", help="MORE+ as published, to rebuild M2SaG.")
    add("--msti", type=Path, metavar="DIR", help="MSTI as published, to rebuild M2SaG.")
    add_list(parser, "--images", "DIR", type=Path, help="Where the images are.")
    add("--output_dir", type=Path, required=True, metavar="DIR", help="The folder for the prepared table.")
    add("--overwrite", action="store_true", help="Replace another data.jsonl there.")
    meaning = "What to read from the images. (default: ocr)"
    add("--prompt_parts", nargs="*", choices=PARTS, default=["ocr"], help=meaning)
    add_extractors(parser)
    add_table(parser)
    add("--optional_target", action="store_true", help="Keep the rows whose target is blank.")
    add_device(parser)
    add("--published_spelling", action="store_true", help="Keep the public sources' tokenisation.")
    add("--no_image_grouping", action="store_true", help="Let near-identical images fall in different splits.")
    add("--random_split", action="store_true", help="The paper's split: no merging and no grouping, so it leaks.")
    for split in ("train", "validation", "test"):
        add(f"--{split}_ids", type=Path, metavar="FILE", help="One id a line. Unlisted rows are for training.")
    add("--dip", metavar="DIR|HUB_ID", help="Drop the posts that this detector scores below --dip_threshold.")
    add("--dip_threshold", type=float, default=0.5, metavar="X", help="The lowest score kept. (default: 0.5)")
    add("--seed", type=seed_number, default=42, metavar="N", help="Seeds the split. (default: 42)")


def prepare(arguments: Namespace) -> None:
    """Check and split a table, or rebuild the paper's data set."""
    from visp_trl.preparation.prepare import Preparation, prepare

    options = given_flags(arguments, [field.name for field in fields(Preparation)])
    lists = {split: path for split in ("train", "validation", "test") if (path := getattr(arguments, f"{split}_ids"))}
    options |= table_options(arguments) | {"extractors": chosen_extractors(arguments), "id_lists": lists}
    print(prepare(Preparation(**options, image_grouping=not arguments.no_image_grouping), chosen_device(arguments)))
