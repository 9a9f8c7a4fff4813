"""Tell whether a run's saved report and completions are up to date, by hashes of what they were made with."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from visp_trl.scoring.fingerprints import files_of_rewards, fingerprint
from visp_trl.scoring.specs import RunSpecs, parse_spec
from visp_trl.scoring.toxicity_filter import FILTER_FOLDER, filter_hub_id, withholds
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.reward_options import JUDGE, deciding
from visp_trl.settings.schema import ReportSettings, Settings
from visp_trl.storage import digest, file_digest


def report_settings(settings: Settings) -> dict[str, Any]:
    """The settings that a run's report stores, to know what was asked of it."""
    asked = settings.model_dump(include={"report_split", *ReportSettings.model_fields}, exclude={"reward_options"})
    if not settings.report_by:  # a report from before that setting is still up to date
        del asked["report_by"]
    if options := deciding(settings.reward_options).get(JUDGE):
        asked["judge_options"] = digest(options)
    return asked


def completions_key(settings: Settings, specs: RunSpecs, ids: list[str], reward: WeightedSum | None) -> str:
    """Hash what may change the completions of a run whose folder accepts these settings."""
    names = [part.name for part in reward.rewards] if reward else []
    return digest(_model_and_rewards(settings, specs), names, ids, settings.mixed_precision)


def made_with(settings: Settings, specs: RunSpecs) -> str:
    """Hash what may change a report though its settings stay the same."""
    model = settings.folder / "model"
    metric_models = [getattr(settings, f"{name}_model") for name in ("sentence", "incongruity", "toxicity")]
    judge_options = settings.reward_options.get(JUDGE, {})
    return digest(
        _model_and_rewards(settings, specs),
        settings.judge and fingerprint(replace(parse_spec(settings.judge), options=judge_options)),
        [fingerprint(name) for name in metric_models if Path(name).is_dir()],
        withholds(model) and _filter_of(model),
    )


def _filter_of(model: Path) -> dict[str, Any]:
    named = {"hub_id": hub_id} if (hub_id := filter_hub_id(model)) else {}
    return _weights_in(model / FILTER_FOLDER) | named | {"withholds": True}


def _model_and_rewards(settings: Settings, specs: RunSpecs) -> list[Any]:
    model = settings.folder / "model"
    weights = {name: hashed for name, hashed in _weights_in(model).items() if not name.startswith(FILTER_FOLDER)}
    return [weights, files_of_rewards(specs.reward), files_of_rewards(specs.ranker)]


def _weights_in(folder: Path) -> dict[str, Any]:
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in folder.rglob("*.safetensors")}
