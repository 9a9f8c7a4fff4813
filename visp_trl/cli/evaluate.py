"""`visp evaluate`, `visp rating-sheet` and `visp import-ratings`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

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
    decoding_options,
    given_flags,
    quiet_libraries,
    saved_model,
    table_options,
)
from visp_trl.errors import UserError
from visp_trl.jobs.outputs import check_outputs
from visp_trl.settings.loading import validated
from visp_trl.settings.reward_options import JUDGE, refuse_unknown_rewards
from visp_trl.settings.schema import TOXICITY_MODEL, ReportSettings
from visp_trl.storage import write_json

_DEFAULT_SEED = 42


def evaluate_flags(parser: ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--model", metavar="DIR|HUB_ID")
    subject.add_argument("--predictions", type=Path, nargs="+", metavar="FILE", help="Each has id and prediction.")
    _add_scored_posts(parser)
    parser.add_argument("--overwrite", action="store_true", help="Replace a report that is there.")
    parser.add_argument("--detector", metavar="DIR|HUB_ID", help="For the DIP score. By default the model's own.")
    parser.add_argument("--score_learnt", action="store_true", help="Also score the posts that the model has learnt.")
    add_settings(parser, {name: one for name, one in ReportSettings.model_fields.items() if name != "reward_options"})
    add_inference(parser)
    add_show_toxic(parser)


def evaluate(arguments: Namespace) -> None:
    from visp_trl.jobs.folder import JobFolder
    from visp_trl.reports.scored_rows import LEFT_OUT, PREDICTIONS

    settings, folder = validated(ReportSettings, given_flags(arguments, ReportSettings)), arguments.output_dir
    # What is not the judge's is the ranker's.
    arguments.reward_options = {
        name: own for name, own in settings.reward_options.items() if not (name == JUDGE and settings.judge)
    }
    if not arguments.model:
        refuse_unknown_rewards(arguments.reward_options, [JUDGE] if settings.judge else [])
    names = ["report.json", "report.html", *([PREDICTIONS, LEFT_OUT] if arguments.model else [])]
    outputs = [folder / name for name in names]
    rows = _read_posts(arguments, outputs)
    job = JobFolder(folder, "report")
    if not arguments.overwrite and (taken := job.existing_files(names)):
        raise UserError(f"{taken[0]} exists. Choose another --output_dir, or pass --overwrite.")
    quiet_libraries()
    from visp_trl.reports import writing as steps
    from visp_trl.reports.summary import summary

    device, precision = chosen_machine(arguments)
    detector = steps.load_detector(arguments.detector, device, precision) if arguments.detector else None
    if arguments.model:
        scored, subject, seed = _model_subject(arguments, rows, settings)
    else:
        scored, subject, seed = _files_subject(arguments, rows)
        subject.toxicity_filter = _filter_of_files(arguments, settings.toxicity_model, device, precision)
    subject.detector = detector or subject.detector
    subject.left_out, subject.undrawn = scored.left_out, scored.undrawn
    log = Path(arguments.model).absolute().parent / "metrics.jsonl" if arguments.model else None
    options: dict[str, Any] = {"seed": seed, "device": device, "precision": precision, "metrics_file": log}
    with job.locked():
        report = steps.write_report(subject, scored.posts, scored.split, settings, folder, **options)
    print(f"{summary(report)}\nThe full report is {folder / 'report.html'}.")


def _model_subject(arguments: Namespace, rows: list[Any], settings: ReportSettings) -> tuple[Any, Any, int]:
    from visp_trl.pipeline.provenance import learnt_by_saved_policy
    from visp_trl.reports.independence import check_judge, learnt_by_rewards
    from visp_trl.reports.predictions import model_predictions
    from visp_trl.reports.scored_rows import ScoredPosts

    decoding, generator = decoding_options(arguments), saved_model(arguments).load()
    # A report measures all that the model writes, or its toxicity figure would hide what it is there to show.
    toxicity_filter, generator.toxicity_filter = generator.toxicity_filter, None
    generator.cache_images()
    learnt = learnt_by_saved_policy(arguments.model) | learnt_by_rewards([generator.ranker])
    check_judge(settings.judge, [generator.ranker], learnt.reward_models, settings.reward_options, rows[:2])
    split_seed, seed = _first_seed(learnt.seed, arguments.seed), _first_seed(arguments.seed, learnt.seed)
    split = arguments.split or "test"
    scored = ScoredPosts.of(arguments.data, rows, split, split_seed, generator.processor.task, learnt.trained)
    if not arguments.score_learnt:
        scored = scored.without(learnt)
    scored = scored.drawn(settings.report_posts, seed)
    subject = model_predictions(generator, scored.rows, seed, **decoding)
    subject.learnt, subject.toxicity_filter = learnt, toxicity_filter
    return scored, subject, seed


def _files_subject(arguments: Namespace, rows: list[Any]) -> tuple[Any, Any, int]:
    from visp_trl.data.leaks.provenance import Provenance
    from visp_trl.reports.predictions import file_predictions

    scored, systems = _predicted_posts(arguments, rows)
    subject = file_predictions(systems)
    subject.learnt = Provenance(scored.own_training)
    return scored, subject, _first_seed(arguments.seed)


def _filter_of_files(arguments: Namespace, classifier: str, device: Any, precision: str) -> Any:
    from visp_trl.reports.predictions import filter_of_files

    return None if arguments.show_toxic else filter_of_files(arguments.predictions, classifier, device, precision)


def rating_sheet_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--predictions", type=Path, nargs="+", required=True, metavar="FILE")
    _add_scored_posts(parser)
    parser.add_argument("--posts", type=whole_number, default=50, metavar="N", help="Posts to draw. (default: 50)")
    parser.add_argument(
        "--toxicity_model", default=TOXICITY_MODEL, help="For files from a model that withholds. (default: %(default)s)"
    )
    add_show_toxic(parser)
    add_table(parser)
    parser.set_defaults(model=None)


def rating_sheet(arguments: Namespace) -> None:
    from visp_trl.reports.rating_sheets import KEY, SHEET, write_sheet
    from visp_trl.reports.screening import without_toxic_posts
    from visp_trl.runtime import default_device

    folder = arguments.output_dir
    scored, systems = _predicted_posts(arguments, _read_posts(arguments, [folder / SHEET, folder / KEY]))
    if all(row.get("text") for row in scored.rows):
        systems |= {"references": [row["text"] for row in scored.rows]}
    rows = scored.rows
    quiet_libraries()
    if toxicity_filter := _filter_of_files(arguments, arguments.toxicity_model, default_device(), "no"):
        rows, systems = without_toxic_posts(toxicity_filter, rows, systems)
        note = f"Withheld as toxic: {len(scored.rows) - len(rows)} of {len(scored.rows)} posts, for every system."
        if not rows:
            raise UserError(f"{note} To have them rated, pass --show_toxic.")
        print(note)
    count = write_sheet(systems, rows, arguments.posts, _first_seed(arguments.seed), folder)
    if scored.left_out.posts:
        print(f"{scored.left_out.posts} posts are left out, since one of the models has learnt them.")
    print(f"Give each rater a copy of {folder / SHEET} ({count} comments), and keep {KEY} from them.")


def import_ratings_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="What `visp rating-sheet` wrote; gets ratings.json.")
    parser.add_argument("sheets", type=Path, nargs="+", metavar="SHEET", help="Each rater's copy, as .xlsx or CSV.")


def import_ratings(arguments: Namespace) -> None:
    from visp_trl.reports.rating_sheets import KEY, import_ratings, ratings_summary

    check_outputs([arguments.folder / "ratings.json"], inputs=[*arguments.sheets, arguments.folder / KEY], flag="DIR")
    report = import_ratings(arguments.folder, arguments.sheets)
    write_json(arguments.folder / "ratings.json", report)
    print(ratings_summary(report))


def _read_posts(arguments: Namespace, outputs: list[Path]) -> list[Any]:
    """The rows of --data, once it is sure that `outputs` can be written and replace no input."""
    from visp_trl.data.examples import read_posts
    from visp_trl.data.tables.sources import table_files

    tables = [file for source in (arguments.data, *(arguments.predictions or ())) for file in table_files(source)]
    check_outputs(outputs, inputs=tables)
    options = table_options(arguments) | {"optional_target": arguments.optional_target}
    if arguments.model:
        quiet_libraries()
        from visp_trl.policies.loading import load_processor

        processor = load_processor(arguments.model)
        options["fields"] = processor.prompt_columns
        options["optional_target"] |= not processor.needs_target
    rows = read_posts(arguments.data, **options)
    check_outputs(outputs, inputs=[row["image"] for row in rows])
    return rows


def _predicted_posts(arguments: Namespace, rows: list[Any]) -> tuple[Any, dict[str, list[str]]]:
    from visp_trl.data.task import load_task
    from visp_trl.reports.scored_rows import ScoredPosts

    split = arguments.split or ("test" if "split" in rows[0] else "all")
    return ScoredPosts.of(arguments.data, rows, split, _first_seed(arguments.seed), load_task()).with_predictions(
        arguments.predictions
    )


def _first_seed(*seeds: int | None) -> int:
    return next((seed for seed in seeds if seed is not None), _DEFAULT_SEED)


def _add_scored_posts(parser: ArgumentParser) -> None:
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
