"""Score systems beside the floors and the references, with intervals and paired differences."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from visp_trl.data.rows import Row
from visp_trl.data.text import text_key, words
from visp_trl.evaluation.cheating import variety, warnings_for
from visp_trl.evaluation.floors import floor_comments
from visp_trl.evaluation.measures import Measure, interval, resample_counts
from visp_trl.evaluation.scorers import NEED_A_REFERENCE, Scorers
from visp_trl.storage import FORMAT_VERSION

REFERENCES = "references"
HEADLINE = ("bleu1", "bleu4", "cider", "dip", "judge", "distinct_2", "commonest_opening")


class Evaluation(NamedTuple):
    report: dict[str, Any]
    measures: dict[str, dict[str, Measure]]


def evaluate_systems(
    systems: Mapping[str, Sequence[str]], rows: Sequence[Row], training: Sequence[Row], scorers: Scorers, seed: int
) -> Evaluation:
    """The first system is the subject: its figures are `metrics`, and each other system is compared with it."""
    floors = floor_comments(rows, training)
    everything = {**systems, **floors, REFERENCES: [row["text"] for row in rows]}
    measures = {
        name: scorers(texts) for name, texts in tqdm(everything.items(), desc="Scoring systems", delay=5, leave=False)
    }
    measures[REFERENCES] = {name: one for name, one in measures[REFERENCES].items() if name not in NEED_A_REFERENCE}
    counts = resample_counts(len(rows), seed)
    values = {
        name: {key: one.value() for key, one in own.items()} | variety(everything[name])
        for name, own in measures.items()
    }
    draws = {name: {key: one.resampled(counts) for key, one in own.items()} for name, own in measures.items()}
    subject, subsets = next(iter(systems)), _subsets(rows, training)

    def differences(other: str) -> dict[str, Any]:
        return {
            key: {
                "difference": values[subject][key] - values[other][key],
                "interval": interval(draws[subject][key] - theirs),
            }
            for key, theirs in draws[other].items()
        }

    report = {
        "format_version": FORMAT_VERSION,
        "posts": len(rows),
        "subject": subject,
        "metrics": values[subject],
        "floors": {name: values[name] for name in floors},
        "systems": {name: values[name] for name in systems},
        REFERENCES: values[REFERENCES],
        "intervals": {name: {key: interval(one) for key, one in own.items()} for name, own in draws.items()},
        "differences": {other: differences(other) for other in everything if other != subject},
        "subsets": {
            label: {
                "posts": int(chosen.sum()),
                "systems": {
                    name: {key: one.value(chosen) for key, one in own.items()} for name, own in measures.items()
                },
            }
            for label, chosen in subsets.items()
        },
        "warnings": {name: _warnings(values[name], values, floors, len(rows)) for name in systems},
        "implementations": scorers.implementations,
        "missing": scorers.missing,
    }
    return Evaluation(report, measures)


def all_values(report: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    return {**report["systems"], **report["floors"], REFERENCES: report[REFERENCES]}


def shown_warnings(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Beside a model, the other systems are its own variants, whose warnings would repeat its."""
    warned = [report["subject"]] if "policy" in report else report["warnings"]
    return [(name, warning) for name in warned for warning in report["warnings"][name]]


def summary(report: Mapping[str, Any]) -> str:
    frame = pd.DataFrame.from_dict(all_values(report), orient="index")
    lines = [frame[[name for name in HEADLINE if name in frame]].to_string(float_format="{:.2f}".format, na_rep="-")]
    lines += [f"Warning, {name}: {warning}." for name, warning in shown_warnings(report)]
    if leaked := report["subsets"].get("reference is in training"):
        lines.append(
            f"Warning: {leaked['posts']} of the references are also training posts, which inflates the scores."
        )
    return "\n".join(lines + [f"Missing, {name}: {fix}" for name, fix in report["missing"].items()])


def _warnings(
    own: dict[str, float], values: dict[str, dict[str, float]], floors: Mapping[str, Any], posts: int
) -> list[str]:
    found = warnings_for(own, values[REFERENCES], posts)
    for key in ("bleu4", "cider"):
        best = max(floors, key=lambda name: values[name][key])
        if own[key] <= values[best][key]:
            found.append(f"its {key} does not beat the `{best}` floor")
    return found


def _subsets(rows: Sequence[Row], training: Sequence[Row]) -> dict[str, np.ndarray]:
    holds_target = np.array(
        [f" {' '.join(words(row['target']))} " in f" {' '.join(words(row['text']))} " for row in rows]
    )
    sources = np.array([str(row.get("source") or "") for row in rows])
    subsets = {f"source: {name}": sources == name for name in sorted(set(sources.tolist()) - {""})}
    subsets |= {"reference holds the target": holds_target, "reference lacks the target": ~holds_target}
    known = {text_key(row["text"]) for row in training}
    if (seen := np.array([text_key(row["text"]) in known for row in rows])).any():
        subsets |= {"reference is in training": seen, "reference is new": ~seen}
    return {label: chosen for label, chosen in subsets.items() if chosen.any()}
