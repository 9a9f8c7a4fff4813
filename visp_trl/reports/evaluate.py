"""The commands that take a table and a model or prediction files: `visp evaluate` and `visp rating-sheet`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch

from visp_trl.data.examples import read_examples
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.prompt_templates import template_fields
from visp_trl.data.rows import Row, having, images_of
from visp_trl.data.tables.sources import table_files
from visp_trl.data.task import DEFAULT_TASK, Task, choose_task, load_task
from visp_trl.errors import UserError
from visp_trl.evaluation.provenance import policy_provenance, rewards_provenance
from visp_trl.evaluation.question import Question
from visp_trl.evaluation.reward_metrics import RewardMetrics
from visp_trl.evaluation.scorers import load_detector
from visp_trl.generation.completions import with_own_prompt
from visp_trl.generation.saved_model import SavedModel
from visp_trl.jobs.folder import JobFolder
from visp_trl.jobs.outputs import check_outputs
from visp_trl.models.pretrained import local_folder
from visp_trl.policies.loading import is_stock, load_processor
from visp_trl.reports.independence import check_judge
from visp_trl.reports.prediction_files import filter_of_files, read_systems
from visp_trl.reports.predictions import Predictions, model_predictions
from visp_trl.reports.rating_sheets import KEY, SHEET, write_sheet
from visp_trl.reports.report import Report
from visp_trl.reports.scored_rows import ScoredRows, report_columns
from visp_trl.reports.screening import without_toxic_rows
from visp_trl.reports.writing import MODEL_REPORT_FILES, REPORT_FILES, write_report
from visp_trl.runtime import default_device
from visp_trl.scoring.inference import try_on
from visp_trl.scoring.loading import load_specs
from visp_trl.scoring.ranker import saved_trained_models
from visp_trl.scoring.specs import option_names, parse_specs
from visp_trl.settings.reward_options import refuse_unknown_rewards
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
        completion_template: Makes each row's reference completion from its columns.
        fetch_images: Fetch the images that the table gives as URLs.
    """

    source: str
    split: str | None = None
    seed: int | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    skip_bad_rows: bool = False
    optional_target: bool = False
    completion_template: str | None = None
    fetch_images: bool = False

    def read(
        self, outputs: Sequence[Path], files: Sequence[Path] = (), fields: Sequence[str] = (), any_images: bool = False
    ) -> list[Row]:
        """Read the rows, and refuse `outputs` that would replace the table, its images or the prediction `files`.

        `fields` and `any_images` are those of `read_examples`.
        """
        sources: list[str | Path] = [self.source, *files]
        check_outputs(outputs, inputs=[file for source in sources for file in table_files(source)])
        rows = read_examples(
            self.source,
            fields=fields,
            optional_target=self.optional_target,
            columns=self.columns,
            skip_bad_rows=self.skip_bad_rows,
            fetch_images=self.fetch_images,
            any_images=any_images,
            completion_template=self.completion_template,
        )
        check_outputs(outputs, inputs=[path for row in rows for path in images_of(row)])
        return rows

    def with_predictions(
        self, rows: list[Row], files: Sequence[Path], task: Task
    ) -> tuple[ScoredRows, dict[str, list[str]]]:
        """Select the rows to score, and read each file's completions for them."""
        split = self.split or ("test" if "split" in rows[0] else "all")
        return read_systems(files, ScoredRows.of(self.source, rows, split, _first_seed(self.seed), task))


