"""Bring what 0.1.0 and 0.2.0 stored, which is format 1, up to date.

These functions work on plain values and import nothing of the package, so any module that reads a file may call them.
"""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

logger = logging.getLogger(__name__)

_ACCURACY_BY_SOURCE = re.compile(rb"(?<=%\)\n)  .*?, \d+ pairs: reward [^\n]*\n", re.DOTALL)
_EARLIER_VLM_STEPS, _VLM_STEPS = 14, 56


def unheeded_settings(values: Mapping[str, Any], version: int | None) -> list[str]:
    """Those of a run's flat settings that format 1 stored although nobody had chosen them, or they had no effect."""
    if version != 1:
        return []
    limits = ["max_new_tokens", "max_prompt_length", "max_image_tokens"] if values.get("sft_model") else []
    return [*limits, "withhold_toxic"] if values.get("withhold_toxic") is False else limits


def updated_config(values: dict[str, Any], version: int) -> dict[str, Any]:
    """A `config.yaml` without its `unheeded_settings`."""
    return {name: value for name, value in values.items() if name not in unheeded_settings(values, version)}


def earlier_preset_steps(preset_steps: int, recorded: Collection[int]) -> int | None:
    """The earlier steps of RL in `vlm`, if the preset has today's and all the `recorded` runs began with those."""
    return _EARLIER_VLM_STEPS if (preset_steps, set(recorded)) == (_VLM_STEPS, {_EARLIER_VLM_STEPS}) else None


def omits_recipe(config_name: str, names: Collection[str]) -> bool:
    """Whether a file that gave these settings may be a `config.yaml` of format 1, whose recipe is in `run.json`."""
    return config_name == "config.yaml" and "from_recipe" not in names


def recorded_or_current(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """The recorded value of each `current` fingerprint. One that an earlier release did not take cannot differ."""
    return {name: recorded.get(name, value) for name, value in current.items()}


def updated_preprocessor(saved: dict[str, Any], config: "PreTrainedConfig") -> dict[str, Any]:
    """A `preprocessor_config.json` with CLIP's crop. Format 1 stored a ranker's colours and no geometry."""
    if config.model_type != "clip" or "size" in saved:
        return saved
    side = config.vision_config.image_size
    return saved | {"size": {"shortest_edge": side}, "do_center_crop": True, "crop_size": {"height": side}}


def updated_reward_card(card: bytes) -> bytes:
    """A reward model's card without its accuracy for each `source`, with which format 1 quoted the user's table."""
    return _ACCURACY_BY_SOURCE.sub(b"", card)


def sealed_checksums(seal: dict[str, Any]) -> dict[str, int]:
    """The checksums in a checkpoint's seal, which in format 1 holds nothing else."""
    return seal.get("checksums", seal)


def logged_rewards(log_history: Sequence[Mapping[str, Any]], names: Sequence[str]) -> tuple[bool, set[str]]:
    """Stand in for a checkpoint's record of tied rewards, which format 1 lacks, with its logged means.

    Returns:
        Whether the reward was ever other than zero, and those of the rewards' `names` that have given a score.
    """
    logged = {key for line in log_history for key in line}
    return any(line.get("reward") for line in log_history), {name for name in names if f"reward/{name}" in logged}


def implied_filter_record(has_filter_folder: bool, ranker: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The `toxicity_filter.json` of a model that has none: it filters with any toxicity classifier saved with it.

    Args:
        has_filter_folder: Whether the model has a classifier that was saved for filtering.
        ranker: The entries of its `ranker.json`.
    """
    index = next((index for index, entry in enumerate(ranker) if entry["kind"] == "toxicity"), None)
    if has_filter_folder or index is None:
        return {"withholds": has_filter_folder}
    return {"withholds": True, "ranker": index, "label": ranker[index]["options"].get("label")}


def excuses_absent_plugins(names: Sequence[str], version: int) -> bool:
    """Whether a saved ranker goes on without these plug-ins, in which case this warns.

    Format 1 saved every reward as a ranker, even one that reads an answer key, and nobody is asked to supply that.
    """
    if version <= 1:
        logger.warning(
            "This model's comments are not ranked by %s: an earlier release saved it, and did not check that such a "
            "plug-in needs no answer key. If it needs none, pass it again (--reward %s).",
            *(", ".join(names), " ".join(names)),
        )
    return version <= 1
