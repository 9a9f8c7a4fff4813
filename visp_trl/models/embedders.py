"""Pretrained models that turn texts and pictures into unit vectors."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModel

from visp_trl.data.images import ImageLike
from visp_trl.errors import UserError
from visp_trl.models.pixels import PixelSpec
from visp_trl.models.pretrained import load_tokenizer, load_weights
from visp_trl.runtime import autocast

_BATCH_SIZE = 32
_MAX_LENGTH = 128


class _Embedder:
    def __init__(self, name: str, device: torch.device, precision: str) -> None:
        self.model = load_weights(AutoModel, name, use_safetensors=True).to(device).eval()
        self.tokenizer, self.precision = load_tokenizer(name), precision

    def save_pretrained(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def texts(self, texts: Sequence[str]) -> Tensor:
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        places = {text: index for index, text in enumerate(distinct)}
        return self._in_batches(self._embed_texts, distinct)[[places[text] for text in texts]]

    def _embed_texts(self, texts: Sequence[str]) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def _in_batches(self, embed: Callable[[Sequence[Any]], Tensor], items: Sequence[Any]) -> Tensor:
        with autocast(self.model.device, self.precision):
            batches = [embed(items[start : start + _BATCH_SIZE]) for start in range(0, len(items), _BATCH_SIZE)]
        return F.normalize(torch.cat(batches).float(), dim=-1)


class SentenceEmbedder(_Embedder):
    """The mean of a text encoder's states, as MiniLM and its kin are trained to be used."""

    def _embed_texts(self, texts: Sequence[str]) -> Tensor:
        inputs = self.tokenizer(list(texts), padding=True, truncation=True, max_length=_MAX_LENGTH, return_tensors="pt")
        inputs = inputs.to(self.model.device)
        return (self.model(**inputs)[0] * inputs["attention_mask"][..., None]).sum(1)


class ImageTextEmbedder(_Embedder):
    """A CLIP or a SigLIP."""

    def __init__(self, name: str, device: torch.device, precision: str) -> None:
        super().__init__(name, device, precision)
        if not hasattr(self.model, "get_image_features"):
            raise UserError(f"`{name}` is not an image-text model such as CLIP or SigLIP.")
        self.pixels = PixelSpec.for_model(name, self.model.config)

    def save_pretrained(self, folder: Path) -> None:
        super().save_pretrained(folder)
        self.pixels.save_for_model(folder)

    def images(self, images: Sequence[ImageLike]) -> Tensor:
        def embed(batch: Sequence[ImageLike]) -> Tensor:
            pixels = torch.stack([self.pixels(image) for image in batch]).to(self.model.device)
            return self.model.get_image_features(pixel_values=pixels).pooler_output

        return self._in_batches(embed, images)

    def _embed_texts(self, texts: Sequence[str]) -> Tensor:
        # SigLIP reads its vector at the last position, so it needs the full padding that it was trained with.
        length = self.model.config.text_config.max_position_embeddings
        inputs = self.tokenizer(
            list(texts), padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        return self.model.get_text_features(input_ids=inputs["input_ids"].to(self.model.device)).pooler_output