@dataclass(frozen=True)
class Evaluation:
    """One `visp evaluate`, of a model or of files of predictions.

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
        """Generate with a saved or a stock model, and write its predictions and its report.

        Args:
            model: The model. The report opens with its `reward` if one of them checks an answer, or the model is a
                stock one. Those that check none rank its completions.
            score_learnt: Also score the rows that the model or its rewards were trained on.

        Returns:
            The report, as `report.json` holds it.
        """
        data, judge, options = self.data, self.settings.judge, self.settings.reward_options
        # With no rewards, since it takes the model's processor to tell which of them can rank.
        unranked, rows = self._read_for(replace(model, reward=[], reward_options={}))
        job = self._free_folder(MODEL_REPORT_FILES)
        detector = load_detector(self.detector, model.device, model.precision) if self.detector else None
        ranked, rewards = self._with_rewards(unranked, model.reward, rows)
        generator = (unranked if ranked == unranked else ranked).load()
        # A report measures all that the model generates, or its toxicity figure would hide what it is there to show.
        toxicity_filter, generator.toxicity_filter = generator.toxicity_filter, None
        generator.cache_images()

        sums, is_ours = [generator.ranker, rewards.rewards if rewards else None], not is_stock(model.name)
        provenance = (policy_provenance(model.name) if is_ours else Provenance()) | rewards_provenance(sums)
        check_judge(judge, sums, provenance.reward_models, options, rows[:2])
        split_seed, seed = _first_seed(provenance.seed, data.seed), _first_seed(data.seed, provenance.seed)
        split, task = data.split or "test", generator.processor.task
        scored = ScoredRows.of(data.source, rows, split, split_seed, task, provenance.trained if is_ours else None)
        if not score_learnt:
            scored = _without_learnt(scored, provenance)

        scored = scored.drawn(self.settings.report_posts, seed)
        report_columns(self.settings.report_by, scored.rows)
        if rewards:
            try_on(rewards.rewards, generator.processor, scored.rows)
        predictions = model_predictions(generator, scored, seed, rewards=rewards, **model.decoding)
        predictions.provenance, predictions.toxicity_filter = provenance, toxicity_filter
        predictions.detector = detector or predictions.detector
        predictions.training_log = Path(model.name).absolute().parent / "metrics.jsonl" if is_ours else None
        with job.locked():
            return write_report(predictions, self.settings, self.folder, seed, model.device, model.precision)

    def _read_for(self, model: SavedModel) -> tuple[SavedModel, list[Row]]:
        """The rows for a model, and the model with the prompt that it is to get for them."""
        outputs = [self.folder / name for name in MODEL_REPORT_FILES]
        check_outputs(outputs, inputs=())  # before the model is fetched
        if not is_stock(model.name):
            processor = load_processor(local_folder(model.name))
            data = replace(self.data, optional_target=self.data.optional_target or not processor.needs_target)
            rows = data.read(outputs, fields=processor.prompt_columns, any_images=processor.reads_descriptions)
            return model, [with_own_prompt(row, processor) for row in rows]
        question = Question(model.prompting.get("task"), model.prompting.get("prompt_template"))
        rows = self.data.read(outputs, fields=question.fields, any_images=True)
        if not (question := question.fitted_to(rows)).is_known_for(rows):
            raise UserError(
                f"{model.name} has no prompt of its own, and the table has none. Give one with --prompt_template, "
                f"or pass --task {DEFAULT_TASK}."
            )
        return replace(model, prompting={**model.prompting, **asdict(question)}), rows

    def _with_rewards(
        self, model: SavedModel, texts: Sequence[str], rows: Sequence[Row]
    ) -> tuple[SavedModel, RewardMetrics | None]:
        """Give a model those of the SPECs that rank its completions, and load those that its report opens with."""
        options, rewards = self.settings.reward_options, None
        ranking = specs = parse_specs(texts, options)
        if specs:
            loaded = load_specs(specs, model.device, model.precision, saved_trained_models(local_folder(model.name)))
            rewards = RewardMetrics.of_model(loaded, model.processor, rows, always=is_stock(model.name))
        if rewards:
            can_rank = model.decoding.get("decoding", model.processor.decoding.method) != "greedy"
            checked = zip(specs, rewards.columns.values(), strict=True)
            ranking = [spec for spec, columns in checked if can_rank and not columns]
        used = set(option_names(specs, judge=self.settings.judge)).difference(option_names(ranking))
        left = {name: options[name] for name in options if name not in used}
        return replace(model, reward=[spec.text for spec in ranking], reward_options=left), rewards

    def of_files(
        self,
        files: Sequence[Path],
        device: torch.device,
        precision: str,
        *,
        reward: Sequence[str] = (),
        question: Question | None = None,
        show_toxic: bool = False,
        score_learnt: bool = False,
    ) -> Report:
        """Write a report that compares files of predictions.

        Args:
            files: Tables of `id` and `prediction`, one for each system.
            device: Where the metrics' models run.
            precision: Their mixed precision.
            reward: The SPECs of the rewards to compare them by, with which the report then opens.
            question: What their models were asked.
            show_toxic: Quote toxic texts even beside a file from a model that filters them out.
            score_learnt: Also score the rows that a reward was trained on.

        Returns:
            The report, as `report.json` holds it.
        """
        settings, question = self.settings, question or Question()
        specs = parse_specs(reward, settings.reward_options)
        refuse_unknown_rewards(settings.reward_options, option_names(specs, judge=settings.judge))
        rows = self.data.read([self.folder / name for name in REPORT_FILES], files, question.fields, any_images=True)
        job, question = self._free_folder(REPORT_FILES), question.fitted_to(rows)
        detector = load_detector(self.detector, device, precision) if self.detector else None
        task = choose_task(question.task, question.template)
        scored, systems = self.data.with_predictions(rows, files, task)
        report_columns(settings.report_by, scored.rows)
        predictions = Predictions(
            scored, systems, detector=detector, model_task=task, is_task_named=bool(question.task)
        )
        predictions.provenance = Provenance(scored.table_training)
        if question.template is not None:
            predictions.metadata.prompt_template = question.template
        if specs:
            rewards = load_specs(specs, device, precision, {})
            shown = ["target"] if question.template is None else template_fields(question.template)
            predictions.rewards = RewardMetrics.of_files(rewards, scored.rows, question.reward_prompt, shown)
            if not score_learnt:
                predictions = predictions.within(_without_learnt(scored, rewards.provenance()))
        if not show_toxic:
            predictions.toxicity_filter = filter_of_files(files, settings.toxicity_model, device, precision)
        with job.locked():
            return write_report(predictions, settings, self.folder, _first_seed(self.data.seed), device, precision)

    def _free_folder(self, outputs: Sequence[str]) -> JobFolder:
        job = JobFolder(self.folder, "report")
        if not self.overwrite and (taken := job.existing_files(outputs)):
            raise UserError(f"{taken[0]} exists. Choose another --output_dir, or pass --overwrite.")
        return job


def _without_learnt(scored: ScoredRows, provenance: Provenance) -> ScoredRows:
    kept = scored.without(provenance)
    if not kept.rows:
        raise UserError(
            f"The model or its reward has learnt all {kept.left_out.posts} of these examples "
            f"({kept.left_out.reasons}), by their text or their image. Give --data with other examples, or pass "
            "--score_learnt for inflated scores."
        )
    return kept


def make_rating_sheet(
    files: Sequence[Path],
    data: EvaluationData,
    folder: Path,
    count: int,
    toxicity_model: str | None,
    task_name: str | None = None,
) -> str:
    """Write a blinded sheet on which people rate the files' completions and the references, and its key.

    Args:
        files: Tables of `id` and `prediction`, one for each system.
        data: The rows that they are for.
        folder: Where the sheet and the key go.
        count: How many rows to draw.
        toxicity_model: Filters the rows if a file is from a model that has a filter. None keeps them all.
        task_name: The task whose marks and baselines the sheet has. None is the default one.

    Returns:
        A summary to print.
    """
    task = load_task(task_name) if task_name else load_task()
    scored, systems = data.with_predictions(
        data.read([folder / SHEET, folder / KEY], files, any_images=True), files, task
    )
    if not having(scored.rows, "image").all():
        raise UserError("A rating sheet shows one image beside each completion. Give it rows that have just one.")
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
    items = write_sheet(systems, rows, count, _first_seed(data.seed), folder, task)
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
