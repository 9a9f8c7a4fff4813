"""The paper's n-gram metrics, times 100, on lower-cased words and emoji with punctuation dropped."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from visp_trl.data.text import is_latin, words
from visp_trl.evaluation.statistics import Measure, mean, needing

IMPLEMENTATIONS = {
    **{f"bleu{n}": "pycocoevalcap's n-gram counts, corpus level" for n in range(1, 5)},
    **dict.fromkeys(("rouge1", "rouge2", "rougeL"), "rouge-score, mean F1, no stemming"),
    "rougeL_coco": "pycocoevalcap",
    "cider": "pycocoevalcap, with document frequencies from the scored references",
}
_ROUGE_ORDERS = {"rouge1": 1, "rouge2": 2, "rougeL": 1}
_ENGLISH_ASCII_SHARE = 0.98


def overlap_measures(texts: Sequence[str], references: Sequence[str]) -> dict[str, Measure]:
    from rouge_score.rouge_scorer import RougeScorer

    written, wanted = _coco_layout(texts), _coco_layout(references)
    counts = [cook_test(written[index][0], cook_refs(wanted[index]), eff="closest") for index in written]
    statistics = np.array([[one["testlen"], one["reflen"], *one["correct"], *one["guess"]] for one in counts], float)
    lengths = statistics[:, 1]
    measures = {f"bleu{n}": needing(Measure(statistics, partial(_bleu, n)), lengths >= n) for n in range(1, 5)}
    scorer = RougeScorer(list(_ROUGE_ORDERS), tokenizer=_RougeTokenizer(references))
    rouges = [scorer.score(wanted[index][0], written[index][0]) for index in written]
    for name, n in _ROUGE_ORDERS.items():
        measures[name] = needing(mean([one[name].fmeasure for one in rouges], 100), lengths >= n)
    has_words = lengths > 0
    # It takes two texts without words for a match.
    measures["rougeL_coco"] = needing(mean(Rouge().compute_score(wanted, written)[1] * has_words, 100), has_words)
    # What every reference holds has no weight, so with one reference even a copy would score 0.
    has_weights = len({reference for (reference,) in wanted.values()}) > 1
    ciders = Cider().compute_score(wanted, written)[1] if has_weights else np.zeros(len(texts))
    measures["cider"] = needing(mean(ciders, 100), has_words & has_weights)
    return measures


class _RougeTokenizer:
    """rouge-score's own drops every letter but a to z. Only English keeps that rule, to match published figures."""

    def __init__(self, references: Sequence[str]) -> None:
        is_ascii = [word.isascii() for text in references for word in words(text)]
        self.is_english = sum(is_ascii) >= _ENGLISH_ASCII_SHARE * len(is_ascii)

    def tokenize(self, text: str) -> list[str]:
        return [
            token
            for word in text.split()
            for token in (re.findall("[a-z0-9]+", word) if self.is_english and is_latin(word) else [word])
        ]


def _coco_layout(texts: Sequence[str]) -> dict[int, list[str]]:
    return {index: [" ".join(words(text))] for index, text in enumerate(texts)}


def _bleu(n: int, sums: np.ndarray) -> np.ndarray:
    """pycocoevalcap's formula, which it offers for a whole corpus only."""
    precisions = (sums[..., 2 : 2 + n] + 1e-15) / (sums[..., 6 : 6 + n] + 1e-9)
    brevity = np.exp(np.minimum(0, 1 - (sums[..., 1] + 1e-9) / (sums[..., 0] + 1e-15)))
    return 100 * brevity * precisions.prod(-1) ** (1 / n)
