"""Compare an ablation's cases, each averaged over its seeds."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from visp_trl.data.rows import Row
from visp_trl.evaluation.baselines import floor_comments
from visp_trl.evaluation.cheating import variety
from visp_trl.evaluation.scorers import NEED_A_REFERENCE, Scorers
from visp_trl.evaluation.statistics import defined, interval, resample_counts
from visp_trl.evaluation.undefined import why_undefined
from visp_trl.reports.report import HEADLINE

BySeed = Mapping[int, Sequence[str]]


def compare_cases(
    comments: Mapping[str, Mapping[str, BySeed]],
    rows: Sequence[Row],
    training: Sequence[Row],
    scorers: Scorers,
    seed: int,
) -> dict[str, Any]:
    """`differences` are from the part's first case, on the seeds that both have, with paired intervals over posts."""
    counts, measure = resample_counts(len(rows), seed), cache(scorers)

    undefined: dict[str, str] = {}

    def values(texts: Sequence[str]) -> dict[str, float]:
        raw = {key: one.value() for key, one in measure(tuple(texts)).items()} | variety(texts)
        undefined.update(why_undefined(raw))
        return defined(raw)

    def draws(by_seed: BySeed) -> dict[str, np.ndarray]:
        measures = [measure(tuple(texts)) for texts in by_seed.values()]
        return {key: np.mean([one[key].resampled(counts) for one in measures], axis=0) for key in measures[0]}

    def means(by_seed: BySeed) -> dict[str, float]:
        seeds = pd.DataFrame({number: values(texts) for number, texts in by_seed.items()})
        return defined(seeds.mean(axis=1, skipna=False).to_dict())

    def differences(ours: BySeed, theirs: BySeed) -> dict[str, Any]:
        mean, base, base_draws = means(ours), means(theirs), draws(theirs)
        return {
            key: {"difference": mean[key] - base[key], "interval": interval(drawn - base_draws[key])}
            for key, drawn in draws(ours).items()
            if key in mean and key in base
        }

    parts: dict[str, dict[str, Any]] = {part: {} for part in comments}
    for part, cases in comments.items():
        first = next(iter(cases))
        for case, by_seed in cases.items():
            seeds = {str(number): values(texts) for number, texts in by_seed.items()}
            entry = parts[part][case] = {"metrics": means(by_seed), "seeds": seeds}
            if case != first and (shared := [number for number in by_seed if number in cases[first]]):
                ours, theirs = ({number: cases[name][number] for number in shared} for name in (case, first))
                entry |= {"against": first, "differences": differences(ours, theirs)}
    references = values([row["text"] for row in rows])
    return {
        "parts": parts,
        "floors": {name: values(texts) for name, texts in floor_comments(rows, training).items()},
        "references": {key: value for key, value in references.items() if key not in NEED_A_REFERENCE},
        "implementations": scorers.implementations,
        "missing": undefined | scorers.missing,
    }


def ablation_summary(report: Mapping[str, Any]) -> str:
    lines = {f"{part}:{case}": own["metrics"] for part, cases in report["parts"].items() for case, own in cases.items()}
    frame = pd.DataFrame.from_dict(lines | report["floors"] | {"references": report["references"]}, orient="index")
    shown = [name for name in (*HEADLINE, "meteor") if name in frame and name not in report["not_independent"]]
    return frame[shown].to_string(float_format="{:.2f}".format, na_rep="-")
