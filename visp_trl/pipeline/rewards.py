"""A run's detector and rewards."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from visp_trl import launch
from visp_trl.data.rows import Row
from visp_trl.models.pretrained import inside_run, local_folder
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.sarcasm.dip.model import DIPModel
from visp_trl.sarcasm.dip.processor import DIPProcessor
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.scoring.inference import as_at_inference, trial_posts, try_on, usable_ranker
from visp_trl.scoring.loading import load_mix, option_keys, own_options, parse_spec
from visp_trl.scoring.mix import RewardFunction, RewardMix, unique_names
from visp_trl.scoring.ranker import saved_dip, saved_reader
from visp_trl.scoring.reward_models import PictureReward
from visp_trl.settings.reward_options import RewardOptions
from visp_trl.settings.schema import DIPSettings, Settings


class RunRanker(NamedTuple):
    """The SPECs that rank a run's comments, which may be none, and their options."""

    specs: list[str]
    options: RewardOptions


def choose_ranker(settings: Settings, mix: RewardMix, processor: PolicyProcessor, rows: Sequence[Row]) -> RunRanker:
    """`mix` is that of --ranker, or else of --reward, without what the run has yet to train, which always ranks."""
    usable, posts = usable_ranker(mix, processor, rows, is_named=bool(settings.ranker)), trial_posts(rows, processor)
    try_on(usable, processor, posts, as_at_inference(posts, processor))
    specs, loaded = settings.ranker or settings.reward, iter(mix.rewards)
    kept = [
        (spec, options)
        for spec, options in zip(specs, own_options(specs, settings.reward_options), strict=True)
        if parse_spec(spec).is_trained_by_run or next(loaded) in usable.rewards
    ]
    specs = [spec for spec, _ in kept]
    return RunRanker(specs, {name: options for (_, name), (_, options) in zip(option_keys(specs), kept, strict=True)})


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
    return saved_dip(run / "model") or saved_reader(run / "model") or run / "reward"


def load_run_mix(specs: Sequence[str], options: RewardOptions, run: Path, **how: Any) -> RewardMix:
    """`how` is as for `load_mix`."""
    return load_mix(specs, options, dip=own_reward(run), reader=own_reward(run), **how)


def rewards_of_run(
    rewards: Sequence[str | RewardFunction], run: Path, precision: str, options: RewardOptions | None = None
) -> RewardMix:
    """One mix of SPECs, in which `dip` and `reader` are the run's own, and of functions, which have weight 1."""
    specs = [reward for reward in rewards if isinstance(reward, str)]
    mix = load_run_mix(specs, options or {}, run, device=launch.state().device, precision=precision)
    for reward in mix.rewards:
        if isinstance(reward.function, DIPReward | PictureReward):
            reward.function.cache_images()
    joined = [
        *mix.rewards,
        *(reward for one in rewards if not isinstance(one, str) for reward in RewardMix.of(one).rewards),
    ]
    names = unique_names([reward.name for reward in joined])
    return RewardMix([replace(reward, name=name) for name, reward in zip(names, joined, strict=True)])
