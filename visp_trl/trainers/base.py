"""What the three trainers share: batch order, logs reduced over processes, safe checkpoints and clean stops."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import ProgressCallback, Trainer, TrainerCallback, TrainingArguments

from visp_trl.errors import Interrupted, UserError
from visp_trl.trainers import checkpoints
from visp_trl.trainers.batching import WindowSampler
from visp_trl.trainers.callbacks import Progress, stop_requests


@dataclass
class BaseConfig(TrainingArguments):
    remove_unused_columns: bool = False
    logging_nan_inf_filter: bool = False  # the filter would log a NaN loss as the previous average
    ddp_find_unused_parameters: bool | None = False
    dataloader_pin_memory: bool = False

    def __post_init__(self) -> None:
        if self.push_to_hub:
            raise UserError(
                "Trainer's own upload includes a pickle that holds the token. "
                "Use `visp train --push_to_hub`, `visp push`, or the model's `push_to_hub`."
            )
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        super().__post_init__()
        self._n_gpu = min(self.n_gpu, 1)  # DataParallel would cut packed batches apart; use one process a GPU

    @property
    def precision(self) -> str:
        return self.mixed_precision


class BaseTrainer(Trainer):
    """Subclasses give `compute_loss`, a mean over its micro-batch, and `validation_metrics`."""

    steps_per_batch = 1
    """Optimizer steps that use the same rows. Saves and stops wait for the last of them."""

    def __init__(self, model: Any, args: BaseConfig, **options: Any) -> None:
        super().__init__(model=model, args=args, **options)
        self.model_accepts_loss_kwargs = False
        self._tracked: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._stop_requested = threading.Event()
        self._stopped = False
        self._saved_step: int | None = None
        if self.pop_callback(ProgressCallback):
            self.add_callback(Progress())
        self.add_callback(_BatchBoundary(self))

    def validation_metrics(self, dataset: Any) -> dict[str, float]:
        raise NotImplementedError

    def row_lengths(self) -> Sequence[int] | None:
        """Lengths to group batches by, where padding costs time."""
        return None

    def train(self, resume_from_checkpoint: str | bool | None = None, **options: Any) -> Any:
        """`resume_from_checkpoint=True` takes the last complete checkpoint, or starts afresh if there is none."""
        if resume_from_checkpoint is True:
            last = checkpoints.last_checkpoint(Path(self.args.output_dir))
            resume_from_checkpoint = str(last) if last else None
        self._stopped, self._saved_step = False, None
        with stop_requests() as self._stop_requested:
            result = super().train(resume_from_checkpoint, **options)
        if self._stopped or self._stop_requested.is_set():
            raise Interrupted(f"Stopped after saving step {self.state.global_step} in {self.args.output_dir}.")
        return result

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
            pin_memory=args.dataloader_pin_memory,
            generator=torch.Generator(),  # starting an epoch must not advance the generator that dropout uses
        )

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        loss = super().training_step(model, inputs)
        if not (self.args.fp16 or loss.isfinite()):
            raise UserError(f"The loss is {loss.item()} at step {self.state.global_step + 1}. Lower the learning rate.")
        return loss

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        was_training = self.model.training
        self.model.eval()
        with torch.no_grad():
            measured = self.validation_metrics(self.eval_dataset if eval_dataset is None else eval_dataset)
        self.model.train(was_training)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in measured.items()}
        self.log(dict(metrics))
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def track(self, values: dict[str, Any]) -> None:
        """Have the next log line show the mean of each value, over steps and processes. NaN is "no value"."""
        for name, value in values.items():
            self._tracked[name].append(torch.as_tensor(value, device=self.args.device).detach().float())

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over all processes."""
        return self.accelerator.reduce(values.to(self.args.device), "sum")

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._tracked:
            series = [torch.stack(values) for values in self._tracked.values()]
            sums = self.total(torch.stack([torch.stack([one.nansum(), (~one.isnan()).sum()]) for one in series]))
            logs |= {name: total / n for name, (total, n) in zip(self._tracked, sums.tolist(), strict=True) if n}
            self._tracked.clear()
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The model and its processor, without `Trainer`'s pickle of the arguments."""
        if self.args.should_save:
            self.model.save_pretrained(output_dir or self.args.output_dir)
            self.processing_class.save_pretrained(output_dir or self.args.output_dir)

    def save_training_state(self, checkpoint: Path) -> None:
        """Whatever else a resumed run needs."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._saved_step == self.state.global_step:
            return
        folder = Path(self.args.output_dir)
        checkpoint = folder / f"checkpoint-{self.state.global_step}"
        if self.args.should_save:
            checkpoints.discard(checkpoint)
        self.accelerator.wait_for_everyone()
        # Trainer would remove the old checkpoint before the new one is sealed.
        keep, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            super()._save_checkpoint(model, trial)
            if self.args.should_save:
                self.save_training_state(checkpoint)
        except Exception as error:  # safetensors and torch report a full disk with types of their own
            checkpoints.discard(checkpoint)
            raise UserError(
                f"Could not save {checkpoint} ({error}). Free some disk space and run the same command again: "
                "earlier checkpoints are intact."
            ) from error
        finally:
            self.args.save_total_limit = keep
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            checkpoints.seal(checkpoint)
            checkpoints.prune(folder, keep, self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()
        self._saved_step = self.state.global_step

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        checkpoints.restore_weights(self.model, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        checkpoints.restore_weights(self.model, Path(self.state.best_model_checkpoint))

    def _run_epoch(self, *args: Any, **options: Any) -> None:
        # Resumed from its last checkpoint, Trainer would take one step too many.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **options)

    def _finalize_training(self, *args: Any, **options: Any) -> Any:
        # With a limit of one, Trainer would now delete the checkpoint that an interrupted run resumes from.
        keep, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            return super()._finalize_training(*args, **options)
        finally:
            self.args.save_total_limit = keep


class _BatchBoundary(TrainerCallback):
    """Postpone saves, evaluations and stops until the current rows are used up."""

    def __init__(self, trainer: BaseTrainer) -> None:
        self.trainer = trainer
        self.save = self.evaluate = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.save |= control.should_save
        self.evaluate |= control.should_evaluate
        control.should_save = control.should_evaluate = False
        if state.global_step % self.trainer.steps_per_batch and not control.should_training_stop:
            return
        if self.trainer.total(torch.tensor(float(self.trainer._stop_requested.is_set()))):
            self.trainer._stopped = self.save = control.should_training_stop = True
        control.should_save, control.should_evaluate = self.save, self.evaluate
        self.save = self.evaluate = False
