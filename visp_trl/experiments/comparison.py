"""The report of a study: its cases, each averaged over its seeds and compared with the first case of its part."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel

from visp_trl import launch
from visp_trl.data.leaks.left_out import LeftOut, drawn, without_learnt
from visp_trl.data.task import load_task
from visp_trl.errors import UserError
from visp_trl.evaluation.baselines import trivial_baselines
from visp_trl.evaluation.diversity import variety
from visp_trl.evaluation.glossary import headline_metrics, why_undefined
from visp_trl.evaluation.provenance import policy_provenance, rewards_provenance
from visp_trl.evaluation.scorers import NEED_A_REFERENCE, Scorers, detector_in
from visp_trl.evaluation.statistics import Interval, Values, defined, interval, resample_counts
from visp_trl.experiments.study import Study
from visp_trl.hub.cards import public_settings
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.pipeline.run_folder import RESULT
from visp_trl.reports.independence import dependent_metrics
from visp_trl.settings.ablations import Changes
from visp_trl.storage import read_json

BySeed = Mapping[int, Sequence[str]]
"""A case's completions, one for each row, by training seed."""
Key = tuple[str, str]
"""A part, and one of its cases."""


class Case(NamedTuple):
    """A trained case: its changes to the settings and, by seed, its policy's folder and its completions."""

    changes: Changes
    models: dict[int, Path]
    completions: BySeed


class CaseDifference(BaseModel):
    """One case's metric minus another's, on the seeds that both have, with a paired interval over the examples."""

    difference: float
    interval: Interval


class CaseResult(BaseModel):
    """What one case scored. The first case of a part has no `against` and no `differences`."""

    metrics: Values
    """The means over the seeds."""
    seeds: dict[str, Values]
    against: str | None = None
    differences: dict[str, CaseDifference] = {}
    stages: dict[str, dict[str, Any]] = {}
    """By seed, the result file of its last stage."""
    trained_with: str | None = None
    """A hash of what decided its policy."""


class AblationReport(BaseModel):
    """What `ablations.json` holds. A field that `Report` has too means the same here."""

    split: str
    posts: int
    left_out: LeftOut
    not_independent: dict[str, str]
    seeds: list[int]
    parts: dict[str, dict[str, CaseResult]]
    """By part and case."""
    floors: dict[str, Values]
    references: Values
    implementations: dict[str, str]
    missing: dict[str, str]
    cases: dict[str, dict[str, Any]]
    """By part and case, the settings that it changes."""
    settings: dict[str, Any]
    not_compared: dict[str, dict[str, Any]] = {}
    """The earlier entries of cases that could not be scored again."""

    def summary(self) -> str:
        """The headline metrics of the cases, the trivial baselines and the references, as a table."""
        lines = {f"{part}:{name}": case.metrics for part, cases in self.parts.items() for name, case in cases.items()}
        frame = pd.DataFrame.from_dict(lines | self.floors | {"references": self.references}, orient="index")
        wanted = [*headline_metrics(load_task()), "meteor"]
        shown = [metric for metric in wanted if metric in frame and metric not in self.not_independent]
        return frame[shown].to_string(float_format="{:.2f}".format, na_rep="-")


def compare_cases(study: Study, cases: Mapping[Key, Case]) -> AblationReport:
    """Score the cases on the rows that none of their policies and rewards has learnt."""
    settings = study.machine
    sums = [rewards_of_run(study.shared[name], settings) for name in ("reward", "ranker")]
    provenance = rewards_provenance(sums)
    for model in {model for case in cases.values() for model in case.models.values()}:
        provenance |= policy_provenance(model)
    rows, left_out = without_learnt(study.scored_rows, provenance, settings.report_split)
    if not rows:
        raise UserError(f"No {settings.report_split} post is left to compare the cases on ({left_out.reasons}).")
    rows = drawn(rows, settings.report_posts, settings.seed)
    scored = {row["id"] for row in rows}
    is_scored = [row["id"] in scored for row in study.scored_rows]
    completions = {
        key: {seed: list(compress(texts, is_scored)) for seed, texts in case.completions.items()}
        for key, case in cases.items()
    }
    training, detector = list(study.splits["train"]), detector_in(*sums)
    scorers = Scorers(rows, training, settings, detector, launch.state().device, settings.mixed_precision)
    ranked_by = provenance.reward_models | study.ranker_models
    scorer = CaseScorer(scorers, settings.seed)
    parts = {part: scorer.compare(part_cases) for part, part_cases in by_part(completions).items()}
    for (part, name), case in cases.items():
        parts[part][name].stages = {str(seed): read_json(model / RESULT) for seed, model in case.models.items()}
        parts[part][name].trained_with = study.trained_with(case.changes)
    references = scorer.values([row["text"] for row in rows])
    return AblationReport(
        split=settings.report_split,
        posts=len(rows),
        left_out=left_out,
        not_independent=dependent_metrics(settings, ranked_by, detector),
        seeds=list(dict.fromkeys(seed for case in cases.values() for seed in case.models)),
        parts=parts,
        floors={name: scorer.values(texts) for name, texts in trivial_baselines(rows, training, scorers.task).items()},
        references={metric: value for metric, value in references.items() if metric not in NEED_A_REFERENCE},
        implementations=scorers.implementations,
        missing=scorer.undefined | scorers.missing,
        cases=by_part({key: case.changes for key, case in cases.items()}),
        settings=public_settings(settings),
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


class CaseScorer:
    """Scores each distinct set of completions once, on one bootstrap. `undefined` says why a metric had no value."""

    def __init__(self, scorers: Scorers, seed: int) -> None:
        self._score, self._resamples = cache(scorers), resample_counts(len(scorers.rows), seed)
        self.undefined: dict[str, str] = {}

    def values(self, texts: Sequence[str]) -> Values:
        """The metrics of one set of completions."""
        computed = {metric: stats.value() for metric, stats in self._score(tuple(texts)).items()} | variety(texts)
        self.undefined |= why_undefined(computed)
        return defined(computed)

    def compare(self, cases: Mapping[str, BySeed]) -> dict[str, CaseResult]:
        """The result of each case of one part."""
        first, results = next(iter(cases)), {}
        for name, by_seed in cases.items():
            seeds = {str(seed): self.values(texts) for seed, texts in by_seed.items()}
            result = results[name] = CaseResult(metrics=self._means(by_seed), seeds=seeds)
            if name != first and (shared := [seed for seed in by_seed if seed in cases[first]]):
                ours, theirs = ({seed: cases[side][seed] for seed in shared} for side in (name, first))
                result.against, result.differences = first, self._differences(ours, theirs)
        return results

    def _means(self, by_seed: BySeed) -> Values:
        seeds = pd.DataFrame({seed: self.values(texts) for seed, texts in by_seed.items()})
        return defined(seeds.mean(axis=1, skipna=False).to_dict())

    def _draws(self, by_seed: BySeed) -> dict[str, np.ndarray]:
        scored = [self._score(tuple(texts)) for texts in by_seed.values()]
        return {
            metric: np.mean([stats[metric].resampled(self._resamples) for stats in scored], axis=0)
            for metric in scored[0]
        }

    def _differences(self, ours: BySeed, theirs: BySeed) -> dict[str, CaseDifference]:
        means, base, base_draws = self._means(ours), self._means(theirs), self._draws(theirs)
        differences = {}
        for metric, draws in self._draws(ours).items():
            if metric in means and metric in base:
                spread = interval(draws - base_draws[metric])
                differences[metric] = CaseDifference(difference=means[metric] - base[metric], interval=spread)
        return differences
