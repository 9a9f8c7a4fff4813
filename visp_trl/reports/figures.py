"""Score systems beside the trivial baselines and the references, with intervals and paired differences."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from visp_trl.data.leaks.left_out import known
from visp_trl.data.leaks.near_duplicates import completion_key
from visp_trl.data.rows import column, having
from visp_trl.data.text import words
from visp_trl.evaluation.baselines import answer_baselines, trivial_baselines
from visp_trl.evaluation.cheating import warnings_for
from visp_trl.evaluation.diversity import variety
from visp_trl.evaluation.glossary import DETECTOR, headline_metrics, why_undefined
from visp_trl.evaluation.reward_metrics import REWARD_PREFIX, RewardMetrics
from visp_trl.evaluation.scorers import NEED_A_REFERENCE, Scorers
from visp_trl.evaluation.statistics import (
    Difference,
    Interval,
    MetricStats,
    Values,
    defined,
    interval,
    paired,
    resample_counts,
    wilson_interval,
)
from visp_trl.reports.predictions import Predictions
from visp_trl.reports.report import REFERENCES, Answers, Coverage, Group, RewardUsed, Scores, Subset
from visp_trl.reports.scored_rows import report_columns
from visp_trl.reports.verdict import outcome_of

_DETERMINERS = {"a", "an", "the", "this", "that", "these", "those", "my", "your", "his", "her", "its", "our", "their"}


class Measurements(NamedTuple):
    """The statistics of each example, from which a report's figures and plots are taken."""

    by_system: dict[str, dict[str, MetricStats]]
    texts: dict[str, list[str]]
    """The completions, by system."""
    resamples: np.ndarray
    """Shared by all systems, which pairs their differences."""

    def intervals(self) -> dict[str, dict[str, Interval]]:
        """The interval of every metric, by system."""
        return {
            system: {metric: self._interval(metric, stats) for metric, stats in metrics.items()}
            for system, metrics in self.by_system.items()
        }

    def _interval(self, metric: str, stats: MetricStats) -> Interval:
        # A bootstrap would call a system that got every answer right certain to do so again.
        if metric.startswith(REWARD_PREFIX) and np.isin(stats.statistics[:, 0], (0, 1)).all():
            return wilson_interval(stats.value(), stats.covered.sum())
        return interval(stats.resampled(self.resamples))

    def differences(self, system: str, other: str) -> dict[str, Difference]:
        """`system` minus `other`, on each metric for which that is defined."""
        ours = self.by_system[system]
        return {
            metric: difference
            for metric, theirs in self.by_system[other].items()
            if metric in ours and (difference := paired(ours[metric], theirs, self.resamples))
        }

    def subset(self, chosen: np.ndarray) -> Subset:
        """Every system's metrics on the examples that the mask `chosen` marks."""
        systems = {
            system: defined({metric: stats.value(chosen) for metric, stats in metrics.items()})
            for system, metrics in self.by_system.items()
        }
        return Subset(posts=int(chosen.sum()), systems=systems)

    def group(self, chosen: np.ndarray, metrics: Collection[str], seed: int) -> Group:
        """The same for some `metrics`, with intervals, and the first system's differences from the others."""
        by_system = {
            system: {
                metric: stats.among(chosen)
                for metric, stats in found.items()
                if metric in metrics and not np.isnan(stats.value(chosen))
            }
            for system, found in self.by_system.items()
        }
        part, (subject, *others) = Measurements(by_system, {}, resample_counts(chosen.sum(), seed)), by_system
        differences = {other: part.differences(subject, other) for other in others}
        return Group(**dict(part.subset(chosen[chosen])), intervals=part.intervals(), differences=differences)


