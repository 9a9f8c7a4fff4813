"""`visp evaluate`, `visp rating-sheet` and `visp import-ratings`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from visp_trl.cli.flags import (
    add_inference,
    add_settings,
    add_show_toxic,
    add_table,
    seed_number,
    whole_number,
)
from visp_trl.cli.options import (
    chosen_machine,
    given_flags,
    quiet_libraries,
    saved_model,
    table_options,
)
from visp_trl.settings.loading import validated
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
    settings, folder = validated(ReportSettings, given_flags(arguments, ReportSettings)), arguments.output_dir
    data, options = _evaluation_data(arguments), {"detector": arguments.detector, "overwrite": arguments.overwrite}
    from visp_trl.reports.evaluate import evaluate_files, evaluate_model
    from visp_trl.reports.summary import summary

    if arguments.model:
        model = saved_model(arguments)
        report = evaluate_model(model, data, settings, folder, score_learnt=arguments.score_learnt, **options)
    else:
        files, machine = arguments.predictions, chosen_machine(arguments)
        report = evaluate_files(files, data, settings, folder, *machine, show_toxic=arguments.show_toxic, **options)
    print(f"{summary(report)}\nThe full report is {folder / 'report.html'}.")


def rating_sheet_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--predictions", type=Path, nargs="+", required=True, metavar="FILE")
    _add_evaluation_data(parser)
    parser.add_argument("--posts", type=whole_number, default=50, metavar="N", help="Posts to draw. (default: 50)")
    parser.add_argument(
        "--toxicity_model", default=TOXICITY_MODEL, help="For files from a model that withholds. (default: %(default)s)"
    )
    add_show_toxic(parser)
    add_table(parser)


def rating_sheet(arguments: Namespace) -> None:
    data, toxicity_model = _evaluation_data(arguments), None if arguments.show_toxic else arguments.toxicity_model
    from visp_trl.reports.evaluate import make_rating_sheet

    print(make_rating_sheet(arguments.predictions, data, arguments.output_dir, arguments.posts, toxicity_model))


def import_ratings_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="What `visp rating-sheet` wrote; gets ratings.json.")
    parser.add_argument("sheets", type=Path, nargs="+", metavar="SHEET", help="Each rater's copy, as .xlsx or CSV.")


def import_ratings(arguments: Namespace) -> None:
    from visp_trl.reports.rating_sheets import ratings_summary, save_ratings

    print(ratings_summary(save_ratings(arguments.folder, arguments.sheets)))


def _evaluation_data(arguments: Namespace) -> "EvaluationData":
    quiet_libraries()
    from visp_trl.reports.evaluate import EvaluationData

    options = table_options(arguments) | {"optional_target": arguments.optional_target}
    return EvaluationData(arguments.data, arguments.split, arguments.seed, **options)


def _add_evaluation_data(parser: ArgumentParser) -> None:
    parser.add_argument("--data", required=True, metavar="PATH", help="A table of posts, or a folder of photos.")
    parser.add_argument("--optional_target", action="store_true", help="Keep the rows whose target is blank.")
    parser.add_argument(
        "--split",
        choices=("train", "validation", "test", "all"),
        help="By default test; or all, for predictions on a table that has no split column.",
    )
    parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--seed",
        type=seed_number,
        help="Seeds every draw, and the split unless a model knows its own. (default: the model's, else 42)",
    )
