"""Training that learnt nothing, or that broke the weights, must not pass for finished."""

import logging
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from visp_trl.errors import UserError
from visp_trl.storage import STAMP, read_json, write_json

logger = logging.getLogger(__name__)

_FILE = "overflows.json"
_MOST_IN_A_ROW = 30  # the scale starts at 2^16 and halves each time
_ADVICE = "Start again with --mixed_precision bf16 or no, or with a lower learning rate."


class OverflowGuard(TrainerCallback):
    """Counts the steps that fp16's gradient scaler drops.

    It watches the scale: Accelerate's `optimizer_step_was_skipped` is never true of a fused optimizer.
    """

    def __init__(self, accelerator: Any) -> None:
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
            write_json(checkpoint / _FILE, {**STAMP, "dropped": self.dropped, "in_a_row": self.in_a_row})

    def load(self, checkpoint: Path) -> None:
        if (checkpoint / _FILE).exists():
            saved = read_json(checkpoint / _FILE)
            self.dropped, self.in_a_row = saved["dropped"], saved["in_a_row"]
