"""Score the runs of several cases by one yardstick, and compare each case with the first of its part."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel

from visp_trl.context.extraction import fill_context
from visp_trl.data.leaks.left_out import LeftOut
from visp_trl.data.rows import Row, having
from visp_trl.data.task import Task
from visp_trl.errors import UserError, did_you_mean
from visp_trl.evaluation.baselines import answer_baselines, trivial_baselines
from visp_trl.evaluation.diversity import variety_statistics
from visp_trl.evaluation.glossary import DETECTOR, glossary, headline_metrics, why_undefined
from visp_trl.evaluation.question import Question
from visp_trl.evaluation.reward_metrics import REWARD_PREFIX, RewardMetrics
from visp_trl.evaluation.scorers import NEED_A_REFERENCE, Scorers
from visp_trl.evaluation.statistics import Interval, MetricStats, Values, defined
from visp_trl.experiments.seeds import SeedDifference, difference_over_seeds, mean_over_seeds
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.reports.independence import dependent_metrics
from visp_trl.reports.scored_rows import ScoredRows
from visp_trl.scoring.reward import ModelReward
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.schema import ReportSettings

Key = tuple[str, str]
"""A part, and one of its cases."""
Measured = dict[str, MetricStats]
"""One run's metrics, by key."""


class RunOutput(NamedTuple):
    """What one case gave with one seed."""

    scored: ScoredRows
    completions: Mapping[str, str]
    """By the row's id."""
    logs: Sequence[Path]
    """The `metrics.jsonl` of its stages."""


Outputs = Mapping[Key, Mapping[int, RunOutput]]
"""By case and seed."""


class CaseResult(BaseModel):
    """What one case scored. The first case of a part has no `against` and no `differences`."""

    metrics: Values
    """The means over the seeds."""
    intervals: dict[str, Interval]
    seeds: dict[str, Values]
    against: str | None = None
    differences: dict[str, SeedDifference] = {}
    stages: dict[str, dict[str, Any]] = {}
    """In a study: by seed, the result file of its last stage."""
    trained_with: str | None = None
    """In a study: a hash of what decided its policy."""


class Comparison(BaseModel):
    """What `ablations.json` holds. A field that `Report` has too means the same here."""

    split: str
    posts: int
    """How many examples any of the runs is scored on."""
    same_examples: bool
    """Whether every run is scored on all of them."""
    left_out: LeftOut
    not_independent: dict[str, str]
    seeds: list[int]
    parts: dict[str, dict[str, CaseResult]]
    """By part and case."""
    floors: dict[str, Values]
    references: Values
    titles: dict[str, str]
    """Every metric's name for readers, by its key."""
    columns: list[str]
    """The keys of the metrics that the tables show."""
    notes: list[str] = []
    """What else a reader of these tables must know."""
    implementations: dict[str, str]
    missing: dict[str, str]
    cases: dict[str, dict[str, Any]] = {}
    """By part and case, the settings in which it differs."""
    settings: dict[str, Any] = {}
    not_compared: dict[str, dict[str, Any]] = {}
    """The earlier entries of a study's cases that could not be scored again."""


@dataclass
class Yardstick:
    """The metrics and rewards that score every run alike, whatever it was trained with.

    Attributes:
        settings: The metrics' models, and the judge.
        task: Adds its metrics and trivial baselines.
        rewards: Each becomes a metric.
        processor: Gives the rewards their prompts and tokens. None where no run has one.
        detector: A reward model that the task may use as a metric.
        used_models: The identities of the reward models that trained or ranked any of the runs.
        device: Where the models run.
        precision: Their mixed precision.
    """

    settings: ReportSettings
    task: Task
    rewards: WeightedSum
    processor: PolicyProcessor | None
    detector: ModelReward | None
    used_models: frozenset[str]
    device: torch.device
    precision: str
    _by_rows: dict[tuple[str, ...], "_RowScorer"] = field(default_factory=dict)

    def compare(self, outputs: Outputs, left_out: LeftOut, columns: Sequence[str] = ()) -> Comparison:
        """Score every run. `columns` are the metrics to show: by default the task's chief ones, and the rewards."""
        runs = [run for by_seed in outputs.values() for run in by_seed.values()]
        ids = sorted({row["id"] for run in runs for row in run.scored.rows})
        measured = {
            key: {seed: self._measure(run, ids) for seed, run in by_seed.items()} for key, by_seed in outputs.items()
        }
        parts = {part: dict(compare_part(cases)) for part, cases in by_part(measured).items()}
        scorers, terms = list(self._by_rows.values()), glossary(self.task)
        found = dict.fromkeys(metric for case in by_key(parts).values() for metric in case.metrics)
        titles = {metric: term.name for metric, term in terms.items() if metric in found}
        titles |= {metric: metric.replace(REWARD_PREFIX, "Reward: ", 1) for metric in found if metric not in titles}
        check_columns(columns, titles)
        dependent = dependent_metrics(self.settings, self.used_models, self.detector)
        undefined = {metric: why for scorer in scorers for metric, why in scorer.undefined.items()}
        trivial = [scorer.trivial() for scorer in scorers]
        floors = {name: _mean([values[name] for values in trivial if name in values]) for name in trivial[0]}
        return Comparison(
            split=runs[0].scored.split,
            posts=len(ids),
            same_examples=len(scorers) == 1,
            left_out=left_out,
            not_independent=dependent,
            seeds=list(dict.fromkeys(seed for by_seed in outputs.values() for seed in by_seed)),
            parts=parts,
            floors=floors,
            references=_mean([scorer.references() for scorer in scorers]),
            titles=titles,
            columns=list(dict.fromkeys(columns)) or self._default_columns(titles, dependent, scorers[0]),
            implementations=scorers[0].scorers.implementations,
            missing=undefined | scorers[0].scorers.missing,
        )

    def _measure(self, run: RunOutput, all_ids: Sequence[str]) -> Measured:
        """The run's metrics within all the examples, of which each covers those of the run that it applies to."""
        rows = sorted(run.scored.rows, key=lambda row: row["id"])
        texts = tuple(run.completions[row["id"]] for row in rows)
        if (ids := tuple(row["id"] for row in rows)) not in self._by_rows:
            self._by_rows[ids] = _RowScorer(self._scorers(rows, run.scored.training, texts))
        of_run = np.isin(all_ids, ids)
        return {metric: stats.spread(of_run) for metric, stats in self._by_rows[ids].measure(texts).items()}

    def _scorers(self, rows: list[Row], training: Sequence[Row], texts: Sequence[str]) -> Scorers:
        if processor := self.processor:
            rows = fill_context(rows, processor.extractors, self.device, task=processor.task)
            rewards = RewardMetrics.of_model(self.rewards, processor, rows, always=True)
        else:
            question = Question().fitted_to(rows)
            rewards = RewardMetrics.of_files(self.rewards, rows, question.reward_prompt, [*question.fields, "target"])
        machine = self.device, self.precision
        return Scorers(rows, training, self.settings, self.detector, *machine, self.task, texts, rewards)

    def _default_columns(
        self, titles: Mapping[str, str], dependent: Mapping[str, str], first: "_RowScorer"
    ) -> list[str]:
        """A task with right answers is measured by its rewards, which then come first."""
        rewards = [metric for metric in titles if metric.startswith(REWARD_PREFIX)]
        is_a_reward = any(reward.function is self.detector for reward in self.rewards.rewards)
        hidden = {*dependent, *([DETECTOR] if is_a_reward else [])}
        metrics = [metric for metric in headline_metrics(self.task) if metric in titles and metric not in hidden]
        return [*rewards, *metrics] if first.answer_columns else [*metrics, *rewards]


