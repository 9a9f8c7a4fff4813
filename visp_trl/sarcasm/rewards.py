"""The sarcasm task's rewards other than DIP: `reader`, `freshness` and `sentiment_incongruity`."""

import math
from collections import Counter
from functools import cache
from itertools import pairwise
from statistics import fmean
from typing import Any

from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

from visp_trl.data.tables.cells import as_text
from visp_trl.data.text import words
from visp_trl.sarcasm.synthetic import rated_comments
from visp_trl.scoring.builtin.vlm_reward import VLMReward
from visp_trl.scoring.calling import also_for_trl
from visp_trl.scoring.reward import RuleReward


class LinearProbeReward(VLMReward):
    """A guess at how well a reader would rate the comment, learnt from model-labelled ratings.

    It is the reward `reader`: a linear head on the policy after SFT, which a run fits to the bundled ratings.
    """

    trains = "after_sft"
    trained_as = "reader"
    learns_from_bundled_data = True
    stage = "sarcasm.linear_probe:LinearProbeStage"
    untrained_message = "`reader` is learnt by a run, such as --config photos. Give that run's reward folder."


class SentimentIncongruity(RuleReward):
    """Half the gap between VADER's polarity of the comment and that of its target, OCR text and caption."""

    kind = "sentiment_incongruity"

    def __init__(self) -> None:
        self.vader = SentimentIntensityAnalyzer()

    @also_for_trl
    def __call__(self, completions: list[str], **columns: Any) -> list[float]:
        parts = [columns[name] for name in ("target", "ocr", "caption") if name in columns]
        scenes = [" ".join(as_text(part[index]) for part in parts) for index in range(len(completions))]
        polarity = {text: self.vader.polarity_scores(text)["compound"] for text in {*completions, *scenes}}
        return [abs(polarity[text] - polarity[scene]) / 2 for text, scene in zip(completions, scenes, strict=True)]


class Freshness(RuleReward):
    """Penalises stock phrases: word pairs that are common in the bundled rated comments.

    The score is minus the mean, over a comment's word pairs, of log(1 + the pair's uses in a thousand of those).
    """

    kind = "freshness"

    @also_for_trl
    def __call__(self, completions: list[str], **_: Any) -> list[float]:
        uses = _worn_pairs()
        return [-fmean([math.log1p(uses.get(pair, 0)) for pair in _word_pairs(text)] or [0]) for text in completions]


@cache
def _worn_pairs() -> dict[tuple[str, ...], float]:
    """Each pair's uses in whichever rated set has most. A pair counts once for each image after the first with it."""
    worn: dict[tuple[str, ...], float] = {}
    for by_image in rated_comments():
        uses = Counter(pair for comments in by_image for pair in set().union(*map(_word_pairs, comments)))
        total = sum(map(len, by_image))
        worn |= {pair: max(worn.get(pair, 0), 1000 * (count - 1) / total) for pair, count in uses.items()}
    return worn


def _word_pairs(text: str) -> set[tuple[str, ...]]:
    return set(pairwise(words(text)))
