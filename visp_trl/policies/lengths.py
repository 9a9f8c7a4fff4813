"""How long a completion may be for a model to learn or score it whole."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from visp_trl.errors import UserError

# For a model that states no limit, such as T5. Its memory grows with the square of a completion's length.
DEFAULT_POSITIONS = 4096
_ROWS_SHOWN = 10


def positions_of(config: PreTrainedConfig) -> int:
    """The most tokens that a model's decoder reads."""
    decoder = config.get_text_config(decoder=True)
    names = ("max_decoder_position_embeddings", "max_position_embeddings")
    return next(filter(None, (getattr(decoder, name, None) for name in names)), DEFAULT_POSITIONS)


def refuse_overlong(reasons: Mapping[Any, str]) -> None:
    """Raise a `UserError` if there are any `reasons`, which say by a row's id what does not fit."""
    if not reasons:
        return
    lines = [f"  row {row_id}: {reason}" for row_id, reason in list(reasons.items())[:_ROWS_SHOWN]]
    lines += [f"  and {len(reasons) - _ROWS_SHOWN} more"] if len(reasons) > _ROWS_SHOWN else []
    advice = "Shorten them, leave those rows out, or choose a model with more positions."
    raise UserError("\n".join(["Completions are never cut, and these are too long for the model:", *lines, advice]))
