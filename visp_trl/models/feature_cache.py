"""Cache the outputs of a frozen vision encoder on disk."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from tqdm.auto import tqdm

from visp_trl.runtime import autocast
from visp_trl.storage import atomic, cache_dir, digest

Item = TypeVar("Item")

_BATCH_SIZE = 16


class FeatureStore:
    """Keeps one file for each key, under a hash of the encoder's weights, the precision and `settings`."""

    def __init__(self, encoder: torch.nn.Module, precision: str, settings: object) -> None:
        weights = hashlib.sha256()
        for tensor in encoder.state_dict().values():
            weights.update(tensor.detach().float().cpu().contiguous().numpy().data)
        self.folder = cache_dir("features", digest(weights.hexdigest(), precision, settings))

    def __contains__(self, key: str) -> bool:
        return (self.folder / key).exists()

    def read(self, key: str) -> dict[str, torch.Tensor] | None:
        """The stored tensors, or None for an entry that is missing or damaged."""
        try:
            return load((self.folder / key).read_bytes())
        except (FileNotFoundError, SafetensorError):
            return None

    def write(self, key: str, features: dict[str, torch.Tensor]) -> None:
        with atomic(self.folder / key) as scratch:
            save_file({name: tensor.cpu().contiguous() for name, tensor in features.items()}, scratch)

    def unfinished_batches(self, items: Sequence[Item], key: Callable[[Item], str]) -> Iterator[list[Item]]:
        """The batches still to encode. They are fixed, so a resumed fill stores the same bits in any process."""
        unique = list({key(item): item for item in items}.items())
        starts = list(range(0, len(unique), _BATCH_SIZE))
        first = len(starts) * int(os.environ.get("RANK", 0)) // int(os.environ.get("WORLD_SIZE", 1))
        for start in tqdm(starts[first:] + starts[:first], desc="Encoding images", delay=2, leave=False):
            batch = unique[start : start + _BATCH_SIZE]
            if not all(name in self for name, _ in batch):
                yield [item for _, item in batch]


class FeatureCache(Generic[Item]):
    """A store with the function that fills it, for an encoder that gives one tensor for each item."""

    def __init__(
        self,
        encoder: torch.nn.Module,
        compute: Callable[[Sequence[Item]], Sequence[torch.Tensor]],
        key: Callable[[Item], str],
        precision: str,
        settings: object,
    ) -> None:
        self.store = FeatureStore(encoder, precision, settings)
        self.encoder, self.compute, self.key, self.precision = encoder, compute, key, precision

    def __call__(self, items: Sequence[Item]) -> list[torch.Tensor]:
        found = [self.store.read(self.key(item)) for item in items]
        missing = [item for item, entry in zip(items, found, strict=True) if entry is None]
        made = iter(self._make(missing) if missing else ())
        return [(next(made) if entry is None else entry["states"]).float() for entry in found]

    def fill(self, items: Sequence[Item]) -> None:
        for batch in self.store.unfinished_batches(items, self.key):
            self._make(batch)

    def _make(self, items: Sequence[Item]) -> list[torch.Tensor]:
        with torch.no_grad(), autocast(next(self.encoder.parameters()).device, self.precision):
            features = [states.cpu() for states in self.compute(items)]
        for item, states in zip(items, features, strict=True):
            self.store.write(self.key(item), {"states": states})
        return features
