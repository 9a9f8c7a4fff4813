"""The policy interface: all that trainers, generation and the pipeline know of a model."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from visp_trl.errors import UserError
from visp_trl.policies.distribution import Targets
from visp_trl.policies.packing import unpack

IGNORED = -100

EncodedImage = dict[str, Tensor]
"""One image as tensors: its `pixel_values`, or the `states` that a frozen vision encoder made of them."""


class Step(NamedTuple):
    """A decoding step: the (rows, vocabulary) `logits` of each row's next token, and its (rows, width) `states`."""

    logits: Tensor
    states: Tensor


class Stepper(Protocol):
    """Decodes one token at a time, and keeps the cache of keys and values between steps."""

    def step(self, tokens: Tensor) -> Step:
        """Feed each row its token of `tokens`, (rows,), and predict the next."""

    def select(self, rows: Tensor) -> None:
        """Go on with the rows at these indices, which are in ascending order and may repeat."""


class Scored(NamedTuple):
    """Each target token's log-probability, and the state that predicted it: shaped like the targets, 0 at padding."""

    logprobs: Tensor
    states: Tensor
    logits: Callable[[], Tensor]
    """Computes the (real tokens, vocabulary) logits, which few callers want."""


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
        states: (prompts, k, tokens, width): those states. Each is the one that predicts its token. This and the next
            two are computed only for a loss that `needs` them.
        logits: (prompts, k, tokens, vocabulary): the model's own, before the temperature and any other sampling rule.
        image_vector: (prompts, image width): what the vision encoder made of a prompt's images; 0 if it has none.
    """

    loss: Tensor = _NOT_COMPUTED
    label_logprobs: Tensor = _NOT_COMPUTED
    logprobs: Tensor = _NOT_COMPUTED
    values: Tensor = _NOT_COMPUTED
    embeddings: Tensor = _NOT_COMPUTED
    states: Tensor = _NOT_COMPUTED
    logits: Tensor = _NOT_COMPUTED
    image_vector: Tensor = _NOT_COMPUTED


class LoraScope(NamedTuple):
    """Which of a policy's modules train under LoRA."""

    adapted: Sequence[str]
    """The modules whose linear layers get adapters."""
    trained: Sequence[str]
    """The modules that train in full."""
    layers: Sequence[str] = ()
    """The decoder's layers from the bottom up, if nothing before them must train."""


class FrozenEncoder(NamedTuple):
    """A frozen vision encoder, whose outputs can be cached."""

    module: nn.Module
    settings: object
    """What else they depend on, beside its weights and the processor."""
    batched: bool
    """Whether images share a call, so that an output's last bits depend on its batch."""


class ImageView(NamedTuple):
    """An image as a model gets it: its size in pixels, its tiles, and the decoder's tokens for it."""

    width: int
    height: int
    tiles: int = 1
    tokens: int | None = None


class PolicySummary(NamedTuple):
    """What a model card says of a saved policy."""

    description: str
    sources: dict[str, str]
    """The pretrained models that it started from."""
    stock_usage: str | None = None
    """Python that generates with it without this package, if that is possible."""
    pipeline_tag: str = "image-text-to-text"


