"""Batch rows for a policy: `Collator` runs in a data loader's workers, and `PromptEncoder` beside the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from visp_trl.data.rows import Row
from visp_trl.models.feature_cache import FeatureStore
from visp_trl.policies.interface import EncodedImage, Policy
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.runtime import autocast


def to_device(value: Any, device: torch.device | str) -> Any:
    """Move the tensors in nested dicts and lists. Other objects stay where they are."""
    if isinstance(value, dict):
        return {name: to_device(item, device) for name, item in value.items()}
    if isinstance(value, list):
        return [to_device(item, device) for item in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value


@dataclass
class Collator:
    """Preprocesses a batch's images, or reads their cached states, and tokenises its references."""

    processor: PolicyProcessor
    store: FeatureStore | None

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        texts = [row.get("text") or None for row in rows]
        labels = self.processor.completion_labels(texts)
        return {"rows": rows, "images": self.images(rows), "labels": labels}

    def images(self, rows: Sequence[Row]) -> list[EncodedImage]:
        """All the rows' images, in order."""
        return [self.stored(row) or self.processor.preprocess_image(row) for row in self.processor.by_image(rows)]

    def stored(self, row: Row) -> EncodedImage | None:
        return None if self.store is None else self.store.read(self.processor.image_key(row))


class PromptEncoder:
    """Turns rows into a policy's `prompt`, on its device. A frozen vision encoder runs only on new images."""

    def __init__(self, policy: Policy, processor: PolicyProcessor, precision: str, use_cache: bool = True) -> None:
        policy.check_precision(precision)
        self.policy, self.processor, self.precision = policy, processor, precision
        self.encoder, store = policy.frozen_encoder(), None
        if use_cache and self.encoder:
            store = FeatureStore(self.encoder.module, precision, (processor.image_settings(), self.encoder.settings))
        self.collator = Collator(processor, store)

    def __call__(self, rows: Sequence[Row], images: Sequence[EncodedImage] | None = None) -> dict[str, Any]:
        """The policy's `prompt` for the rows. `images` are the collator's, if it has run already."""
        read = self.read(rows, images or self.collator.images(rows))
        return to_device(self.processor.assemble(rows, read), self.policy.device)

    def read(self, rows: Sequence[Row], images: Sequence[EncodedImage]) -> list[EncodedImage]:
        """The images, with a frozen vision encoder's states in place of their pixels."""
        if self.encoder is None:
            return list(images)
        rows = self.processor.by_image(rows)
        # A worker may have run ahead of the step that first met an image.
        read = [
            image if "states" in image else self.collator.stored(row) or image
            for row, image in zip(rows, images, strict=True)
        ]
        new: dict[object, list[int]] = {}
        for index, image in enumerate(read):
            if "states" not in image:
                key = self.processor.image_key(rows[index]) if self.collator.store else index
                new.setdefault(key, []).append(index)
        if new:
            firsts = [indices[0] for indices in new.values()]
            made = self._encode([rows[index] for index in firsts], [read[index] for index in firsts])
            for indices, image in zip(new.values(), made, strict=True):
                for index in indices:
                    read[index] = image
        return read

    def prepare(self, rows: Sequence[Row]) -> None:
        """Fill the cache now if an image's states depend on its batch, in batches that no run's order changes."""
        store = self.collator.store
        if store is not None and self.encoder and self.encoder.batched:
            for batch in store.unfinished_batches(self.processor.by_image(rows), self.processor.image_key):
                self._encode(batch, [self.processor.preprocess_image(row) for row in batch])

    def _encode(self, rows: Sequence[Row], images: Sequence[EncodedImage]) -> list[EncodedImage]:
        with torch.no_grad(), autocast(self.policy.device, self.precision):
            read = to_device(self.policy.encode_images(images), "cpu")
        if self.collator.store is not None:
            for row, image in zip(rows, read, strict=True):
                self.collator.store.write(self.processor.image_key(row), image)
        return read
