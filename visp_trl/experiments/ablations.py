"""Run a study: train the cases that are asked for, take up those of earlier calls, and compare them all."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from visp_trl import launch
from visp_trl.data.task import reported_task
from visp_trl.errors import UserError, did_you_mean
from visp_trl.evaluation.glossary import DETECTOR, glossary
from visp_trl.evaluation.provenance import policy_provenance, rewards_provenance
from visp_trl.evaluation.reward_metrics import REWARD_PREFIX
from visp_trl.evaluation.scorers import detector_in
from visp_trl.experiments.comparison import Comparison, Key, RunOutput, Yardstick, by_key, by_part, check_columns
from visp_trl.experiments.export import export_case
from visp_trl.experiments.page import comparison_folder, write_comparison
from visp_trl.experiments.plan import Plan, label
from visp_trl.experiments.recipe import Recipe
from visp_trl.experiments.study import SPLIT, Study, check_study_outputs
from visp_trl.hub.cards import public_settings
from visp_trl.jobs.folder import JobFolder, differences
from visp_trl.migrations.formats import recorded_or_current
from visp_trl.pipeline.idle_settings import check_for_runs
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.pipeline.run_folder import RESULT, is_finished
from visp_trl.pipeline.run_record import with_steps_as_begun
from visp_trl.policies.loading import load_processor
from visp_trl.reports.scored_rows import ScoredRows
from visp_trl.settings.ablations import CHANGE_INFERENCE, Cases, Changes
from visp_trl.settings.schema import Settings
from visp_trl.storage import DamagedFile, atomic, read_json

logger = logging.getLogger(__name__)


class _Case(NamedTuple):
    changes: Changes
    models: dict[int, Path]
    """Its policy's folder, by seed."""


class _Saved(NamedTuple):
    """What the study's last call left in `ablations.json`."""

    entries: dict[Key, dict[str, Any]]
    """Each case's, with its `changes`."""
    settings: dict[str, Any]


