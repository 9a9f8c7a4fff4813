"""The rewards and losses that a recipe gives in code, which no settings file can hold."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from visp_trl.errors import UserError
from visp_trl.pipeline import run_folder, run_record
from visp_trl.scoring.mix import RewardMix
from visp_trl.scoring.reward import RewardFunction
from visp_trl.scoring.specs import parse_specs
from visp_trl.settings.schema import Settings
from visp_trl.trainers.aux_losses import AuxLoss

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
    return [reward if isinstance(reward, str) else _in_mix(reward) for reward in rewards]


def _in_mix(function: RewardFunction) -> str:
    return " + ".join(f"{reward.name}={reward.weight:g}" for reward in RewardMix.of(function).rewards)


def describe(rewards: Rewards, losses: Sequence[AuxLoss], settings: Settings) -> dict[str, Any]:
    """Describe a recipe's rewards and losses as `run.json` keeps them: by name, and by hashes of their code."""
    functions = [reward for given in rewards if not isinstance(given, str) for reward in RewardMix.of(given).rewards]
    code = {f"the reward {reward.name}": reward.function.code for reward in functions}
    code |= {f"the loss {loss.name}": loss.function for loss in losses}
    specs = [reward for reward in rewards if isinstance(reward, str) and reward not in settings.reward]
    recipe = run_record.recipe_of(reward_names(rewards), [f"{loss.name}={loss.weight:g}" for loss in losses], code)
    return recipe | run_record.files_of_rewards(parse_specs(specs, settings.reward_options))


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
    has_own = losses or any(reward not in settings.reward for reward in rewards)
    if has_own and not settings.given.keys() & {"ppo_max_steps", "ppo_num_train_epochs"}:
        raise UserError(
            "The recipe's own rewards and losses would have no effect: the config leaves the second stage out. "
            "Give it --ppo_max_steps N, or say that it is not wanted with --ppo_max_steps 0."
        )


def record_recipe(recipe: dict[str, Any], settings: Settings) -> None:
    """Note the recipe in the run's folder. Refuses one that differs from what the RL stage began with."""
    folder = Path(str(settings.output_dir))
    if run_folder.ppo_has_begun(folder):
        run_record.check_recipe(folder, recipe, run_folder.may_mend_rewards(folder))
    run_record.note(folder, recipe=recipe)
    run_folder.write_config(settings)
