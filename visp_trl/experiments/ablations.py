"""Run an ablation: train its cases, generate their completions, and compare them."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from visp_trl import launch
from visp_trl.data.leaks.left_out import drawn, without_learnt
from visp_trl.errors import UserError
from visp_trl.evaluation.baselines import trivial_baselines
from visp_trl.evaluation.provenance import policy_provenance, rewards_provenance
from visp_trl.evaluation.scorers import NEED_A_REFERENCE, Scorers, detector_in
from visp_trl.experiments.comparison import AblationReport, CaseScorer
from visp_trl.experiments.kept_cases import Key, by_key, by_part, in_order, saved_results
from visp_trl.experiments.study import Study, check_study_outputs, study_folder
from visp_trl.hub.cards import public_settings
from visp_trl.jobs.folder import JobFolder
from visp_trl.pipeline.idle_settings import check_for_runs
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.pipeline.run_folder import RESULT, is_finished
from visp_trl.reports.independence import dependent_metrics
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.ablations import Cases, Changes
from visp_trl.settings.schema import Settings
from visp_trl.storage import read_json

logger = logging.getLogger(__name__)


class _Case(NamedTuple):
    changes: Changes
    models: dict[int, Path]
    """By seed."""
    completions: dict[int, list[str]]


def run_ablations(
    settings: Settings, cases: Cases, seeds: Sequence[int] | None = None, config_files: Sequence[str | Path | None] = ()
) -> AblationReport | None:
    """Train and compare the cases. A second call goes on where the first stopped, and keeps the first's cases.

    Args:
        settings: What the cases have in common.
        cases: By part and name, each case's changes to the settings.
        seeds: Each case is trained with each. By default `settings.seed`.
        config_files: The files that the settings and cases were read from, which no output may replace.

    Returns:
        What `ablations.json` holds, in the main process.
    """
    settings = check_for_runs(settings, list(by_key(cases).values()))
    check_study_outputs(Path(str(settings.output_dir)), config_files)
    if settings.sft_model or settings.push_to_hub:
        raise UserError("Ablations train their own SFT stage, and upload nothing. Drop the flag that says otherwise.")
    machine, job = launch.start(settings), study_folder(Path(str(settings.output_dir)))
    with job.locked() if launch.state().is_main_process else nullcontext():
        return _run(job, settings, machine, by_key(cases), list(dict.fromkeys(seeds or [settings.seed])))


def _run(
    job: JobFolder, settings: Settings, machine: Settings, asked: Mapping[Key, Changes], seeds: Sequence[int]
) -> AblationReport | None:
    saved = saved_results(job)
    study = Study(settings, list(asked.values()), machine.mixed_precision)
    models = {key: {seed: study.train(changes, seed) for seed in seeds} for key, changes in asked.items()}
    if not launch.state().is_main_process:
        return None

    compared, not_compared = {}, {}
    for key in in_order(asked, saved):
        if key in asked:
            is_same = key in saved and saved[key]["changes"] == asked[key] and _is_current(study, saved[key])
            compared[key] = _case(study, asked[key], (_kept_models(study, saved[key]) if is_same else {}) | models[key])
            continue
        try:
            compared[key] = _kept_case(study, saved[key])
        except UserError as error:
            logger.warning("%s:%s keeps its earlier figures, under `not_compared`. %s", *key, error)
            not_compared[key] = saved[key]
    report = _compare(study, compared, machine)
    report.not_compared = by_part(not_compared)
    job.write_record(**report.model_dump(exclude_unset=True))
    return report


def _case(study: Study, changes: Changes, models: dict[int, Path]) -> _Case:
    return _Case(changes, models, {seed: study.completions(model, changes, seed) for seed, model in models.items()})


def _kept_case(study: Study, entry: Mapping[str, Any]) -> _Case:
    """Take up a case of an earlier call, to be ranked and scored with the others. It is never trained again."""
    if not _is_current(study, entry):
        raise UserError("It was trained with other settings, data or rewards.")
    if not (models := _kept_models(study, entry)):
        raise UserError("Its policy is gone.")
    return _case(study, entry["changes"], models)


def _is_current(study: Study, entry: Mapping[str, Any]) -> bool:
    return entry.get("trained_with") in (None, study.trained_with(entry["changes"]))  # format 1 does not say


def _kept_models(study: Study, entry: Mapping[str, Any]) -> dict[int, Path]:
    models = {int(seed): study.policy_folder(entry["changes"], int(seed)) for seed in entry["seeds"]}
    return {seed: model for seed, model in models.items() if is_finished(model)}


def _compare(study: Study, cases: Mapping[Key, _Case], settings: Settings) -> AblationReport:
    mix = WeightedSum(
        [
            reward
            for name in ("reward", "ranker")
            for reward in rewards_of_run(
                study.shared[name], study.folder, settings.mixed_precision, settings.reward_options
            ).rewards
        ]
    )
    provenance = rewards_provenance([mix])
    for model in {model for case in cases.values() for model in case.models.values()}:
        provenance |= policy_provenance(model)
    rows, left_out = without_learnt(study.scored_rows, provenance, settings.report_split)
    if not rows:
        raise UserError(f"No {settings.report_split} post is left to compare the cases on ({left_out.reasons}).")
    rows = drawn(rows, settings.report_posts, settings.seed)
    scored = {row["id"] for row in rows}

    def scored_only(texts: Sequence[str]) -> list[str]:
        return [text for row, text in zip(study.scored_rows, texts, strict=True) if row["id"] in scored]

    completions = {
        key: {seed: scored_only(texts) for seed, texts in case.completions.items()} for key, case in cases.items()
    }
    training, detector = list(study.splits["train"]), detector_in(mix)
    scorers = Scorers(rows, training, settings, detector, launch.state().device, settings.mixed_precision)
    ranked_by = provenance.reward_models | study.ranker_models
    scorer = CaseScorer(scorers, settings.seed)
    parts = {part: scorer.compare(part_cases) for part, part_cases in by_part(completions).items()}
    for (part, name), case in cases.items():
        parts[part][name].stages = {str(seed): read_json(model / RESULT) for seed, model in case.models.items()}
        parts[part][name].trained_with = study.trained_with(case.changes)
    references = scorer.values([row["text"] for row in rows])
    return AblationReport(
        split=settings.report_split,
        posts=len(rows),
        left_out=left_out,
        not_independent=dependent_metrics(settings, ranked_by, detector),
        seeds=list(dict.fromkeys(seed for case in cases.values() for seed in case.models)),
        parts=parts,
        floors={name: scorer.values(texts) for name, texts in trivial_baselines(rows, training, scorers.task).items()},
        references={metric: value for metric, value in references.items() if metric not in NEED_A_REFERENCE},
        implementations=scorers.implementations,
        missing=scorer.undefined | scorers.missing,
        cases=by_part({key: case.changes for key, case in cases.items()}),
        settings=public_settings(settings),
    )
