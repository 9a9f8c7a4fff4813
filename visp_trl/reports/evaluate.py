"""The commands that take a table and a saved model or prediction files: `visp evaluate` and `visp rating-sheet`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from visp_trl.data.examples import read_examples
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row
from visp_trl.data.tables.sources import table_files
from visp_trl.data.task import load_task
from visp_trl.errors import UserError
from visp_trl.evaluation.provenance import policy_provenance, rewards_provenance
from visp_trl.evaluation.scorers import load_detector
from visp_trl.generation.saved_model import SavedModel
from visp_trl.jobs.folder import JobFolder
from visp_trl.jobs.outputs import check_outputs
from visp_trl.reports.independence import check_judge
from visp_trl.reports.predictions import Predictions, file_predictions, filter_of_files, model_predictions
from visp_trl.reports.rating_sheets import KEY, SHEET, write_sheet
from visp_trl.reports.report import REPORT_JSON, REPORT_PAGE, Report
from visp_trl.reports.scored_rows import LEFT_OUT, PREDICTIONS, ScoredRows
from visp_trl.reports.screening import without_toxic_posts
from visp_trl.reports.writing import write_report
from visp_trl.runtime import default_device
from visp_trl.settings.reward_options import JUDGE, refuse_unknown_rewards
from visp_trl.settings.schema import ReportSettings, RunSettings


@dataclass(frozen=True)
class EvaluationData:
    """The table to evaluate on, and which of its rows.

    Attributes:
        source: A table, or a folder of photos.
        split: "train", "validation", "test" or "all". None is test; or all, for files on a table with no split.
        seed: Seeds every draw, and the split unless a model knows its own. None is the model's, else 42.
        columns: The table's names for our columns.
        skip_bad_rows: Leave out the rows that cannot be used, where they would be an error.
        optional_target: Keep the rows whose target is blank.
    """

    source: str
    split: str | None = None
    seed: int | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    skip_bad_rows: bool = False
    optional_target: bool = False

    def read(self, outputs: Sequence[Path], files: Sequence[Path] = (), model: SavedModel | None = None) -> list[Row]:
        """Read the rows, and refuse `outputs` that would replace the table, its images or the prediction `files`."""
        sources: list[str | Path] = [self.source, *files]
        check_outputs(outputs, inputs=[file for source in sources for file in table_files(source)])
        rows = read_examples(
            self.source,
            fields=model.processor.prompt_columns if model else (),
            optional_target=self.optional_target or bool(model and not model.processor.needs_target),
            columns=self.columns,
            skip_bad_rows=self.skip_bad_rows,
        )
        check_outputs(outputs, inputs=[row["image"] for row in rows])
        return rows

    def with_predictions(self, rows: list[Row], files: Sequence[Path]) -> tuple[ScoredRows, dict[str, list[str]]]:
        """Select the rows to score, and read each file's completions for them."""
        split = self.split or ("test" if "split" in rows[0] else "all")
        return ScoredRows.of(self.source, rows, split, _first_seed(self.seed), load_task()).with_predictions(files)


def evaluate_model(
    model: SavedModel,
    data: EvaluationData,
    settings: ReportSettings,
    folder: Path,
    *,
    detector: str | None = None,
    score_learnt: bool = False,
    overwrite: bool = False,
) -> Report:
    """Generate with a saved model, and write its predictions and its report.

    Args:
        model: The model. Its ranker gets those of `settings.reward_options` that are not the judge's.
        data: The rows to evaluate on.
        settings: The metrics and the judge.
        folder: Where the results go.
        detector: A folder or Hub id, for the DIP score. By default the model's own.
        score_learnt: Also score the rows that the model or its rewards were trained on.
        overwrite: Replace a report that is in the folder.

    Returns:
        The report, as `report.json` holds it.
    """
    outputs = [folder / name for name in (REPORT_JSON, REPORT_PAGE, PREDICTIONS, LEFT_OUT)]
    rows = data.read(outputs, model=model)
    job = _report_folder(folder, outputs, overwrite)
    given_detector = load_detector(detector, model.device, model.precision) if detector else None
    ranker_options = {
        name: options for name, options in settings.reward_options.items() if not (name == JUDGE and settings.judge)
    }
    generator = replace(model, reward_options=ranker_options).load()
    # A report measures all that the model generates, or its toxicity figure would hide what it is there to show.
    toxicity_filter, generator.toxicity_filter = generator.toxicity_filter, None
    generator.cache_images()

    provenance = policy_provenance(model.name) | rewards_provenance([generator.ranker])
    check_judge(settings.judge, [generator.ranker], provenance.reward_models, settings.reward_options, rows[:2])
    split_seed, seed = _first_seed(provenance.seed, data.seed), _first_seed(data.seed, provenance.seed)
    split, task = data.split or "test", generator.processor.task
    scored = ScoredRows.of(data.source, rows, split, split_seed, task, provenance.trained)
    if not score_learnt:
        scored = scored.without(provenance)
    scored = scored.drawn(settings.report_posts, seed)

    predictions = model_predictions(generator, scored.rows, seed, **model.decoding)
    predictions.provenance, predictions.toxicity_filter = provenance, toxicity_filter
    predictions.detector = given_detector or predictions.detector
    log = Path(model.name).absolute().parent / "metrics.jsonl"
    return _write(job, predictions, scored, settings, seed, model.device, model.precision, log)


