"""Progress, the metrics file, and stopping on a signal."""

import json
import logging
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import ProgressCallback, TrainerCallback

from visp_trl.storage import json_lines, write_text

logger = logging.getLogger(__name__)


class Progress(ProgressCallback):
    """The progress bar, with one short line for each logged step."""

    shown = ("loss", "loss/ce", "reward", "kl", "entropy", "distinct_2", "eval_loss", "eval_accuracy", "eval_reward")

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        figures = "  ".join(f"{name} {logs[name]:.3f}" for name in self.shown if name in logs)
        if figures and self.training_bar is not None:
            self.training_bar.write(f"step {state.global_step}/{state.max_steps}  {figures}", self.training_bar.fp)


class StepLog(TrainerCallback):
    """A JSON Lines file that stages share. Resuming drops the lines that the stage is about to write again."""

    def __init__(self, path: Path, stage: str) -> None:
        self.path, self.stage = path, stage

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero and self.path.exists():
            # What follows the last line break is a line that a kill cut short.
            lines = [json.loads(line) for line in self.path.read_bytes().split(b"\n")[:-1]]
            kept = [line for line in lines if line["stage"] != self.stage or line["step"] <= state.global_step]
            write_text(self.path, json_lines(kept))

    def append(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json_lines({"stage": self.stage, "step": step, **row} for row in rows))


class MetricsLog(StepLog):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if state.is_world_process_zero and "train_runtime" not in logs:
            self.append(state.global_step, [logs])


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that the first Ctrl-C or SIGTERM sets. A second Ctrl-C stops at once."""
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield requested
        return

    def request(number: int, frame: Any) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()
        logger.warning("Saving a checkpoint, then stopping. Press Ctrl-C again to stop without it.")

    previous = {number: signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
