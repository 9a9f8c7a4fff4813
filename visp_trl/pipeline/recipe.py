"""The user's own rewards and losses: try them before training, and record them, as no settings file can."""

import copy
import gc
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from visp_trl import launch
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.jobs.code_digests import source_digest, used_by
from visp_trl.jobs.folder import differences
from visp_trl.pipeline import run_folder, run_record
from visp_trl.pipeline.inputs import Inputs
from visp_trl.pipeline.policies import peft_config, starting_policy
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.pipeline.task import NAME_A_REWARD
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.reports.independence import check_judge
from visp_trl.runtime import autocast, machine_arguments, separate_randomness
from visp_trl.scoring.fingerprints import CODE_OF, files_of_rewards
from visp_trl.scoring.inference import try_on
from visp_trl.scoring.reward import RewardFunction
from visp_trl.scoring.specs import parse_specs
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.schema import RLSettings, Settings
from visp_trl.storage import digest
from visp_trl.trainers.aux_losses import AuxLoss
from visp_trl.trainers.rl import PPOTrainer
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout
from visp_trl.trainers.sft import SFTTrainer

logger = logging.getLogger(__name__)

Rewards = Sequence[str | RewardFunction]


def listed_rewards(rewards: Rewards | RewardFunction) -> list[str | RewardFunction]:
    """Return a recipe's rewards as a list, though it may have given a single one."""
    return [rewards] if isinstance(rewards, str) or callable(rewards) else list(rewards)


def listed_losses(losses: Sequence[AuxLoss]) -> list[AuxLoss]:
    """Return a recipe's losses as a list, and refuse anything but `AuxLoss`es."""
    if callable(losses) or not all(isinstance(loss, AuxLoss) for loss in losses):
        raise UserError('`aux_losses` takes a list of the form [AuxLoss("name", function, weight)].')
    return list(losses)


def reward_names(rewards: Rewards) -> list[str]:
    """Name each reward as a SPEC would, with its weight."""
    return [reward if isinstance(reward, str) else _weighted_names(reward) for reward in rewards]


def _weighted_names(function: RewardFunction) -> str:
    return " + ".join(f"{reward.name}={reward.weight:g}" for reward in WeightedSum.of(function).rewards)


def describe(rewards: Rewards, losses: Sequence[AuxLoss], settings: Settings) -> dict[str, Any]:
    """Describe a recipe's rewards and losses as `run.json` keeps them: by name, and by hashes of their code."""
    functions = [reward for given in rewards if not isinstance(given, str) for reward in WeightedSum.of(given).rewards]
    code = {f"the reward {reward.name}": reward.function.code for reward in functions}
    code |= {f"the loss {loss.name}": loss.function for loss in losses}
    names = {
        run_record.RECIPE_REWARDS: reward_names(rewards),
        run_record.RECIPE_LOSSES: [f"{loss.name}={loss.weight:g}" for loss in losses],
    }
    recipe: dict[str, Any] = {key: listed for key, listed in names.items() if listed}
    recipe |= {
        f"the rate of the loss {loss.name}": loss.learning_rate for loss in losses if loss.learning_rate is not None
    }
    for name, function in code.items():
        recipe[f"{CODE_OF}{name}"] = source_digest(function)
        recipe |= {f"{CODE_OF}{name}, in `{used}`": hashed for used, hashed in used_by(function).items()}
    specs = [reward for reward in rewards if isinstance(reward, str) and reward not in settings.reward]
    return recipe | files_of_rewards(parse_specs(specs, settings.reward_options))


def refuse_lacking(recipe: Mapping[str, Any], settings: Settings) -> None:
    """Refuse the settings of a recipe's run without that recipe, as they would not repeat the run."""
    given = run_record.recipe_parts(recipe)
    if lacking := [name for name in settings.from_recipe if name not in given]:
        raise UserError(
            f"These settings are from a run whose recipe gave {', '.join(lacking)} in its own code. Run a recipe that "
            "gives them to `open_run`. To train without, pass --from_recipe with nothing after it, and a new "
            "--output_dir."
        )