@dataclass
class Ablations:
    """One `visp ablations`. A second call goes on where the first stopped, and keeps the first's cases.

    Attributes:
        settings: What the cases have in common.
        cases: By part and name, each case's changes to the settings.
        seeds: Each case is trained with each. By default `settings.seed`.
        recipe: The file that trains each run. By default `visp train` does.
        config_files: The files that the settings and cases were read from, which no output may replace.
    """

    settings: Settings
    cases: Cases
    seeds: Sequence[int] = ()
    recipe: Path | None = None
    config_files: Sequence[str | Path | None] = ()

    def __post_init__(self) -> None:
        self.asked, self.job = by_key(self.cases), comparison_folder(self.settings.folder, "study")
        with_common_steps = (run for run in self.job.path.glob("seed-*/ppo*/") if "ppo_max_steps" not in run.name)
        settings = with_steps_as_begun(self.settings, with_common_steps)
        self.settings = settings = check_for_runs(settings, list(self.asked.values()))
        check_study_outputs(settings.folder, [*self.config_files, self.recipe])
        if settings.sft_model:
            raise UserError("A study trains its own SFT stage. Drop --sft_model.")
        if settings.push_to_hub:
            raise UserError("A study uploads nothing. Drop --push_to_hub, then --export a case and `visp push` it.")
        if settings.report_by:
            raise UserError("--report_by is for one model's report. --export a case, and give it to `visp evaluate`.")
        self.machine = launch.start(settings)

    def describe(self, columns: Sequence[str] = ()) -> str:
        """Check every case, and list the runs and the cases that share them. Nothing is trained or written."""
        return self._plan(columns, extracts_all=False).describe(self._seeds())

    def run(self, columns: Sequence[str] = ()) -> Comparison | None:
        """Train the cases, and write their tables with the metrics `columns`. Only the main process gets a result."""
        with self._locked() if launch.state().is_main_process else nullcontext():
            saved, study = _saved_results(self.job), Study(self._plan(columns), self.machine)
            # Seed by seed, so that a study which is cut short has every case.
            trained = {
                (key, seed): study.train(changes, seed) for seed in self._seeds() for key, changes in self.asked.items()
            }
            cases, not_compared = {}, {}
            for key in _in_order(self.asked, saved.entries):
                if key in self.asked:
                    models = {seed: trained[key, seed] for seed in self._seeds()}
                    cases[key] = _Case(self.asked[key], self._earlier_models(study, key, saved) | models)
                    continue
                try:
                    kept = _kept_case(study, saved.entries[key], saved)
                    if self.recipe:  # it finds its stages finished, and shows which rewards it gave them
                        study.train(kept.changes, next(iter(kept.models)), overwrite_output_dir=False)
                    cases[key] = kept
                except UserError as error:
                    logger.warning("%s:%s keeps its earlier figures, under `not_compared`. %s", *key, error)
                    not_compared[key] = saved.entries[key]
            if not launch.state().is_main_process:
                return None
            comparison, outputs = _compare(study, cases, columns)
            comparison.not_compared = by_part(not_compared)
            write_comparison(comparison, outputs, self.job)
        return comparison

    def export(self, name: str) -> Path:
        """Write the model of the case `PART:CASE`, trained with the first of the seeds, and return its folder."""
        if launch.state().num_processes > 1:
            raise UserError("--export needs one process. Launch it with --num_processes 1.")
        with self._locked():
            record, saved = self.job.read_record(), _saved_results(self.job)
            keys = {
                ":".join(key): key for key, entry in by_key(record.get("parts", {})).items() if "intervals" in entry
            }
            if name not in keys:
                advice = f"It has {', '.join(keys)}." if keys else "Run the command without --export first."
                raise UserError(
                    f"The table in {self.job.path} has no case `{name}`.{did_you_mean(name, keys)} {advice}"
                )
            now = public_settings(self.machine)
            deciding = {flag: now[flag] for flag in sorted({*CHANGE_INFERENCE, "reward"})}  # rewards rank by default
            if changed := differences(recorded_or_current(saved.settings, deciding), deciding, "--"):
                raise UserError(
                    f"The table was scored with other settings ({'; '.join(changed.values())}). Repeat its command "
                    "with --export, or run this one without --export first."
                )
            study = Study(self._plan(), self.machine)
            try:
                case = _kept_case(study, saved.entries[keys[name]], saved)
            except UserError as error:
                raise UserError(f"{name} cannot be exported. {error} Run the command without --export first.") from None
            if (seed := next(iter(self.seeds or case.models))) not in case.models:
                raise UserError(f"{name} has no model of seed {seed}. Give one of {list(case.models)} as --seeds.")
            folder = self.job.path / "models" / label("-".join(keys[name]), {"seed": seed})
            export_case(study, Comparison.model_validate(record), keys[name], seed, folder)
        return folder

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock the folder. A refused command, such as one with the wrong data, leaves the split as it was."""
        with self.job.locked():
            table = self.job.path / SPLIT
            before = table.read_bytes() if table.exists() else None
            try:
                yield
            except UserError:
                if before and table.read_bytes() != before:
                    with atomic(table) as scratch:
                        scratch.write_bytes(before)
                raise

    def _seeds(self) -> list[int]:
        return list(dict.fromkeys(self.seeds or [self.settings.seed]))

    def _plan(self, columns: Sequence[str] = (), extracts_all: bool = True) -> Plan:
        plan = Plan(self.settings, self.asked, Recipe(self.recipe) if self.recipe else None, extracts_all)
        # A recipe's rewards are known only once it has run.
        check_columns([name for name in columns if not name.startswith(REWARD_PREFIX)], glossary(plan.task))
        return plan

    def _earlier_models(self, study: Study, key: Key, saved: _Saved) -> dict[int, Path]:
        entry = saved.entries.get(key)
        if entry and entry["changes"] == self.asked[key] and _is_current(study, entry, saved):
            return _kept_models(study, entry)
        if entry and (dropped := [seed for seed in entry["seeds"] if int(seed) not in self._seeds()]):
            logger.warning("%s:%s has changed, so it loses the seeds %s until they are named.", *key, " ".join(dropped))
        return {}


def _compare(
    study: Study, cases: Mapping[Key, _Case], columns: Sequence[str]
) -> tuple[Comparison, dict[Key, dict[int, RunOutput]]]:
    """Score the cases on the rows that none of their policies and rewards has learnt."""
    settings, plan = study.machine, study.plan
    completions = {
        key: {seed: study.completions(model, case.changes, seed) for seed, model in case.models.items()}
        for key, case in cases.items()
    }
    rewards = study.all_rewards({key: case.changes for key, case in cases.items()})
    sums = [rewards, *(rewards_of_run(study.shared[name], settings) for name in ("reward", "ranker"))]
    provenance, models = rewards_provenance(sums), [model for case in cases.values() for model in case.models.values()]
    for model in set(models):
        provenance |= policy_provenance(model)
    scored = ScoredRows(study.scored_rows, study.split, study.splits.train).without(provenance)
    if not scored.rows:
        raise UserError(f"No {study.split} example is left to compare the cases on ({scored.left_out.reasons}).")
    scored = scored.drawn(settings.report_posts, settings.seed)
    outputs = {
        key: {
            seed: RunOutput(scored, texts, [plan.run_folder(run, seed) / "metrics.jsonl" for run in plan.runs(changes)])
            for seed, texts in completions[key].items()
        }
        for key, (changes, _) in cases.items()
    }
    detector = detector_in(*sums)
    task = reported_task(plan.task, [detector.kind] if detector else [], is_named=bool(settings.task))
    yardstick = Yardstick(
        settings,
        task,
        rewards,
        load_processor(models[0]),
        detector if DETECTOR in task.terms else None,
        provenance.reward_models | study.ranker_models,
        launch.state().device,
        settings.mixed_precision,
    )
    logger.info("Scoring %d case(s) on %d %s examples.", len(cases), len(scored.rows), study.split)
    comparison = yardstick.compare(outputs, scored.left_out, columns)
    for (part, name), case in cases.items():
        result = comparison.parts[part][name]
        result.stages = {str(seed): read_json(model / RESULT) for seed, model in case.models.items()}
        result.trained_with = study.trained_with(case.changes)
    comparison.cases = by_part({key: case.changes for key, case in cases.items()})
    comparison.settings = public_settings(settings)
    return comparison, outputs


def _kept_case(study: Study, entry: Mapping[str, Any], saved: _Saved) -> _Case:
    """Take up a case of an earlier call, to be ranked and scored with the others. It is never trained again."""
    if not _is_current(study, entry, saved):
        raise UserError("It was trained with other settings, data, rewards or code.")
    if not (models := _kept_models(study, entry)):
        raise UserError("Its policy is gone.")
    if launch.state().is_main_process:
        study.inference(next(iter(models.values())), entry["changes"])  # its ranker may be gone too
    return _Case(entry["changes"], models)


def _is_current(study: Study, entry: Mapping[str, Any], saved: _Saved) -> bool:
    now = {"trained_with": study.trained_with(entry["changes"], saved.settings)}
    return recorded_or_current(entry, now) == now


def _kept_models(study: Study, entry: Mapping[str, Any]) -> dict[int, Path]:
    """The entry's policies that are still there. Another case, with other settings, may have overwritten one."""
    models = {}
    for seed in entry["seeds"]:
        if is_finished(model := study.policy_folder(entry["changes"], int(seed))):
            now = {seed: read_json(model / RESULT)}
            if model.parent in study.trained or recorded_or_current(entry.get("stages", {}), now) == now:
                models[int(seed)] = model
    return models


def _saved_results(job: JobFolder) -> _Saved:
    try:
        report = job.read_record()
    except DamagedFile:
        logger.warning(
            "%s is damaged. Name its other cases again to have them back: they stay trained.", job.record_file
        )
        return _Saved({}, {})
    compared = {
        key: entry | {"changes": report["cases"][key[0]][key[1]]}
        for key, entry in by_key(report.get("parts", {})).items()
    }
    return _Saved(compared | by_key(report.get("not_compared", {})), report.get("settings", {}))


def _in_order(asked: Mapping[Key, Any], saved: Mapping[Key, Any]) -> list[Key]:
    """Order the cases. A part keeps its first case, the base of its comparisons, unless all are asked for again."""
    partly_asked = {part for part, _ in saved.keys() - asked.keys()}
    keys = dict.fromkeys([*(key for key in saved if key[0] in partly_asked), *asked])
    parts = list(dict.fromkeys(part for part, _ in [*saved, *asked]))
    return sorted(keys, key=lambda key: parts.index(key[0]))
