"""How long a comment may be for a model to learn or score it whole."""

from collections.abc import Mapping
from typing import Any

from visp_trl.errors import UserError

# For a model that states no limit, such as T5. Its memory grows with the square of a comment's length.
DEFAULT_POSITIONS = 4096
_ROWS_SHOWN = 10


def positions_of(config: Any) -> int:
    """The most tokens that a model's decoder reads."""
    decoder = config.get_text_config(decoder=True)
    names = ("max_decoder_position_embeddings", "max_position_embeddings")
    return next(filter(None, (getattr(decoder, name, None) for name in names)), DEFAULT_POSITIONS)


def refuse_overlong(reasons: Mapping[Any, str]) -> None:
    """`reasons` say, by a post's id, what the model has no room for."""
    if not reasons:
        return
    lines = [f"  post {post}: {reason}" for post, reason in list(reasons.items())[:_ROWS_SHOWN]]
    lines += [f"  and {len(reasons) - _ROWS_SHOWN} more"] if len(reasons) > _ROWS_SHOWN else []
    advice = "Shorten them, leave those rows out, or choose a model with more positions."
    raise UserError("\n".join(["Comments are read whole, and these are too long for the model:", *lines, advice]))
