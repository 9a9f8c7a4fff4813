"""The policy: an image-text encoder whose output leads the input of a text encoder-decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedConfig
from transformers.utils import ModelOutput

from visp_trl.data.prompts import CONTROL_LABELS, build_prompt
from visp_trl.errors import UserError
from visp_trl.models.distribution import Targets
from visp_trl.models.encoders import DESCRIPTIONS, build_encoder, encoder_kind, pretrained_towers
from visp_trl.models.packed_bart import PackedBart
from visp_trl.models.pretrained import (
    CompositeModel,
    config_from_dict,
    config_to_dict,
    load_config,
    load_tokenizer,
    load_weights,
    public_name,
)
from visp_trl.models.seq2seq import Memory, Seq2Seq
from visp_trl.settings.schema import BERT, FUSIONS
from visp_trl.storage import FORMAT_VERSION

IGNORED = -100
ADAPTER_BASE = "adapter_base.json"
# Adam moves a weight by about the learning rate a step. At that pace a control would take many epochs to matter.
_CONTROL_GAIN = 30


class VispConfig(PreTrainedConfig):
    model_type = "visp"

    format_version: int = FORMAT_VERSION
    fusion: str = "cls"
    text_tower: dict[str, Any] | None = None
    encoder_kind: str | None = None
    encoder_towers: list[dict[str, Any]] | None = None
    freeze_image_encoder: bool = False
    value_head: bool = False
    control_vectors: bool = False
    """Each label that a prompt asks for adds a learnt vector to all of the prompt's encoded tokens."""
    decoder_prefix: list[int] | None = None
    """The tokens that open every comment. They are fed, never drawn or scored."""
    sources: dict[str, str] | None = None
    """The names of the pretrained models that the policy started from."""

    def describe(self) -> str:
        names = self.sources or {}
        if self.encoder_kind is None:
            return f"{names['text_model']} with no image encoder"
        state = "frozen" if self.freeze_image_encoder else "trained"
        encoder = f"{DESCRIPTIONS[self.encoder_kind]} ({names['image_encoder']}, {state})"
        return f"{names['text_model']} with {encoder}, `{self.fusion}` fusion"


@dataclass
class PolicyOutput(ModelOutput):
    """Per-token tensors are 0 at padding."""

    loss: Tensor | None = None
    """Mean cross-entropy of `labels`."""
    label_logprobs: Tensor | None = None
    """(prompts, tokens)"""
    logprobs: Tensor | None = None
    """(prompts, k, tokens), of the candidates under the sampling rules."""
    values: Tensor | None = None
    """(prompts, k, tokens), if there is a value head."""
    embeddings: Tensor | None = None
    """(prompts, k, width): the masked mean of the decoder's last states."""


