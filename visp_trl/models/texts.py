"""Run a text model on many texts, so that each gets the result that it would get alone."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from visp_trl.errors import UserError, first_line

Encoded = dict[str, list[list[int]]]

SAMPLE_TEXTS = ("so fun", "what a fine day it is for a picnic in the rain")
_NO_LIMIT = 10**6


def longest_input(model: Any, tokenizer: Any) -> int:
    """The most tokens that the model reads."""
    return min(tokenizer.model_max_length, _positions(model))


def longest_whole_input(model: Any, tokenizer: Any) -> int:
    """Like `longest_input`, but ignores a reward model's tokenizer, which may hold an earlier release's cut."""
    return _positions(model) if hasattr(model.config, "plain_text") else longest_input(model, tokenizer)


def _positions(model: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    limits = [positions if positions > 0 else _NO_LIMIT, _NO_LIMIT]
    for name, module in model.named_modules():
        # RoBERTa and its kin count positions from after the padding index.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            limits.append(len(module.weight) - module.padding_idx - 1)
    return min(limits)


def spare_token(tokenizer: Any) -> int:
    """A token for padding, and for a text that has none. GPT-2's tokenizer neither pads nor adds one."""
    known = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
    return next((token for token in known if token is not None), 0)


def encode_each(tokenizer: Any, texts: list[str], max_length: int | None = None, **options: Any) -> Encoded:
    """Tokenise each text without padding, to at least one token. They are cut only at a `max_length`."""
    encoded = tokenizer(texts, truncation=max_length is not None, max_length=max_length, verbose=False, **options)
    filler = {"input_ids": spare_token(tokenizer), "attention_mask": 1}
    return {name: [row or [filler.get(name, 0)] for row in rows] for name, rows in encoded.items()}


def run_unpadded(
    forward: Callable[..., Tensor],
    encode: Callable[[list[str]], Encoded],
    texts: Sequence[str],
    batch_size: int,
    device: torch.device,
) -> Tensor:
    """One row of `forward` for each text. Only texts of one length share a batch, since padding changes many models."""
    distinct = sorted(set(texts))
    columns = encode(distinct)
    by_length = defaultdict(list)
    for index, ids in enumerate(columns["input_ids"]):
        by_length[len(ids)].append(index)
    results: dict[str, Tensor] = {}
    for alike in by_length.values():
        for start in range(0, len(alike), batch_size):
            batch = alike[start : start + batch_size]
            inputs = {
                name: torch.tensor([rows[index] for index in batch], device=device) for name, rows in columns.items()
            }
            results.update(zip((distinct[index] for index in batch), forward(**inputs), strict=True))
    return torch.stack([results[text] for text in texts])


@contextmanager
def trying_out(name: str, role: str) -> Iterator[None]:
    """Refuse by name a model that fails inside this block, so that it does not fail in the middle of a run."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"`{name}` cannot be {role}: it fails on a plain input. Choose another model. "
            f"({type(error).__name__}: {first_line(error)})"
        ) from None
