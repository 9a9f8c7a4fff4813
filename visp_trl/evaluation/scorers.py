"""The set of metrics for a report. One that cannot run is listed as missing, with the fix."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from visp_trl.data.rows import Row
from visp_trl.data.text import judge_spelling
from visp_trl.errors import UserError
from visp_trl.evaluation import cheating, overlap
from visp_trl.evaluation.embeddings import IncongruityScorer, SentenceScorer
from visp_trl.evaluation.measures import Measure, mean
from visp_trl.models.pretrained import public_name
from visp_trl.scoring.classifier import TextClassifier, ToxicityClassifier
from visp_trl.scoring.dip import DIPReward
from visp_trl.settings.schema import ReportSettings
from visp_trl.storage import read_json

Scorer = Callable[[Sequence[str]], dict[str, Measure]]

JUDGE_RESULT = "judge.json"
NEED_A_REFERENCE = {*overlap.IMPLEMENTATIONS, "meteor", "sent_bert"}


class Scorers:
    def __init__(
        self,
        rows: Sequence[Row],
        training: Sequence[Row],
        settings: ReportSettings,
        detector: DIPReward | None,
        device: torch.device,
        precision: str,
    ) -> None:
        references, images = [row["text"] for row in rows], [row["image"] for row in rows]
        self.scorers: list[Scorer] = [lambda texts: overlap.overlap_measures(texts, references)]
        self.implementations = overlap.IMPLEMENTATIONS | cheating.IMPLEMENTATIONS
        self.missing: dict[str, str] = {}

        if settings.judge:
            self.scorers.append(_classifier_scorer("judge", TextClassifier(settings.judge, device, precision)))
            self.implementations["judge"] = f"mean probability of irony by {_describe_judge(settings.judge)}"
        else:
            self.missing["judge"] = (
                "Train one with `visp train-judge`, and pass it, or any text classifier, as --judge."
            )
        if detector:
            self.scorers.append(lambda texts: {"dip": mean(detector.score(texts, images))})
            self.implementations["dip"] = "mean probability by DIP; no evidence of quality where DIP was the reward"
        else:
            self.missing["dip"] = "No DIP is at hand. Give a trained one to `visp evaluate` as --detector."

        sentences, pairs = settings.sentence_model, settings.incongruity_model
        optional: dict[str, tuple[Callable[[], Scorer], str, str]] = {
            "meteor": (lambda: overlap.MeteorScorer(references), overlap.MeteorScorer.implementation, ""),
            "sent_bert": (
                lambda: SentenceScorer(sentences, rows, device),
                f"cosine to the reference by {public_name(sentences)}; target_relevance is that to the target",
                " Or choose another --sentence_model.",
            ),
            "incongruity": (
                lambda: IncongruityScorer(pairs, rows, device, precision),
                f"1 - image-text cosine by {public_name(pairs)}",
                " Or choose another --incongruity_model, such as google/siglip-base-patch16-224.",
            ),
            "toxicity": (
                lambda: _classifier_scorer("toxicity", ToxicityClassifier(settings.toxicity_model, device, precision)),
                f"mean probability of toxicity by {public_name(settings.toxicity_model)}",
                " Or choose another --toxicity_model.",
            ),
        }
        for name, (build, implementation, other_fix) in optional.items():
            if name in settings.skip_metrics:
                self.missing[name] = "Remove it from --skip_metrics."
                continue
            try:
                self.scorers.append(build())
                self.implementations[name] = implementation
            except UserError as error:
                self.missing[name] = f"{error}{other_fix}"
        self.scorers.append(cheating.CopyScorer(rows, training))

    def __call__(self, texts: Sequence[str]) -> dict[str, Measure]:
        return {name: measure for scorer in self.scorers for name, measure in scorer(texts).items()}


def _classifier_scorer(name: str, classifier: TextClassifier) -> Scorer:
    return lambda texts: {name: mean(classifier([judge_spelling(text) for text in texts]))}


def _describe_judge(name: str) -> str:
    result = Path(name, JUDGE_RESULT)
    accuracy = (
        f", which is {read_json(result)['test']['accuracy']:.1%} accurate on its own test split"
        if result.exists()
        else ""
    )
    return f"{public_name(name)}{accuracy}"
