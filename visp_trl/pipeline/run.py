"""An open run: its inputs are checked, and its folder is locked."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from visp_trl import launch
from visp_trl.errors import UserError
from visp_trl.hub.upload import Uploader
from visp_trl.jobs import disk_space
from visp_trl.jobs.fingerprints import fingerprint_splits, images_of
from visp_trl.pipeline import idle_settings, recipe, run_folder
from visp_trl.pipeline.inputs import Inputs, load_inputs
from visp_trl.pipeline.policies import base_models
from visp_trl.pipeline.recipe import try_losses, try_recipe
from visp_trl.pipeline.rewards import RewardStage
from visp_trl.pipeline.task import NAME_A_REWARD
from visp_trl.scoring.reward import RewardFunction
from visp_trl.settings.loading import flatten
from visp_trl.settings.schema import Settings
from visp_trl.trainers.aux_losses import AuxLoss, load_losses


@dataclass
class Run:
    settings: Settings
    """With the precision that this machine resolved."""
    folder: Path
    inputs: Inputs
    uploader: Uploader | None
    started: float
    aux_losses: Sequence[AuxLoss]
    """Those of `--aux_loss`."""
    own_rewards: Sequence[str | RewardFunction] | None = None
    """What a recipe gave PPO in place of the settings' rewards."""
    extra_rewards: Sequence[str | RewardFunction] = ()
    extra_losses: Sequence[AuxLoss] = ()
    """What the recipe gave `open_run`."""
    code_at_opening: dict[str, str] = field(default_factory=dict)
    """The hashes of those, from before their first call could change what they hold."""
    reward_awaits_sft: bool = False
    """Whether `train_reward` was called too early for a reward that trains after SFT."""


@contextmanager
def open_run(
    settings: Settings,
    extra_rewards: Sequence[str | RewardFunction] | RewardFunction | None = None,
    aux_losses: Sequence[AuxLoss] | None = None,
) -> Iterator[Run]:
    """Read and check the data, the models and the rewards, then start the run in its folder, or take it up again.

    A recipe's `extra_rewards` join `--reward`, and its `aux_losses` join `--aux_loss`. Both are tried before anything
    trains or is deleted.
    """
    started, is_declared = time.monotonic(), (extra_rewards, aux_losses) != (None, None)
    rewards, extra_losses = recipe.listed_rewards(extra_rewards or ()), recipe.listed_losses(aux_losses or ())
    described = recipe.describe([*settings.reward, *rewards] if rewards else [], extra_losses, settings)
    with RunSetup(settings) as opening:
        settings = opening.settings
        if is_declared:  # otherwise `train_ppo` may yet be given them
            recipe.refuse_lacking(described, settings)
            if not rewards:
                check_reward(settings)
        if opening.uploader and settings.use_peft:
            opening.uploader.check_adapter(base_models(settings), is_exported=settings.lora_export == "adapter")
        inputs, losses = opening.checked_inputs(extra_losses)
        settings = inputs.settings
        try_recipe(rewards, extra_losses, inputs)
        opening.claim(inputs.data, inputs.policy_size, inputs.reward_stage)
        run = Run(settings, opening.folder, inputs, opening.uploader, started, losses)
        run.extra_rewards, run.extra_losses = rewards, extra_losses
        run.code_at_opening = {name: value for name, value in described.items() if isinstance(value, str)}
        if described and launch.state().is_main_process and not run_folder.ppo_has_begun(run.folder):
            recipe.record_recipe(described, settings)
        yield run


def check_reward(settings: Settings) -> None:
    """Refuse an RL stage without a reward, unless its algorithm may find pairs in the table."""
    if not (
        settings.reward or idle_settings.with_given_epochs(settings).ppo.skipped or settings.rl_algorithm.takes_pairs
    ):
        raise UserError(f"{settings.rl_algorithm.title} needs a reward. {NAME_A_REWARD}")


