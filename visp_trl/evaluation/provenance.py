"""Find what a saved policy and its rewards have learnt from, so that an evaluation can leave it out."""

from collections.abc import Sequence
from pathlib import Path

from visp_trl.data.leaks.provenance import Provenance
from visp_trl.migrations.provenance import provenance_from_settings
from visp_trl.models.pretrained import local_folder
from visp_trl.scoring.ranker import inspect_run_rewards
from visp_trl.scoring.specs import parse_specs
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.reward_options import RewardOptions
from visp_trl.settings.schema import Settings


def policy_provenance(name: str | Path) -> Provenance:
    """The record of a saved policy, given by its folder or its Hub id."""
    folder = local_folder(name)
    run = folder.resolve().parent
    return Provenance.read(folder) or provenance_from_settings(
        run, lambda settings: specs_provenance(training_rewards(settings, folder.name), run, settings.reward_options)
    )


def rewards_provenance(sums: Sequence[WeightedSum | None]) -> Provenance:
    """What these weighted sums of rewards add to the record of a policy that they train or rank."""
    return WeightedSum([reward for rewards in sums if rewards for reward in rewards.rewards]).provenance()


def specs_provenance(specs: Sequence[str], run: Path, options: RewardOptions) -> Provenance:
    """What a run's SPECs add to a policy's record. No plug-in is run, and nothing is known of one."""
    models = [spec for spec in parse_specs(specs, options) if not spec.plugin]
    return inspect_run_rewards(models, run).provenance()


def training_rewards(settings: Settings, stage: str) -> list[str]:
    """The rewards that shaped a policy by the end of `stage`. The first one labels the strength of each example."""
    if settings.sft.is_chosen_by_reward or (stage != "sft" and not settings.ppo.skipped):
        return settings.reward
    return settings.reward[:1] if "strength" in settings.controls else []
