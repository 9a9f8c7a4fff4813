"""The ViSP policy: an image-text encoder whose output leads the input of a text encoder-decoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from visp_trl.data.controls import CONTROL_LABELS
from visp_trl.errors import UserError
from visp_trl.models import pretrained
from visp_trl.models.pretrained import CompositeModel, StampedConfig, config_from_dict, config_to_dict
from visp_trl.policies.distribution import Targets
from visp_trl.policies.interface import EncodedImage, FrozenEncoder, LoraScope, Policy, Scored, Step, Stepper
from visp_trl.policies.lora import adapter_base, attach_adapter, is_adapter, merged
from visp_trl.policies.prompts import build_prompt
from visp_trl.policies.visp.encoders import DESCRIPTIONS, build_encoder, encoder_kind, pretrained_encoders
from visp_trl.policies.visp.seq2seq import Memory, Seq2Seq
from visp_trl.policies.visp.text_models import decoder_prefix, load_text_model, runner
from visp_trl.settings.schema import BERT, FUSIONS

# Adam moves a weight by about the learning rate a step. At that pace a control would take many epochs to matter.
_CONTROL_GAIN = 30


class VispConfig(StampedConfig):
    """The architecture of a `VispModel`, as config.json stores it. `VispModel.from_parts` fills it in.

    Args:
        fusion: What the text model gets from the image encoder: its `cls` vector, all its `tokens`, or `none`.
        text_tower: The config of the encoder-decoder.
        encoder_kind: `vilt`, `vilt_from_vit` or `siglip`; None without an image encoder.
        encoder_towers: The configs of the image encoder's parts.
        freeze_image_encoder: Whether the image encoder stays as it is.
        value_head: Whether the model has one.
        control_vectors: Whether each label that a prompt asks for adds a learnt vector to all its encoded tokens.
        decoder_prefix: The tokens that open every completion. They are fed, never sampled or scored.
        sources: The names of the pretrained models that the policy started from.
    """

    model_type = "visp"

    fusion: str = "cls"
    text_tower: dict[str, Any] | None = None
    encoder_kind: str | None = None
    encoder_towers: list[dict[str, Any]] | None = None
    freeze_image_encoder: bool = False
    value_head: bool = False
    control_vectors: bool = False
    decoder_prefix: list[int] | None = None
    sources: dict[str, str] | None = None

    def describe(self) -> str:
        names = self.sources or {}
        if self.encoder_kind is None:
            return f"{names['text_model']} with no image encoder"
        state = "frozen" if self.freeze_image_encoder else "trained"
        encoder = f"{DESCRIPTIONS[self.encoder_kind]} ({names['image_encoder']}, {state})"
        return f"{names['text_model']} with {encoder}, `{self.fusion}` fusion"


class VispModel(Policy, CompositeModel):
    """The paper's policy. Build a new one with `from_parts`, or load a saved one with `from_pretrained`.

    Args:
        config: The architecture.
        text_model: A pretrained encoder-decoder, in place of the random one that `config` describes.
        towers: Likewise, the image encoder's pretrained parts.
    """

    config_class = VispConfig
    base_model_prefix = "visp"

    def __init__(self, config: VispConfig, text_model: Any = None, towers: list[Any] | None = None) -> None:
        super().__init__(config)
        self.text_model = text_model or AutoModelForSeq2SeqLM.from_config(config_from_dict(config.text_tower or {}))
        self.image_encoder: Any = None
        self.image_projection: nn.Linear | None = None
        self.value_head = None
        width = self.text_model.get_input_embeddings().embedding_dim
        if config.fusion != "none":
            self.image_encoder = build_encoder(config, towers)
            self.image_projection = nn.Linear(self.image_encoder.width, width)
        self.control_vectors: nn.Linear | None = None
        if config.control_vectors:
            self.control_vectors = nn.Linear(len(CONTROL_LABELS), width, bias=False)
            nn.init.zeros_(self.control_vectors.weight)
        self.set_value_head(config.value_head)
        self.origin = {}
        CompositeModel.post_init(self)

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
        """Build an untrained policy from pretrained models.

        Args:
            text_model: The folder or Hub id of an encoder-decoder, such as BART or T5.
            image_encoder: That of a ViLT, a ViT to start a ViLT from, or a SigLIP.
            fusion: What the text model gets from the image encoder: `cls`, `tokens` or `none`.
            freeze_image_encoder: Keep the image encoder as it is, so that its outputs can be cached.
            vilt_tokenizer: The tokenizer of a ViLT that starts from a ViT.
            control_vectors: Add learnt vectors for the length and strength that a prompt asks for.

        Returns:
            The policy, in evaluation mode.
        """
        if fusion not in FUSIONS:
            raise UserError(f"fusion must be one of {', '.join(FUSIONS)}, not {fusion!r}.")
        pretrained.refuse_quantised(text_model, *([] if fusion == "none" else [image_encoder]))
        text, tokenizer = load_text_model(text_model)
        config = VispConfig(
            fusion=fusion,
            text_tower=config_to_dict(text.config),
            freeze_image_encoder=freeze_image_encoder,
            control_vectors=control_vectors,
            decoder_prefix=decoder_prefix(text, tokenizer),
            sources={"text_model": pretrained.public_name(text_model)},
        )
        towers = None
        if fusion != "none":
            towers = pretrained_encoders(image_encoder, fusion, vilt_tokenizer)
            config.encoder_kind = encoder_kind(image_encoder)
            config.encoder_towers = [config_to_dict(tower.config) for tower in towers]
            config.sources = {**(config.sources or {}), "image_encoder": pretrained.public_name(image_encoder)}
        model = cls(config, text, towers)
        model._start_projection(tokenizer)
        names = {"text_model": text_model, "image_encoder": image_encoder, "vilt_tokenizer": vilt_tokenizer}
        used = {"text_model", *(["image_encoder"] if towers else [])}
        used |= {"vilt_tokenizer"} if config.encoder_kind == "vilt_from_vit" else set()
        model.origin = {key: pretrained.pinned(name) if key in used else name for key, name in names.items()}
        return model.eval()

    @classmethod
    def from_pretrained(cls, name: str | Path, **options: Any) -> Self:
        """Load a saved policy from a folder or a Hub id, with Transformers' `options`. An adapter is merged."""
        # Transformers' own options, such as `revision`, choose the files themselves.
        folder = None if options.keys() & {"revision", "subfolder"} else pretrained.local_folder(name)
        if folder and is_adapter(folder):
            model = merged(attach_adapter(cls.under_adapter(folder), folder))
        else:
            model = super().from_pretrained(folder or name, **options)
        if folder and isinstance(model, cls):
            model.origin = {"policy": pretrained.pinned(str(name))}
        return model

    @classmethod
    def under_adapter(cls, folder: Path) -> Self:
        """The policy that a saved adapter was trained on."""
        base = adapter_base(folder)
        if "policy" in base:
            return cls.from_pretrained(base["policy"])
        with pretrained.loading(folder):
            config = VispConfig.from_pretrained(folder)
        frozen, vectors = config.freeze_image_encoder, config.control_vectors
        model = cls.from_parts(**base, fusion=config.fusion, freeze_image_encoder=frozen, control_vectors=vectors)
        model.config.decoder_prefix = config.decoder_prefix  # the one that the adapter learnt to go on from
        return model

    @torch.no_grad()
    def _start_projection(self, tokenizer: Any) -> None:
        projection, embed = self.image_projection, self.text_model.get_input_embeddings()
        if projection is None:
            return
        if self.config.fusion == "tokens":
            projection.weight.normal_(std=embed.weight.std().item() / projection.in_features**0.5)
            projection.bias.zero_()
        else:
            # The image starts as a copy of the prompt's first word, which tells the pretrained model nothing new.
            first_word = tokenizer(build_prompt({"target": "it"}, ()), add_special_tokens=False)["input_ids"][0]
            projection.weight.zero_()
            projection.bias.copy_(embed(torch.tensor(first_word)))

    def describe(self) -> str:
        return self.config.describe()

    def vocabulary_head(self) -> nn.Linear:
        return self.text_model.get_output_embeddings()

    def get_input_embeddings(self) -> nn.Module:
        return self.text_model.get_input_embeddings()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.image_encoder is not None and self.config.freeze_image_encoder:
            self.image_encoder.eval().requires_grad_(False)
        return self

    @property
    def seq2seq(self) -> Seq2Seq:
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
        embeddings, mask = self.fuse(**prompt)
        # Some encoders count positions from the ids, so each input needs one: a word's, or that of padding.
        ids = prompt["input_ids"]
        padding = self.text_model.get_encoder().config.pad_token_id or 0
        memory = self.seq2seq.encode(embeddings, mask, torch.where(mask, ids[:, :1], padding))
        if self.control_vectors is None or "asked" not in prompt:
            return memory
        # The decoder seldom attends to a label's word. This reaches it wherever it looks.
        shift = _CONTROL_GAIN * self.control_vectors(prompt["asked"])
        return Memory(memory.states + shift[:, None], memory.mask)

    def score(self, groups: Sequence[Targets], **prompt: Any) -> list[Scored]:
        return self.seq2seq.score(self.encode(**prompt), groups)

    def start(self, **prompt: Any) -> tuple[Stepper, Step]:
        return self.seq2seq.start(self.encode(**prompt))

    def frozen_encoder(self) -> FrozenEncoder | None:
        if self.image_encoder is None or not self.config.freeze_image_encoder:
            return None
        return FrozenEncoder(self.image_encoder, (self.config.fusion, self.config.encoder_kind), batched=True)

    def encode_images(self, images: Sequence[EncodedImage]) -> list[EncodedImage]:
        pixels = [image["pixel_values"].to(self.device) for image in images]
        if "ids" not in images[0]:
            return [{"states": states} for states in self.image_encoder(pixels, None, None)]
        texts = [image["ids"].to(self.device) for image in images]
        ids, mask = (pad_sequence(rows, batch_first=True) for rows in (texts, list(map(torch.ones_like, texts))))
        states = self.image_encoder(pixels, ids, mask)
        return [{"states": row[: 1 + len(text)]} for row, text in zip(states, texts, strict=True)]

    def with_image_vector(self, **prompt: Any) -> tuple[dict[str, Any], Tensor | None]:
        """The vector is the image encoder's summary, before the projection."""
        if self.image_encoder is None:
            return prompt, None
        if (states := prompt.get("image_states")) is None:
            states = self.image_encoder(
                *map(prompt.get, ("pixel_values", "encoder_input_ids", "encoder_attention_mask"))
            )
        return prompt | {"image_states": states}, states[:, 0]

    def lora_scope(self) -> LoraScope:
        """Adapt the text model. The new layers, and an image encoder that is not frozen, train in full."""
        parts = ["image_projection", "value_head", "control_vectors"]
        parts += [] if self.config.freeze_image_encoder else ["image_encoder"]
        return LoraScope(["text_model"], [name for name in parts if getattr(self, name) is not None])

    def check_lengths(self, prompt: int, completion: int) -> None:
        positions = getattr(self.text_model.get_encoder().config, "max_position_embeddings", None)
        if positions and max(prompt + 1, completion + len(self.config.decoder_prefix)) > positions:
            raise UserError(f"The text model has {positions} positions. Lower --max_prompt_length or --max_new_tokens.")


AutoConfig.register(VispConfig.model_type, VispConfig)
