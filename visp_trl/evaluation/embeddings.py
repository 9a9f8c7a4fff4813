"""Metrics that compare embeddings: Sent-BERT, and image-text incongruity."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import functional as F
from transformers import AutoModel

from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.evaluation.measures import Measure, mean
from visp_trl.models.pixels import PixelSpec
from visp_trl.models.pretrained import load_tokenizer, load_weights, loading, locate
from visp_trl.runtime import autocast

_BATCH_SIZE = 32


class SentenceScorer:
    def __init__(self, name: str, rows: Sequence[Row], device: torch.device) -> None:
        if not find_spec("sentence_transformers"):
            raise UserError('It needs sentence-transformers. In the visp-trl checkout, run: pip install ".[metrics]".')
        from sentence_transformers import SentenceTransformer

        with loading(name):
            self.model = SentenceTransformer(locate(name), device=str(device))
        self.references, self.targets = (self._embed([row[column] for row in rows]) for column in ("text", "target"))

    def _embed(self, texts: Sequence[str]) -> Any:
        return self.model.encode(list(texts), normalize_embeddings=True, show_progress_bar=False)

    def __call__(self, texts: Sequence[str]) -> dict[str, Measure]:
        written = self._embed(texts)
        return {
            "sent_bert": mean((written * self.references).sum(1), 100),
            "target_relevance": mean((written * self.targets).sum(1)),
        }


class IncongruityScorer:
    """1 - the cosine of a CLIP or SigLIP model's image and text vectors."""

    def __init__(self, name: str, rows: Sequence[Row], device: torch.device, precision: str) -> None:
        self.model, self.precision = load_weights(AutoModel, name).to(device).eval(), precision
        if not hasattr(self.model, "get_image_features"):
            raise UserError(f"`{name}` is not an image-text model such as CLIP or SigLIP.")
        self.tokenizer, pixels = load_tokenizer(name), PixelSpec.for_model(name, self.model.config)

        def embed(batch: Sequence[Row]) -> Any:
            return self.model.get_image_features(
                pixel_values=torch.stack([pixels(row["image"]) for row in batch]).to(device)
            )

        self.images = self._embed(embed, rows)

    def __call__(self, texts: Sequence[str]) -> dict[str, Measure]:
        length = self.model.config.text_config.max_position_embeddings

        def embed(batch: Sequence[str]) -> Any:
            # SigLIP reads its vector at the last position, so it needs the full padding that it was trained with.
            inputs = self.tokenizer(
                list(batch), padding="max_length", max_length=length, truncation=True, return_tensors="pt"
            )
            return self.model.get_text_features(input_ids=inputs["input_ids"].to(self.model.device))

        return {"incongruity": mean((1 - F.cosine_similarity(self.images, self._embed(embed, texts))).tolist())}

    @torch.no_grad()
    def _embed(self, embed: Any, items: Sequence[Any]) -> torch.Tensor:
        with autocast(self.model.device, self.precision):
            starts = range(0, len(items), _BATCH_SIZE)
            return torch.cat([embed(items[start : start + _BATCH_SIZE]).pooler_output.float() for start in starts])
