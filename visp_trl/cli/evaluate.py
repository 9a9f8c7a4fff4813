"""`visp evaluate`, `visp rating-sheet` and `visp import-ratings`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from visp_trl.cli import options
from visp_trl.cli.flags import add_inference, add_settings, add_show_toxic, add_table, seed_number, whole_number
from visp_trl.settings.schema import TOXICITY_MODEL, ReportSettings

if TYPE_CHECKING:
    from visp_trl.reports.evaluate import EvaluationData


def evaluate_flags(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", metavar="DIR|HUB_ID")
    source.add_argument("--predictions", type=Path, nargs="+", metavar="FILE", help="Each has id and prediction.")
    _add_evaluation_data(parser)
    parser.add_argument("--overwrite", action="store_true", help="Replace a report that is there.")
    parser.add_argument("--detector", metavar="DIR|HUB_ID", help="For the DIP score. By default the model's own.")
    parser.add_argument("--score_learnt", action="store_true", help="Also score the posts that the model has learnt.")
    fields = ReportSettings.model_fields
    add_settings(parser, {name: fields[name] for name in fields if name != "reward_options"})  # add_inference adds it
    add_inference(parser)
    add_show_toxic(parser)


def evaluate(arguments: Namespace) -> None:
    """Score a model or predictions beside floors and a judge."""
    settings, folder = options.given_settings(arguments, ReportSettings), arguments.output_dir
    data = _evaluation_data(arguments)
    from visp_trl.reports.evaluate import Evaluation
    from visp_trl.reports.summary import summary

    evaluation = Evaluation(data, settings, folder, arguments.detector, arguments.overwrite)
    if arguments.model:
        report = evaluation.of_model(options.saved_model(arguments), arguments.score_learnt)
    else:
        report = evaluation.of_files(arguments.predictions, *options.chosen_machine(arguments), arguments.show_toxic)
    print(f"{summary(report)}\nThe full report is {folder / 'report.html'}.")


def rating_sheet_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--predictions", type=Path, nargs="+", required=True, metavar="FILE")
    _add_evaluation_data(parser)
    add("--posts", type=whole_number, default=50, metavar="N", help="Posts to draw. (default: 50)")
    meaning = "For files from a model that withholds. (default: %(default)s)"
    add("--toxicity_model", default=TOXICITY_MODEL, help=meaning)
    add_show_toxic(parser)
    add_table(parser)


def rating_sheet(arguments: Namespace) -> None:
    """Write a blinded sheet on which people rate comments."""
    data, toxicity_model = _evaluation_data(arguments), None if arguments.show_toxic else arguments.toxicity_model
    from visp_trl.reports.evaluate import make_rating_sheet

    print(make_rating_sheet(arguments.predictions, data, arguments.output_dir, arguments.posts, toxicity_model))


def import_ratings_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="What `visp rating-sheet` wrote; gets ratings.json.")
    parser.add_argument("sheets", type=Path, nargs="+", metavar="SHEET", help="Each rater's copy, as .xlsx or CSV.")


def import_ratings(arguments: Namespace) -> None:
    """Unblind and sum up the filled sheets."""
    from visp_trl.reports import ratings

    print(ratings.ratings_summary(ratings.import_ratings(arguments.folder, arguments.sheets)))


def _evaluation_data(arguments: Namespace) -> "EvaluationData":
    from visp_trl.data.tables.sources import refuse_missing

    refuse_missing(arguments.data)  # before the wait for torch
    options.quiet_libraries()
    from visp_trl.reports.evaluate import EvaluationData

    reading = options.table_options(arguments) | options.given_flags(arguments, ["split", "seed", "optional_target"])
    return EvaluationData(arguments.data, **reading)


def _add_evaluation_data(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", required=True, metavar="PATH", help="A table of posts, or a folder of photos.")
    add("--optional_target", action="store_true", help="Keep the rows whose target is blank.")
    meaning = "By default test; or all, for predictions on a table that has no split column."
    add("--split", choices=("train", "validation", "test", "all"), help=meaning)
    add("--output_dir", type=Path, required=True, metavar="DIR")
    meaning = "Seeds every draw, and the split unless a model knows its own. (default: the model's, else 42)"
    add("--seed", type=seed_number, help=meaning)
