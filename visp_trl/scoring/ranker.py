"""Save and load the reward that ranks a model's candidates."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from visp_trl.scoring.builtin import DIP, DIP_LOGIT
from visp_trl.scoring.loading import load_builtin, load_model_reward, load_rewards, parse_spec
from visp_trl.scoring.mix import Reward, RewardMix
from visp_trl.storage import FORMAT_VERSION, check_format, read_json, write_json

RANKER_FILE = "ranker.json"


def save_ranker(mix: RewardMix, folder: Path) -> None:
    """Weights are saved. A plug-in is only named, since loading a model must run no code."""
    for index, reward in enumerate(mix.rewards):
        if hasattr(reward.function, "save_pretrained") and reward.kind != "plugin":
            reward.function.save_pretrained(folder / "ranker" / str(index))
    entries = [{"name": reward.name, "kind": reward.kind, "weight": reward.weight} for reward in mix.rewards]
    write_json(folder / RANKER_FILE, {"format_version": FORMAT_VERSION, "rewards": entries})


def saved_rewards(folder: Path) -> list[dict[str, Any]]:
    if not (folder / RANKER_FILE).exists():
        return []
    saved = read_json(folder / RANKER_FILE)
    check_format(saved["format_version"], folder)
    return saved["rewards"]


def saved_dip(folder: Path) -> Path | None:
    places = [index for index, entry in enumerate(saved_rewards(folder)) if entry["kind"] in (DIP, DIP_LOGIT)]
    return folder / "ranker" / str(places[0]) if places else None


def load_ranker(folder: Path, specs: Sequence[str], device: torch.device, precision: str) -> RewardMix:
    """The saved mix, with `specs` as its plug-ins if they are just those; else the mix of `specs` alone."""
    entries = saved_rewards(folder)
    plugins = [entry["name"] for entry in entries if entry["kind"] == "plugin"]
    given = {parse_spec(spec).name: spec for spec in specs}
    if specs and given.keys() != set(plugins):
        return load_rewards(specs, dip=saved_dip(folder), device=device, precision=precision)
    rewards = []
    for index, entry in enumerate(entries):
        if entry["kind"] == "plugin":
            spec = given[entry["name"]]
            reward = load_rewards([spec], device=device).rewards[0]
            rewards.append(reward if spec != parse_spec(spec).source else replace(reward, weight=entry["weight"]))
        else:
            kind, place = entry["kind"], folder / "ranker" / str(index)
            if kind in (DIP, "classifier"):
                _, function = load_model_reward(place, device, precision)
            else:
                function = load_builtin(kind, str(place), device, precision)
            rewards.append(Reward(entry["name"], function, entry["weight"], entry["kind"]))
    return RewardMix(rewards)
