"""Score the comments that a table holds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.models.pretrained import local_folder
from visp_trl.policies.loading import load_processor
from visp_trl.policies.prompts import build_prompt
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.scoring.loading import load_rewards
from visp_trl.scoring.mix import RewardMix, Scores
from visp_trl.scoring.ranker import saved_dip, saved_reader
from visp_trl.settings.reward_options import RewardOptions


class RowScorer(NamedTuple):
    mix: RewardMix
    score: Callable[[slice], Scores]

    def __call__(self, part: slice) -> Scores:
        return self.score(part)


def row_scorer(
    rows: Sequence[Row],
    specs: Sequence[str],
    model: str | None,
    device: torch.device,
    precision: str,
    options: RewardOptions | str | None = None,
) -> RowScorer:
    """Without a `model` there is no tokenizer, so `completion_ids` numbers the words."""
    texts = [row["text"] for row in rows]
    if model:
        folder = local_folder(model)
        processor, dip, reader = load_processor(folder), saved_dip(folder), saved_reader(folder)
        ids = [[*own, processor.end_token_ids()[0]] for own in processor.tokenize_completions(texts)]
        needed = [*processor.prompt_columns, *(["target"] if processor.needs_target else [])]
        prompts = [processor.prompt(row) if all(row.get(name) is not None for name in needed) else "" for row in rows]
    else:
        dip, reader, prompts = None, None, list(map(_own_prompt, rows))
        numbers: dict[str, int] = {}
        ids = [[numbers.setdefault(word, len(numbers)) for word in text.split()] for text in texts]
    mix = load_rewards(specs, options=options, dip=dip, reader=reader, device=device, precision=precision)
    if any(isinstance(reward.function, DIPReward) for reward in mix.rewards) and (
        lacking := [row["id"] for row in rows if not row.get("image")]
    ):
        raise UserError(
            f"DIP scores a text with its image, and {len(lacking)} rows have no `image`, such as {lacking[0]}."
        )
    return RowScorer(mix, lambda part: mix.score(rows[part], prompts[part], texts[part], ids[part]))


def _own_prompt(row: Row) -> str:
    """A table's `prompt`, as in TRL's data, or else the paper's."""
    if isinstance(row.get("prompt"), str):
        return row["prompt"]
    return build_prompt(row, ["ocr"]) if row.get("target") else ""