def score_systems(
    predictions: Predictions, scorers: Scorers, seed: int, known_to_detector: Sequence[bool]
) -> tuple[Scores, Measurements]:
    """Compare the first system with the other systems, the trivial baselines and the reference completions.

    Args:
        predictions: The systems' completions, and the rows that they are for.
        scorers: The metrics, and the task that they are for.
        seed: Of the bootstrap.
        known_to_detector: For each row, whether to leave it out of the detector's metric.

    Returns:
        The figures, and the statistics behind them.
    """
    rows, systems, task = predictions.scored.rows, predictions.systems, scorers.task
    if answer_columns := predictions.answer_columns:
        baselines = answer_baselines(rows, predictions.scored.training, task, answer_columns)
    else:
        baselines = trivial_baselines(rows, predictions.scored.training, task)
    has_reference = having(rows, "text")
    texts = {**systems, **baselines} | ({REFERENCES: column(rows, "text")} if has_reference.any() else {})
    by_system = {system: scorers(texts[system]) for system in tqdm(texts, desc="Scoring systems", delay=5, leave=False)}
    if has_reference.any():
        texts[REFERENCES] = list(filter(None, texts[REFERENCES]))
        by_system[REFERENCES] = {
            metric: stats.only(has_reference)
            for metric, stats in by_system[REFERENCES].items()
            if metric not in NEED_A_REFERENCE
        }
    subject, missing, values = next(iter(systems)), dict(scorers.missing), {}
    for system, metrics in by_system.items():
        if any(known_to_detector):
            metrics[DETECTOR] = metrics[DETECTOR].only(~np.array(known_to_detector))
        computed = {metric: stats.value() for metric, stats in metrics.items()} | variety(texts[system])
        if system == subject and not answer_columns:
            missing |= why_undefined(computed)
        values[system] = defined(computed)
        by_system[system] = {metric: stats for metric, stats in metrics.items() if metric in values[system]}
    if all(known_to_detector):
        missing[DETECTOR] = "The detector has learnt every one of these examples. Give another --detector."

    def warnings(system: str) -> list[str]:
        ours, references = values[system], values.get(REFERENCES, {})
        leads = differences(system, REFERENCES) if references else {}
        sides = {metric: side for metric, lead in leads.items() if (side := outcome_of(lead))}
        # Right answers may well be alike, and be in the prompt or the training data.
        general = [] if answer_columns else warnings_for(ours, references, len(rows))
        return general + task.warnings(ours, references, sides)

    measured = Measurements(by_system, texts, resample_counts(len(rows), seed))
    differences = cache(measured.differences)
    scores = Scores(
        posts=len(rows),
        posts_with=Coverage(reference=int(has_reference.sum()), target=int(having(rows, "target").sum())),
        subject=subject,
        metrics=values[subject],
        floors={name: values[name] for name in baselines},
        systems={name: values[name] for name in systems},
        references=values.get(REFERENCES, {}),
        intervals=measured.intervals(),
        differences={other: differences(subject, other) for other in texts if other != subject},
        subsets={label: measured.subset(chosen) for label, chosen in _subsets(predictions).items()},
        warnings={system: warnings(system) for system in systems},
        implementations=scorers.implementations,
        missing=missing,
        left_out_of_dip=sum(known_to_detector),
    )
    if predictions.rewards:
        scores.answers = _answers(predictions.rewards, [*predictions.earlier_stages, subject], values, measured)
    shown = [*(scores.answers.metrics if scores.answers else ()), *headline_metrics(task)]
    for name in report_columns(scorers.settings.report_by, rows):
        groups = {value: measured.group(chosen, shown, seed) for value, chosen in _groups(column(rows, name))}
        scores.by_column = scores.by_column | {name: groups}
    return scores, measured


def _answers(metrics: RewardMetrics, stages: list[str], values: dict[str, Values], measured: Measurements) -> Answers:
    of_subject = measured.by_system[stages[-1]]
    rewards = {
        reward.name: RewardUsed(
            checks=metrics.columns[reward.name],
            weight=reward.weight,
            posts=int(stats.covered.sum()) if (stats := of_subject.get(REWARD_PREFIX + reward.name)) else 0,
        )
        for reward in sorted(metrics.rewards.rewards, key=lambda reward: not metrics.columns[reward.name])
    }
    scores = {
        system: defined({name: values[system].get(REWARD_PREFIX + name, np.nan) for name in rewards})
        for system in dict.fromkeys([*stages, *values])
    }
    gains = {after: measured.differences(after, before) for before, after in pairwise(stages)}
    return Answers(scores=scores, rewards=rewards, stages=stages, gains=gains)


def _groups(cells: list[str]) -> list[tuple[str, np.ndarray]]:
    """Each value of a column with a mask of its rows, the commonest first."""
    values = np.array([cell or "(blank)" for cell in cells], object)
    return [(value, values == value) for value, _ in Counter(values).most_common()]


def _subsets(predictions: Predictions) -> dict[str, np.ndarray]:
    """A mask of the rows for each kind of example that occurs, by its label."""
    rows, training = predictions.scored.rows, predictions.scored.training
    holds_target = np.array(list(map(_holds_phrase, column(rows, "text"), column(rows, "target"))))
    has_both = having(rows, "text") & having(rows, "target")
    sources = np.array([str(row.get("source") or "") for row in rows])
    subsets = {f"source: {name}": sources == name for name in sorted(set(sources.tolist()) - {""})}
    subsets["reference holds the target"] = has_both & holds_target
    subsets["reference lacks the target"] = has_both & ~holds_target
    seen = np.array(known(rows, predictions.provenance.trained))
    if not predictions.answer_columns:  # many examples may have one right answer
        learnt = {completion_key(row["text"], row) for row in training if row.get("text")}
        seen |= [bool(row.get("text")) and completion_key(row["text"], row) in learnt for row in rows]
    if seen.any():
        subsets |= {"reference is in training": seen, "reference is new": ~seen}
    return {label: chosen for label, chosen in subsets.items() if chosen.any()}


def _holds_phrase(text: str, phrase: str) -> bool:
    """Whether the text has the phrase's words in a row. "This legroom" has "the legroom"."""

    def spaced(sentence: str) -> str:
        found = words(sentence)
        return f" {' '.join([word for word in found if word not in _DETERMINERS] or found)} "

    return spaced(phrase) in spaced(text)
