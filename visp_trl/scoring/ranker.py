"""Save and load the reward that ranks a model's candidates."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, FiniteFloat, ValidationError

from visp_trl.errors import UserError
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.scoring.builtin import DIP, DIP_LOGIT, READER, WITH_A_MODEL, WITHOUT_A_MODEL
from visp_trl.scoring.columns import CONTRACT
from visp_trl.scoring.inference import NOT_RANKING, known_columns, usable_ranker
from visp_trl.scoring.llm.judge import LLMJudge
from visp_trl.scoring.llm.rubric import rubric_columns
from visp_trl.scoring.loading import load_builtin, load_model_reward, load_rewards, named_reward, parse_spec
from visp_trl.scoring.mix import Reward, RewardMix
from visp_trl.scoring.reward_models import PICTURE_REWARD
from visp_trl.settings.reward_options import (
    LLM_JUDGE,
    USERS_OWN,
    Options,
    RewardOptions,
    is_private,
    read_options,
    refuse_unknown_rewards,
)
from visp_trl.storage import STAMP, check_format, read_json, write_json

logger = logging.getLogger(__name__)

RANKER_FILE = "ranker.json"


class IncompleteRanker(UserError):
    """The saved ranker needs something that only its user can give."""


class _SavedReward(BaseModel):
    name: str
    kind: str
    weight: FiniteFloat
    options: dict[str, Any] = {}
    withheld: list[str] = []
    """The options that are not saved, and must be given again."""
    served_model: str | None = None
    """An endpoint's name for the judge."""


def save_ranker(mix: RewardMix, folder: Path) -> None:
    """Weights are saved. A plug-in is only named, since loading a model must run no code."""
    for index, reward in enumerate(mix.rewards):
        if hasattr(reward.function, "save_pretrained") and reward.kind != "plugin":
            reward.function.save_pretrained(folder / "ranker" / str(index))
    entries = [_entry(reward).model_dump(exclude_defaults=True) for reward in mix.rewards]
    write_json(folder / RANKER_FILE, {**STAMP, "rewards": entries})


def saved_rewards(folder: Path) -> list[dict[str, Any]]:
    if not (folder / RANKER_FILE).exists():
        return []
    try:
        saved = read_json(folder / RANKER_FILE)
        check_format(saved["format_version"], folder)
        return [_SavedReward(**entry).model_dump(exclude_defaults=True) for entry in saved["rewards"]]
    except (KeyError, TypeError, ValidationError):
        raise UserError(
            f"{folder / RANKER_FILE} is damaged: it does not list each reward's name, kind and weight. Restore it, "
            "or delete it and pass --reward."
        ) from None


def saved_dip(folder: Path) -> Path | None:
    return _first_saved(folder, lambda entry: entry["kind"] in (DIP, DIP_LOGIT))


def saved_reader(folder: Path) -> Path | None:
    return _first_saved(folder, lambda entry: (entry["name"], entry["kind"]) == (READER, PICTURE_REWARD))


def _first_saved(folder: Path, wanted: Callable[[dict[str, Any]], bool]) -> Path | None:
    places = [index for index, entry in enumerate(saved_rewards(folder)) if wanted(entry)]
    return folder / "ranker" / str(places[0]) if places else None


def load_ranker(
    folder: Path,
    specs: Sequence[str],
    device: torch.device,
    precision: str,
    options: RewardOptions | str | None = None,
    *,
    processor: PolicyProcessor | None = None,
) -> RewardMix:
    """The saved mix, with `specs` as its plug-ins if they are just those; else the mix of `specs` alone.

    `options` are laid over the saved ones. Given the model's `processor`, a saved reward that needs more than a user
    has at inference is left out, and any other such reward is refused.
    """
    entries, options = [_SavedReward(**entry) for entry in saved_rewards(folder)], read_options(options)
    given = {parse_spec(spec).name: spec for spec in specs}
    is_named = bool(specs) and given.keys() != {entry.name for entry in entries if entry.kind == "plugin"}
    if is_named:
        dip, reader = saved_dip(folder), saved_reader(folder)
        mix = load_rewards(specs, options=options, dip=dip, reader=reader, device=device, precision=precision)
    else:
        mix = _saved_mix(folder, _places_to_load(folder, entries, given, processor), given, options, device, precision)
    return usable_ranker(mix, processor, is_named=is_named) if processor else mix


