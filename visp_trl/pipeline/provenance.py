"""What a saved policy or detector has learnt from, by its record or, in format 1, by its run's settings."""

from collections.abc import Sequence
from pathlib import Path

import torch

from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.errors import UserError
from visp_trl.migrations.stopped_runs import run_splits_0_1
from visp_trl.models.pretrained import local_folder
from visp_trl.pipeline.rewards import load_run_rewards
from visp_trl.scoring.specs import parse_specs
from visp_trl.settings.loading import load_settings
from visp_trl.settings.reward_options import RewardOptions
from visp_trl.settings.schema import Settings

_NO_RECORD = "The policy, or one that it started from, has no record of what it learnt from"


def learnt_by_saved_policy(name: str | Path) -> Provenance:
    folder = local_folder(name)
    if record := Provenance.read(folder):
        return record
    run = folder.resolve().parent
    if not ((run / "run.json").exists() and (run / "config.yaml").exists()):
        return _unchecked(
            f"{_NO_RECORD}: its posts cannot be left out, nor its rewards told from the measures. On a table with no "
            "split, --seed must be that of its training."
        )
    return _from_settings(load_settings(run / "config.yaml"), run, folder.name)


def learnt_by_specs(specs: Sequence[str], run: Path, options: RewardOptions) -> Provenance:
    """What these rewards add to a policy's record. No plug-in is run, and nothing is known of one."""
    models = [spec for spec in parse_specs(specs, options) if not spec.plugin]
    return load_run_rewards(models, run, torch.device("cpu")).provenance()


def training_rewards(settings: Settings, stage: str) -> list[str]:
    """The rewards that shaped a policy by the end of `stage`. The first one labels the strength of each post."""
    if stage != "sft" and not settings.ppo.skipped:
        return settings.reward
    return settings.reward[:1] if "strength" in settings.controls else []


def _from_settings(settings: Settings, run: Path, stage: str) -> Provenance:
    learnt = Provenance(seed=settings.seed) | _unchecked(
        f"{_NO_RECORD}. Its seed, posts and rewards are those that its run's config.yaml names, as they are now; any "
        "extra text or earlier training cannot be checked."
    )
    try:
        learnt |= Provenance(trained=ExampleHashes.of(run_splits_0_1(settings).train))
    except UserError:
        learnt |= _unchecked("That run's data can no longer be read, so its posts cannot be left out.")
    try:
        learnt |= learnt_by_specs(training_rewards(settings, stage), run, settings.reward_options)
    except UserError:
        learnt |= _unchecked("That run's rewards can no longer be loaded, so they cannot be told from the measures.")
    return learnt


def _unchecked(sentence: str) -> Provenance:
    return Provenance(unchecked=frozenset([sentence]))
