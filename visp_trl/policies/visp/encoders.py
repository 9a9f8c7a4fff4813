"""The policy's image-text encoders. The checkpoint's type decides which one is built."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import SiglipTextModel, SiglipVisionModel, ViltModel

from visp_trl.errors import UserError
from visp_trl.models.pretrained import config_from_dict, load_config, load_tokenizer, load_weights
from visp_trl.policies.visp.vilt import ViltEncoder, vilt_from_vit

DESCRIPTIONS = {"vilt": "pretrained ViLT", "vilt_from_vit": "a ViLT started from a ViT", "siglip": "SigLIP"}
_KINDS = {"vilt": "vilt", "vit": "vilt_from_vit", "siglip": "siglip"}


class SiglipEncoder(nn.Module):
    """Encodes an image as SigLIP's pooled vector, followed for `tokens` fusion by the text encoder's states."""

    def __init__(self, vision: Any, text: Any = None) -> None:
        super().__init__()
        self.vision, self.text = vision, text
        self.width = vision.config.hidden_size
        if text is not None:
            getattr(text, "text_model", text).head = nn.Identity()  # it pools, and only the states are used

    def forward(
        self, pixel_values: Sequence[Tensor], input_ids: Tensor | None, attention_mask: Tensor | None
    ) -> Tensor:
        summary = self.vision(pixel_values=torch.stack(list(pixel_values))).pooler_output[:, None]
        if self.text is None:
            return summary
        return torch.cat([summary, self.text(input_ids=input_ids, attention_mask=attention_mask)[0]], dim=1)


def encoder_kind(name: str) -> str:
    model_type = load_config(name).model_type
    if model_type not in _KINDS:
        raise UserError(f"The image encoder must be a ViLT, a ViT or a SigLIP, and `{name}` is {model_type}.")
    return _KINDS[model_type]


def reads_prompt(kind: str | None, fusion: str, frozen: bool) -> bool:
    """Whether the encoder gets the prompt too. A frozen ViLT that started from a ViT never learns to read it."""
    return fusion == "tokens" or kind == "vilt" or (kind == "vilt_from_vit" and not frozen)


def encoder_tokenizer(name: str, vilt_tokenizer: str) -> Any:
    return load_tokenizer(vilt_tokenizer if encoder_kind(name) == "vilt_from_vit" else name)


def pretrained_encoders(name: str, fusion: str, vilt_tokenizer: str) -> list[Any]:
    kind = encoder_kind(name)
    if kind == "vilt":
        return [load_weights(ViltModel, name, add_pooling_layer=False)]
    if kind == "vilt_from_vit":
        return [vilt_from_vit(name, load_tokenizer(vilt_tokenizer))]
    classes = [SiglipVisionModel, SiglipTextModel] if fusion == "tokens" else [SiglipVisionModel]
    return [load_weights(model_class, name) for model_class in classes]


def build_encoder(config: Any, towers: list[Any] | None = None) -> ViltEncoder | SiglipEncoder:
    """Build the encoder from `pretrained_encoders`, or with weights that are still to be loaded."""
    saved = [config_from_dict(values) for values in config.encoder_towers]
    if config.encoder_kind == "siglip":
        classes = (SiglipVisionModel, SiglipTextModel)
        return SiglipEncoder(*(towers or [tower(values) for tower, values in zip(classes, saved, strict=False)]))
    return ViltEncoder(
        towers[0] if towers else ViltModel(saved[0], add_pooling_layer=False),
        image_summary=config.encoder_kind == "vilt_from_vit" and config.freeze_image_encoder,
        with_tokens=config.fusion == "tokens",
    )
