"""Find the bundled jokes that were written for the scenes most like a photo's, for a prompt to show."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import Tensor

from visp_trl.models.embedders import SentenceEmbedder
from visp_trl.models.feature_cache import FeatureStore
from visp_trl.sarcasm import synthetic
from visp_trl.settings.schema import SENTENCE_MODEL
from visp_trl.storage import digest

_SCENES, _JOKES = 5, 6
_COST_OF_AN_ABSENT_DETAIL = 0.3


class JokeBook:
    """Searches scenes and their jokes by meaning. It runs in fp32 on the CPU, so that every machine finds the same."""

    def __init__(self, path: Path, sentence_model: str) -> None:
        self.scenes = synthetic.read_scenes(path)
        self.embedder = SentenceEmbedder(sentence_model, torch.device("cpu"), "no")
        self.vectors = self._cached_vectors([scene["description"] for scene in self.scenes])

    def find(self, caption: str, target: str) -> list[str]:
        """The jokes that are nearest by their scene and their own words together, the nearest first.

        The words that a joke shares with its scene are the details that it needs. Each that the photo lacks costs it.
        """
        # A caption names its subject first, and then drifts into the background.
        opening = re.split(r"(?<=[.!?])\s", caption, maxsplit=1)[0]
        query = self.embedder.texts(list(filter(None, (caption, opening, target)))).sum(0)
        nearness, places = (self.vectors @ query).topk(min(_SCENES, len(self.scenes)))
        jokes, scores_by_scene, shown = [], [], _details(f"{caption} {target}")
        for near, place in zip(nearness, places, strict=True):
            absent = _details(self.scenes[place]["description"]) - shown
            for joke in self.scenes[place]["comments"]:
                jokes.append(joke)
                scores_by_scene.append(near - _COST_OF_AN_ABSENT_DETAIL * len(_details(joke) & absent))
        scores = torch.stack(scores_by_scene) + self.embedder.texts(jokes) @ query
        return [jokes[place] for place in scores.argsort(descending=True, stable=True)[:_JOKES]]

    def _cached_vectors(self, texts: Sequence[str]) -> Tensor:
        store, key = FeatureStore(self.embedder.model, "no", "sentences"), digest(texts)
        if (entry := store.read(key)) is None:
            store.write(key, entry := {"vectors": self.embedder.texts(texts)})
        return entry["vectors"]


def _details(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall("[a-z]{3,}", text.lower()) if word not in ENGLISH_STOP_WORDS}


@lru_cache(maxsize=4096)
def similar_jokes(caption: str, target: str) -> list[str]:
    """Search the bundled jokes. A prompt is built several times over, so the answers are remembered."""
    return _bundled().find(caption, target)


@cache
def _bundled() -> JokeBook:
    return JokeBook(synthetic.FOLDER / "jokes.txt", SENTENCE_MODEL)
