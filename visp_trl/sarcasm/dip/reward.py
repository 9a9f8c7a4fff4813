"""A trained DIP as a reward."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from tqdm.auto import tqdm
from transformers import PretrainedConfig

from visp_trl.data.images import ImageLike
from visp_trl.data.leaks.provenance import LEARNT, Provenance
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.models.feature_cache import FeatureCache
from visp_trl.models.pretrained import inside_run, local_folder
from visp_trl.runtime import DTYPES, autocast
from visp_trl.sarcasm.dip.model import DIPConfig, DIPModel
from visp_trl.sarcasm.dip.processor import DIPProcessor, image_state_cache
from visp_trl.scoring.calling import also_for_trl, one_image_each
from visp_trl.scoring.reward import ModelReward, hash_weights
from visp_trl.settings.schema import Section

_TOKENS_PER_BATCH = 640
_PAIRS_IN_MEMORY = 256


class DIPReward(ModelReward):
    """The probability that a comment and its image together are sarcastic."""

    kind = "dip"
    takes_model = False
    is_reserved = True
    is_detector = True
    trains = "before_sft"
    trained_as = "dip"
    stage = "sarcasm.dip.stage:DIPStage"
    untrained_message = (
        "`dip` has no public weights. Train it with `visp train-dip`, and give its folder as the reward, "
        "or as dip_logit:FOLDER."
    )

    def __init__(self, model: DIPModel, processor: DIPProcessor, precision: str = "no") -> None:
        self.model, self.processor, self.precision = model, processor, precision
        self.cache: FeatureCache[str] | None = None

    @classmethod
    def from_pretrained(cls, name: str | Path, device: torch.device, precision: str) -> Self:
        folder = local_folder(inside_run(name, "reward"))
        model = DIPModel.from_pretrained(folder).to(device).eval()
        for module in model.text_tower.modules():
            if isinstance(module, torch.nn.Linear):  # autocast would make this copy at every call
                module.to(DTYPES[precision])
        reward = cls(model, DIPProcessor.from_pretrained(folder), precision)
        reward.folder = folder
        return reward

    @classmethod
    def load(cls, model: str, options: Section, device: torch.device, precision: str) -> Self:
        return cls.from_pretrained(model, device, precision)

    @classmethod
    def recognises(cls, config: PretrainedConfig | None) -> bool:
        return isinstance(config, DIPConfig)

    @property
    def identity(self) -> str:
        """A hash of the weights, without those of the text encoder, which is held in the run's precision."""
        weights = [entry for entry in self.model.named_parameters() if not entry[0].startswith("text_tower")]
        return f"{DIPReward.kind}-{hash_weights(weights)}"

    def training_record(self) -> Provenance:
        unrecorded = "A detector has no record of what it learnt from, so its posts cannot be left out."
        return (self.folder and Provenance.read(self.folder)) or Provenance.unknown(unrecorded)

    def check_rows(self, rows: Sequence[Row]) -> None:
        if lacking := [row["id"] for row in rows if not row.get("image")]:
            raise UserError(
                f"DIP scores a text with its image, and {len(lacking)} rows have no `image`, such as {lacking[0]}."
            )

    def save_pretrained(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        if self.folder and (self.folder / LEARNT).exists():
            shutil.copyfile(self.folder / LEARNT, folder / LEARNT)

    def cache_images(self, *, include_large: bool = True) -> None:
        """Keep patch states on disk from now on. They count as large."""
        if include_large:
            self.cache = image_state_cache(self.model, self.processor, self.precision)

    @also_for_trl
    def __call__(self, completions: list[str], images: Sequence[ImageLike], **columns: Any) -> list[float]:
        return self.score(completions, self._sources(images, columns))

    def score(self, texts: Sequence[str], images: Sequence[ImageLike]) -> list[float]:
        return torch.tensor(self.logits(texts, images)).sigmoid().tolist()

    @torch.no_grad()
    def logits(self, texts: Sequence[str], images: Sequence[ImageLike]) -> list[float]:
        """The log-odds of sarcasm. Each distinct image is encoded once, and each distinct pair scored once."""
        keys = [image if isinstance(image, str) else id(image) for image in images]
        pictures = dict(zip(keys, images, strict=True))
        pairs = list(zip(keys, texts, strict=True))
        distinct = list(dict.fromkeys(pairs))
        scores: dict[tuple[Any, str], float] = {}
        with autocast(self.model.device, self.precision):
            for start in tqdm(range(0, len(distinct), _PAIRS_IN_MEMORY), desc="Scoring", delay=10, leave=False):
                group = distinct[start : start + _PAIRS_IN_MEMORY]
                needed = list(dict.fromkeys(key for key, _ in group))
                states = dict(zip(needed, self._image_states([pictures[key] for key in needed]), strict=True))
                for batch in self._similar_lengths(group):
                    inputs = self.processor.encode_texts([text for _, text in batch])
                    inputs["image_states"] = torch.stack([states[key] for key, _ in batch])
                    on_device = {name: tensor.to(self.model.device) for name, tensor in inputs.items()}
                    scores.update(zip(batch, self.model(**on_device).logits.tolist(), strict=True))
        return [scores[pair] for pair in pairs]

    def _sources(self, images: Sequence[ImageLike], columns: dict[str, Any]) -> Sequence[ImageLike]:
        paths = columns.get("image", [None])
        is_cached = self.cache and all(isinstance(path, str) for path in paths)
        return paths if is_cached else one_image_each("dip", images)

    def _image_states(self, images: list[Any]) -> Iterator[torch.Tensor]:
        for start in range(0, len(images), 16):
            batch = images[start : start + 16]
            if self.cache and isinstance(batch[0], str):
                yield from self.cache(batch)
            else:
                yield from self.model.encode_images(self.processor.encode_images(batch).to(self.model.device))

    def _similar_lengths(self, pairs: list[tuple[Any, str]]) -> Iterator[list[tuple[Any, str]]]:
        lengths = self.processor.encode_texts([text for _, text in pairs])["attention_mask"].sum(1).tolist()
        # Padding costs a CPU as much as real tokens; a GPU would rather have one large batch.
        budget = _TOKENS_PER_BATCH if self.model.device.type == "cpu" else 32 * _TOKENS_PER_BATCH
        batch: list[tuple[Any, str]] = []
        for length, pair in sorted(zip(lengths, pairs, strict=True), key=lambda entry: entry[0]):
            if batch and (len(batch) + 1) * length > budget:
                yield batch
                batch = []
            batch.append(pair)
        yield batch


class DIPLogitReward(DIPReward):
    """The log-odds, which still tell comments apart where the probability is close to 1."""

    kind = "dip_logit"
    takes_model = True
    is_reserved = False

    @also_for_trl
    def __call__(self, completions: list[str], images: Sequence[ImageLike], **columns: Any) -> list[float]:
        return self.logits(completions, self._sources(images, columns))