class _RowScorer:
    """Scores each distinct set of completions for the same rows once. `undefined` says why a metric had no value."""

    def __init__(self, scorers: Scorers) -> None:
        self.scorers, self.measure = scorers, cache(self._measure)
        self.answer_columns = scorers.rewards.answer_columns if scorers.rewards else []
        self.undefined: dict[str, str] = {}

    def _measure(self, texts: tuple[str, ...]) -> Measured:
        measured = self.scorers(texts) | variety_statistics(texts)
        self.undefined |= why_undefined({metric: stats.value() for metric, stats in measured.items()})
        return measured

    def trivial(self) -> dict[str, Values]:
        data = self.scorers.rows, self.scorers.training, self.scorers.task
        baselines = answer_baselines(*data, self.answer_columns) if self.answer_columns else trivial_baselines(*data)
        return {name: _values(self.measure(tuple(texts))) for name, texts in baselines.items()}

    def references(self) -> Values:
        if not having(self.scorers.rows, "text").all():
            return {}
        values = _values(self.measure(tuple(row["text"] for row in self.scorers.rows)))
        return {metric: value for metric, value in values.items() if metric not in NEED_A_REFERENCE}


def compare_part(cases: Mapping[str, Mapping[int, Measured]]) -> Iterator[tuple[str, CaseResult]]:
    """Sum up each case over its seeds, and compare it with the first. A metric counts where every seed has it."""
    first: dict[str, dict[int, MetricStats]] | None = None
    for name, runs in cases.items():
        seeds = {str(seed): _values(measured) for seed, measured in runs.items()}
        by_metric = {metric: {seed: runs[seed][metric] for seed in runs} for metric in _mean(list(seeds.values()))}
        means = {metric: mean_over_seeds(by_seed) for metric, by_seed in by_metric.items()}
        result = CaseResult(
            metrics={metric: value for metric, (value, _) in means.items()},
            intervals={metric: bounds for metric, (_, bounds) in means.items()},
            seeds=seeds,
        )
        if first is None:
            first = by_metric
        else:
            result.against = next(iter(cases))
            result.differences = {
                metric: difference_over_seeds(ours, first[metric])
                for metric, ours in by_metric.items()
                if metric in first
            }
        yield name, result


def _values(measured: Measured) -> Values:
    return defined({metric: stats.value() for metric, stats in measured.items()})


def _mean(runs: Sequence[Values]) -> Values:
    """The mean of each metric that all the runs have."""
    shared = [metric for metric in runs[0] if all(metric in values for values in runs)]
    return {metric: float(np.mean([values[metric] for values in runs])) for metric in shared}


def check_columns(columns: Sequence[str], known: Collection[str]) -> None:
    """Refuse a name in `--metrics` that is not the key of a metric."""
    if unknown := [name for name in columns if name not in known]:
        raise UserError(
            f"--metrics {unknown[0]}: these runs have no such metric.{did_you_mean(unknown[0], known)} Choose from "
            f"{' '.join(known)}, and run the command again. Nothing is trained twice."
        )


def by_key(parts: Mapping[str, Mapping[str, Any]]) -> dict[Key, Any]:
    """Flatten `{part: {case: value}}` to `{(part, case): value}`."""
    return {(part, case): value for part, cases in parts.items() for case, value in cases.items()}


def by_part(values: Mapping[Key, Any]) -> dict[str, dict[str, Any]]:
    """The inverse of `by_key`."""
    parts: dict[str, dict[str, Any]] = {}
    for (part, case), value in values.items():
        parts.setdefault(part, {})[case] = value
    return parts
