"""Callbacks that watch any training: the progress bar, logged steps, its length, and fp16's overflows."""

import json
import logging
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from transformers import ProgressCallback, TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from visp_trl.errors import UserError
from visp_trl.storage import STAMP, json_lines, read_json, write_json, write_text

logger = logging.getLogger(__name__)

_OVERFLOWS_FILE = "overflows.json"
_SCHEDULE_FILE = "schedule.json"
_MOST_IN_A_ROW = 30  # the scale starts at 2^16 and halves each time
_ADVICE = "Start again with --mixed_precision bf16 or no, or with a lower learning rate."


class Progress(ProgressCallback):
    """The progress bar, with one short line for each logged step."""

    shown = (
        *("loss", "loss/ce", "reward", "tied_prompts", "kl", "entropy", "distinct_2"),
        *("eval_loss", "eval_accuracy", "eval_reward"),
    )

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        names = dict.fromkeys([*self.shown, best_metric_key(args)])
        figures = "  ".join(f"{name} {logs[name]:.3f}" for name in names if name in logs)
        if figures and self.training_bar is not None:
            self.training_bar.write(f"step {state.global_step}/{state.max_steps}  {figures}", sys.stderr)


class StepLog(TrainerCallback):
    """A JSON Lines file that stages share. Resuming drops the lines that the stage is about to write again."""

    def __init__(self, path: Path, stage: str) -> None:
        self.path, self.stage = path, stage

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero and self.path.exists():
            lines = mend_log(self.path)
            kept = [line for line in lines if line["stage"] != self.stage or line["step"] <= state.global_step]
            write_text(self.path, json_lines(kept))

    def append(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json_lines({"stage": self.stage, "step": step, **row} for row in rows))


class MetricsLog(StepLog):
    """Appends each logged step's metrics to its file."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if state.is_world_process_zero and "train_runtime" not in logs:
            self.append(state.global_step, [logs])


def mend_log(path: Path) -> list[dict[str, Any]]:
    """Read a `StepLog`'s lines, and remove from the file those that are damaged or that a kill cut short."""
    texts, lines = path.read_bytes().splitlines(), []
    for text in texts:
        with suppress(ValueError):
            line = json.loads(text)
            if isinstance(line, dict) and "stage" in line and isinstance(line.get("step"), int):
                lines.append(line)
    if len(lines) < len(texts):
        logger.warning("%s is damaged: removed %d unreadable line(s).", path, len(texts) - len(lines))
        write_text(path, json_lines(lines))
    return lines


def best_metric_key(args: Any) -> str:
    """The name under which a validation logs `metric_for_best_model`."""
    return f"eval_{str(args.metric_for_best_model).removeprefix('eval_')}"


class Schedule(TrainerCallback):
    """A stage's length: it ends early if validations stop improving, and trains on if it is given more steps.

    Patience is counted from the logged validations, so a resumed run stops where an unbroken one would.

    Attributes:
        spans: The first step and the planned last one of the stage, and then of each time that it trained on. Each
            has a learning-rate schedule of its own.
    """

    def __init__(self) -> None:
        self.spans: list[list[int]] = []
        self._ended_at: int | None = None

    @property
    def start(self) -> int:
        return self.spans[-1][0]

    def plan(self, last_step: int) -> None:
        if not self.spans:
            self.spans.append([0, last_step])
        elif self._ended_at is not None and last_step > self.spans[-1][1]:
            logger.info("Training on from step %d, with a new learning-rate schedule.", self._ended_at)
            self.spans.append([self._ended_at, last_step])
        else:
            self.spans[-1][1] = last_step

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_evaluate(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        key, patience = best_metric_key(args), args.early_stopping_patience
        values = {line["step"]: line[key] for line in state.log_history if key in line} if patience else {}
        if not values or state.global_step >= state.max_steps:
            return
        best = (max if args.greater_is_better else min)(values, key=values.__getitem__)
        if sum(step > max(best, self.start) for step in values) >= patience:
            logger.info("Stopping early at step %d: %s has not improved since step %d.", state.global_step, key, best)
            control.should_training_stop = True

    def save(self, checkpoint: Path, state: TrainerState) -> None:
        if self.spans not in ([], [[0, state.max_steps]]):
            write_json(checkpoint / _SCHEDULE_FILE, {**STAMP, "spans": self.spans})

    def load(self, checkpoint: Path) -> None:
        state, file = read_json(checkpoint / TRAINER_STATE_NAME), checkpoint / _SCHEDULE_FILE
        self.spans = read_json(file)["spans"] if file.exists() else [[0, state["max_steps"]]]
        self._ended_at = state["global_step"] if state["global_step"] >= state["max_steps"] else None


class OverflowGuard(TrainerCallback):
    """Counts the steps that fp16's gradient scaler drops, so that a training that learnt nothing fails.

    It watches the scale: Accelerate's `optimizer_step_was_skipped` is never true of a fused optimizer.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.dropped = self.in_a_row = 0
        self._scale = 0.0

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.accelerator.scaler:
            self._scale = self.accelerator.scaler.get_scale()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.accelerator.scaler and self.accelerator.scaler.get_scale() < self._scale:
            self.dropped, self.in_a_row = self.dropped + 1, self.in_a_row + 1
        else:
            self.in_a_row = 0
        if self.in_a_row >= _MOST_IN_A_ROW:
            raise UserError(f"fp16 overflowed in {self.in_a_row} steps in a row, so they taught nothing. {_ADVICE}")

    def check_result(self, model: Any, steps: int) -> None:
        if self.dropped >= steps > 0:
            raise UserError(f"fp16 overflowed in all {steps} steps, so the model learnt nothing. {_ADVICE}")
        if self.dropped > steps / 4:
            logger.warning("fp16 overflowed in %d of %d steps, which taught nothing.", self.dropped, steps)
        for name, weight in model.named_parameters():
            if weight.requires_grad and not weight.isfinite().all():
                raise UserError(f"Training left {name} with values that are not finite. Lower the learning rate.")

    def save(self, checkpoint: Path) -> None:
        if self.dropped:
            write_json(checkpoint / _OVERFLOWS_FILE, {**STAMP, "dropped": self.dropped, "in_a_row": self.in_a_row})

    def load(self, checkpoint: Path) -> None:
        if (checkpoint / _OVERFLOWS_FILE).exists():
            saved = read_json(checkpoint / _OVERFLOWS_FILE)
            self.dropped, self.in_a_row = saved["dropped"], saved["in_a_row"]
