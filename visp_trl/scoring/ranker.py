"""Save and load a model's ranker: the rewards that choose among its completions at inference."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, FiniteFloat, ValidationError

from visp_trl.errors import UserError
from visp_trl.migrations.formats import excuses_absent_plugins
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.scoring import registry
from visp_trl.scoring.inference import NOT_RANKING, known_columns, usable_ranker
from visp_trl.scoring.loading import load_specs
from visp_trl.scoring.plugins import FunctionReward
from visp_trl.scoring.reward import STANDARD_ARGUMENTS, Reward
from visp_trl.scoring.specs import Spec, option_names, parse_specs
from visp_trl.scoring.weighted_sum import WeightedReward, WeightedSum
from visp_trl.settings import reward_options
from visp_trl.settings.reward_options import Options, RewardOptions, refuse_unknown_rewards
from visp_trl.storage import STAMP, check_format, read_json, write_json

logger = logging.getLogger(__name__)

RANKER_FILE = "ranker.json"


class IncompleteRanker(UserError):
    """The saved ranker needs something that only its user can give."""


class SavedReward(BaseModel):
    """An entry of `ranker.json`."""

    name: str
    kind: str
    weight: FiniteFloat
    options: dict[str, Any] = {}
    withheld: list[str] = []
    """The options that are not saved, and must be given again."""
    served_model: str | None = None
    """A server's name for the reward's model."""

    @property
    def is_plugin(self) -> bool:
        return self.kind == FunctionReward.kind

    @property
    def reward_class(self) -> type[Reward] | None:
        """The class that loads it, or None for a plug-in or an unknown kind. Its name may choose a special case."""
        classes = [registry.reward_class(key) for key in (self.name, self.kind) if key in registry.REWARDS]
        return next((candidate for candidate in classes if candidate.kind == self.kind), None)

    def without_private_options(self) -> "SavedReward":
        """Drop secrets and addresses: when saving, and again when loading, as the file may be someone else's."""
        if self.is_plugin:
            dropped = needed = [name for name, value in self.options.items() if reward_options.is_private(name, value)]
        else:
            dropped, needed = list(reward_options.USER_ONLY_OPTIONS), ["url"] if self.served_model else []
        kept = {name: value for name, value in self.options.items() if name not in dropped}
        return self.model_copy(update={"options": kept, "withheld": sorted({*self.withheld, *needed})})


def save_ranker(ranker: WeightedSum, folder: Path) -> None:
    """Write `ranker.json` and each reward's weights into a model's folder. A plug-in is only named."""
    entries = []
    for index, weighted in enumerate(ranker.rewards):
        reward = weighted.function
        reward.save_pretrained(weights_folder(folder, index))
        entry = SavedReward(
            name=weighted.name,
            kind=reward.kind,
            weight=weighted.weight,
            options=dict(reward.options_to_save(weighted.options)),
            served_model=reward.served_model,
        )
        entries.append(entry.without_private_options().model_dump(exclude_defaults=True))
    write_json(folder / RANKER_FILE, {**STAMP, "rewards": entries})


def weights_folder(folder: Path, index: int) -> Path:
    """Where a model's folder holds the weights of its ranker's reward at `index`."""
    return folder / "ranker" / str(index)


def saved_rewards(folder: Path) -> list[SavedReward]:
    """The entries of a model's `ranker.json`, if it has one."""
    if not (folder / RANKER_FILE).exists():
        return []
    try:
        saved = read_json(folder / RANKER_FILE)
        check_format(saved["format_version"], folder)
        return [SavedReward(**entry) for entry in saved["rewards"]]
    except (KeyError, TypeError, ValidationError):
        raise UserError(
            f"{folder / RANKER_FILE} is damaged: it does not list each reward's name, kind and weight. Restore it, "
            "or delete it and pass --reward."
        ) from None


def saved_trained_models(folder: Path) -> dict[str, Path]:
    """The ranker's copy of each reward model that runs train, by its `trained_as`."""
    found: dict[str, Path] = {}
    for index, entry in enumerate(saved_rewards(folder)):
        if entry.reward_class and entry.reward_class.trained_as:
            found.setdefault(entry.reward_class.trained_as, weights_folder(folder, index))
    return found


