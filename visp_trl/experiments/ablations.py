"""Run an ablation: train the cases that are asked for, take up those of earlier calls, and compare them all."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from visp_trl import launch
from visp_trl.errors import UserError
from visp_trl.experiments.comparison import AblationReport, Case, Key, by_key, by_part, compare_cases
from visp_trl.experiments.study import Study, check_study_outputs, study_folder
from visp_trl.jobs.folder import JobFolder
from visp_trl.migrations.formats import recorded_or_current
from visp_trl.pipeline.idle_settings import check_for_runs
from visp_trl.pipeline.run_folder import is_finished
from visp_trl.settings.ablations import Cases, Changes
from visp_trl.settings.schema import Settings
from visp_trl.storage import DamagedFile

logger = logging.getLogger(__name__)

Entries = dict[Key, dict[str, Any]]
"""What `ablations.json` holds of each case, with its `changes`."""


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
    check_study_outputs(settings.folder, config_files)
    if settings.sft_model or settings.push_to_hub:
        raise UserError("Ablations train their own SFT stage, and upload nothing. Drop the flag that says otherwise.")
    machine, job, asked = launch.start(settings), study_folder(settings.folder), by_key(cases)
    with job.locked() if launch.state().is_main_process else nullcontext():
        saved = _saved_results(job)
        study = Study(settings, list(asked.values()), machine)
        report = _run(study, asked, saved, list(dict.fromkeys(seeds or [settings.seed])))
        if report:
            job.write_record(**report.model_dump(exclude_unset=True))
    return report


def _run(study: Study, asked: Mapping[Key, Changes], saved: Entries, seeds: Sequence[int]) -> AblationReport | None:
    models = {key: {seed: study.train(changes, seed) for seed in seeds} for key, changes in asked.items()}
    if not launch.state().is_main_process:
        return None

    compared, not_compared = {}, {}
    for key in _in_order(asked, saved):
        if key in asked:
            is_same = key in saved and saved[key]["changes"] == asked[key] and _is_current(study, saved[key])
            compared[key] = _case(study, asked[key], (_kept_models(study, saved[key]) if is_same else {}) | models[key])
            continue
        try:
            compared[key] = _kept_case(study, saved[key])
        except UserError as error:
            logger.warning("%s:%s keeps its earlier figures, under `not_compared`. %s", *key, error)
            not_compared[key] = saved[key]
    report = compare_cases(study, compared)
    report.not_compared = by_part(not_compared)
    return report


def _case(study: Study, changes: Changes, models: dict[int, Path]) -> Case:
    return Case(changes, models, {seed: study.completions(model, changes, seed) for seed, model in models.items()})


def _kept_case(study: Study, entry: Mapping[str, Any]) -> Case:
    """Take up a case of an earlier call, to be ranked and scored with the others. It is never trained again."""
    if not _is_current(study, entry):
        raise UserError("It was trained with other settings, data or rewards.")
    if not (models := _kept_models(study, entry)):
        raise UserError("Its policy is gone.")
    return _case(study, entry["changes"], models)


def _is_current(study: Study, entry: Mapping[str, Any]) -> bool:
    now = {"trained_with": study.trained_with(entry["changes"])}
    return recorded_or_current(entry, now) == now


def _kept_models(study: Study, entry: Mapping[str, Any]) -> dict[int, Path]:
    models = {int(seed): study.policy_folder(entry["changes"], int(seed)) for seed in entry["seeds"]}
    return {seed: model for seed, model in models.items() if is_finished(model)}


def _saved_results(job: JobFolder) -> Entries:
    """Read each saved case's entry, with its `changes`."""
    try:
        report = job.read_record()
    except DamagedFile:
        logger.warning(
            "%s is damaged. Name its other cases again to have them back: they stay trained.", job.record_file
        )
        return {}
    compared = {
        key: entry | {"changes": report["cases"][key[0]][key[1]]}
        for key, entry in by_key(report.get("parts", {})).items()
    }
    return compared | by_key(report.get("not_compared", {}))


def _in_order(asked: Mapping[Key, Any], saved: Mapping[Key, Any]) -> list[Key]:
    """Order the cases. A part keeps its first case, the base of its comparisons, unless all are asked for again."""
    partly_asked = {part for part, _ in saved.keys() - asked.keys()}
    keys = dict.fromkeys([*(key for key in saved if key[0] in partly_asked), *asked])
    parts = list(dict.fromkeys(part for part, _ in [*saved, *asked]))
    return sorted(keys, key=lambda key: parts.index(key[0]))
