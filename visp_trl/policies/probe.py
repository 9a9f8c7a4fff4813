"""The model of the linear-probe reward: a linear head on a frozen vision-language policy's features.

On a thousand ratings, the head is fitted exactly, for the price of reading each completion once.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F

from visp_trl.data.rows import Row
from visp_trl.models.pretrained import loading, local_folder
from visp_trl.policies.distribution import Targets
from visp_trl.policies.reward_model import VLMRewardModel, lengths_of
from visp_trl.runtime import autocast

HEAD_FILE = "probe.safetensors"
LIKELIHOODS = 7
"""The features begin with so many figures of a completion's likelihood. The rest are its mean state."""

# The last layers are busy with the next token. These know more of whether a completion makes sense.
_DEPTH = 5 / 8


class LinearProbeModel(VLMRewardModel):
    """Scores a completion as its `features` times `head`."""

    head: Tensor

    @classmethod
    def from_pretrained(cls, name: str | Path, device: torch.device, precision: str) -> Self:
        scorer = cls.without_head(name, device, precision)
        with loading(name):
            scorer.head = load_file(local_folder(name) / HEAD_FILE)["weight"]
        return scorer

    @classmethod
    def without_head(cls, name: str | Path, device: torch.device, precision: str) -> Self:
        return super().from_pretrained(name, device, precision)

    def save_head(self, folder: Path) -> None:
        save_file({"weight": self.head}, folder / HEAD_FILE)

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        return self.features(rows) @ self.head

    @torch.no_grad()
    def features(self, rows: Sequence[Row]) -> Tensor:
        """The (rows, features) inputs of the head, on the host."""
        targets, order, prompt = self.read(rows, ends=1)
        layer = round(_DEPTH * len(self.policy.decoder.layers)) - 1
        with autocast(self.policy.device, self.precision):
            (both,) = self.policy.completion_states([targets], also_of_layer=layer, **prompt)
            last, inner = both.chunk(2, dim=1)
            on_device = Targets(targets.ids.to(last.device), targets.mask.to(last.device))
            logprobs = self.policy.logprobs(last, on_device.packed())
        lengths = lengths_of(targets)
        each = zip(logprobs.cpu().split(lengths), inner.float().cpu().split(lengths), strict=True)
        return torch.stack([completion_features(*completion) for completion in each])[torch.tensor(order).argsort()]


def completion_features(logprobs: Tensor, states: Tensor) -> Tensor:
    """One completion's features, from its (tokens,) log-probabilities and the (tokens, width) states behind them."""
    count, rising = len(logprobs), logprobs.sort().values
    parts = (logprobs, rising[:1], rising[:3], logprobs[count // 2 :], logprobs[-4:])
    likelihoods = torch.stack([logprobs.sum(), logprobs.new_tensor(count), *(part.mean() for part in parts)])
    # The first state is the prompt's, which is the same for all its completions.
    return torch.cat([likelihoods, F.normalize(states[min(1, count - 1) :], dim=1).mean(0)])
