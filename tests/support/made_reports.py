"""Reports on given completions, with no model."""

import torch

from visp_trl.data.task import Task
from visp_trl.evaluation.reward_metrics import RewardMetrics
from visp_trl.reports.predictions import Predictions
from visp_trl.reports.report import BASE, SFT, DecodingUsed, Metadata
from visp_trl.reports.scored_rows import ScoredRows
from visp_trl.reports.writing import write_report
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.schema import ReportSettings

SLOW = ["meteor", "sent_bert", "incongruity", "toxicity"]


def report_on(predictions, folder, **settings):
    settings = ReportSettings(**{"skip_metrics": SLOW} | settings)
    return write_report(predictions, settings, folder, 0, torch.device("cpu"), "no")


def reported(systems, rows, folder, training=(), **settings):
    return report_on(Predictions(ScoredRows(rows, "test", training), systems), folder, **settings)


def findings(report, about):
    return [finding for finding in report.verdict if finding.about == about]


def one_word(completions, **_):
    return [float(len(text.split()) == 1) for text in completions]


def right(completions, answer, **_):
    return [float(text == wanted) for text, wanted in zip(completions, answer, strict=True)]


def quiz(posts):
    """A run's predictions on 20 questions. The base model gets none right, SFT the first 10, and GRPO the first 18."""
    rows = [
        {"id": f"q{n}", "image": row["image"], "question": f"Question {n}?", "answer": ["no", "yes"][n % 4 == 0]}
        | {"Level": "easy" if n < 12 else "hard"}
        for n, row in enumerate(posts[:20])
    ]
    training = [{"answer": answer} for answer in ("yes", "no", "no")]
    systems = {
        name: [row["answer"] if n < count else wrong for n, row in enumerate(rows)]
        for name, count, wrong in (("model", 18, "maybe"), (BASE, 0, "I cannot say"), (SFT, 10, "maybe"))
    }
    rewards = RewardMetrics.of_files(WeightedSum.of([one_word, right]), rows, lambda row: row["question"], [])
    metadata = Metadata(policy="A stand-in", decoding=DecodingUsed(method="greedy", k=1), algorithm="GRPO")
    scored, stages = ScoredRows(rows, "test", training), [BASE, SFT]
    return Predictions(scored, systems, metadata=metadata, model_task=Task(), rewards=rewards, earlier_stages=stages)
