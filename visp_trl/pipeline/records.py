"""Give each trained stage, and the exported model, its `learnt.json`. One that is there stays as it is."""

from collections.abc import Sequence
from pathlib import Path

from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import LEARNT, Provenance
from visp_trl.evaluation.provenance import policy_provenance, rewards_provenance, specs_provenance, training_rewards
from visp_trl.pipeline.inputs import Inputs
from visp_trl.scoring.mix import RewardMix
from visp_trl.scoring.ranker import own_reward
from visp_trl.scoring.reward import RewardFunction
from visp_trl.settings.schema import Settings


def record_policy(
    folder: Path, stage: str, settings: Settings, inputs: Inputs, rewards: Sequence[str | RewardFunction] | None = None
) -> None:
    """Write what a policy has learnt from into its folder.

    `stage` is `sft`, `ppo` or `model`. `rewards` are the RL stage's, where they are not those of the settings.
    """
    if (folder / LEARNT).exists():
        return
    run = Path(str(settings.output_dir))
    if inputs.reward_stage and own_reward(run).exists():  # it may have no record yet
        inputs.reward_stage.record(own_reward(run))
    if stage == "model" and (last := Provenance.read(run / ("sft" if settings.ppo.skipped else "ppo"))):
        last.save(folder)
        return
    tuned = [config.metric_for_best_model and not config.skipped for config in (settings.sft, settings.ppo)]
    is_tuned = tuned[0] if stage == "sft" else any(tuned)
    # An extra example's image is a training row's.
    trained = ExampleHashes.of([*inputs.posts.train, *inputs.extra_posts])
    provenance = Provenance(trained, ExampleHashes.of(inputs.posts.validation if is_tuned else ()), seed=settings.seed)
    given = training_rewards(settings, stage) if rewards is None else rewards
    specs = [reward for reward in given if isinstance(reward, str)]
    provenance |= specs_provenance(specs, run, settings.reward_options)
    provenance |= rewards_provenance([RewardMix.of(reward) for reward in given if not isinstance(reward, str)])
    if settings.sft_model:
        provenance |= policy_provenance(settings.sft_model)
    provenance.save(folder)