def evaluate_files(
    files: Sequence[Path],
    data: EvaluationData,
    settings: ReportSettings,
    folder: Path,
    device: torch.device,
    precision: str,
    *,
    detector: str | None = None,
    show_toxic: bool = False,
    overwrite: bool = False,
) -> Report:
    """Write a report that compares files of predictions.

    Args:
        files: Tables of `id` and `prediction`, one for each system.
        data: The rows that they are for.
        settings: The metrics and the judge.
        folder: Where the report goes.
        device: Where the metrics' models run.
        precision: Their mixed precision.
        detector: A folder or Hub id, for the DIP score.
        show_toxic: Quote toxic texts even beside a file from a model that filters them out.
        overwrite: Replace a report that is in the folder.

    Returns:
        The report, as `report.json` holds it.
    """
    refuse_unknown_rewards(settings.reward_options, [JUDGE] if settings.judge else [])
    outputs = [folder / REPORT_JSON, folder / REPORT_PAGE]
    rows = data.read(outputs, files)
    job = _report_folder(folder, outputs, overwrite)
    given_detector = load_detector(detector, device, precision) if detector else None
    scored, systems = data.with_predictions(rows, files)
    predictions = file_predictions(systems)
    predictions.provenance, predictions.detector = Provenance(scored.table_training), given_detector
    if not show_toxic:
        predictions.toxicity_filter = filter_of_files(files, settings.toxicity_model, device, precision)
    return _write(job, predictions, scored, settings, _first_seed(data.seed), device, precision)


def _report_folder(folder: Path, outputs: Sequence[Path], overwrite: bool) -> JobFolder:
    job = JobFolder(folder, "report")
    if not overwrite and (taken := job.existing_files(path.name for path in outputs)):
        raise UserError(f"{taken[0]} exists. Choose another --output_dir, or pass --overwrite.")
    return job


def _write(
    job: JobFolder,
    predictions: Predictions,
    scored: ScoredRows,
    settings: ReportSettings,
    seed: int,
    device: torch.device,
    precision: str,
    log: Path | None = None,
) -> Report:
    predictions.left_out, predictions.undrawn = scored.left_out, scored.undrawn
    options: dict[str, Any] = {"seed": seed, "device": device, "precision": precision, "metrics_file": log}
    with job.locked():
        return write_report(predictions, scored.splits, scored.split, settings, job.path, **options)


def make_rating_sheet(
    files: Sequence[Path], data: EvaluationData, folder: Path, count: int, toxicity_model: str | None
) -> str:
    """Write a blinded sheet on which people rate the files' completions and the references, and its key.

    Args:
        files: Tables of `id` and `prediction`, one for each system.
        data: The rows that they are for.
        folder: Where the sheet and the key go.
        count: How many rows to draw.
        toxicity_model: Filters the rows if a file is from a model that has a filter. None keeps them all.

    Returns:
        A summary to print.
    """
    scored, systems = data.with_predictions(data.read([folder / SHEET, folder / KEY], files), files)
    rows, lines = scored.rows, []
    if all(row.get("text") for row in rows):
        systems |= {"references": [row["text"] for row in rows]}
    if toxicity_model is not None and (
        toxicity_filter := filter_of_files(files, toxicity_model, default_device(), "no")
    ):
        rows, systems = without_toxic_posts(toxicity_filter, rows, systems)
        note = f"Withheld as toxic: {len(scored.rows) - len(rows)} of {len(scored.rows)} posts, for every system."
        if not rows:
            raise UserError(f"{note} To have them rated, pass --show_toxic.")
        lines.append(note)
    items = write_sheet(systems, rows, count, _first_seed(data.seed), folder)
    if scored.left_out.posts:
        lines.append(f"{scored.left_out.posts} posts are left out, since one of the models has learnt them.")
    lines.append(f"Give each rater a copy of {folder / SHEET} ({items} comments), and keep {KEY} from them.")
    return "\n".join(lines)


def rows_of_split(rows: list[Row], data: str, split: str, model: SavedModel, seed: int | None) -> list[Row]:
    """Select one split of the table `data`. With no `split` column, it is split as it was for the model's training."""
    if "split" in rows[0]:
        if chosen := [row for row in rows if row["split"] == split]:
            return chosen
        raise UserError(f"{data} has no row whose `split` is {split}.")
    provenance = policy_provenance(model.name)
    usable = [row for row in rows if row.get("text")] or rows  # training takes no row without a reference completion
    seed = _first_seed(provenance.seed, seed)
    scored = ScoredRows.of(data, usable, split, seed, model.processor.task, provenance.trained)
    ids = {row["id"] for row in scored.rows}
    return [row for row in rows if row["id"] in ids]


def _first_seed(*seeds: int | None) -> int:
    return next((seed for seed in seeds if seed is not None), RunSettings().seed)
