"""Say why a metric has no value for its input."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from visp_trl.errors import UserError

_REASONS = {
    **dict.fromkeys(("bleu1", "rouge1", "rougeL", "rougeL_coco", "meteor"), "no reference has a word"),
    **{f"bleu{n}": f"no reference has {n} words" for n in (2, 3, 4)},
    "rouge2": "no reference has 2 words",
    "cider": "it weighs words by how few references hold them, and needs two that differ",
    **dict.fromkeys(("distinct_1", "prompt_copying"), "no comment has a word"),
    "distinct_2": "no comment has 2 words",
    "training_copying": "no comment has 4 words",
    "target_words": "no target has a word",
}
_MAX_UNKNOWN_SHARE = 0.25


def why_undefined(values: Mapping[str, float]) -> dict[str, str]:
    """An entry of a report's `missing` for each value that is NaN."""
    return {
        name: f"It is undefined here: {_REASONS.get(name, 'its model gave no number')}."
        for name, value in values.items()
        if math.isnan(value)
    }


def check_readable(tokenizer: Any, comments: Sequence[str]) -> None:
    """To a model that lacks their script, all texts are the same row of unknown tokens, and score alike."""
    unknown = getattr(tokenizer, "unk_token_id", None)
    if unknown is None or not comments:
        return
    ids = [
        one for own in tokenizer(list(comments), add_special_tokens=False, verbose=False)["input_ids"] for one in own
    ]
    if (share := ids.count(unknown) / max(len(ids), 1)) > _MAX_UNKNOWN_SHARE:
        raise UserError(f"Its model cannot read these comments: {share:.0%} of their tokens are unknown to it.")