class Policy(nn.Module):
    """A model that generates and scores completions of prompts, which may have images.

    A family implements the methods that raise here. `prompt` is always what its `PolicyProcessor` makes of some rows.
    """

    rows_per_cpu_batch: ClassVar[int] = 32
    """How many rows a CPU generates for at once. Their completions are lost together if it is stopped."""

    value_head: nn.Linear | None
    origin: dict[str, Any]
    """What to load again to get these weights, which is all that an adapter saves of them."""
    if TYPE_CHECKING:
        config: Any
        device: torch.device
        save_pretrained: Any

    def score(self, groups: Sequence[Targets], **prompt: Any) -> list[Scored]:
        """Score completions by teacher forcing, reading each prompt once.

        Args:
            groups: Sets of completions of the same prompts, such as the samples and the references.
            **prompt: The processor's output.

        Returns:
            One `Scored` for each group.
        """
        raise NotImplementedError

    def start(self, **prompt: Any) -> tuple[Stepper, Step]:
        """Read the prompts, to begin generating.

        Args:
            **prompt: The processor's output.

        Returns:
            A stepper with one row for each prompt, and the step that predicts their first tokens.
        """
        raise NotImplementedError

    def frozen_encoder(self) -> FrozenEncoder | None:
        """The vision encoder if it is frozen, so that its outputs may be cached. Otherwise None."""
        raise NotImplementedError

    def encode_images(self, images: Sequence[EncodedImage]) -> list[EncodedImage]:
        """Run the vision encoder: return the same images, with `states` in place of `pixel_values`."""
        raise NotImplementedError

    def with_image_vector(self, **prompt: Any) -> tuple[dict[str, Any], Tensor | None]:
        """The prompt with its images encoded, so that they are read once, and their vectors. None if it is blind."""
        raise NotImplementedError

    def lora_scope(self) -> LoraScope:
        """Where LoRA's adapters go, and what trains in full beside them."""
        raise NotImplementedError

    def check_lengths(self, prompt: int, completion: int) -> None:
        """Raise a `UserError` if the model has too few positions for a prompt and a completion of so many tokens."""
        raise NotImplementedError

    def check_precision(self, precision: str) -> None:
        """Raise a `UserError` if the model cannot compute in `precision`: `no`, `bf16` or `fp16`."""

    def stock_base(self) -> dict[str, Any]:
        """The fields of PEFT's config by which Transformers finds an adapter's base. Empty if it could not load it."""
        return {}

    def describe(self) -> str:
        """One line that names the model, for logs and cards."""
        raise NotImplementedError

    def vocabulary_head(self) -> nn.Linear:
        """The last layer, which turns states into logits."""
        raise NotImplementedError

    def forward(
        self,
        labels: Tensor | None = None,
        candidates: Targets | None = None,
        needs: Collection[str] = (),
        **prompt: Any,
    ) -> PolicyOutput:
        """Score reference completions, sampled candidates or both, on one reading of the prompts.

        Args:
            labels: The references' ids, padded with -100: (prompts, tokens), or (prompts, references, tokens).
            candidates: The sampled completions, with the rules that they were sampled under.
            needs: Which of `states`, `logits` and `image_vector` to give too.
            **prompt: The processor's output.

        Returns:
            The fields of `PolicyOutput` that these arguments give.
        """
        groups = [] if candidates is None else [candidates]
        if labels is not None:
            references = labels if labels.ndim == 3 else labels[:, None]
            groups.append(Targets(references, references != IGNORED))
        fields = {}
        if "image_vector" in needs:
            prompt, vector = self.with_image_vector(**prompt)
            if vector is None:
                raise UserError(f"A loss needs `image_vector`, and the policy sees no image: {self.describe()}.")
            fields["image_vector"] = vector.float()
        scored = self.score(groups, **prompt)
        if labels is not None:
            fields["label_logprobs"] = scored[-1].logprobs.view_as(labels)
            fields["loss"] = -fields["label_logprobs"].sum() / groups[-1].mask.sum().clamp(min=1)
        if candidates is not None:
            logprobs, states, logits = scored[0]
            if "states" in needs:
                fields["states"] = states.float()
            if "logits" in needs:
                fields["logits"] = unpack(logits().float(), candidates.mask)
            fields["logprobs"] = logprobs
            fields["embeddings"] = states.float().sum(2) / candidates.mask.sum(2, keepdim=True).clamp(min=1)
            if self.value_head is not None:
                fields["values"] = self.values(states) * candidates.mask
        return PolicyOutput(**fields)

    def set_value_head(self, on: bool) -> None:
        """Add a value head that starts at zero, keep the one that is there, or remove it."""
        if not on:
            self.value_head = None
        elif self.value_head is None:
            head = self.vocabulary_head()
            self.value_head = nn.Linear(head.in_features, 1, device=head.weight.device, dtype=torch.float32)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)
        self.config.value_head = on

    def values(self, states: Tensor) -> Tensor:
        """The value head's estimates in fp32: (..., width) `states` give (...)."""
        assert self.value_head is not None
        with torch.autocast(states.device.type, enabled=False):
            return self.value_head(states.float()).squeeze(-1)

    def disable_dropout(self) -> None:
        """Turn dropout off for good, also where a rate is a plain number. `eval()` would end checkpointing."""
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            for name, value in list(vars(module).items()):
                if isinstance(value, float) and ("dropout" in name or name == "layerdrop"):
                    setattr(module, name, 0.0)
