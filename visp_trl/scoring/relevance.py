"""Rewards for staying on the subject."""

from collections.abc import Sequence
from typing import Any

import torch

from visp_trl.data.images import ImageLike
from visp_trl.data.tables.cells import as_text
from visp_trl.errors import UserError
from visp_trl.models.embedders import ImageTextEmbedder, SentenceEmbedder
from visp_trl.scoring.calling import also_for_trl, one_picture_each
from visp_trl.scoring.columns import Reads


class TargetRelevance(SentenceEmbedder):
    """The cosine of a comment and its target. Echoing the target gets 1, so it is no use alone."""

    def __init__(self, name: str, device: torch.device, precision: str = "no", column: str = "target") -> None:
        super().__init__(name, device, precision)
        self.column, self.reads = column, Reads(required=frozenset([column]))

    @also_for_trl
    def __call__(self, completions: list[str], **columns: Any) -> list[float]:
        targets = list(filter(None, map(as_text, columns.get(self.column, ()))))
        if len(targets) < len(completions):
            raise UserError(f"The reward `relevance` needs a `{self.column}` in every row.")
        return (self.texts(completions) * self.texts(targets)).sum(1).tolist()


class ImageRelevance(ImageTextEmbedder):
    """The cosine of a comment and its picture."""

    @also_for_trl
    def __call__(self, completions: list[str], images: Sequence[ImageLike], **_: Any) -> list[float]:
        distinct = {id(image): image for image in one_picture_each("image_relevance", images)}
        places = {key: index for index, key in enumerate(distinct)}
        pictures = self.images(list(distinct.values()))[[places[id(image)] for image in images]]
        return (self.texts(completions) * pictures).sum(1).tolist()