class RunSetup(ExitStack):
    """The checks before a run's data is read, and those after. Leaving it waits for uploads and unlocks the folder."""

    def __init__(self, asked: Settings, uploads: bool = True) -> None:
        super().__init__()
        self.precision_was_auto = asked.mixed_precision == "auto"
        self.settings = launch.start(idle_settings.with_given_epochs(asked))
        self.folder = Path(str(asked.output_dir))
        self.identity = run_folder.run_id(self.folder, asked.overwrite_output_dir)
        self.uploader = None
        if uploads and asked.push_to_hub and launch.state().is_main_process:
            kept = None if asked.overwrite_output_dir else self.folder
            self.uploader = self.enter_context(Uploader(asked, self.identity, kept))

    def checked_inputs(
        self, extra_losses: Sequence[AuxLoss] = (), reads_every_picture: bool = True
    ) -> tuple[Inputs, list[AuxLoss]]:
        """The run's inputs, and the losses of `--aux_loss`."""
        losses = load_losses(self.settings.aux_loss, self.settings.algorithm, self.settings.seed)
        with launch.state().main_process_first():
            inputs = load_inputs(self.settings, reads_every_picture)
        self.settings = inputs.settings
        if self.settings.overwrite_output_dir or not run_folder.ppo_has_begun(self.folder):
            try_losses([*losses, *extra_losses], self.settings, inputs.posts["train"], inputs.processor)
        return inputs, losses

    def claim(
        self, data: Mapping[str, Any], policy: disk_space.Size | None = None, reward_stage: RewardStage | None = None
    ) -> None:
        """`data` has the splits of each data flag, or None."""
        settings, state = self.settings, launch.state()
        state.wait_for_everyone()  # the others are still reading the record that this replaces
        if state.is_main_process:
            self._check_outputs(data, policy, reward_stage)
            self.enter_context(run_folder.job_folder(self.folder).locked())
            hashes = {name: fingerprint_splits(splits) for name, splits in data.items()}
            run_folder.claim(settings, self.identity, hashes, state.num_processes, self.precision_was_auto)
        state.wait_for_everyone()

    def check(
        self, data: Mapping[str, Any], policy: disk_space.Size, reward_stage: RewardStage | None, has_all_data: bool
    ) -> None:
        """Refuse what `claim` would, and write nothing. Posts that are not whole yet cannot be compared."""
        self._check_outputs(data, policy, reward_stage)
        hashes = {name: fingerprint_splits(one) for name, one in data.items() if has_all_data or name != "data"}
        run_folder.check_claim(self.settings, hashes, launch.state().num_processes, self.precision_was_auto)

    def _check_outputs(
        self, data: Mapping[str, Any], policy: disk_space.Size | None, reward_stage: RewardStage | None
    ) -> None:
        images = [image for splits in data.values() for image in images_of(splits)]
        inputs = run_folder.named_inputs(flatten(self.settings)) + images
        run_folder.protect_inputs(self.folder, self.settings.overwrite_output_dir, inputs)
        self._check_space(data, policy, reward_stage)

    def _check_space(
        self, data: Mapping[str, Any], policy: disk_space.Size | None, reward_stage: RewardStage | None
    ) -> None:
        settings, again = self.settings, self.settings.overwrite_output_dir
        if (self.folder / "model").exists() and not again:
            return
        needs: dict[str, disk_space.Need] = {}

        def add(name: str, stage: Any, size: disk_space.Size, splits: Any) -> None:
            if not stage.skipped and (again or not run_folder.is_finished(self.folder / name)):
                saves = disk_space.saves_in(stage, len(splits["train"]), launch.state().num_processes)
                kept = stage.save_total_limit + bool(stage.metric_for_best_model)
                needs[name] = disk_space.stage_need(size, saves, kept, name == "ppo", settings.keep_optimizer_state)

        def add_reward() -> None:
            if reward_stage and reward_stage.trainer_settings:
                add("reward", reward_stage.trainer_settings, reward, reward_stage.data)
            elif reward.stored:
                needs["reward"] = disk_space.Need(reward.stored, reward.stored)

        trained = (
            policy if policy and not settings.use_peft else disk_space.Size(0, 0)
        )  # adapters are too small to count
        reward = reward_stage.size(trained) if reward_stage else disk_space.Size(0, 0)
        is_after_sft = reward_stage and reward_stage.time == "after_sft"
        if not is_after_sft:
            add_reward()
        if policy:
            if not settings.sft_model:
                add("sft", settings.sft, trained, data["data"])
            if is_after_sft:
                add_reward()
            add("ppo", settings.ppo, trained, data["data"])
            model = reward.stored + policy.companions
            model += 0 if settings.lora_export == "adapter" else policy.exported
            needs["model"] = disk_space.Need(model, model)
        disk_space.check_space(self.folder, needs)