def load_ranker(
    folder: Path,
    specs: Sequence[str],
    device: torch.device,
    precision: str,
    options: RewardOptions | str | None = None,
    *,
    processor: PolicyProcessor | None = None,
) -> WeightedSum:
    """Load the ranker of a saved model.

    Args:
        folder: The model's folder.
        specs: The saved ranker's plug-ins, or else other rewards, which then rank in its place.
        device: Where reward models run.
        precision: "no", "bf16" or "fp16".
        options: Laid over the saved options.
        processor: The model's. With it, a saved reward that needs more than a user has at inference is left out, and
            any other such reward is refused.
    """
    entries, options = saved_rewards(folder), reward_options.read_options(options)
    parsed = parse_specs(specs, options)
    given = {spec.name: spec for spec in parsed}
    is_named = bool(specs) and given.keys() != {entry.name for entry in entries if entry.is_plugin}
    if is_named:
        refuse_unknown_rewards(options, option_names(parsed))
        ranker = load_specs(parsed, device, precision, saved_trained_models(folder))
    else:
        usable = _entries_to_load(folder, entries, given, processor)
        refuse_unknown_rewards(options, [key for entry in entries for key in (entry.name, _source(entry, given))])
        for entry in usable.values():
            entry.options = _all_options(entry, options.get(_source(entry, given), options.get(entry.name, {})))
        ranker = WeightedSum([_restore(folder, *numbered, given, device, precision) for numbered in usable.items()])
    return usable_ranker(ranker, processor, is_named=is_named) if processor else ranker


def _entries_to_load(
    folder: Path, entries: Sequence[SavedReward], plugins: Mapping[str, Spec], processor: PolicyProcessor | None
) -> dict[int, SavedReward]:
    """The entries that can rank with these plug-ins and this processor, by their index."""
    absent = [entry.name for entry in entries if entry.is_plugin and entry.name not in plugins]
    if absent and not excuses_absent_plugins(absent, read_json(folder / RANKER_FILE)["format_version"]):
        raise IncompleteRanker(
            "This model ranks its completions with a plug-in, whose code is not saved with it. "
            f"Pass it again (--reward {' '.join(absent)}), or ask for one unranked completion (--k 1)."
        )
    kept = {}
    for index, entry in enumerate(entries):
        served = entry.reward_class if entry.served_model else None
        needed = served.columns_named_in(entry.options) if served else frozenset()
        if processor and (lacking := needed.difference(known_columns(processor), STANDARD_ARGUMENTS)):
            logger.info(NOT_RANKING, entry.name, min(lacking))
        elif entry.name not in absent:
            kept[index] = entry
    return kept


def _all_options(entry: SavedReward, given: Options) -> dict[str, Any]:
    entry = entry.without_private_options()
    if lacking := [name for name in entry.withheld if name not in given or (entry.served_model and not given[name])]:
        served = f" for the model `{entry.served_model}`" if entry.served_model else ""
        raise IncompleteRanker(
            f"This model ranks completions with `{entry.name}`, whose `{lacking[0]}` is not saved with it. Give "
            f"your own{served} (--reward_options '{{{entry.name}: {{{lacking[0]}: ...}}}}'), or ask for one unranked "
            "completion (--k 1)."
        )
    may_be_served = entry.reward_class and "url" in entry.reward_class.options_class.model_fields
    if may_be_served and not entry.served_model and given.get("url"):
        advice = f"For an endpoint, pass --reward {entry.kind}:MODEL."
        raise UserError(f"The saved `{entry.name}` is a local model. {advice}")
    return {**entry.options, **given}


def _restore(
    folder: Path, index: int, entry: SavedReward, plugins: Mapping[str, Spec], device: torch.device, precision: str
) -> WeightedReward:
    if entry.is_plugin:
        spec = plugins[entry.name]
        (loaded,) = load_specs([replace(spec, options=entry.options)], device, precision, {}).rewards
        return replace(loaded, name=entry.name, weight=entry.weight if spec.text == spec.source else spec.weight)
    if not entry.reward_class:
        raise UserError(f"{folder / RANKER_FILE} names a reward that this release does not have: `{entry.kind}`.")
    model = entry.served_model or str(weights_folder(folder.absolute(), index))  # never taken for a Hub id
    reward = entry.reward_class.load_checked(model, entry.options, entry.name, device, precision)
    return WeightedReward(entry.name, reward, entry.weight, entry.options)


def _source(entry: SavedReward, plugins: Mapping[str, Spec]) -> str:
    """The SPEC under which the user may give the entry's options."""
    if entry.served_model:
        return f"{entry.kind}:{entry.served_model}"
    return plugins[entry.name].source if entry.name in plugins else entry.name


def own_reward(run: Path) -> Path:
    """The reward model that the run trained: its stage, or the model's copy if the stage's folder was removed."""
    if (run / "reward" / "result.json").exists():
        return run / "reward"
    return next(iter(saved_trained_models(run / "model").values()), run / "reward")


def load_run_rewards(specs: Sequence[Spec], run: Path, device: torch.device, precision: str | None) -> WeightedSum:
    """Load SPECs, with the run's own model for those that it trains."""
    return load_specs(specs, device, precision, {spec.trained_as: own_reward(run) for spec in specs if spec.trained_as})


def inspect_run_rewards(specs: Sequence[Spec], run: Path) -> WeightedSum:
    """Load them to be named or copied, and not to score."""
    return load_run_rewards(specs, run, torch.device("cpu"), None)
