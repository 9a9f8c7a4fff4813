"""A prompt and its comments as a tree of tokens, so that whatever comments share is read once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class TokenTree:
    """Built on the host. The prompt's tokens come first, and a token comes after its parent."""

    def __init__(self, ids: Tensor, is_picture: Tensor, positions: Tensor) -> None:
        self.prompt_length, self.is_picture, self.prompt_positions = len(ids), is_picture, positions
        self.ids: list[int] = ids.tolist()
        self.depths = list(range(len(ids)))
        self.children: dict[tuple[int, int], int] = {}

    def add(self, comment: Sequence[int]) -> list[int]:
        """The places of the tokens whose states predict the comment's. Its last token predicts nothing."""
        places = [self.prompt_length - 1]
        for token in comment[:-1]:
            if (places[-1], token) not in self.children:
                self.children[places[-1], token] = len(self.ids)
                self.ids.append(token)
                self.depths.append(self.depths[places[-1]] + 1)
            places.append(self.children[places[-1], token])
        return places[: len(comment)]

    @property
    def next_position(self) -> int:
        """That of a comment's first token."""
        return int(self.prompt_positions.max()) + 1

    def positions(self) -> Tensor:
        """(axes, tokens)"""
        later = torch.tensor(self.depths[self.prompt_length :], dtype=torch.long)
        later += self.next_position - self.prompt_length
        return torch.cat([self.prompt_positions, later.expand(len(self.prompt_positions), -1)], dim=1)

    def visible(self, picture_attends_both_ways: bool) -> Tensor:
        """(tokens, tokens): a token sees itself and its ancestors."""
        mask = np.tri(len(self.ids), dtype=bool)
        for (parent, _), place in self.children.items():
            mask[place, :place] = mask[parent, :place]
        if picture_attends_both_ways:
            places = self.is_picture.numpy().nonzero()[0]
            mask[np.ix_(places, places)] = True
        return torch.from_numpy(mask)
