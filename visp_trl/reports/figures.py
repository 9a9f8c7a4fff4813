"""Score systems beside the trivial baselines and the references, with intervals and paired differences."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from visp_trl.data.leaks.left_out import known
from visp_trl.data.leaks.near_duplicates import completion_key
from visp_trl.data.rows import column, having
from visp_trl.data.task import Task
from visp_trl.data.text import words
from visp_trl.evaluation.baselines import trivial_baselines
from visp_trl.evaluation.cheating import warnings_for
from visp_trl.evaluation.diversity import variety
from visp_trl.evaluation.glossary import DETECTOR, glossary, why_undefined
from visp_trl.evaluation.scorers import NEED_A_REFERENCE, Scorers
from visp_trl.evaluation.statistics import Difference, MetricStats, Values, defined, interval, paired, resample_counts
from visp_trl.reports.predictions import Predictions
from visp_trl.reports.report import REFERENCES, Coverage, Scores, Subset


class Measurements(NamedTuple):
    """The statistics of each example, from which a report's figures and plots are taken."""

    by_system: dict[str, dict[str, MetricStats]]
    resamples: np.ndarray
    """Shared by all systems, which pairs their differences."""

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
    rows, systems = predictions.scored.rows, predictions.systems
    baselines = trivial_baselines(rows, predictions.scored.training, scorers.task)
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
        if system == subject:
            missing |= why_undefined(computed)
        values[system] = defined(computed)
        by_system[system] = {metric: stats for metric, stats in metrics.items() if metric in values[system]}
    if all(known_to_detector):
        missing[DETECTOR] = "The detector has learnt every one of these posts. Give another --detector."

    measured = Measurements(by_system, resample_counts(len(rows), seed))
    scores = Scores(
        posts=len(rows),
        posts_with=Coverage(reference=int(has_reference.sum()), target=int(having(rows, "target").sum())),
        subject=subject,
        metrics=values[subject],
        floors={name: values[name] for name in baselines},
        systems={name: values[name] for name in systems},
        references=values.get(REFERENCES, {}),
        intervals={
            system: {metric: interval(stats.resampled(measured.resamples)) for metric, stats in metrics.items()}
            for system, metrics in by_system.items()
        },
        differences={other: measured.differences(subject, other) for other in texts if other != subject},
        subsets={label: measured.subset(chosen) for label, chosen in _subsets(predictions).items()},
        warnings={system: _warnings(system, values, baselines, scorers.task, len(rows)) for system in systems},
        implementations=scorers.implementations,
        missing=missing,
        left_out_of_dip=sum(known_to_detector),
    )
    return scores, measured


def _warnings(
    system: str, values: dict[str, Values], baselines: Collection[str], task: Task, examples: int
) -> list[str]:
    references = values.get(REFERENCES, {})
    warnings = warnings_for(values[system], references, examples) + task.warnings(values[system], references)
    for metric in ("bleu4", "cider"):
        to_beat = {name: values[name][metric] for name in baselines if metric in values[name]}
        best = max(to_beat, key=to_beat.__getitem__, default=None)
        if best and metric in values[system] and values[system][metric] <= to_beat[best]:
            warnings.append(f"its {glossary(task)[metric].name} does not beat the {best} floor")
    return warnings


def _subsets(predictions: Predictions) -> dict[str, np.ndarray]:
    """A mask of the rows for each kind of example that occurs, by its label."""
    rows, training = predictions.scored.rows, predictions.scored.training
    holds_target = np.array(list(map(_holds_phrase, column(rows, "text"), column(rows, "target"))))
    has_both = having(rows, "text") & having(rows, "target")
    sources = np.array([str(row.get("source") or "") for row in rows])
    subsets = {f"source: {name}": sources == name for name in sorted(set(sources.tolist()) - {""})}
    subsets["reference holds the target"] = has_both & holds_target
    subsets["reference lacks the target"] = has_both & ~holds_target
    learnt = {completion_key(row["text"], row) for row in training if row.get("text")}
    is_copy = [bool(row.get("text")) and completion_key(row["text"], row) in learnt for row in rows]
    if (seen := np.array(is_copy) | np.array(known(rows, predictions.provenance.trained))).any():
        subsets |= {"reference is in training": seen, "reference is new": ~seen}
    return {label: chosen for label, chosen in subsets.items() if chosen.any()}


def _holds_phrase(text: str, phrase: str) -> bool:
    return f" {' '.join(words(phrase))} " in f" {' '.join(words(text))} "