def refuse_unused(rewards: Rewards, losses: Sequence[AuxLoss], settings: Settings) -> None:
    """Refuse a recipe's rewards and losses in a run whose RL stage a preset, and not the user, left out."""
    gives_any = losses or any(reward not in settings.reward for reward in rewards)
    if gives_any and not settings.given.keys() & {"ppo_max_steps", "ppo_num_train_epochs"}:
        raise UserError(
            "The recipe's own rewards and losses would have no effect: the config leaves the RL stage out. "
            "Give it --ppo_max_steps N, or say that it is not wanted with --ppo_max_steps 0."
        )


def try_recipe(rewards: Sequence[str | RewardFunction], losses: Sequence[AuxLoss], inputs: Inputs) -> None:
    """Call a recipe's rewards on two rows, and check the judge against them. Without an RL stage, refuse them."""
    settings = inputs.settings
    if settings.ppo.skipped:
        refuse_unused(rewards, losses, settings)
    elif rewards:
        loaded = rewards_of_run(rewards, settings)
        try_on(loaded, inputs.processor, inputs.splits.train)
        check_independence(loaded, settings)


def check_best_metric(name: str, rewards: Rewards, inputs: Inputs) -> None:
    """Refuse a stage that is to keep its best step by a reward which is not among the `rewards`, or not there yet."""
    settings, stage = inputs.settings, getattr(inputs.settings, name)
    if not stage.is_chosen_by_reward or (name == "sft" and settings.sft_model):
        return
    asked = f"--{name}_metric_for_best_model {stage.metric_for_best_model}"
    if not rewards:
        raise UserError(f"{asked} needs a reward. {NAME_A_REWARD}")
    specs = parse_specs([reward for reward in rewards if isinstance(reward, str)], settings.reward_options)
    if name == "sft" and (late := [spec.name for spec in (*specs, *inputs.ranker) if spec.trains == "after_sft"]):
        raise UserError(f"{asked} cannot be measured, since `{late[0]}` is trained after SFT. Choose by `loss`.")
    existing = rewards_of_run([*(spec for spec in specs if not spec.trains), *filter(callable, rewards)], settings)
    names = [*(spec.name for spec in specs if spec.trains), *(reward.name for reward in existing.rewards)]
    if stage.metric_for_best_model not in (known := ["reward", *(f"reward/{name}" for name in names)]):
        raise UserError(f"{asked} is none of this run's figures: loss, {', '.join(known)}.")


def check_independence(rewards: WeightedSum, settings: Settings) -> None:
    """Refuse a judge that is among a recipe's rewards."""
    machine = launch.state().device, settings.mixed_precision
    check_judge(settings.judge, [rewards], (), settings.reward_options, (), *machine)


def record_recipe(recipe: dict[str, Any], settings: Settings) -> None:
    """Note the recipe in the run's folder. Refuses one that differs from what the RL stage began with."""
    folder = settings.folder
    if run_folder.rl_has_begun(folder):
        run_record.check_recipe(folder, recipe, run_folder.may_mend_rewards(folder))
    run_record.note(folder, recipe=recipe)
    run_record.write_config(settings)


def record_trainer(stage: str, trainer_class: type, callbacks: Sequence[Any], settings: Settings) -> None:
    """Note a stage's trainer class and callbacks. Once it has saved, another class is refused.

    Other callbacks only earn a warning, since most just watch.
    """
    folder, is_ours = settings.folder, trainer_class in (SFTTrainer, PPOTrainer)
    code = digest([source_digest(trainer_class), used_by(trainer_class)])[:8]
    now = {
        "trainer_class": None if is_ours else f"{trainer_class.__name__} (code {code})",
        "callbacks": [source_digest(callback) for callback in callbacks],
    }
    recorded = run_record.read_record(folder).get("trainers", {})
    if not run_folder.has_work(folder / stage):
        run_record.note(folder, trainers=recorded | {stage: now})
    elif changed := differences(recorded.get(stage, now), now, f"{stage}'s "):
        if changed.pop("callbacks", None):
            logger.warning("The run goes on, although the callbacks of %s have changed.", stage)
        run_folder.job_folder(folder).refuse_changes(changed.values())


