"""What all our trainers share: batch order, logs reduced over processes, safe checkpoints and clean stops."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import broadcast_object_list, gather_object
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import ProgressCallback, Trainer, TrainerCallback, TrainingArguments

from visp_trl.errors import Interrupted, UserError
from visp_trl.launch import refuse_sharded_model, refuse_sharding_arguments
from visp_trl.trainers import checkpoints
from visp_trl.trainers.batching import WindowSampler
from visp_trl.trainers.callbacks import OverflowGuard, Progress, Schedule
from visp_trl.trainers.stopping import Outcome, RewardGuard, RewardStop, StopSignals, leave_process_group

logger = logging.getLogger(__name__)
# On a resume Trainer warns of other intervals or batch sizes than the checkpoint's, which here take effect.
logging.getLogger("transformers.trainer_utils").addFilter(
    lambda record: "do not match the ones in the `trainer_state.json`" not in record.getMessage()
)

_PRIVATE_METHODS = {
    "_save_checkpoint": ["model", "trial"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_best_model": [],
    "_determine_best_metric": ["metrics", "trial"],
}


def _check_private_methods() -> None:
    """Refuse a Transformers whose private methods changed: our overrides would silently never be called."""
    for name, parameters in _PRIVATE_METHODS.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None or list(inspect.signature(method).parameters)[1:] != parameters:
            raise _unsupported(f"Trainer.{name}")


def use_one_gpu(args: Any) -> Any:
    """Keep `Trainer` from DataParallel, which it takes for several GPUs and which cuts packed batches apart."""
    if args.n_gpu > 1:
        args._n_gpu = 1
    if args.n_gpu > 1:
        raise _unsupported("TrainingArguments._n_gpu")
    return args


def _unsupported(name: str) -> UserError:
    return UserError(
        f"visp-trl relies on {name}, which transformers {transformers.__version__} has changed or removed. "
        'Upgrade visp-trl, or run: pip install "transformers==5.27.*"'
    )


@dataclass
class BaseConfig(TrainingArguments):
    """`TrainingArguments` with the defaults that our trainers need, and without what they cannot do."""

    remove_unused_columns: bool = False
    logging_nan_inf_filter: bool = False  # the filter would log a NaN loss as the previous average
    ddp_find_unused_parameters: bool | None = False
    dataloader_pin_memory: bool = False
    early_stopping_patience: int | None = None

    def __post_init__(self) -> None:
        if self.early_stopping_patience and not (self.metric_for_best_model and self.load_best_model_at_end):
            raise UserError("early_stopping_patience needs metric_for_best_model and load_best_model_at_end.")
        if self.push_to_hub:
            raise UserError(
                "Trainer's own upload includes a pickle that holds the token. "
                "Use `visp train --push_to_hub`, `visp push`, or the model's `push_to_hub`."
            )
        refuse_sharding_arguments(self)
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        super().__post_init__()
        use_one_gpu(self)

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """The steps of warm-up. Its first has a rate of 0, so a training of one step goes without."""
        return super().get_warmup_steps(num_training_steps) if num_training_steps > 1 else 0

    @property
    def precision(self) -> str:
        return self.mixed_precision


class BaseTrainer(Trainer):
    """A `Trainer` that stops and resumes exactly. Subclasses give `compute_loss` and `validation_metrics`.

    The loss is a mean over its micro-batch.
    """

    steps_per_batch = 1
    """Optimizer steps that use the same rows. Saves and stops wait for the last of them."""

    def __init__(self, model: Any, args: BaseConfig, **options: Any) -> None:
        _check_private_methods()
        refuse_sharding_arguments(args)
        refuse_sharded_model(model)
        super().__init__(model=model, args=args, **options)
        self.model_accepts_loss_kwargs = False
        self.resumed_from: Path | None = None
        self._tracked: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._signals = StopSignals(self._stop_beside_a_hung_reward)
        self.reward_guard = RewardGuard(self, self._signals)
        self._overflows, self.schedule = OverflowGuard(self.accelerator), Schedule()
        self._kept_checkpoints: int | None = None
        self._saved_step: int | None = None
        if self.pop_callback(ProgressCallback):
            self.add_callback(Progress())

    def validation_metrics(self, dataset: Any) -> dict[str, float]:
        """The metrics on `dataset`, without the `eval_` prefix. It is called without gradients."""
        raise NotImplementedError

    def row_lengths(self) -> Sequence[int] | None:
        """Lengths to group batches by, where padding costs time."""
        return None

    def step_inputs(self, batches: list[Any]) -> list[Any]:
        """Turn a step's collated micro-batches into the inputs of `compute_loss`."""
        return batches

    def save_training_state(self, checkpoint: Path) -> None:
        """Save whatever else a resumed run needs."""

    def load_training_state(self, checkpoint: Path) -> None:
        """Read what `save_training_state` wrote."""

    def track(self, values: dict[str, Any]) -> None:
        """Have the next log line show the mean of each value, over steps and processes. NaN is "no value"."""
        for name, value in values.items():
            self._tracked[name].append(torch.as_tensor(value, dtype=torch.float32, device=self.args.device).detach())

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over all processes."""
        return self.accelerator.reduce(values.to(self.args.device), "sum")

    def train(self, resume_from_checkpoint: str | bool | None = None, **options: Any) -> Any:
        """Train. `resume_from_checkpoint=True` takes the last intact checkpoint, or starts afresh if there is none."""
        self.resumed_from, self._saved_step = self._starting_checkpoint(resume_from_checkpoint), None
        self._overflows, self.schedule = OverflowGuard(self.accelerator), Schedule()
        self.reward_guard.calls.clear()
        callbacks = self._overflows, self.schedule, (boundary := _BatchBoundary(self))
        for callback in callbacks:
            self.add_callback(callback)
        # Trainer would remove an old checkpoint before the new one is sealed, and at the end all but the best.
        self._kept_checkpoints, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            with self._signals.listening():
                try:
                    result = super().train(self.resumed_from and str(self.resumed_from), **options)
                except RewardStop as stop:
                    raise self._save_after(stop) from (stop.error and stop.error.__cause__)
        finally:
            self.args.save_total_limit, self.is_in_train = self._kept_checkpoints, False
            for callback in callbacks:
                self.remove_callback(callback)
        if boundary.stopped or self._signals.requested:
            raise self._interrupted()
        self._overflows.check_result(self.model, self.state.global_step)
        return result

    def _starting_checkpoint(self, asked: str | bool | None) -> Path | None:
        if asked is not True:
            if asked and (problem := checkpoints.damage(Path(asked))):
                raise UserError(f"{problem}. Resume from another checkpoint.")
            return Path(asked) if asked else None
        found = checkpoints.last_intact(Path(self.args.output_dir)) if self.is_world_process_zero() else None
        if last := broadcast_object_list([found])[0]:
            logger.info("Resuming from %s.", last)
        return last

    def _interrupted(self) -> Interrupted:
        step = self.state.global_step
        return Interrupted(f"Stopped after saving step {step} in {self.args.output_dir}." if step else "Stopped.")

    def _save_after(self, stop: RewardStop) -> BaseException:
        """Save the steps that are done, and return what to raise."""
        step, outcome = self.state.global_step, stop.outcome
        if step:
            self._save_checkpoint(self.model, None, [checkpoints.VALIDATION_DUE] if stop.validating else [])
            checkpoint = Path(self.args.output_dir, f"checkpoint-{step}")
            if (outcome.failed or outcome.abandoned) and self.args.should_save and checkpoint.exists():
                (checkpoint / checkpoints.STOPPED_IN_REWARD).touch()
            self.accelerator.wait_for_everyone()
        self.callback_handler.on_train_end(self.args, self.state, self.control)
        if not outcome.failed:
            return self._interrupted()
        if stop.error and not isinstance(stop.error, UserError):
            return stop.error
        saved = f"\nStep {step} is saved in {self.args.output_dir}. Mend the reward, and run the same command again."
        return UserError(f"{stop.error or 'A reward failed in another process.'}{saved if step else ''}")

    def _stop_beside_a_hung_reward(self) -> None:
        stop = self.reward_guard.agree(Outcome(abandoned=1))
        assert stop
        try:
            logger.error("%s Run the same command to go on.", self._save_after(stop))
        except UserError as error:
            logger.error("%s", error)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        self.schedule.plan(num_training_steps)
        return super().create_scheduler(num_training_steps - self.schedule.start, optimizer)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        if self.state.global_step >= self.state.max_steps:  # resumed there, Trainer would take one step too many
            self.control.should_training_stop = True
            return [], None
        return self.step_inputs(list(islice(epoch_iterator, num_batches))), None

    def get_train_dataloader(self) -> DataLoader:
        args = self.args
        sampler = WindowSampler(
            rows=len(self.train_dataset),
            batch_size=args.per_device_train_batch_size,
            accumulation=args.gradient_accumulation_steps,
            rank=args.process_index,
            processes=args.world_size,
            seed=args.seed if args.data_seed is None else args.data_seed,
            current_step=lambda: self.state.global_step,
            repeats=self.steps_per_batch,
            lengths=self.row_lengths(),
        )
        return DataLoader(
            self.train_dataset,
            batch_sampler=sampler,
            collate_fn=self.data_collator,
            num_workers=args.dataloader_num_workers,
            worker_init_fn=leave_process_group,
            pin_memory=args.dataloader_pin_memory,
            generator=torch.Generator(),  # starting an epoch must not advance the generator that dropout uses
        )

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        loss = super().training_step(model, inputs)
        if not (self.accelerator.scaler or loss.isfinite()):  # fp16's steps are the OverflowGuard's to count
            raise UserError(f"The loss is {loss.item()} at step {self.state.global_step + 1}. Lower the learning rate.")
        return loss

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        was_training = self.model.training
        self.model.eval()
        self.reward_guard.validating = True
        try:
            with torch.no_grad():
                measured = self.validation_metrics(self.eval_dataset if eval_dataset is None else eval_dataset)
        finally:
            self.reward_guard.validating = False
            self.model.train(was_training)
        if self.is_in_train:  # a judge may score each process differently, and all must stop at the same step
            (measured,) = broadcast_object_list([measured])
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in measured.items()}
        self.log(dict(metrics))
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # A user's figure may have a value in some processes only.
        if "loss" in logs and (names := list(dict.fromkeys(gather_object(list(self._tracked))))):
            blank = [torch.tensor(torch.nan, device=self.args.device)]
            series = (torch.stack(self._tracked[name] or blank) for name in names)
            local = torch.stack([torch.stack([values.nansum(), (~values.isnan()).sum()]) for values in series])
            sums = self.total(local)
            logs |= {name: total / n for name, (total, n) in zip(names, sums.tolist(), strict=True) if n}
            self._tracked.clear()
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model and its processor, without `Trainer`'s pickle of the arguments."""
        if self.args.should_save:
            self.model.save_pretrained(output_dir or self.args.output_dir)
            self.processing_class.save_pretrained(output_dir or self.args.output_dir)

    def _save_checkpoint(self, model: Any, trial: Any, marks: Sequence[str] = ()) -> None:
        if self._saved_step == self.state.global_step:
            return
        folder = Path(self.args.output_dir)
        checkpoint = folder / f"checkpoint-{self.state.global_step}"
        if self.args.should_save:
            checkpoints.discard(checkpoint)
        self.accelerator.wait_for_everyone()
        try:
            super()._save_checkpoint(model, trial)
            if self.args.should_save:
                self._overflows.save(checkpoint)
                self.schedule.save(checkpoint, self.state)
                self.save_training_state(checkpoint)
                for mark in marks:
                    (checkpoint / mark).touch()
        except Exception as error:  # safetensors and torch report a full disk with types of their own
            checkpoints.discard(checkpoint)
            raise UserError(
                f"Could not save {checkpoint} ({error}). Free some disk space and run the same command again: "
                "earlier checkpoints are intact."
            ) from error
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            checkpoints.seal(checkpoint)
            checkpoints.prune(folder, self._kept_checkpoints, self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()
        self._saved_step = self.state.global_step

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        checkpoint = Path(resume_from_checkpoint)
        checkpoints.restore_weights(self.model, checkpoint)
        self._overflows.load(checkpoint)
        self.schedule.load(checkpoint)
        self.load_training_state(checkpoint)

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if problem := checkpoints.damage_to_weights(best):
            raise UserError(f"{problem}. Run the same command again, to go on from before that checkpoint.")
        checkpoints.restore_weights(self.model, best)


class _BatchBoundary(TrainerCallback):
    """Take up a resumed run, and postpone saves, evaluations and stops until the current rows are used up."""

    def __init__(self, trainer: BaseTrainer) -> None:
        self.trainer = trainer
        self.save = self.evaluate = self.stopped = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, checkpoint = self.trainer, self.trainer.resumed_from
        if checkpoint is None:
            return
        trainer._saved_step = state.global_step
        state.compute_steps(args, state.max_steps)  # Trainer would keep the checkpoint's intervals
        self._end_if_asked(args, state, control)
        lost = checkpoints.lost_optimizer(checkpoint)
        if state.global_step == trainer.schedule.start:  # it trains on, and so can do with a new optimizer
            if not lost and isinstance(scheduler := trainer.lr_scheduler, LambdaLR):
                scheduler.last_epoch = -1
                scheduler.step()
        elif lost and state.global_step < state.max_steps:
            raise UserError(
                f"Training cannot go on without {lost}. A finished stage keeps it with --keep_optimizer_state."
            )
        if state.best_global_step and (best := checkpoint.with_name(f"checkpoint-{state.best_global_step}")).is_dir():
            state.best_model_checkpoint = str(best)  # the folder may have moved
        is_validation_due = (checkpoint / checkpoints.VALIDATION_DUE).exists()
        if is_validation_due and trainer._determine_best_metric(trainer.evaluate(), None):
            state.best_model_checkpoint = str(checkpoint)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.save |= control.should_save
        self.evaluate |= control.should_evaluate
        control.should_save = control.should_evaluate = False
        if state.global_step % self.trainer.steps_per_batch and not control.should_training_stop:
            return
        self._end_if_asked(args, state, control)
        if self.trainer.total(torch.tensor(float(self.trainer._signals.requested))):
            self.stopped = self.save = control.should_training_stop = True
        control.should_save, control.should_evaluate = self.save, self.evaluate
        self.save = self.evaluate = False

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_if_asked(args, state, control)
        control.should_save |= self.save

    def _end_if_asked(self, args: Any, state: Any, control: Any) -> None:
        """Make the step at which a callback stops training the stage's last, with a checkpoint that says so."""
        if control.should_training_stop and not self.stopped:
            state.max_steps, self.save = state.global_step, self.save or args.save_strategy != "no"
