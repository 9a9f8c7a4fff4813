"""Generate many completions from one copy of each prompt's keys and values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.cache_utils import DynamicCache, DynamicLayer

from visp_trl.engine.attention import additive, is_plain, stock_attention, window_of
from visp_trl.models.kernels import grouped_attention

_STEPS_OF_ROOM = 32


def share_cache(cache: DynamicCache) -> None:
    """From now on, the rows that `reorder_cache` makes of one of this cache's rows hold one copy of its prompt."""
    layers = [layer for layer in cache.layers if type(layer) is DynamicLayer and layer.is_initialized]
    if layers:
        SharedCache(layers)


def shared_part(cache: Any) -> "SharedCache | None":
    return next((layer.shared for layer in getattr(cache, "layers", ()) if isinstance(layer, _SharedLayer)), None)


class SharedCache:
    """A cache's full-attention layers. A prompt has one row there, and each step adds a column for each completion.

    A mask says which columns a completion sees, so dropping or repeating completions moves no key.
    It does not refer to its layers, since their memory would then wait for the garbage collector.
    """

    def __init__(self, layers: list[Any]) -> None:
        self.prompts, _, self.prompt_length, _ = layers[0].keys.shape
        device = layers[0].keys.device
        self.used, self.most_rows = self.prompt_length, 0
        self.is_stepping = self.is_given_up = False
        self.owners = torch.arange(self.prompts, device=device)
        """(rows,): the prompt of each."""
        self.columns = torch.arange(self.prompt_length, device=device).expand(self.prompts, -1)
        """(rows, tokens): where each of a row's tokens is."""
        self.select(self.owners)
        for layer in layers:
            layer.states, layer.shared = [vars(layer).pop("keys"), vars(layer).pop("values")], self
            layer.is_first, layer.__class__ = layer is layers[0], _SharedLayer

    @property
    def pays(self) -> bool:
        """Each completion's query meets its siblings' keys too, so long completions are better apart.

        Every prompt gets as many columns as the one with most completions, which can outgrow a stock cache.
        """
        tokens = self.columns.shape[1]
        is_smaller = self.prompts * self.used <= self.most_rows * tokens
        return is_smaller and tokens <= 2 * self.prompt_length and not self.is_given_up

    def select(self, rows: Tensor) -> None:
        rows = rows.to(self.owners.device)
        self.owners, self.columns = self.owners[rows], self.columns[rows]
        # A row's seat is its place among its prompt's rows.
        self.seats = (self.owners[:, None] == self.owners).tril(-1).sum(1)
        self.width, self.most_rows = int(self.seats.max()) + 1, max(self.most_rows, len(rows))

    @contextmanager
    def step(self, cache: DynamicCache, is_real: Tensor | None) -> Iterator["SharedCache"]:
        """Within this, the model reads one more token for each row. `is_real` is its attention mask."""
        self.cache, self.is_real, self.masks = cache, is_real, dict[tuple[Any, ...], Tensor]()
        self.next_columns = torch.cat([self.columns, self.used + self.seats[:, None]], dim=1)
        self.is_stepping = True
        try:
            yield self
        finally:
            self.is_stepping = False
            del self.cache  # or the two would keep each other's memory
        self.columns, self.used = self.next_columns, self.used + self.width

    def add(self, stored: Tensor, new: Tensor) -> Tensor:
        """`stored`, or a longer copy, with this step's (rows, heads, 1, width) keys or values."""
        if stored.shape[2] < self.used + self.width:
            stored = F.pad(stored, (0, 0, 0, self.width * _STEPS_OF_ROOM))
        elif stored.is_inference() and not torch.is_inference_mode_enabled():
            stored = stored.clone()  # it cannot be written to outside that mode
        owners, columns = self.owners.to(stored.device), self.next_columns[:, -1].to(stored.device)
        stored[owners, :, columns] = new[:, :, 0].to(stored.dtype)
        return stored

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        if not isinstance(self.cache.layers[module.layer_idx], _SharedLayer):
            return stock_attention(module, query, key, value, mask, **options)[0]
        if not is_plain(options):
            key, value = (self.by_row(states, self.next_columns) for states in (key, value))
            return stock_attention(module, query, key, value, mask, **options)[0]
        owners, seats = self.owners.to(query.device), self.seats.to(query.device)
        seated = query.new_zeros(self.prompts, query.shape[1], self.width, query.shape[3])
        seated[owners, :, seats] = query[:, :, 0]
        mask = self._mask(window_of(module, options), query, query.shape[1] // key.shape[1])
        return grouped_attention(seated, key, value, mask, 0.0, options["scaling"])[owners, :, seats][:, None]

    def _mask(self, window: int | None, query: Tensor, copies: int) -> Tensor:
        """(prompts, 1, copies × seats, columns). An empty seat sees everything, since seeing nothing gives NaN."""
        name = (window, copies, query.dtype, query.device)
        if name not in self.masks:
            seen = torch.ones_like(self.next_columns, dtype=torch.bool)
            if self.is_real is not None:
                seen &= self.is_real.to(seen.device).bool()
            if window:
                seen[:, :-window] = False
            by_row = seen.new_zeros(len(seen), self.used + self.width).scatter_(1, self.next_columns, seen)
            visible = seen.new_ones(self.prompts, 1, self.width, by_row.shape[1])
            visible[self.owners, 0, self.seats] = by_row
            self.masks[name] = additive(visible.to(query.device), query.dtype).repeat(1, 1, copies, 1)
        return self.masks[name]

    def by_row(self, stored: Tensor, columns: Tensor | None = None) -> Tensor:
        columns = self.columns if columns is None else columns
        return stored[self.owners[:, None].to(stored.device), :, columns.to(stored.device)].transpose(1, 2)


class _SharedLayer(DynamicLayer):
    """Whatever asks for its keys or values, beside a step, gets a stock layer's."""

    shared: SharedCache
    states: list[Tensor]
    is_first: bool

    def unshare(self) -> None:
        """Become a stock layer, with a whole row for each completion. The others follow when they are next used."""
        layer: Any = self
        shared, layer.__class__ = vars(layer).pop("shared"), DynamicLayer
        layer.keys, layer.values = map(shared.by_row, vars(layer).pop("states"))
        shared.is_given_up = True

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values"):
            raise AttributeError(name)
        self.unshare()
        return getattr(self, name)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.shared.is_stepping:
            self.unshare()
            return self.update(key_states, value_states, *args, **kwargs)
        self.states = [self.shared.add(self.states[0], key_states), self.shared.add(self.states[1], value_states)]
        end = self.shared.used + self.shared.width
        return self.states[0][:, :, :end], self.states[1][:, :, :end]

    def get_seq_length(self) -> int:
        return self.shared.columns.shape[1]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.shared.is_given_up:
            self.unshare()
            self.reorder_cache(beam_idx)
        elif self.is_first:
            self.shared.select(beam_idx)

    def reset(self) -> None:
        self.unshare()
        self.reset()
