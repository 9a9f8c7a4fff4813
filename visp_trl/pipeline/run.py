"""Open a run: check its inputs, then lock and claim its folder."""

import math
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from visp_trl import launch
from visp_trl.errors import UserError
from visp_trl.hub.upload import Uploader
from visp_trl.jobs import disk_space, recipes
from visp_trl.jobs.disk_space import Need, Size
from visp_trl.jobs.fingerprints import images_of
from visp_trl.migrations.fingerprints import run_fingerprint
from visp_trl.pipeline import idle_settings, recipe, run_folder, run_record
from visp_trl.pipeline.inputs import DataByFlag, Inputs, load_inputs
from visp_trl.pipeline.rewards import RewardStage
from visp_trl.pipeline.task import NAME_A_REWARD
from visp_trl.scoring.reward import RewardFunction
from visp_trl.settings.schema import Settings, Stage
from visp_trl.trainers.aux_losses import AuxLoss, load_losses


@dataclass
class Run:
    """An open run, which `open_run` yields and the stage functions take.

    Attributes:
        settings: The settings, fitted to the task and the data, with the precision that this machine resolved.
        folder: The run's locked `output_dir`.
        inputs: The checked data, the policy's processor, the ranker and the reward model to train.
        uploader: Pushes stages to the Hub; None unless this process uploads.
        started: When the run was opened, by `time.monotonic`.
        aux_losses: The losses of `--aux_loss`.
        extra_rewards: The rewards that the recipe gave `open_run`.
        extra_losses: The losses that it gave.
        code_at_opening: The hashes of those two, from before a call could change what they hold.
        recipe_rewards: All of the RL stage's rewards, if they are not just those of the settings.
        reward_awaits_sft: Whether `train_reward` was called too early for a reward that trains after SFT.
    """

    settings: Settings
    folder: Path
    inputs: Inputs
    uploader: Uploader | None
    started: float
    aux_losses: Sequence[AuxLoss]
    extra_rewards: recipe.Rewards
    extra_losses: Sequence[AuxLoss]
    code_at_opening: dict[str, str]
    recipe_rewards: recipe.Rewards | None = None
    reward_awaits_sft: bool = False


@contextmanager
def open_run(
    settings: Settings,
    extra_rewards: Sequence[str | RewardFunction] | RewardFunction | None = None,
    aux_losses: Sequence[AuxLoss] | None = None,
) -> Iterator[Run]:
    """Check the data, the models and the rewards, then start the run in its folder, or resume it.

    The recipe's rewards and losses are tried before anything trains or is deleted.

    Args:
        settings: The run's settings, as `load_settings` returns them.
        extra_rewards: SPECs, and functions in TRL's convention, that join `--reward`.
        aux_losses: Losses that join `--aux_loss`. If both are left out, `train_ppo` may yet be given them.

    Yields:
        The `Run` that the stage functions take. Its folder stays locked until the block ends.

    Raises:
        UserError: If an input is faulty, or if the folder is in use or holds other work.

    Example:
        ```python
        with open_run(load_settings("smoke"), extra_rewards=[my_reward]) as run:
            train_sft(run)
            train_reward(run)
            train_ppo(run)
            export_model(run)
        ```
    """
    started, is_declared = time.monotonic(), (extra_rewards, aux_losses) != (None, None)
    rewards = [*settings.reward_functions, *recipe.listed_rewards(extra_rewards or ())]
    extra_losses = recipe.listed_losses(aux_losses or ())
    described = recipe.describe([*settings.reward, *rewards] if rewards else [], extra_losses, settings)
    with RunSetup(settings) as setup:
        asked, settings = settings, setup.settings
        if is_declared:  # otherwise `train_ppo` may yet be given them
            recipe.refuse_lacking(described, settings)
            if not rewards:
                check_reward(settings)
        if setup.uploader and settings.use_peft:
            start = settings.sft_model or settings.policy_model
            adapted = [start] if start else [settings.text_model, settings.image_encoder]
            setup.uploader.check_adapter(adapted, is_exported=settings.lora_export == "adapter")
        watching, writes = recipes.watcher.get(), not recipes.is_rehearsal()
        inputs, losses = setup.checked_inputs(extra_losses, not watching or watching.extracts_all)
        settings = inputs.settings
        recipe.try_recipe(rewards, extra_losses, inputs)
        for stage in ("sft", "ppo") if is_declared else ("sft",):
            recipe.check_best_metric(stage, [*settings.reward, *rewards], inputs)
        if writes:
            setup.claim(inputs.data, inputs.policy_size, inputs.reward_stage)
        hashes = {name: value for name, value in described.items() if isinstance(value, str)}
        run = Run(settings, setup.folder, inputs, setup.uploader, started, losses, rewards, extra_losses, hashes)
        if writes and described and launch.state().is_main_process and not run_folder.rl_has_begun(run.folder):
            recipe.record_recipe(described, settings)
        recipes.announce("open", run, asked=asked)
        yield run


def check_reward(settings: Settings) -> None:
    """Refuse an RL stage that has no reward, unless its algorithm may find pairs in the table."""
    is_skipped = idle_settings.with_given_epochs(settings).ppo.skipped
    if not (settings.has_reward or is_skipped or settings.rl_algorithm.takes_pairs):
        raise UserError(f"{settings.rl_algorithm.title} needs a reward. {NAME_A_REWARD}")


