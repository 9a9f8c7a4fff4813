"""A run's detector and rewards."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from visp_trl import launch
from visp_trl.data.rows import Row
from visp_trl.models.pretrained import inside_run, local_folder
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.sarcasm.dip.model import DIPModel
from visp_trl.sarcasm.dip.processor import DIPProcessor
from visp_trl.scoring.inference import as_at_inference, trial_posts, try_on, usable_ranker
from visp_trl.scoring.loading import load_specs
from visp_trl.scoring.mix import RewardMix
from visp_trl.scoring.ranker import saved_trained_models
from visp_trl.scoring.reward import RewardFunction
from visp_trl.scoring.specs import Spec, parse_specs, unique_names
from visp_trl.settings.reward_options import RewardOptions
from visp_trl.settings.schema import DIPSettings


def choose_ranker(
    specs: Sequence[Spec], existing: RewardMix, processor: PolicyProcessor, rows: Sequence[Row], *, is_named: bool
) -> list[Spec]:
    """Those of `specs` that can rank. `existing` has all but the ones that the run trains, which always can."""
    usable, examples = usable_ranker(existing, processor, rows, is_named=is_named), trial_posts(rows, processor)
    try_on(usable, processor, examples, as_at_inference(examples, processor))
    loaded = iter(existing.rewards)
    return [spec for spec in specs if spec.trains or next(loaded) in usable.rewards]


def starting_detector(settings: DIPSettings) -> tuple[DIPModel, DIPProcessor]:
    if settings.model:
        folder = local_folder(inside_run(settings.model, "reward"))
        return DIPModel.from_pretrained(folder), DIPProcessor.from_pretrained(folder)
    towers = settings.text_model, settings.image_model
    model = DIPModel.from_parts(*towers, freeze_image_tower=settings.freeze_image_tower)
    return model, DIPProcessor.from_parts(*towers)


def own_reward(run: Path) -> Path:
    """The DIP or reader that the run trained: its stage, or the model's copy if the stage's folder was removed."""
    if (run / "reward" / "result.json").exists():
        return run / "reward"
    return next(iter(saved_trained_models(run / "model").values()), run / "reward")


def load_run_rewards(specs: Sequence[Spec], run: Path, device: torch.device, precision: str = "no") -> RewardMix:
    """Load SPECs, with the run's own model for those that it trains."""
    return load_specs(specs, device, precision, {spec.trained_as: own_reward(run) for spec in specs if spec.trained_as})


def rewards_of_run(
    rewards: Sequence[str | Spec | RewardFunction], run: Path, precision: str, options: RewardOptions | None = None
) -> RewardMix:
    """One weighted sum to train with: first the SPECs, then the functions, which have weight 1."""
    specs = [reward for reward in rewards if isinstance(reward, Spec)]
    specs += parse_specs([reward for reward in rewards if isinstance(reward, str)], options)
    loaded = load_run_rewards(specs, run, launch.state().device, precision)
    loaded.cache_images()
    joined = [
        *loaded.rewards,
        *(reward for given in filter(callable, rewards) for reward in RewardMix.of(given).rewards),
    ]
    names = unique_names([reward.name for reward in joined])
    return RewardMix([replace(reward, name=name) for name, reward in zip(names, joined, strict=True)])
