"""What trainers, generation and the pipeline know of a policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from visp_trl.policies.distribution import Targets

IGNORED = -100

EncodedImage = dict[str, Tensor]
"""One row's picture: its `pixel_values`, or the `states` that a frozen tower made of them, and what goes with those."""


class Step(NamedTuple):
    """(rows, vocabulary) logits of each row's next token, and the (rows, width) states behind them."""

    logits: Tensor
    states: Tensor


class Stepper(Protocol):
    """Decodes one token at a time."""

    def step(self, tokens: Tensor) -> Step:
        """Feed each row a token."""

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, in ascending order. A row may be repeated."""


class Scored(NamedTuple):
    """Shaped like the targets, with zeros for padding. A state is the one that predicted its token."""

    logprobs: Tensor
    states: Tensor


_NOT_COMPUTED: Any = None  # a caller knows what it asked for, and need not check each field


@dataclass
class PolicyOutput(ModelOutput):
    """The result of a policy's forward pass. Per-token tensors are 0 at padding, and a field not computed is None.

    Attributes:
        loss: The mean cross-entropy of `labels`.
        label_logprobs: Shaped like `labels`: the log-probability of each of their tokens.
        logprobs: (prompts, k, tokens): those of `candidates`, under the sampling rules.
        values: (prompts, k, tokens): the value head's estimates, if there is one.
        embeddings: (prompts, k, width): the mean of the decoder's last states over each candidate's tokens.
    """

    loss: Tensor = _NOT_COMPUTED
    label_logprobs: Tensor = _NOT_COMPUTED
    logprobs: Tensor = _NOT_COMPUTED
    values: Tensor = _NOT_COMPUTED
    embeddings: Tensor = _NOT_COMPUTED


class LoraScope(NamedTuple):
    adapted: Sequence[str]
    """The modules whose linear layers get adapters."""
    trained: Sequence[str]
    """The modules that train in full."""


class FrozenEncoder(NamedTuple):
    """A frozen image tower, whose outputs can be kept."""

    module: nn.Module
    settings: object
    """What else they depend on, beside its weights and the processor."""
    batched: bool
    """Whether pictures share a call, so that an output's last bits depend on its batch."""


class PolicySummary(NamedTuple):
    description: str
    sources: dict[str, str]
    """The pretrained models that it started from."""
    stock_usage: str | None = None
    """Python that writes with it without this package, if that is possible."""


class Policy(nn.Module):
    """A family gives the methods that raise here. `prompt` is what its processor makes of some rows."""

    rows_per_cpu_batch: ClassVar[int] = 32
    """How many posts a CPU writes for at once. Their comments are lost together if it is stopped."""

    value_head: nn.Linear | None
    origin: dict[str, Any]
    """What to load again to get these weights, which is all that an adapter saves of them."""
    if TYPE_CHECKING:
        config: Any
        device: torch.device
        save_pretrained: Any

    def score(self, groups: Sequence[Targets], **prompt: Any) -> list[Scored]:
        """Teacher-force every group of comments, reading each prompt once."""
        raise NotImplementedError

    def start(self, **prompt: Any) -> tuple[Stepper, Step]:
        """Read the prompts. The stepper has a row for each, and the step is that of their first tokens."""
        raise NotImplementedError

    def frozen_encoder(self) -> FrozenEncoder | None:
        raise NotImplementedError

    def encode_images(self, pictures: Sequence[EncodedImage]) -> list[EncodedImage]:
        """The same pictures, with `states` in place of `pixel_values`."""
        raise NotImplementedError

    def lora_scope(self) -> LoraScope:
        raise NotImplementedError

    def check_lengths(self, prompt: int, comment: int) -> None:
        """Refuse limits that the model has no positions for."""
        raise NotImplementedError

    def check_precision(self, precision: str) -> None:
        """Refuse one that the model cannot compute in."""

    def stock_base(self) -> dict[str, Any]:
        """The fields of PEFT's config by which Transformers finds an adapter's base. Empty if it could not load it."""
        return {}

    def describe(self) -> str:
        raise NotImplementedError

    def vocabulary_head(self) -> nn.Linear:
        raise NotImplementedError

    def forward(self, labels: Tensor | None = None, candidates: Targets | None = None, **prompt: Any) -> PolicyOutput:
        """Score reference comments, candidates or both. `labels` may be (prompts, comments, tokens)."""
        groups = [] if candidates is None else [candidates]
        if labels is not None:
            references = labels if labels.ndim == 3 else labels[:, None]
            groups.append(Targets(references, references != IGNORED))
        scored = self.score(groups, **prompt)
        fields = {}
        if labels is not None:
            fields["label_logprobs"] = scored[-1].logprobs.view_as(labels)
            fields["loss"] = -fields["label_logprobs"].sum() / groups[-1].mask.sum().clamp(min=1)
        if candidates is not None:
            logprobs, states = scored[0]
            fields["logprobs"] = logprobs
            fields["embeddings"] = states.float().sum(2) / candidates.mask.sum(2, keepdim=True).clamp(min=1)
            if self.value_head is not None:
                fields["values"] = self.values(states) * candidates.mask
        return PolicyOutput(**fields)

    def set_value_head(self, on: bool) -> None:
        if not on:
            self.value_head = None
        elif self.value_head is None:
            head = self.vocabulary_head()
            self.value_head = nn.Linear(head.in_features, 1, device=head.weight.device, dtype=torch.float32)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)
        self.config.value_head = on

    def values(self, states: Tensor) -> Tensor:
        assert self.value_head is not None
        with torch.autocast(states.device.type, enabled=False):
            return self.value_head(states.float()).squeeze(-1)

    def disable_dropout(self) -> None:
        """Zero the rates, including those that layers keep as plain numbers. `eval()` would end checkpointing too."""
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            for name, value in list(vars(module).items()):
                if isinstance(value, float) and ("dropout" in name or name == "layerdrop"):
                    setattr(module, name, 0.0)
