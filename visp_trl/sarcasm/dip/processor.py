"""Turn texts and pictures into DIP's inputs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoModel
from transformers.utils import PushToHubMixin

from visp_trl.data.images import ImageLike
from visp_trl.models.feature_cache import FeatureCache
from visp_trl.models.pixels import PixelSpec
from visp_trl.models.pretrained import load_config, load_tokenizer, loading, local_folder
from visp_trl.models.texts import longest_input, spare_token
from visp_trl.sarcasm.dip.model import DIPModel
from visp_trl.storage import STAMP, check_format, file_digest, read_json, write_json

_FILE = "dip_processor.json"


@dataclass
class DIPProcessor(PushToHubMixin):
    """Turns texts and pictures into the inputs of a `DIPModel`.

    Args:
        tokenizer: The text encoder's fast tokenizer.
        pixels: How the vision encoder's pictures are resized and normalised.
        max_length: The tokens of a text that are read.
    """

    tokenizer: Any
    pixels: PixelSpec
    max_length: int = 128

    @classmethod
    def from_parts(cls, text_model: str, image_model: str) -> Self:
        """The processor for `DIPModel.from_parts` with the same two encoders."""
        tokenizer, text = load_tokenizer(text_model), load_config(text_model)
        with loading(text_model), torch.device("meta"):
            length = min(cls.max_length, longest_input(AutoModel.from_config(text), tokenizer))
        return cls(tokenizer, PixelSpec.for_model(image_model, load_config(image_model)), length)

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        """Load the processor of the trained detector `name`, which is a folder or a Hub id."""
        folder = local_folder(name)
        with loading(name):
            saved = read_json(folder / _FILE)
            check_format(saved["format_version"], name)
            return cls(load_tokenizer(str(folder)), PixelSpec(**saved["pixels"]), saved["max_length"])

    def save_pretrained(self, folder: str | Path, **_: Any) -> None:
        """Write the tokenizer and the settings into `folder`."""
        self.tokenizer.save_pretrained(folder)
        write_json(Path(folder, _FILE), {**STAMP, "pixels": asdict(self.pixels), "max_length": self.max_length})

    def __call__(self, texts: Sequence[str], images: Sequence[ImageLike]) -> dict[str, torch.Tensor]:
        """Make the model's inputs for `texts`, each with its image in `images`: a path or a PIL image."""
        return {**self.encode_texts(texts), "pixel_values": self.encode_images(images)}

    def encode_images(self, images: Sequence[ImageLike]) -> torch.Tensor:
        return torch.stack([self.pixels(image) for image in images])

    def encode_texts(self, texts: Sequence[str], with_polarities: bool = False) -> dict[str, torch.Tensor]:
        """Tokenise texts into `input_ids` and `attention_mask`, and for training give their `word_polarities`."""
        encoded = self.tokenizer(list(texts), truncation=True, max_length=self.max_length)
        spare = spare_token(self.tokenizer)
        ids = [row or [spare] for row in encoded["input_ids"]]
        width = max(map(len, ids))
        inputs = {
            "input_ids": _padded(ids, spare, width),
            "attention_mask": _padded([[1] * len(row) for row in ids], 0, width),
        }
        if with_polarities:
            polarities = [_polarities(text, encoded, row) for row, text in enumerate(texts)]
            inputs["word_polarities"] = _padded(polarities, 0.0, width)
        return inputs


def image_state_cache(model: DIPModel, processor: DIPProcessor, precision: str) -> FeatureCache[str]:
    """A cache of patch states by a picture's path, for a vision encoder that no longer changes."""

    def compute(paths: Sequence[str]) -> list[torch.Tensor]:
        return list(model.encode_images(processor.encode_images(paths).to(model.device)))

    return FeatureCache(model.image_tower, compute, file_digest, precision, processor.pixels)


def _padded(rows: Sequence[Sequence[float]], filler: float, width: int) -> torch.Tensor:
    return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows])


def _polarities(text: str, encoded: Any, row: int) -> list[float]:
    """For each token of a row, from -1 to 1 by the word that it belongs to, and 0 outside the lexicon."""
    spans = [(0, 0) if word is None else encoded.word_to_chars(row, word) for word in encoded.word_ids(row)]
    return [_lexicon().get(text[start:end].strip().lower(), 0.0) / 4 for start, end in spans]


@cache
def _lexicon() -> dict[str, float]:
    from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

    return SentimentIntensityAnalyzer().lexicon
