"""The commands that take a table and a saved model or prediction files: `visp evaluate` and `visp rating-sheet`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from visp_trl.data.examples import read_examples
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row, images_of
from visp_trl.data.tables.sources import table_files
from visp_trl.data.task import load_task
from visp_trl.errors import UserError
from visp_trl.evaluation.provenance import policy_provenance, rewards_provenance
from visp_trl.evaluation.scorers import load_detector
from visp_trl.generation.completions import with_own_prompt
from visp_trl.generation.saved_model import SavedModel
from visp_trl.jobs.folder import JobFolder
from visp_trl.jobs.outputs import check_outputs
from visp_trl.reports.independence import check_judge
from visp_trl.reports.prediction_files import filter_of_files, read_systems
from visp_trl.reports.predictions import Predictions, model_predictions
from visp_trl.reports.rating_sheets import KEY, SHEET, write_sheet
from visp_trl.reports.report import Report
from visp_trl.reports.scored_rows import ScoredRows
from visp_trl.reports.screening import without_toxic_rows
from visp_trl.reports.writing import MODEL_REPORT_FILES, REPORT_FILES, write_report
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
        fetch_images: Fetch the images that the table gives as URLs.
    """

    source: str
    split: str | None = None
    seed: int | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    skip_bad_rows: bool = False
    optional_target: bool = False
    fetch_images: bool = False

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
            fetch_images=self.fetch_images,
            any_images=not model or model.processor.reads_descriptions,
        )
        check_outputs(outputs, inputs=[path for row in rows for path in images_of(row)])
        return [with_own_prompt(row, model.processor) for row in rows] if model else rows

    def with_predictions(self, rows: list[Row], files: Sequence[Path]) -> tuple[ScoredRows, dict[str, list[str]]]:
        """Select the rows to score, and read each file's completions for them."""
        split = self.split or ("test" if "split" in rows[0] else "all")
        return read_systems(files, ScoredRows.of(self.source, rows, split, _first_seed(self.seed), load_task()))


@dataclass(frozen=True)
class Evaluation:
    """One `visp evaluate`, of a saved model or of files of predictions.

    Attributes:
        data: The rows to evaluate on.
        settings: The metrics and the judge.
        folder: Where the results go.
        detector: A folder or Hub id, for the DIP score. By default a model's own.
        overwrite: Replace a report that is in the folder.
    """

    data: EvaluationData
    settings: ReportSettings
    folder: Path
    detector: str | None = None
    overwrite: bool = False

    def of_model(self, model: SavedModel, score_learnt: bool = False) -> Report:
        """Generate with a saved model, and write its predictions and its report.

        Args:
            model: The model. Its ranker gets those of `settings.reward_options` that are not the judge's.
            score_learnt: Also score the rows that the model or its rewards were trained on.

        Returns:
            The report, as `report.json` holds it.
        """
        data, judge, options = self.data, self.settings.judge, self.settings.reward_options
        rows = data.read([self.folder / name for name in MODEL_REPORT_FILES], model=model)
        job = self._free_folder(MODEL_REPORT_FILES)
        detector = load_detector(self.detector, model.device, model.precision) if self.detector else None
        ranker_options = {name: options[name] for name in options if not (name == JUDGE and judge)}
        generator = replace(model, reward_options=ranker_options).load()
        # A report measures all that the model generates, or its toxicity figure would hide what it is there to show.
        toxicity_filter, generator.toxicity_filter = generator.toxicity_filter, None
        generator.cache_images()

        provenance = policy_provenance(model.name) | rewards_provenance([generator.ranker])
        check_judge(judge, [generator.ranker], provenance.reward_models, options, rows[:2])
        split_seed, seed = _first_seed(provenance.seed, data.seed), _first_seed(data.seed, provenance.seed)
        split, task = data.split or "test", generator.processor.task
        scored = ScoredRows.of(data.source, rows, split, split_seed, task, provenance.trained)
        if not score_learnt:
            scored = scored.without(provenance)
        if not scored.rows:
            raise UserError(
                f"The model or its reward has learnt all {scored.left_out.posts} of these examples "
                f"({scored.left_out.reasons}), by their text or their image. Give --data with other examples, or pass "
                "--score_learnt for inflated scores."
            )

        scored = scored.drawn(self.settings.report_posts, seed)
        predictions = model_predictions(generator, scored, seed, **model.decoding)
        predictions.provenance, predictions.toxicity_filter = provenance, toxicity_filter
        predictions.detector = detector or predictions.detector
        predictions.training_log = Path(model.name).absolute().parent / "metrics.jsonl"
        with job.locked():
            return write_report(predictions, self.settings, self.folder, seed, model.device, model.precision)

    def of_files(self, files: Sequence[Path], device: torch.device, precision: str, show_toxic: bool = False) -> Report:
        """Write a report that compares files of predictions.

        Args:
            files: Tables of `id` and `prediction`, one for each system.
            device: Where the metrics' models run.
            precision: Their mixed precision.
            show_toxic: Quote toxic texts even beside a file from a model that filters them out.

        Returns:
            The report, as `report.json` holds it.
        """
        refuse_unknown_rewards(self.settings.reward_options, [JUDGE] if self.settings.judge else [])
        rows = self.data.read([self.folder / name for name in REPORT_FILES], files)
        job = self._free_folder(REPORT_FILES)
        detector = load_detector(self.detector, device, precision) if self.detector else None
        scored, systems = self.data.with_predictions(rows, files)
        predictions = Predictions(scored, systems, detector=detector, provenance=Provenance(scored.table_training))
        if not show_toxic:
            predictions.toxicity_filter = filter_of_files(files, self.settings.toxicity_model, device, precision)
        with job.locked():
            return write_report(predictions, self.settings, self.folder, _first_seed(self.data.seed), device, precision)

    def _free_folder(self, outputs: Sequence[str]) -> JobFolder:
        job = JobFolder(self.folder, "report")
        if not self.overwrite and (taken := job.existing_files(outputs)):
            raise UserError(f"{taken[0]} exists. Choose another --output_dir, or pass --overwrite.")
        return job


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
    toxicity_filter = None if toxicity_model is None else filter_of_files(files, toxicity_model, default_device(), "no")
    if toxicity_filter:
        rows, systems = without_toxic_rows(toxicity_filter, rows, systems)
        note = f"Withheld as toxic: {len(scored.rows) - len(rows)} of {len(scored.rows)} examples, for every system."
        if not rows:
            raise UserError(f"{note} To have them rated, pass --show_toxic.")
        lines.append(note)
    items = write_sheet(systems, rows, count, _first_seed(data.seed), folder)
    if scored.left_out.posts:
        lines.append(f"{scored.left_out.posts} examples are left out, since one of the models has learnt them.")
    lines.append(f"Give each rater a copy of {folder / SHEET} ({items} completions), and keep {KEY} from them.")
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
