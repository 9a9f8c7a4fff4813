"""The outputs of a frozen image tower, kept on disk."""

import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from safetensors.torch import load, save_file
from tqdm.auto import tqdm

from visp_trl.runtime import autocast
from visp_trl.storage import atomic, cache_dir, digest

Item = TypeVar("Item")

_BATCH_SIZE = 16


class FeatureCache(Generic[Item]):
    """One file for each item, under a hash of the tower's weights, the precision and `settings`."""

    def __init__(
        self,
        tower: torch.nn.Module,
        compute: Callable[[Sequence[Item]], Sequence[torch.Tensor]],
        key: Callable[[Item], str],
        precision: str,
        settings: object,
    ) -> None:
        weights = hashlib.sha256()
        for tensor in tower.state_dict().values():
            weights.update(tensor.detach().float().cpu().contiguous().numpy().data)
        self.folder = cache_dir("features", digest(weights.hexdigest(), precision, settings))
        self.tower, self.compute, self.key, self.precision = tower, compute, key, precision

    def __call__(self, items: Sequence[Item]) -> list[torch.Tensor]:
        self._store(items)
        return [load((self.folder / self.key(item)).read_bytes())["states"].float() for item in items]

    def fill(self, items: Sequence[Item]) -> None:
        """Compute what is missing. The batches are fixed, so a resumed fill stores the same bits."""
        unique = list({self.key(item): item for item in items}.values())
        starts = list(range(0, len(unique), _BATCH_SIZE))
        first = len(starts) * int(os.environ.get("RANK", 0)) // int(os.environ.get("WORLD_SIZE", 1))
        for start in tqdm(starts[first:] + starts[:first], desc="Encoding images", delay=2, leave=False):
            self._store(unique[start : start + _BATCH_SIZE])

    def _store(self, items: Sequence[Item]) -> None:
        paths = [self.folder / self.key(item) for item in items]
        if all(path.exists() and path.stat().st_size for path in paths):
            return
        with torch.no_grad(), autocast(next(self.tower.parameters()).device, self.precision):
            features = self.compute(items)
        for path, states in zip(paths, features, strict=True):
            with atomic(path) as scratch:
                save_file({"states": states.cpu().contiguous()}, scratch)