def try_losses(losses: Sequence[AuxLoss], settings: Settings, rows: Sequence[Row], processor: PolicyProcessor) -> None:
    """Refuse a loss that fails on one micro-batch of the training `rows`. Every process must call it."""
    if not losses or settings.ppo.skipped:
        return
    device, size = launch.state().device, settings.ppo.per_device_train_batch_size
    referenced_first = sorted(rows, key=lambda row: not row.get("text"))[:size]
    batch = [row | {part: row.get(part) or "" for part in processor.extractors} for row in referenced_first]
    batch = (batch * size)[:size]
    accelerators = [] if device.type == "cpu" else [device]
    with (
        separate_randomness(settings.seed),
        torch.random.fork_rng(accelerators, device_type=device.type),
        TemporaryDirectory() as folder,
    ):
        config = PPOConfig(
            folder,
            algorithm=settings.algorithm,
            seed=settings.seed,
            report_to=[],
            **machine_arguments(device, settings.mixed_precision),
            **settings.ppo.model_dump(include=set(RLSettings.model_fields)),
        )
        options = {"processing_class": processor, "peft_config": peft_config(settings), "train_dataset": batch}
        LossTrial(starting_policy(settings)[0], config, aux_losses=losses, **options).run(batch)
    gc.collect()  # a trainer is full of cycles, and holds a policy


def stand_in(completions: Sequence[str], **_: object) -> list[float]:
    """Score completions in place of the run's rewards, which may not be trained yet, or may cost money."""
    return [(place + 1) / len(completions) for place in range(len(completions))]


class _TrialRollout(Rollout):
    @property
    def reward_parts(self) -> dict[str, Tensor]:
        """The stand-in answers to any reward's name."""
        return defaultdict(lambda: self.rewards, super().reward_parts)


class LossTrial(PPOTrainer):
    """An RL trainer that takes no step, and only tries copies of the losses. Its policy is thrown away afterwards."""

    caches_images = False  # an image's states depend, in their last bits, on its batch

    def __init__(self, *args: Any, aux_losses: Sequence[AuxLoss], **options: Any) -> None:
        self.tried = [loss if loss.module is None else copy.deepcopy(loss) for loss in aux_losses]
        super().__init__(*args, reward=stand_in, aux_losses=self.tried, **options)

    def run(self, rows: Sequence[Row]) -> None:
        (rollout,) = self.collect_rollouts([self.data_collator(rows)])
        rollout = _TrialRollout(**vars(rollout))
        with torch.no_grad(), autocast(self.args.device, self.args.precision):
            scored, computed = self.rescore(self.model, rollout)
        for loss in self.tried:
            with torch.enable_grad():
                # Gradients stop at these, so the policy needs no backward pass.
                leaves = {name: value.detach().float().requires_grad_() for name, value in computed.items()}
                outputs = type(computed)(**{name: leaf.clone() for name, leaf in leaves.items()})
                value, _ = loss(scored, outputs)
                if not loss.has_gradient(value, outputs, self.model):
                    raise loss.without_gradient()
                with loss.blamed():
                    gradients = torch.autograd.grad(value, list(leaves.values()), allow_unused=True)
            if not all(tensor.isfinite().all() for tensor in (value, *gradients) if tensor is not None):
                raise UserError(
                    f"The auxiliary loss `{loss.name}` or its gradient is not finite: its value is {value.item()}. "
                    "Per-token tensors are 0 at padding, so look for a division by 0, or a root or logarithm of it."
                )
