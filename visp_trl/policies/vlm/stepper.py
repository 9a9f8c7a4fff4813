"""Decode many comments on one copy of each prompt's keys and values."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from visp_trl.policies.interface import Step
from visp_trl.policies.vlm.attention import Layout, grouped_attention

_STEPS_OF_ROOM = 32


class SharedPromptStepper:
    """A prompt has one cache, to which each step adds a column for each of its comments.

    A mask says which columns a row sees, so dropping or repeating rows moves no key. The cache is allocated ahead.
    """

    def __init__(
        self,
        run: Callable[[Tensor, Tensor, Layout], Step],
        kept: dict[int, tuple[Tensor, Tensor]],
        lengths: Sequence[int],
        positions: Tensor,
    ) -> None:
        """`run(tokens, positions, layout)` is the model. `positions` are those of the prompts' next tokens."""
        self.run, self.positions = run, positions
        # For each layer, (prompts, 2 for keys and values, heads, columns, width)
        self.caches = {
            layer: pad_sequence(list(torch.cat(pair).movedim(2, 0).split(lengths)), batch_first=True).movedim(1, 3)
            for layer, pair in kept.items()
        }
        self.lengths = torch.tensor(lengths, device=positions.device)
        self.depths = torch.arange(max(lengths), device=positions.device).expand(len(lengths), -1)
        self.visible = self.depths < self.lengths[:, None]
        self.steps, self.owners = 0, torch.arange(len(lengths), device=positions.device)
        self.select(self.owners)

    def select(self, rows: Tensor) -> None:
        self.owners, self.visible = self.owners[rows], self.visible[rows]
        # A row's seat is its place among its prompt's rows.
        self.seats = torch.arange(len(rows), device=rows.device) - torch.searchsorted(self.owners, self.owners)
        self.width = int(self.seats.max()) + 1

    def step(self, tokens: Tensor) -> Step:
        own = self.seats[:, None] == torch.arange(self.width, device=tokens.device)
        self.visible = torch.cat([self.visible, own], dim=1)
        self.depths = torch.cat([self.depths, (self.lengths + self.steps)[:, None].expand(-1, self.width)], dim=1)
        self.masks: dict[int | None, Tensor] = {}
        step = self.run(tokens, self.positions[self.owners] + self.steps, self)
        self.steps += 1
        return step

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None, rate: float, scale: float
    ) -> Tensor:
        columns, cache = self.visible.shape[1], self.caches[layer]
        if cache.shape[3] < columns:
            cache = self.caches[layer] = F.pad(cache, (0, 0, 0, self.width * _STEPS_OF_ROOM)).contiguous()
        new = cache[:, :, :, columns - self.width : columns]
        new[self.owners, :, :, self.seats] = torch.cat([key, value]).movedim(2, 0).to(cache.dtype)
        seated = query.new_zeros(len(cache), query.shape[1], self.width, query.shape[3])
        seated[self.owners, :, self.seats] = query[0].transpose(0, 1)
        keys, values = cache[:, :, :, :columns].unbind(1)
        return grouped_attention(seated, keys, values, self._mask(window), 0.0, scale)[self.owners, :, self.seats][None]

    def _mask(self, window: int | None) -> Tensor:
        """(prompts, 1, seats, columns). An empty seat sees everything, since seeing nothing would give NaN."""
        if window not in self.masks:
            visible = self.visible
            if window is not None:
                visible = visible & (self.depths[:, -1:] - self.depths < window)[self.owners]
            self.masks[window] = visible.new_ones(len(self.lengths), 1, self.width, visible.shape[1])
            self.masks[window][self.owners, 0, self.seats] = visible
        return self.masks[window]