def _places_to_load(
    folder: Path, entries: Sequence[_SavedReward], plugins: dict[str, str], processor: PolicyProcessor | None
) -> dict[int, _SavedReward]:
    """Format 1 saved every reward as a ranker, even one that reads an answer key. Nobody is asked to supply that."""
    absent = [entry.name for entry in entries if entry.kind == "plugin" and entry.name not in plugins]
    if absent and read_json(folder / RANKER_FILE)["format_version"] > 1:
        raise IncompleteRanker(
            "This model ranks its comments with a plug-in, whose code is not saved with it. "
            f"Pass it again (--reward {' '.join(absent)}), or ask for one unranked comment (--k 1)."
        )
    if absent:
        logger.warning(
            "This model's comments are not ranked by %s: an earlier release saved it, and did not check that such a "
            "plug-in needs no answer key. If it needs none, pass it again (--reward %s).",
            *(", ".join(absent), " ".join(absent)),
        )
    kept = {}
    for place, entry in enumerate(entries):
        rubric = str(entry.options.get("rubric", "")) if entry.served_model else ""
        if processor and (lacking := rubric_columns(rubric).difference(known_columns(processor), CONTRACT)):
            logger.info(NOT_RANKING, entry.name, min(lacking))
        elif entry.name not in absent:
            kept[place] = entry
    return kept


def _saved_mix(
    folder: Path,
    entries: dict[int, _SavedReward],
    given: dict[str, str],
    options: RewardOptions,
    device: torch.device,
    precision: str,
) -> RewardMix:
    saved = [_SavedReward(**entry) for entry in saved_rewards(folder)]
    refuse_unknown_rewards(options, [key for entry in saved for key in (entry.name, _source(entry, given))])
    chosen = [
        _completed(entry, options.get(_source(entry, given), options.get(entry.name, {}))) for entry in entries.values()
    ]
    rewards = []
    for (index, entry), own in zip(entries.items(), chosen, strict=True):
        kind, weight = entry.kind, entry.weight
        place = folder.absolute() / "ranker" / str(index)  # never taken for a Hub id
        if kind == "plugin":
            spec = given[entry.name]
            (reward,) = load_rewards([spec], options={parse_spec(spec).source: own}, device=device).rewards
            function, weight = reward.function, reward.weight if spec != parse_spec(spec).source else weight
        elif kind in (DIP, PICTURE_REWARD, "classifier"):
            _, function = load_model_reward(place, own, device, precision)
        elif kind in (*WITH_A_MODEL, *WITHOUT_A_MODEL, LLM_JUDGE):
            function = load_builtin(kind, entry.served_model or str(place), own, device, precision)
        else:
            raise UserError(f"{folder / RANKER_FILE} names a reward that this release does not have: `{kind}`.")
        rewards.append(named_reward(entry.name, function, weight, kind, own))
    return RewardMix(rewards)


def _entry(reward: Reward) -> _SavedReward:
    entry = _SavedReward(name=reward.name, kind=reward.kind, weight=reward.weight, options=dict(reward.options))
    if isinstance(judge := reward.function, LLMJudge) and reward.kind == LLM_JUDGE:
        entry.options = judge.options.model_dump()
        entry.served_model = judge.model_name if judge.options.url else None
    return _without_private(entry)


def _without_private(entry: _SavedReward) -> _SavedReward:
    """It holds when saving, and again when loading, since someone else may have written the file."""
    if entry.kind == "plugin":
        dropped = needed = [name for name, value in entry.options.items() if is_private(name, value)]
    else:
        dropped, needed = list(USERS_OWN), ["url"] if entry.served_model else []
    kept = {name: value for name, value in entry.options.items() if name not in dropped}
    return entry.model_copy(update={"options": kept, "withheld": sorted({*entry.withheld, *needed})})


def _completed(entry: _SavedReward, given: Options) -> dict[str, Any]:
    entry = _without_private(entry)
    if lacking := [name for name in entry.withheld if name not in given or (entry.served_model and not given[name])]:
        served = f" for the model `{entry.served_model}`" if entry.served_model else ""
        raise IncompleteRanker(
            f"This model ranks its comments with `{entry.name}`, whose `{lacking[0]}` is not saved with it. Give "
            f"your own{served} (--reward_options '{{{entry.name}: {{{lacking[0]}: ...}}}}'), or ask for one unranked "
            "comment (--k 1)."
        )
    if entry.kind == LLM_JUDGE and not entry.served_model and given.get("url"):
        raise UserError(f"The saved `{entry.name}` is a local model. For an endpoint, pass --reward {LLM_JUDGE}:MODEL.")
    return {**entry.options, **given}


def _source(entry: _SavedReward, plugins: dict[str, str]) -> str:
    if entry.served_model:
        return f"{LLM_JUDGE}:{entry.served_model}"
    return parse_spec(plugins[entry.name]).source if entry.name in plugins else entry.name
