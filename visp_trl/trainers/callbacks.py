"""Progress, and the files of logged steps."""

import json
import logging
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import ProgressCallback, TrainerCallback

from visp_trl.storage import json_lines, write_text

logger = logging.getLogger(__name__)


class Progress(ProgressCallback):
    """The progress bar, with one short line for each logged step."""

    shown = (
        *("loss", "loss/ce", "reward", "tied_prompts", "kl", "entropy", "distinct_2"),
        *("eval_loss", "eval_accuracy", "eval_reward"),
    )

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        figures = "  ".join(f"{name} {logs[name]:.3f}" for name in self.shown if name in logs)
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
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if state.is_world_process_zero and "train_runtime" not in logs:
            self.append(state.global_step, [logs])


def mend_log(path: Path) -> list[dict[str, Any]]:
    """The lines of a `StepLog`. Those that are damaged, or that a kill cut short, are counted and removed."""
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