class VispModel(CompositeModel):
    config_class = VispConfig
    base_model_prefix = "visp"

    def __init__(self, config: VispConfig, text_model: Any = None, towers: list[Any] | None = None) -> None:
        super().__init__(config)
        self.text_model = text_model or AutoModelForSeq2SeqLM.from_config(config_from_dict(config.text_tower or {}))
        self.image_encoder: Any = None
        self.image_projection: nn.Linear | None = None
        self.value_head: nn.Linear | None = None
        if config.fusion != "none":
            self.image_encoder = build_encoder(config, towers)
            self.image_projection = nn.Linear(
                self.image_encoder.width, self.text_model.get_input_embeddings().embedding_dim
            )
        self.control_vectors: nn.Linear | None = None
        if config.control_vectors:
            width = self.text_model.get_input_embeddings().embedding_dim
            self.control_vectors = nn.Linear(len(CONTROL_LABELS), width, bias=False)
            nn.init.zeros_(self.control_vectors.weight)
        if config.value_head:
            self.add_value_head()
        # What to load again to get these weights, which is all that an adapter saves of them.
        self.origin: dict[str, Any] = {}
        self.post_init()

    @classmethod
    def from_parts(
        cls,
        text_model: str,
        image_encoder: str,
        *,
        fusion: str = "cls",
        freeze_image_encoder: bool = False,
        vilt_tokenizer: str = BERT,
        control_vectors: bool = False,
    ) -> Self:
        """An untrained policy from an encoder-decoder and a ViLT, ViT or SigLIP checkpoint."""
        if fusion not in FUSIONS:
            raise UserError(f"fusion must be one of {', '.join(FUSIONS)}, not {fusion!r}.")
        _check_text_model(text_model)
        text, tokenizer = load_weights(AutoModelForSeq2SeqLM, text_model), load_tokenizer(text_model)
        config = VispConfig(
            fusion=fusion,
            text_tower=config_to_dict(text.config),
            freeze_image_encoder=freeze_image_encoder,
            control_vectors=control_vectors,
            decoder_prefix=_decoder_prefix(text, tokenizer),
            sources={"text_model": public_name(text_model)},
        )
        towers = None
        if fusion != "none":
            towers = pretrained_towers(image_encoder, fusion, vilt_tokenizer)
            config.encoder_kind = encoder_kind(image_encoder)
            config.encoder_towers = [config_to_dict(tower.config) for tower in towers]
            config.sources = {**(config.sources or {}), "image_encoder": public_name(image_encoder)}
        model = cls(config, text, towers)
        model._start_projection(tokenizer)
        names = {"text_model": text_model, "image_encoder": image_encoder, "vilt_tokenizer": vilt_tokenizer}
        model.origin = {key: _reloadable(name) for key, name in names.items()}
        return model.eval()

    @classmethod
    def from_pretrained(cls, name: str | Path, **options: Any) -> Self:
        """A saved policy. A local adapter is merged into its base."""
        if Path(name, ADAPTER_BASE).exists():
            from visp_trl.models.lora import load_adapted

            model = load_adapted(Path(name)).merge_and_unload().requires_grad_(True).eval()
        else:
            model = super().from_pretrained(name, **options)
        if isinstance(model, cls):
            model.origin = {"policy": _reloadable(str(name))}
        return model

    def _start_projection(self, tokenizer: Any) -> None:
        if self.image_projection is None:
            return
        with torch.no_grad():
            embed = self.text_model.get_input_embeddings()
            if self.config.fusion == "tokens":
                self.image_projection.weight.normal_(
                    std=embed.weight.std().item() / self.image_projection.in_features**0.5
                )
                self.image_projection.bias.zero_()
            else:
                # The image starts as a copy of the prompt's first word, which tells the pretrained model nothing new.
                first_word = tokenizer(build_prompt({"target": ""}, ()), add_special_tokens=False)["input_ids"][0]
                self.image_projection.weight.zero_()
                self.image_projection.bias.copy_(embed(torch.tensor(first_word)))

    def add_value_head(self) -> None:
        if self.value_head is None:
            self.value_head = nn.Linear(
                self.text_model.get_output_embeddings().in_features, 1, device=self.text_model.device
            )
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)
        self.config.value_head = True

    def remove_value_head(self) -> None:
        self.value_head, self.config.value_head = None, False

    def get_input_embeddings(self) -> nn.Module:
        return self.text_model.get_input_embeddings()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.image_encoder is not None and self.config.freeze_image_encoder:
            self.image_encoder.eval().requires_grad_(False)
        return self

    @property
    def seq2seq(self) -> Seq2Seq:
        runner = PackedBart if PackedBart.supports(self.text_model) else Seq2Seq
        return runner(self.text_model, self.config.decoder_prefix)

    def fuse(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        pixel_values: Sequence[Tensor] | None = None,
        encoder_input_ids: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        image_states: Tensor | None = None,
        asked: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The text encoder's input embeddings and their mask.

        `image_states` stands in for a frozen encoder. `asked` acts later, in `encode`.
        """
        if self.image_encoder is None or self.image_projection is None:
            return self.seq2seq.embed(input_ids), attention_mask.bool()
        if image_states is None:
            image_states = self.image_encoder(pixel_values, encoder_input_ids, encoder_attention_mask)
        image = self.image_projection(F.layer_norm(image_states.float(), image_states.shape[-1:])).float()
        if self.config.fusion == "tokens":
            assert encoder_attention_mask is not None
            return image, F.pad(encoder_attention_mask.bool(), (1, 0), value=True)
        embeddings = torch.cat([image, self.seq2seq.embed(input_ids)], dim=1)
        return self._keep_positions(embeddings), F.pad(attention_mask.bool(), (1, 0), value=True)

    def _keep_positions(self, embeddings: Tensor) -> Tensor:
        """Leave the prompt at BART's own positions. Moved up by one, its cross-entropy changes by 6%."""
        table = getattr(self.text_model.get_encoder(), "embed_positions", None)
        if table is None or self.text_model.config.model_type != "bart":
            return embeddings
        # The encoder will add position i to input i. The image shares position 1 with the prompt's first word.
        added = table.weight[table.offset : table.offset + embeddings.shape[1]]
        return embeddings + (torch.cat([added[1:2], added[:-1]]) - added)

    def encode(self, **prompt: Any) -> Memory:
        memory = self.seq2seq.encode(*self.fuse(**prompt))
        if self.control_vectors is None or "asked" not in prompt:
            return memory
        # The decoder seldom attends to a label's word. This reaches it wherever it looks.
        shift = _CONTROL_GAIN * self.control_vectors(prompt["asked"])
        return Memory(memory.states + shift[:, None], memory.mask)

    def forward(self, labels: Tensor | None = None, candidates: Targets | None = None, **prompt: Any) -> PolicyOutput:
        """Score reference comments, candidates or both, encoding each prompt once. `prompt` is from the processor."""
        groups = [] if candidates is None else [candidates]
        if labels is not None:
            groups.append(Targets(labels[:, None], labels[:, None] != IGNORED))
        scored = self.seq2seq.score(self.encode(**prompt), groups)
        fields = {}
        if labels is not None:
            fields["label_logprobs"] = scored[-1].logprobs[:, 0]
            fields["loss"] = -fields["label_logprobs"].sum() / groups[-1].mask.sum()
        if candidates is not None:
            logprobs, states = scored[0]
            fields["logprobs"] = logprobs
            fields["embeddings"] = states.float().sum(2) / candidates.mask.sum(2, keepdim=True).clamp(min=1)
            if self.value_head is not None:
                fields["values"] = self.values(states) * candidates.mask
        return PolicyOutput(**fields)

    def values(self, states: Tensor) -> Tensor:
        assert self.value_head is not None
        with torch.autocast(states.device.type, enabled=False):
            return self.value_head(states.float()).squeeze(-1)


def _check_text_model(name: str) -> None:
    config = load_config(name)
    if not config.is_encoder_decoder:
        raise UserError(
            f"The text model must be an encoder-decoder such as BART or T5; `{name}` is {config.model_type}."
        )


def _decoder_prefix(model: Any, tokenizer: Any) -> list[int]:
    """The start token, then whatever the tokenizer puts before a text: `</s><s>` for BART, `<pad>` for T5."""
    start = getattr(model.config, "decoder_start_token_id", None)
    if start is None:
        start = model.generation_config.decoder_start_token_id
    wrapped = tokenizer(text_target="a")["input_ids"]
    first = wrapped.index(tokenizer(text_target="a", add_special_tokens=False)["input_ids"][0])
    return [tokenizer.pad_token_id if start is None else start, *wrapped[:first]]


def _reloadable(name: str) -> str:
    return str(Path(name).absolute()) if Path(name).exists() else name


AutoConfig.register(VispConfig.model_type, VispConfig)