class RunSetup(ExitStack):
    """Opens a run step by step: joins the launch, checks the inputs, then locks and claims the folder.

    Leaving it waits for uploads and unlocks the folder.
    """

    def __init__(self, asked: Settings, uploads: bool = True) -> None:
        super().__init__()
        self.precision_was_auto = asked.mixed_precision == "auto"
        as_begun = run_record.with_steps_as_begun(asked, [asked.folder])
        self.settings = launch.start(idle_settings.with_given_epochs(as_begun))
        self.folder = asked.folder
        kept = None if asked.overwrite_output_dir else self.folder
        self.identity = (run_record.read_record(kept).get("id") if kept else None) or uuid.uuid4().hex
        self.uploader = None
        if uploads and asked.push_to_hub and launch.state().is_main_process:
            self.uploader = self.enter_context(Uploader(asked, self.identity, kept))

    def checked_inputs(
        self, extra_losses: Sequence[AuxLoss] = (), extracts_all: bool = True
    ) -> tuple[Inputs, list[AuxLoss]]:
        """Load the run's inputs and the losses of `--aux_loss`, and try every loss."""
        losses = load_losses(self.settings.aux_loss, self.settings.algorithm, self.settings.seed)
        with launch.state().main_process_first():
            inputs = load_inputs(self.settings, extracts_all)
        self.settings = inputs.settings
        if self.settings.overwrite_output_dir or not run_folder.rl_has_begun(self.folder):
            recipe.try_losses([*losses, *extra_losses], self.settings, inputs.splits.train, inputs.processor)
        return inputs, losses

    def claim(self, data: DataByFlag, policy: Size | None = None, reward_stage: RewardStage | None = None) -> None:
        """Lock the folder and record the run there, unless it holds other work or the disk has no room."""
        settings, state = self.settings, launch.state()
        state.wait_for_everyone()  # the others are still reading the record that this replaces
        if state.is_main_process:
            self._check_outputs(data, policy, reward_stage)
            self.enter_context(run_folder.job_folder(self.folder).locked())
            hashes = self._fingerprints(data)
            run_record.check_claim(settings, hashes, self.precision_was_auto)
            if run_record.trains_on(settings):
                self.enter_context(run_folder.restored_if_refused(self.folder))
            run_record.claim(settings, self.identity, hashes)
        state.wait_for_everyone()

    def check(self, inputs: Inputs) -> None:
        """Refuse what `claim` would, and write nothing. Rows that still lack their context cannot be compared."""
        self._check_outputs(inputs.data, inputs.policy_size, inputs.reward_stage)
        compared = {flag: splits for flag, splits in inputs.data.items() if flag != "data" or not inputs.unextracted}
        run_record.check_claim(self.settings, self._fingerprints(compared), self.precision_was_auto)

    def _fingerprints(self, data: DataByFlag) -> dict[str, str | None]:
        return {
            flag: run_fingerprint(splits, run_record.recorded_content(self.settings, flag))
            for flag, splits in data.items()
        }

    def _check_outputs(self, data: DataByFlag, policy: Size | None, reward_stage: RewardStage | None) -> None:
        run_folder.protect_inputs(self.settings, [image for splits in data.values() for image in images_of(splits)])
        if self.settings.overwrite_output_dir or not run_folder.has_current_model(self.folder):
            disk_space.check_space(self.folder, _space_needed(self.settings, data, policy, reward_stage))


def _space_needed(
    settings: Settings, data: DataByFlag, policy: Size | None, reward_stage: RewardStage | None
) -> dict[str, Need]:
    """Estimate the disk space of each folder that is still to be written, in the order of the stages."""
    needs: dict[str, Need] = {}

    def add(name: str, stage: Stage, size: Size, rows: int) -> None:
        if not stage.skipped and (settings.overwrite_output_dir or not run_folder.is_finished(settings.folder / name)):
            saves = math.ceil(disk_space.steps_in(stage, rows, launch.state().num_processes) / stage.save_steps)
            kept = stage.save_total_limit + bool(getattr(stage, "metric_for_best_model", None))
            needs[name] = disk_space.stage_need(size, saves, kept, name == "ppo", settings.keep_optimizer_state)

    trained = policy if policy and not settings.use_peft else Size(0, 0)  # adapters are too small to count
    reward = reward_stage.size(trained) if reward_stage else Size(0, 0)
    if reward_stage and reward_stage.trainer_settings:
        add("reward", reward_stage.trainer_settings, reward, len(reward_stage.data["train"]))
    elif reward.stored:
        needs["reward"] = Need(reward.stored, reward.stored)
    if policy and (splits := data["data"]):
        if not settings.sft_model:
            add("sft", settings.sft, trained, len(splits["train"]))
        add("ppo", settings.ppo, trained, len(splits["train"]))
        model = reward.stored + policy.bundled_models + (0 if settings.lora_export == "adapter" else policy.exported)
        needs["model"] = Need(model, model)
    first = ("sft", "reward") if reward_stage and reward_stage.time == "after_sft" else ("reward", "sft")
    return {name: needs[name] for name in (*first, "ppo", "model") if name in needs}
