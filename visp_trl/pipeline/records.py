"""Give each trained stage, and the exported model, its `learnt.json`. One that is there stays as it is."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import LEARNT, Provenance
from visp_trl.pipeline.inputs import Inputs
from visp_trl.pipeline.provenance import learnt_by_saved_policy, learnt_by_specs, training_rewards
from visp_trl.pipeline.rewards import own_reward
from visp_trl.reports.independence import learnt_by_rewards
from visp_trl.scoring.mix import RewardMix
from visp_trl.settings.schema import Settings


def record_policy(
    folder: Path, stage: str, settings: Settings, inputs: Inputs, rewards: Sequence[Any] | None = None
) -> None:
    """`stage` is `sft`, `ppo` or `model`. `rewards` are PPO's, where they are not those of the settings."""
    if (folder / LEARNT).exists():
        return
    run = Path(str(settings.output_dir))
    if inputs.reward_stage and own_reward(run).exists():  # in format 1 it has none yet
        inputs.reward_stage.record(own_reward(run))
    if stage == "model" and (last := Provenance.read(run / ("sft" if settings.ppo.skipped else "ppo"))):
        last.save(folder)
        return
    tuned = [one.metric_for_best_model and not one.skipped for one in (settings.sft, settings.ppo)]
    is_tuned = tuned[0] if stage == "sft" else any(tuned)
    # An extra post's picture is a training post's.
    trained = ExampleHashes.of([*inputs.posts["train"], *inputs.extra_posts])
    learnt = Provenance(trained, ExampleHashes.of(inputs.posts["validation"] if is_tuned else ()), seed=settings.seed)
    specs = training_rewards(settings, stage) if rewards is None else [one for one in rewards if isinstance(one, str)]
    learnt |= learnt_by_specs(specs, run, settings.reward_options)
    learnt |= learnt_by_rewards([RewardMix.of(one) for one in rewards or () if not isinstance(one, str)])
    if settings.sft_model:
        learnt |= learnt_by_saved_policy(settings.sft_model)
    learnt.save(folder)
