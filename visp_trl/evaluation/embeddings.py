"""Metrics that compare embeddings: Sent-BERT, and image-text incongruity."""

from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np
import torch

from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.evaluation.columns import column, having
from visp_trl.evaluation.statistics import MetricStats, mean
from visp_trl.models.embedders import ImageTextEmbedder
from visp_trl.models.pretrained import loading, locate


class SentenceScorer:
    """The cosine of a completion's sentence vector to the reference's (`sent_bert`) and to the target's."""

    def __init__(self, name: str, rows: Sequence[Row], device: torch.device) -> None:
        if not find_spec("sentence_transformers"):
            raise UserError('It needs sentence-transformers. In the visp-trl checkout, run: pip install ".[metrics]".')
        from sentence_transformers import SentenceTransformer

        with loading(name):
            self.model = SentenceTransformer(locate(name), device=str(device), model_kwargs={"dtype": torch.float32})
        self.tokenizer = self.model.tokenizer
        self.compared = {
            key: (self._embed(column(rows, source)), scale, having(rows, source))
            for key, source, scale in (("sent_bert", "text", 100), ("target_relevance", "target", 1))
            if having(rows, source).any()
        }

    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        return self.model.encode(list(texts), normalize_embeddings=True, show_progress_bar=False)

    def __call__(self, texts: Sequence[str]) -> dict[str, MetricStats]:
        embedded = self._embed(texts)
        return {
            key: mean((embedded * vectors).sum(1), scale).only(covered)
            for key, (vectors, scale, covered) in self.compared.items()
        }


class IncongruityScorer:
    """1 - the cosine of a CLIP or SigLIP model's image and text vectors."""

    def __init__(self, name: str, rows: Sequence[Row], device: torch.device, precision: str) -> None:
        self.embedder = ImageTextEmbedder(name, device, precision)
        self.tokenizer = self.embedder.tokenizer
        self.images = self.embedder.images([row["image"] for row in rows])

    def __call__(self, texts: Sequence[str]) -> dict[str, MetricStats]:
        return {"incongruity": mean((1 - (self.images * self.embedder.texts(texts)).sum(1)).tolist())}
