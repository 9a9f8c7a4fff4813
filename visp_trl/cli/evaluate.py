"""`visp evaluate`, `visp rating-sheet` and `visp import-ratings`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from visp_trl.cli import options
from visp_trl.cli.flags import (
    PROMPTING,
    add_inference,
    add_metrics,
    add_prompting,
    add_settings,
    add_show_toxic,
    add_table,
    seed_number,
    whole_number,
)
from visp_trl.errors import UserError
from visp_trl.settings.loading import flat_fields
from visp_trl.settings.schema import PARTS, TOXICITY_MODEL, InferenceSettings, ReportSettings

if TYPE_CHECKING:
    from visp_trl.reports.evaluate import EvaluationData

_QUESTION = ("task", "prompt_template")
_FOR_GENERATING = [
    *InferenceSettings.model_fields,
    *(name for name in PROMPTING if name not in _QUESTION),
    *(f"{part}_extractor" for part in PARTS),
]


def evaluate_flags(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", metavar="DIR|HUB_ID", help="A model that was trained here, or a stock one.")
    source.add_argument("--predictions", type=Path, nargs="+", metavar="FILE", help="Each has id and prediction.")
    meaning = "Finished runs or baselines, for a table over seeds. Those that differ only in their seed are one case."
    source.add_argument("--runs", type=Path, nargs="+", metavar="DIR", help=meaning)
    add_metrics(parser)
    _add_evaluation_data(parser, needs_data=False)
    parser.add_argument("--overwrite", action="store_true", help="Replace a report that is there.")
    parser.add_argument("--detector", metavar="DIR|HUB_ID", help="For the DIP score. By default the model's own.")
    parser.add_argument("--score_learnt", action="store_true", help="Also score the examples that a model trained on.")
    fields = ReportSettings.model_fields
    add_settings(parser, {name: fields[name] for name in fields if name != "reward_options"})  # add_inference adds it
    add_settings(parser, {name: flat_fields()[name] for name in ("task", "completion_template")})
    add_prompting(parser)
    add_inference(parser, "The rewards to compare by, if one checks an answer; the others rank a model's completions.")
    add_show_toxic(parser)


def evaluate(arguments: Namespace) -> None:
    """Score a model or predictions beside trivial baselines, or compare runs over seeds."""
    settings, folder = options.given_settings(arguments, ReportSettings), arguments.output_dir
    if arguments.runs:
        _refuse_for_runs(arguments)
    elif not arguments.data:
        raise UserError("`visp evaluate` needs --data, the table to score on.")
    else:
        options.refuse_flags(arguments, ["metrics"], "chooses the columns of --runs. A report has every metric.")
    if arguments.predictions:
        given = [name for name in _FOR_GENERATING if hasattr(arguments, name)]
        options.refuse_flags(arguments, given, "has no effect on --predictions, which are generated already. Drop it.")
    data = _evaluation_data(arguments)
    from visp_trl.evaluation.question import Question
    from visp_trl.reports.evaluate import Evaluation
    from visp_trl.reports.summary import summary

    evaluation = Evaluation(data, settings, folder, arguments.detector, arguments.overwrite)
    if arguments.runs:
        from visp_trl.experiments import finished_runs, page

        chosen = arguments.runs, evaluation, arguments.reward, arguments.metrics
        print(page.summary(finished_runs.compare_runs(*chosen, *options.chosen_machine(arguments)), folder))
        return
    if arguments.model:
        report = evaluation.of_model(options.saved_model(arguments), arguments.score_learnt)
    else:
        question = Question(**options.given_flags(arguments, _QUESTION))
        choices = options.given_flags(arguments, ["reward", "show_toxic", "score_learnt"])
        report = evaluation.of_files(
            arguments.predictions, *options.chosen_machine(arguments), question=question, **choices
        )
    print(f"{summary(report)}\nThe full report is {folder / 'report.html'}.")


def _refuse_for_runs(arguments: Namespace) -> None:
    decided = [*_FOR_GENERATING, *_QUESTION, "split", "seed", "report_by", "score_learnt", "show_toxic"]
    given = [name for name in decided if hasattr(arguments, name)]
    options.refuse_flags(arguments, given, "has no effect on --runs, which are scored as they were run. Drop it.")
    if not arguments.data:
        reading = ["columns", "skip_bad_rows", "optional_target", "completion_template", "fetch_images"]
        given = [name for name in reading if hasattr(arguments, name)]
        options.refuse_flags(arguments, given, "goes with --data. Without that, the table is read as the runs read it.")


def rating_sheet_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--predictions", type=Path, nargs="+", required=True, metavar="FILE", help="One for each system to rate.")
    _add_evaluation_data(parser)
    add("--posts", type=whole_number, default=50, metavar="N", help="Examples to draw. (default: 50)")
    add("--task", metavar="NAME", help="Sets the criteria: sarcasm's by default, general ones for custom and chat.")
    meaning = "Filters the files of a model that has a toxicity filter. (default: %(default)s)"
    add("--toxicity_model", default=TOXICITY_MODEL, help=meaning)
    add_show_toxic(parser)
    add_table(parser)


def rating_sheet(arguments: Namespace) -> None:
    """Write a blinded sheet on which people rate completions."""
    data, toxicity_model = _evaluation_data(arguments), None if arguments.show_toxic else arguments.toxicity_model
    from visp_trl.reports.evaluate import make_rating_sheet

    print(
        make_rating_sheet(
            arguments.predictions, data, arguments.output_dir, arguments.posts, toxicity_model, arguments.task
        )
    )


def import_ratings_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="What `visp rating-sheet` wrote; gets ratings.json.")
    parser.add_argument("sheets", type=Path, nargs="+", metavar="SHEET", help="Each rater's copy, as .xlsx or CSV.")


def import_ratings(arguments: Namespace) -> None:
    """Unblind and sum up the filled sheets."""
    from visp_trl.reports import ratings

    print(ratings.ratings_summary(ratings.import_ratings(arguments.folder, arguments.sheets)))


def _evaluation_data(arguments: Namespace) -> "EvaluationData":
    from visp_trl.data.tables.sources import refuse_missing

    if arguments.data:
        refuse_missing(arguments.data)  # before the wait for torch
    options.quiet_libraries()
    from visp_trl.reports.evaluate import EvaluationData

    reading = options.table_options(arguments) | options.given_flags(
        arguments, ["split", "seed", "optional_target", "completion_template"]
    )
    return EvaluationData(arguments.data, **reading)


def _add_evaluation_data(parser: ArgumentParser, needs_data: bool = True) -> None:
    add = parser.add_argument
    add("--data", required=needs_data, default="", metavar="PATH", help="A table of examples, or a folder of photos.")
    add("--optional_target", action="store_true", help="Keep the rows whose target is blank.")
    meaning = "By default test; or all, for predictions on a table that has no split column."
    add("--split", choices=("train", "validation", "test", "all"), help=meaning)
    add("--output_dir", type=Path, required=True, metavar="DIR", help="The folder to write to.")
    meaning = "Seeds every draw, and the split unless a model knows its own. (default: the model's, else 42)"
    add("--seed", type=seed_number, help=meaning)
