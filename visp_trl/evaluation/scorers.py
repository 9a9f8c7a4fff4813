"""The set of metrics for a report. One that cannot run is listed as missing, with the fix."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from visp_trl.data.rows import Row
from visp_trl.data.text import judge_spelling
from visp_trl.errors import UserError
from visp_trl.evaluation import cheating, overlap
from visp_trl.evaluation.columns import column, having
from visp_trl.evaluation.embeddings import IncongruityScorer, SentenceScorer
from visp_trl.evaluation.meteor import MeteorScorer
from visp_trl.evaluation.statistics import Measure, mean, mean_of_known
from visp_trl.evaluation.undefined import check_readable
from visp_trl.models.pretrained import public_name
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.scoring.classifier import TextClassifier, ToxicityClassifier
from visp_trl.scoring.llm.judge import LLMJudge
from visp_trl.scoring.loading import load_judge
from visp_trl.settings.reward_options import JUDGE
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
        *,
        sarcasm: bool = True,
        written: Sequence[str] = (),
    ) -> None:
        """A model must be able to read the references; or what was `written`, where there are none."""
        images, has_reference = [row["image"] for row in rows], having(rows, "text")
        references = list(filter(None, column(rows, "text")))
        sample = references or written

        def where_referenced(score: Scorer) -> Scorer:
            return lambda texts: {
                key: one.spread(has_reference) for key, one in score(list(compress(texts, has_reference))).items()
            }

        def readable(scorer: Any) -> Scorer:
            check_readable(scorer.tokenizer, sample)
            return scorer

        self.scorers = [where_referenced(partial(overlap.overlap_measures, references=references))] * bool(references)
        self.implementations = overlap.IMPLEMENTATIONS | cheating.IMPLEMENTATIONS
        self.missing: dict[str, str] = {}

        judge = load_judge(settings.judge, settings.reward_options, device, precision) if settings.judge else None
        if isinstance(judge, LLMJudge):
            self.scorers.append(lambda texts: _rated(judge.on_rows(rows, texts)))
            self.implementations["judge"] = judge.describe()
        elif judge:
            try:
                self.scorers.append(_classifier_scorer("judge", judge, sample))
                asked = settings.reward_options.get(JUDGE, {}).get("label", "irony" if sarcasm else "its class")
                self.implementations["judge"] = f"mean probability of {asked} by {_describe_judge(str(settings.judge))}"
            except UserError as error:
                self.missing["judge"] = f"{error} Choose another --judge."
        else:
            self.missing["judge"] = (
                "Train one with `visp train-judge`, and pass it, or any text classifier, as --judge."
                if sarcasm
                else "Pass --judge llm_judge:MODEL, or a text classifier, that had no part in training."
            )
        if detector:
            self.scorers.append(lambda texts: {"dip": mean(detector.score(texts, images))})
            self.implementations["dip"] = "mean probability by DIP; no evidence of quality where DIP was the reward"
        elif sarcasm:
            self.missing["dip"] = "No DIP is at hand. Give a trained one to `visp evaluate` as --detector."

        sentences, pairs = settings.sentence_model, settings.incongruity_model
        optional: dict[str, tuple[Callable[[], Scorer], str, str]] = {
            "meteor": (lambda: where_referenced(MeteorScorer(references)), MeteorScorer.implementation, ""),
            "sent_bert": (
                lambda: readable(SentenceScorer(sentences, rows, device)),
                f"cosine to the reference by {public_name(sentences)}; target_relevance is that to the target",
                " Or choose another --sentence_model.",
            ),
            "incongruity": (
                lambda: readable(IncongruityScorer(pairs, rows, device, precision)),
                f"1 - image-text cosine by {public_name(pairs)}",
                " Or choose another --incongruity_model, such as google/siglip-base-patch16-224.",
            ),
            "toxicity": (
                lambda: _classifier_scorer(
                    "toxicity", ToxicityClassifier(settings.toxicity_model, device, precision), sample
                ),
                f"mean probability of toxicity by {public_name(settings.toxicity_model)}",
                " Or choose another --toxicity_model.",
            ),
        }
        if not references:
            del optional["meteor"]
            if not having(rows, "target").any():
                del optional["sent_bert"]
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


def _classifier_scorer(name: str, classifier: TextClassifier, sample: Sequence[str]) -> Scorer:
    check_readable(classifier.tokenizer, sample)
    return lambda texts: {name: mean_of_known(classifier([judge_spelling(text) for text in texts]))}


def _rated(scores: Sequence[float | None]) -> dict[str, Measure]:
    return {"judge": mean_of_known(scores), "judge_unparsed": mean([score is None for score in scores])}


def _describe_judge(name: str) -> str:
    result = Path(name, JUDGE_RESULT)
    accuracy = (
        f", which is {read_json(result)['test']['accuracy']:.1%} accurate on its own test split"
        if result.exists()
        else ""
    )
    return f"{public_name(name)}{accuracy}"
