"""Pretrained models that turn texts and images into unit vectors."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModel

from visp_trl.data.images import ImageLike
from visp_trl.errors import UserError
from visp_trl.models.pixels import PixelSpec
from visp_trl.models.pretrained import load_tokenizer, load_weights
from visp_trl.models.texts import SAMPLE_TEXTS, Encoded, encode_each, longest_input, run_unpadded, trying_out
from visp_trl.runtime import autocast

_BATCH_SIZE = 32


class _Embedder:
    def __init__(self, name: str, device: torch.device, precision: str) -> None:
        self.model = load_weights(AutoModel, name).to(device).eval()
        self.tokenizer, self.precision = load_tokenizer(name), precision
        self.max_length = longest_input(self.model, self.tokenizer)

    def save_pretrained(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def texts(self, texts: Sequence[str]) -> Tensor:
        device = self.model.device
        with autocast(device, self.precision):
            vectors = run_unpadded(self._embed_texts, self._tokenize, texts, _BATCH_SIZE, device)
        return F.normalize(vectors.float(), dim=-1)

    def _tokenize(self, texts: list[str]) -> Encoded:
        return encode_each(self.tokenizer, texts, self.max_length)

    def _embed_texts(self, **inputs: Tensor) -> Tensor:
        raise NotImplementedError


class SentenceEmbedder(_Embedder):
    """Embeds a text as the mean of an encoder's states, as MiniLM and its kin are trained to be used."""

    def __init__(self, name: str, device: torch.device, precision: str) -> None:
        super().__init__(name, device, precision)
        with trying_out(name, "a sentence model"):
            self.texts(SAMPLE_TEXTS)

    def _embed_texts(self, **inputs: Tensor) -> Tensor:
        return self.model(**inputs)[0].float().mean(1)


class ImageTextEmbedder(_Embedder):
    """Embeds texts and images in one space, with a CLIP or a SigLIP."""

    def __init__(self, name: str, device: torch.device, precision: str) -> None:
        super().__init__(name, device, precision)
        if not (hasattr(self.model, "get_image_features") and hasattr(self.model, "get_text_features")):
            raise UserError(f"`{name}` is not an image-text model such as CLIP or SigLIP.")
        self.pixels = PixelSpec.for_model(name, self.model.config)
        with trying_out(name, "an image-text model"):
            torch.dot(self.texts(SAMPLE_TEXTS)[0], self.images([Image.new("RGB", (64, 64))])[0])

    def save_pretrained(self, folder: Path) -> None:
        super().save_pretrained(folder)
        self.pixels.save_for_model(folder)

    @torch.no_grad()
    def images(self, images: Sequence[ImageLike]) -> Tensor:
        vectors = []
        for start in range(0, len(images), _BATCH_SIZE):
            pixels = torch.stack([self.pixels(image) for image in images[start : start + _BATCH_SIZE]])
            with autocast(self.model.device, self.precision):
                vectors.append(self.model.get_image_features(pixel_values=pixels.to(self.model.device)).pooler_output)
        return F.normalize(torch.cat(vectors).float(), dim=-1)

    def _tokenize(self, texts: list[str]) -> Encoded:
        if not self.model.config.model_type.startswith("siglip"):
            return super()._tokenize(texts)
        # SigLIP reads its vector at the last position, so it needs the full padding that it was trained with.
        length = self.model.config.text_config.max_position_embeddings
        padded = self.tokenizer(texts, padding="max_length", max_length=length, truncation=True)
        return {"input_ids": padded["input_ids"]}

    def _embed_texts(self, **inputs: Tensor) -> Tensor:
        return self.model.get_text_features(**inputs).pooler_output
