"""The paper's n-gram metrics, times 100, on lower-cased words and emoji with punctuation dropped."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from visp_trl.data.text import is_latin, words
from visp_trl.evaluation.statistics import MetricStats, mean, needing

IMPLEMENTATIONS = {
    **{f"bleu{n}": "pycocoevalcap's n-gram counts, corpus level" for n in range(1, 5)},
    **dict.fromkeys(("rouge1", "rouge2", "rougeL"), "rouge-score, mean F1, no stemming"),
    "rougeL_coco": "pycocoevalcap",
    "cider": "pycocoevalcap, with document frequencies from the scored references",
}
_ROUGE_ORDERS = {"rouge1": 1, "rouge2": 2, "rougeL": 1}
_ENGLISH_ASCII_SHARE = 0.98


def overlap_metrics(texts: Sequence[str], references: Sequence[str]) -> dict[str, MetricStats]:
    """BLEU, ROUGE and CIDEr by key, for completions that have one reference each."""
    from rouge_score.rouge_scorer import RougeScorer

    hypotheses, truths = _coco_layout(texts), _coco_layout(references)
    counts = [cook_test(hypotheses[index][0], cook_refs(truths[index]), eff="closest") for index in hypotheses]
    by_row = [[count["testlen"], count["reflen"], *count["correct"], *count["guess"]] for count in counts]
    statistics = np.array(by_row, float)
    lengths = statistics[:, 1]
    metrics = {f"bleu{n}": needing(MetricStats(statistics, partial(_bleu, n)), lengths >= n) for n in range(1, 5)}
    scorer = RougeScorer(list(_ROUGE_ORDERS), tokenizer=_RougeTokenizer(references))
    rouges = [scorer.score(truths[index][0], hypotheses[index][0]) for index in hypotheses]
    for name, n in _ROUGE_ORDERS.items():
        metrics[name] = needing(mean([rouge[name].fmeasure for rouge in rouges], 100), lengths >= n)
    has_words = lengths > 0
    # It takes two texts without words for a match.
    metrics["rougeL_coco"] = needing(mean(Rouge().compute_score(truths, hypotheses)[1] * has_words, 100), has_words)
    # What every reference holds has no weight, so with one reference even a copy would score 0.
    has_weights = len({reference for (reference,) in truths.values()}) > 1
    ciders = Cider().compute_score(truths, hypotheses)[1] if has_weights else np.zeros(len(texts))
    metrics["cider"] = needing(mean(ciders, 100), has_words & has_weights)
    return metrics


class _RougeTokenizer:
    """Keeps the letters of every script. English keeps a to z alone, as in rouge-score, to match published figures."""

    def __init__(self, references: Sequence[str]) -> None:
        is_ascii = [word.isascii() for text in references for word in words(text)]
        self.is_english = sum(is_ascii) >= _ENGLISH_ASCII_SHARE * len(is_ascii)

    def tokenize(self, text: str) -> list[str]:
        tokens: list[str] = []
        for word in text.split():
            tokens += re.findall("[a-z0-9]+", word) if self.is_english and is_latin(word) else [word]
        return tokens


def _coco_layout(texts: Sequence[str]) -> dict[int, list[str]]:
    return {index: [" ".join(words(text))] for index, text in enumerate(texts)}


def _bleu(n: int, sums: np.ndarray) -> np.ndarray:
    """BLEU-n from summed counts, by the formula that pycocoevalcap offers for a whole corpus only."""
    precisions = (sums[..., 2 : 2 + n] + 1e-15) / (sums[..., 6 : 6 + n] + 1e-9)
    brevity = np.exp(np.minimum(0, 1 - (sums[..., 1] + 1e-9) / (sums[..., 0] + 1e-15)))
    return 100 * brevity * precisions.prod(-1) ** (1 / n)
