"""Score a run's exported model on its held-out rows, and write the report that ends the run."""

import logging
import time
from contextlib import suppress
from typing import Any

from visp_trl import launch
from visp_trl.evaluation.fingerprints import completions_key, made_with, report_settings
from visp_trl.evaluation.provenance import policy_provenance, rewards_provenance
from visp_trl.models.sharing_scope import sharing_weights
from visp_trl.pipeline.export import next_steps, write_card
from visp_trl.pipeline.policies import policy_before_rl, starting_policy
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.pipeline.run import Run
from visp_trl.pipeline.run_folder import COMPLETIONS, RESULT, STAGE_FOLDERS, is_finished
from visp_trl.pipeline.stage_runner import record_policy
from visp_trl.reports.predictions import CompletionCache, PolicyLoader, run_predictions
from visp_trl.reports.report import BASE, REPORT_JSON, SFT, STARTING, Report, RunCost, StageResults
from visp_trl.reports.scored_rows import ScoredRows
from visp_trl.reports.summary import run_summary
from visp_trl.reports.writing import write_report
from visp_trl.runtime import peak_memory_gb
from visp_trl.settings.schema import Settings
from visp_trl.storage import DamagedFile, read_json

logger = logging.getLogger(__name__)


def report_model(run: Run) -> None:
    """Score `model/` on held-out rows, put the figures in its card, and upload it if the settings ask for that.

    Args:
        run: An open run whose model `export_model` has written.
    """
    if launch.state().is_main_process:
        _report(run)
        if run.uploader:
            run.uploader.try_push(run.folder / "model")
        print(next_steps(run.folder, run.inputs))


def _report(run: Run) -> None:
    """Write the report, unless the saved one is up to date, and print its summary."""
    settings, inputs, folder, split = run.settings, run.inputs, run.folder, run.settings.report_split
    record_policy(folder / "model", "model", inputs, run.recipe_rewards)
    if not inputs.splits[split]:
        logger.warning("There is no report: %s", inputs.why_empty.get(split, f"the run has no {split} example."))
        return
    saved: dict[str, Any] = {}  # of any release, and perhaps of the detector alone
    with suppress(DamagedFile):
        saved = read_json(folder / REPORT_JSON) if (folder / REPORT_JSON).exists() else {}
    asked, hashed = report_settings(settings), made_with(settings, inputs.specs)
    if saved.get("settings") == asked and saved.get("made_with") == hashed:
        report = Report.model_validate(saved)
    elif scored := _score_run(run, saved.get("stages", {})):
        report = scored
        report.settings, report.made_with = asked, hashed
        report.run = RunCost(seconds=round(time.monotonic() - run.started), peak_memory_gb=peak_memory_gb())
        report.save(folder)
    else:
        return
    write_card(folder / "model", inputs, report)
    stage, result = inputs.reward_stage, report.stages.get("reward")
    print(run_summary(report, stage.summary(result) if stage and result else None))


@sharing_weights()
def _score_run(run: Run, stages: StageResults) -> Report | None:
    """Generate, score and write the report. `stages` are the last report's, as their folders may be gone."""
    settings, inputs, folder = run.settings, run.inputs, run.folder
    split, precision, rewards = settings.report_split, settings.mixed_precision, run.recipe_rewards or settings.reward

    loaded = rewards_of_run(run.recipe_rewards or inputs.specs.reward, settings)
    reward = ranker = loaded if loaded.rewards else None
    if list(rewards) != [spec.text for spec in inputs.ranker]:
        ranker = rewards_of_run(inputs.ranker, settings) if inputs.ranker else None
    provenance = policy_provenance(folder / "model") | rewards_provenance([ranker])
    held_out = ScoredRows(inputs.splits[split], split, inputs.splits.train).without(provenance)
    if not held_out.rows:
        logger.warning(
            "There is no report: the model or its reward has learnt every %s example (%s). Score it on others with "
            "`visp evaluate`.",
            *(split, held_out.left_out.reasons),
        )
        return None
    scored = held_out.drawn(settings.report_posts, settings.seed)
    logger.info("Scoring %d examples of the %s split.", len(scored.rows), split)
    finished = {name: read_json(folder / name / RESULT) for name in STAGE_FOLDERS if is_finished(folder / name)}
    if "reward" in finished and inputs.reward_stage:
        finished["reward"] |= inputs.reward_stage.evaluate()

    key = completions_key(settings, inputs.specs, [row["id"] for row in scored.rows], reward)
    cache = CompletionCache(folder / COMPLETIONS, key)
    predictions = run_predictions(settings, inputs.processor, scored, reward, ranker, cache, _earlier_stages(settings))
    predictions.provenance, predictions.metadata.stages = provenance, stages | finished
    return write_report(predictions, settings, folder, settings.seed, launch.state().device, precision)


def _earlier_stages(settings: Settings) -> dict[str, PolicyLoader]:
    """The policies that came before the run's last stage, by the name of their system in a report."""
    stages: dict[str, PolicyLoader] = {STARTING if settings.sft_model else BASE: lambda: starting_policy(settings)[0]}
    if not (settings.sft.skipped or settings.sft_model or settings.ppo.skipped):
        stages[SFT] = lambda: policy_before_rl(settings)
    return stages
