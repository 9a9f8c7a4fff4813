"""ViLT as the policy's image-text encoder: pretrained, or started from a ViT as its authors started theirs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import ViltConfig, ViltModel, ViTModel

from visp_trl.errors import UserError
from visp_trl.models.pretrained import load_weights
from visp_trl.policies.packing import PackedAttention, run_layer

TEXT_POSITIONS = 40

_VIT_TO_VILT = {
    "layers.": "encoder.layer.",
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}
_SHARED_SIZES = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_act"),
    *("layer_norm_eps", "image_size", "patch_size", "qkv_bias"),
)


class ViltEncoder(nn.Module):
    """Runs `ViltModel`'s weights on every patch, in order. Its own forward draws patches at random."""

    def __init__(self, model: Any, *, image_summary: bool, with_tokens: bool) -> None:
        super().__init__()
        self.model = model
        self.image_summary, self.with_tokens = image_summary, with_tokens
        self.width = model.config.hidden_size

    def forward(
        self, pixel_values: Sequence[Tensor], input_ids: Tensor | None, attention_mask: Tensor | None
    ) -> Tensor:
        """Encode to the (rows, 1, width) [CLS] vector, followed for `tokens` fusion by the prompt's states."""
        embeddings = self.model.embeddings
        text_type, image_type = embeddings.token_type_embeddings.weight[:2]
        images = [patches + image_type for patches in self._embed_images(pixel_values)]
        if input_ids is None or attention_mask is None:
            texts = [patches[:0] for patches in images]
        else:
            padded = embeddings.text_embeddings(input_ids=input_ids) + text_type
            texts = list(padded[attention_mask.bool()].split(attention_mask.sum(1).tolist()))

        lengths = [len(text) + len(image) for text, image in zip(texts, images, strict=True)]
        attention = PackedAttention(lengths, lengths, text_type.device)
        states = torch.cat([part for row in zip(texts, images, strict=True) for part in row])
        for layer in self.model.encoder.layer:
            states = run_layer(_layer, layer, states, attention)

        outputs = []
        for row, text in zip(states.split(lengths), texts, strict=True):
            summary = row[len(text) if self.image_summary else 0][None]
            outputs.append(torch.cat([summary, row[: len(text)]]) if self.with_tokens else summary)
        return self.model.layernorm(pad_sequence(outputs, batch_first=True))

    def _embed_images(self, pixel_values: Sequence[Tensor]) -> list[Tensor]:
        embeddings, config = self.model.embeddings, self.model.config
        patch, side = config.patch_size, config.image_size // config.patch_size
        grids = [(image.shape[1] // patch, image.shape[2] // patch) for image in pixel_values]
        patches = [image.unfold(1, patch, patch).unfold(2, patch, patch) for image in pixel_values]
        flat = torch.cat([image.permute(1, 2, 0, 3, 4).flatten(2).flatten(0, 1) for image in patches])
        projection = embeddings.patch_embeddings.projection
        projected = F.linear(flat, projection.weight.flatten(1), projection.bias)

        table = embeddings.position_embeddings[:, 1:].mT.unflatten(2, (side, side))
        positions = {
            grid: F.interpolate(table, grid, mode="bilinear", align_corners=True)[0].flatten(1).T
            for grid in dict.fromkeys(grids)
        }
        class_token = embeddings.cls_token[0] + embeddings.position_embeddings[:, 0]
        rows = projected.split([down * across for down, across in grids])
        return [
            embeddings.dropout(torch.cat([class_token, row + positions[grid]]))
            for row, grid in zip(rows, grids, strict=True)
        ]


def _layer(layer: Any, states: Tensor, attention: PackedAttention) -> Tensor:
    module, source = layer.attention.attention, layer.layernorm_before(states)
    dropout = module.dropout.p if layer.training else 0.0
    query, key, value = module.query(source), module.key(source), module.value(source)
    attended = attention(query, key, value, module.num_attention_heads, dropout)
    states = states + layer.attention.output(attended, states)
    return layer.output(layer.intermediate(layer.layernorm_after(states)), states)


def vilt_from_vit(name: str, tokenizer: Any) -> Any:
    """A `ViltModel` with the ViT's weights and an untrained text side, the same on every call."""
    vit = load_weights(ViTModel, name, add_pooling_layer=False)
    config = ViltConfig(
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        max_position_embeddings=TEXT_POSITIONS,
        **{size: getattr(vit.config, size) for size in _SHARED_SIZES},
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = ViltModel(config, add_pooling_layer=False)
    nn.init.zeros_(model.embeddings.token_type_embeddings.weight)
    # At their default size of 1, the random text embeddings would drown what [CLS] gathers from the image.
    nn.init.constant_(model.embeddings.text_embeddings.LayerNorm.weight, config.initializer_range)

    weights = {}
    for key, tensor in vit.state_dict().items():
        for theirs, ours in _VIT_TO_VILT.items():
            key = key.replace(theirs, ours)
        weights[key] = tensor
    report = model.load_state_dict(weights, strict=False)
    text_side = ("embeddings.text_embeddings.", "embeddings.token_type_embeddings.")
    if lost := [key for key in report.missing_keys if not key.startswith(text_side)] + report.unexpected_keys:
        raise UserError(f"`{name}` cannot start a ViLT: {len(lost)} weights do not match, such as {lost[0]}.")
    return model
