"""Rewards for staying on the subject."""

from collections.abc import Sequence
from typing import Any

from visp_trl.data.images import ImageLike
from visp_trl.errors import UserError
from visp_trl.models.embedders import ImageTextEmbedder, SentenceEmbedder


class TargetRelevance(SentenceEmbedder):
    """The cosine of a comment and its target. Echoing the target gets 1, so it is no use alone."""

    def __call__(self, completions: list[str], target: Sequence[str | None] = (), **_: Any) -> list[float]:
        targets = [text for text in target if text]
        if len(targets) < len(completions):
            raise UserError("The reward `relevance` needs a `target` in every row.")
        return (self.texts(completions) * self.texts(targets)).sum(1).tolist()


class ImageRelevance(ImageTextEmbedder):
    """The cosine of a comment and its picture."""

    def __call__(self, completions: list[str], images: Sequence[ImageLike], **_: Any) -> list[float]:
        if any(image is None for image in images):
            raise UserError("The reward `image_relevance` needs an `image` in every row.")
        distinct = {id(image): image for image in images}
        places = {key: index for index, key in enumerate(distinct)}
        pictures = self.images(list(distinct.values()))[[places[id(image)] for image in images]]
        return (self.texts(completions) * pictures).sum(1).tolist()
