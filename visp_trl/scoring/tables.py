"""Score the comments that a table holds."""

from collections.abc import Sequence

import torch

from visp_trl.data.prompts import build_prompt
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.models.pretrained import local_folder
from visp_trl.models.processor import VispProcessor
from visp_trl.scoring.dip import DIPReward
from visp_trl.scoring.loading import load_rewards
from visp_trl.scoring.mix import Scores
from visp_trl.scoring.ranker import saved_dip


def score_rows(
    rows: Sequence[Row], specs: Sequence[str], model: str | None, device: torch.device, precision: str
) -> Scores:
    """Without a `model` there is no tokenizer, so `completion_ids` numbers the words."""
    texts = [row["text"] for row in rows]
    if model:
        folder = local_folder(model)
        processor, dip = VispProcessor.from_pretrained(folder), saved_dip(folder)
        parts = list(processor.extractors)
        ids = [
            [*own, processor.tokenizer.eos_token_id]
            for own in processor.tokenizer(texts, add_special_tokens=False)["input_ids"]
        ]
    else:
        dip, parts = None, ["ocr"]
        numbers: dict[str, int] = {}
        ids = [[numbers.setdefault(word, len(numbers)) for word in text.split()] for text in texts]
    mix = load_rewards(specs, dip=dip, device=device, precision=precision)
    if any(isinstance(reward.function, DIPReward) for reward in mix.rewards) and (
        lacking := [row["id"] for row in rows if not row.get("image")]
    ):
        raise UserError(
            f"DIP scores a text with its image, and {len(lacking)} rows have no `image`, such as {lacking[0]}."
        )
    prompts = [build_prompt(row, parts) if row.get("target") else "" for row in rows]
    return mix.score(rows, prompts, texts, ids)
