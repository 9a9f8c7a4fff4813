"""Validate a policy in training: score what it would return for each row, were it saved now."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from transformers import TrainerState

from visp_trl.data.controls import control_column
from visp_trl.data.rows import Row
from visp_trl.evaluation.diversity import sample_metrics
from visp_trl.evaluation.statistics import Values
from visp_trl.generation.completions import Completions, generate_completions
from visp_trl.generation.selection import rank
from visp_trl.policies.collation import PromptEncoder
from visp_trl.scoring.inference import as_at_inference
from visp_trl.scoring.weighted_sum import WeightedSum, or_none


def reward_metrics(
    encoder: PromptEncoder,
    reward: WeightedSum,
    ranker: WeightedSum | None,
    rows: Sequence[Row],
    state: TrainerState,
    seed: int,
) -> Values:
    """Generate with the processor's decoding, and return the mean `reward`, each `reward/NAME` and the variety.

    The `ranker` picks among a row's k completions. Without one, sampling writes a single completion.
    """
    processor, decoding = encoder.processor, encoder.processor.decoding
    if ranker is None and decoding.method == "sample":
        decoding = replace(decoding, k=1)
    rows = [row | {control_column(name): getattr(decoding, name) for name in processor.controls} for row in rows]
    prompts = list(map(processor.reward_prompt, rows))
    written = generate_completions(encoder, rows, decoding, seed, encoder.precision)
    ranked = rank(ranker if written.k > 1 else None, as_at_inference(rows, processor), prompts, written)
    places = [written.texts.index(best.text, index * written.k) for index, (best, *_) in enumerate(ranked)]
    returned = Completions([written.texts[place] for place in places], [written.ids[place] for place in places], 1)
    total, parts = reward.score(rows, prompts, returned.texts, returned.ids, trainer_state=state)
    means = {f"reward/{name}": float(np.nanmean(part)) for name, part in parts.items() if not np.isnan(part).all()}
    return sample_metrics(returned, list(map(or_none, total))) | means
