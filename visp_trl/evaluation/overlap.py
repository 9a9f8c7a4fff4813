"""The paper's n-gram metrics, times 100, on lower-cased words with punctuation dropped."""

import shutil
from collections.abc import Sequence
from functools import partial

import numpy as np
from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge

from visp_trl.data.text import words
from visp_trl.errors import UserError
from visp_trl.evaluation.measures import Measure, mean

IMPLEMENTATIONS = {
    **{f"bleu{n}": "pycocoevalcap's n-gram counts, corpus level" for n in range(1, 5)},
    **dict.fromkeys(("rouge1", "rouge2", "rougeL"), "rouge-score, mean F1, no stemming"),
    "rougeL_coco": "pycocoevalcap",
    "cider": "pycocoevalcap, with document frequencies from the scored references",
}


def overlap_measures(texts: Sequence[str], references: Sequence[str]) -> dict[str, Measure]:
    from rouge_score.rouge_scorer import RougeScorer

    written, wanted = _coco_layout(texts), _coco_layout(references)
    counts = [cook_test(written[index][0], cook_refs(wanted[index]), eff="closest") for index in written]
    statistics = np.array([[one["testlen"], one["reflen"], *one["correct"], *one["guess"]] for one in counts], float)
    measures = {f"bleu{n}": Measure(statistics, partial(_bleu, n)) for n in range(1, 5)}
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"])
    rouges = [scorer.score(wanted[index][0], written[index][0]) for index in written]
    measures |= {name: mean([one[name].fmeasure for one in rouges], 100) for name in scorer.rouge_types}
    measures["rougeL_coco"] = mean(Rouge().compute_score(wanted, written)[1], 100)
    has_words = any(reference for (reference,) in wanted.values())
    measures["cider"] = mean(Cider().compute_score(wanted, written)[1] if has_words else [0] * len(texts), 100)
    return measures


class MeteorScorer:
    implementation = "METEOR 1.5 from pycocoevalcap, as the mean over posts"

    def __init__(self, references: Sequence[str]) -> None:
        if not shutil.which("java"):
            raise UserError("METEOR needs Java. Install a Java runtime, such as Debian's default-jre-headless.")
        self.process, self.wanted = Meteor(), _coco_layout(references)

    def __call__(self, texts: Sequence[str]) -> dict[str, Measure]:
        return {"meteor": mean(self.process.compute_score(self.wanted, _coco_layout(texts))[1], 100)}


def _coco_layout(texts: Sequence[str]) -> dict[int, list[str]]:
    return {index: [" ".join(words(text))] for index, text in enumerate(texts)}


def _bleu(n: int, sums: np.ndarray) -> np.ndarray:
    """pycocoevalcap's formula, which it offers for a whole corpus only."""
    precisions = (sums[..., 2 : 2 + n] + 1e-15) / (sums[..., 6 : 6 + n] + 1e-9)
    brevity = np.exp(np.minimum(0, 1 - (sums[..., 1] + 1e-9) / (sums[..., 0] + 1e-15)))
    return 100 * brevity * precisions.prod(-1) ** (1 / n)
