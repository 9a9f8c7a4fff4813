"""Score a run's exported model on its held-out rows, and write the report that ends the run."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from visp_trl import launch
from visp_trl.evaluation.provenance import policy_provenance, rewards_provenance
from visp_trl.pipeline.export import next_steps, write_card
from visp_trl.pipeline.policies import policy_before_rl
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.pipeline.run import Run
from visp_trl.pipeline.run_folder import COMPLETIONS, RESULT, STAGE_FOLDERS, files_of_rewards, is_finished
from visp_trl.pipeline.stage_runner import record_policy
from visp_trl.reports.predictions import CompletionCache, run_predictions
from visp_trl.reports.report import REPORT_JSON, Report, RunCost, StageResults
from visp_trl.reports.scored_rows import ScoredRows
from visp_trl.reports.summary import run_summary
from visp_trl.reports.writing import write_report
from visp_trl.runtime import peak_memory_gb
from visp_trl.scoring.fingerprints import fingerprint
from visp_trl.scoring.reward import RewardFunction
from visp_trl.scoring.specs import Spec, parse_spec, parse_specs
from visp_trl.scoring.toxicity_filter import FILTER_FOLDER, withholds
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.reward_options import JUDGE, deciding
from visp_trl.settings.schema import ReportSettings, Settings
from visp_trl.storage import DamagedFile, digest, file_digest, read_json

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
    record_policy(folder / "model", "model", settings, inputs, run.recipe_rewards)
    if not inputs.splits[split]:
        logger.warning("There is no report: %s", inputs.why_empty.get(split, f"the run has no {split} post."))
        return
    asked = settings.model_dump(include={"report_split", *ReportSettings.model_fields}, exclude={"reward_options"})
    if options := deciding(settings.reward_options).get(JUDGE):
        asked["judge_options"] = digest(options)
    saved: dict[str, Any] = {}  # of any release, and perhaps of the detector alone
    with suppress(DamagedFile):
        saved = read_json(folder / REPORT_JSON) if (folder / REPORT_JSON).exists() else {}
    made_with = _made_with(settings)
    if saved.get("settings") == asked and saved.get("made_with") == made_with:
        report = Report.model_validate(saved)
    elif scored := _score_run(run, saved.get("stages", {})):
        report = scored
        report.settings, report.made_with = asked, made_with
        report.run = RunCost(seconds=round(time.monotonic() - run.started), peak_memory_gb=peak_memory_gb())
        report.save(folder)
    else:
        return
    write_card(folder / "model", settings, report, inputs)
    stage, result = inputs.reward_stage, report.stages.get("reward")
    print(run_summary(report, stage.summary(result) if stage and result else None))


def _score_run(run: Run, stages: StageResults) -> Report | None:
    """Generate, score and write the report. `stages` are the last report's, as their folders may be gone."""
    settings, inputs, folder = run.settings, run.inputs, run.folder
    split, precision, rewards = settings.report_split, settings.mixed_precision, run.recipe_rewards or settings.reward

    def load(specs: Sequence[str | Spec | RewardFunction]) -> WeightedSum | None:
        mix = rewards_of_run(specs, folder, precision, settings.reward_options)
        return mix if mix.rewards else None

    reward = load(rewards)
    ranker = reward if list(rewards) == [spec.text for spec in inputs.ranker] else load(inputs.ranker)
    provenance = policy_provenance(folder / "model") | rewards_provenance([ranker])
    held_out = ScoredRows(inputs.splits[split], split, inputs.splits.train).without(provenance)
    if not held_out.rows:
        logger.warning(
            "There is no report: the model or its reward has learnt every %s post (%s). Score it on other posts with "
            "`visp evaluate`.",
            *(split, held_out.left_out.reasons),
        )
        return None
    scored = held_out.drawn(settings.report_posts, settings.seed)
    logger.info("Scoring %d posts of the %s split.", len(scored.rows), split)
    finished = {name: read_json(folder / name / RESULT) for name in STAGE_FOLDERS if is_finished(folder / name)}
    if "reward" in finished and inputs.reward_stage:
        finished["reward"] |= inputs.reward_stage.evaluate()

    cache = CompletionCache(folder / COMPLETIONS, _completions_key(settings, scored, reward))
    predictions = run_predictions(
        settings, inputs.processor, scored, reward, ranker, cache, lambda: policy_before_rl(settings)
    )
    predictions.provenance, predictions.metadata.stages = provenance, stages | finished
    return write_report(predictions, settings, folder, settings.seed, launch.state().device, precision)


def _completions_key(settings: Settings, scored: ScoredRows, reward: WeightedSum | None) -> str:
    """Hash what may change the completions of a run whose folder accepts these settings."""
    names = [part.name for part in reward.rewards] if reward else []
    return digest(_model_and_rewards(settings), names, [row["id"] for row in scored.rows], settings.mixed_precision)


def _made_with(settings: Settings) -> str:
    """Hash what may change a report though its settings stay the same."""
    model = Path(str(settings.output_dir), "model")
    metric_models = [getattr(settings, f"{name}_model") for name in ("sentence", "incongruity", "toxicity")]
    return digest(
        _model_and_rewards(settings),
        settings.judge
        and fingerprint(replace(parse_spec(settings.judge), options=settings.reward_options.get(JUDGE, {}))),
        [fingerprint(name) for name in metric_models if Path(name).is_dir()],
        withholds(model) and _weights_in(model / FILTER_FOLDER) | {"withholds": True},
    )


def _model_and_rewards(settings: Settings) -> list[Any]:
    model, options = Path(str(settings.output_dir), "model"), settings.reward_options
    weights = {name: hashed for name, hashed in _weights_in(model).items() if not name.startswith(FILTER_FOLDER)}
    return [weights, *(files_of_rewards(parse_specs(specs, options)) for specs in (settings.reward, settings.ranker))]


def _weights_in(folder: Path) -> dict[str, Any]:
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in folder.rglob("*.safetensors")}
