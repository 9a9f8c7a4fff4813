"""Rewards for staying on the subject."""

from collections.abc import Sequence
from typing import Any

import torch

from visp_trl.data.images import ImageLike
from visp_trl.data.tables.cells import as_text
from visp_trl.errors import UserError
from visp_trl.models.embedders import ImageTextEmbedder, SentenceEmbedder
from visp_trl.scoring.calling import also_for_trl, one_image_each
from visp_trl.scoring.reward import ModelReward, Reads
from visp_trl.settings.reward_options import ColumnOptions
from visp_trl.settings.schema import SENTENCE_MODEL


class TargetRelevance(SentenceEmbedder, ModelReward):
    """The cosine of a completion and its target. Echoing the target gets 1, so it is no use alone."""

    kind = "relevance"
    default_model = SENTENCE_MODEL
    options_class = ColumnOptions

    def __init__(self, name: str, device: torch.device, precision: str = "no", column: str = "target") -> None:
        super().__init__(name, device, precision)
        self.column, self.reads = column, Reads(required=frozenset([column]))

    @also_for_trl
    def __call__(self, completions: list[str], **columns: Any) -> list[float]:
        targets = list(filter(None, map(as_text, columns.get(self.column, ()))))
        if len(targets) < len(completions):
            raise UserError(f"The reward `relevance` needs a `{self.column}` in every row.")
        return (self.texts(completions) * self.texts(targets)).sum(1).tolist()


class ImageRelevance(ImageTextEmbedder, ModelReward):
    """The cosine of a completion and its image."""

    kind = "image_relevance"
    default_model = "google/siglip-base-patch16-224"

    @also_for_trl
    def __call__(self, completions: list[str], images: Sequence[ImageLike], **_: Any) -> list[float]:
        distinct = {id(image): image for image in one_image_each(self.kind, images)}
        indices = {key: index for index, key in enumerate(distinct)}
        image_vectors = self.images(list(distinct.values()))[[indices[id(image)] for image in images]]
        return (self.texts(completions) * image_vectors).sum(1).tolist()
