"""From rows to a policy's prompt, in two parts: one for a data loader's workers, and one that needs the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from visp_trl.data.rows import Row
from visp_trl.models.feature_cache import FeatureStore
from visp_trl.policies.interface import EncodedImage, Policy
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.runtime import autocast


def to_device(value: Any, device: Any) -> Any:
    """Tensors in dicts and lists. Other objects stay where they are."""
    if isinstance(value, dict):
        return {name: to_device(one, device) for name, one in value.items()}
    if isinstance(value, list):
        return [to_device(one, device) for one in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value


@dataclass
class Collator:
    """Decodes and resizes pictures, or reads what a frozen tower made of them, and tokenises the references."""

    processor: PolicyProcessor
    store: FeatureStore | None

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        texts = [row.get("text") or None for row in rows]
        labels = self.processor.completion_labels(texts)
        return {"rows": rows, "pictures": self.pictures(rows), "labels": labels}

    def pictures(self, rows: Sequence[Row]) -> list[EncodedImage]:
        return [self.stored(row) or self.processor.preprocess_image(row) for row in rows]

    def stored(self, row: Row) -> EncodedImage | None:
        return None if self.store is None else self.store.read(self.processor.image_key(row))


class PromptEncoder:
    """Runs a frozen tower on the pictures that it has not met, and puts the prompt together on the policy's device."""

    def __init__(self, policy: Policy, processor: PolicyProcessor, precision: str, use_cache: bool = True) -> None:
        policy.check_precision(precision)
        self.policy, self.processor, self.precision = policy, processor, precision
        self.tower, store = policy.frozen_encoder(), None
        if use_cache and self.tower:
            store = FeatureStore(self.tower.module, precision, (processor.image_settings(), self.tower.settings))
        self.collator = Collator(processor, store)

    def __call__(self, rows: Sequence[Row], pictures: Sequence[EncodedImage] | None = None) -> dict[str, Any]:
        """`pictures` are the collator's, if it has run already."""
        read = self.read(rows, pictures or self.collator.pictures(rows))
        return to_device(self.processor.assemble(rows, read), self.policy.device)

    def read(self, rows: Sequence[Row], pictures: Sequence[EncodedImage]) -> list[EncodedImage]:
        """With a frozen tower's states in place of pixels."""
        if self.tower is None:
            return list(pictures)
        # A worker may have run ahead of the step that first met a picture.
        read = [
            one if "states" in one else self.collator.stored(row) or one
            for row, one in zip(rows, pictures, strict=True)
        ]
        new: dict[object, list[int]] = {}
        for place, picture in enumerate(read):
            if "states" not in picture:
                new.setdefault(self.processor.image_key(rows[place]) if self.collator.store else place, []).append(
                    place
                )
        if new:
            firsts = [places[0] for places in new.values()]
            made = self._encode([rows[place] for place in firsts], [read[place] for place in firsts])
            for places, picture in zip(new.values(), made, strict=True):
                for place in places:
                    read[place] = picture
        return read

    def prepare(self, rows: Sequence[Row]) -> None:
        """Where pictures share the tower's calls, read them all now, in batches that no run's order changes."""
        store = self.collator.store
        if store is not None and self.tower and self.tower.batched:
            for batch in store.unfinished_batches(rows, self.processor.image_key):
                self._encode(batch, [self.processor.preprocess_image(row) for row in batch])

    def _encode(self, rows: Sequence[Row], pictures: Sequence[EncodedImage]) -> list[EncodedImage]:
        with torch.no_grad(), autocast(self.policy.device, self.precision):
            read = to_device(self.policy.encode_images(pictures), "cpu")
        if self.collator.store is not None:
            for row, picture in zip(rows, read, strict=True):
                self.collator.store.write(self.processor.image_key(row), picture)
        return read
