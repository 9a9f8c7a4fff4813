"""Score systems beside the floors and the references, with intervals and paired differences."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from visp_trl.data.leaks.left_out import describe
from visp_trl.data.leaks.near_duplicates import completion_key
from visp_trl.data.rows import Row
from visp_trl.data.text import words
from visp_trl.evaluation.baselines import floor_comments
from visp_trl.evaluation.cheating import variety, warnings_for
from visp_trl.evaluation.columns import column, having
from visp_trl.evaluation.scorers import NEED_A_REFERENCE, Scorers
from visp_trl.evaluation.statistics import Measure, defined, interval, paired, resample_counts
from visp_trl.evaluation.undefined import why_undefined
from visp_trl.reports.glossary import glossary
from visp_trl.reports.verdict import verdict_lines
from visp_trl.storage import STAMP

REFERENCES = "references"
HEADLINE = ("bleu1", "bleu4", "cider", "dip", "judge", "distinct_2", "commonest_opening")


class Evaluation(NamedTuple):
    report: dict[str, Any]
    measures: dict[str, dict[str, Measure]]
    counts: np.ndarray
    """The resamples that all systems share."""

    def differences(self, own: str, other: str) -> dict[str, Any]:
        ours, theirs = self.measures[own], self.measures[other]
        found = {key: paired(ours[key], one, self.counts) for key, one in theirs.items() if key in ours}
        return {key: difference for key, difference in found.items() if difference}


def evaluate_systems(
    systems: Mapping[str, Sequence[str]],
    rows: Sequence[Row],
    training: Sequence[Row],
    scorers: Scorers,
    seed: int,
    *,
    learnt: Sequence[bool],
    known_to_detector: Sequence[bool],
    sarcasm: bool,
) -> Evaluation:
    """The first system is the subject: its figures are `metrics`, and each other system is compared with it.

    `learnt` marks the rows that the subject was trained on. Those `known_to_detector` are left out of `dip`.
    """
    floors = floor_comments(rows, training, sarcasm)
    has_reference = having(rows, "text")
    everything = {**systems, **floors} | ({REFERENCES: column(rows, "text")} if has_reference.any() else {})
    measures = {
        name: scorers(texts) for name, texts in tqdm(everything.items(), desc="Scoring systems", delay=5, leave=False)
    }
    if has_reference.any():
        everything[REFERENCES] = list(filter(None, everything[REFERENCES]))
        measures[REFERENCES] = {
            key: one.only(has_reference) for key, one in measures[REFERENCES].items() if key not in NEED_A_REFERENCE
        }
    if any(known_to_detector):
        for own in measures.values():
            own["dip"] = own["dip"].only(~np.array(known_to_detector))
    counts = resample_counts(len(rows), seed)
    raw = {
        name: {key: one.value() for key, one in own.items()} | variety(everything[name])
        for name, own in measures.items()
    }
    values = {name: defined(own) for name, own in raw.items()}
    measures = {name: {key: one for key, one in own.items() if key in values[name]} for name, own in measures.items()}
    draws = {name: {key: one.resampled(counts) for key, one in own.items()} for name, own in measures.items()}
    subject, subsets = next(iter(systems)), _subsets(rows, training, learnt)
    missing = scorers.missing | why_undefined(raw[subject])
    if all(known_to_detector):
        missing["dip"] = "The detector has learnt every one of these posts. Give another --detector."

    evaluation = Evaluation({}, measures, counts)
    report = {
        **STAMP,
        "posts": len(rows),
        "posts_with": {"reference": int(has_reference.sum()), "target": int(having(rows, "target").sum())},
        "sarcasm": sarcasm,
        "subject": subject,
        "metrics": values[subject],
        "floors": {name: values[name] for name in floors},
        "systems": {name: values[name] for name in systems},
        REFERENCES: values.get(REFERENCES, {}),
        "intervals": {name: {key: interval(one) for key, one in own.items()} for name, own in draws.items()},
        "differences": {other: evaluation.differences(subject, other) for other in everything if other != subject},
        "subsets": {
            label: {
                "posts": int(chosen.sum()),
                "systems": {
                    name: defined({key: one.value(chosen) for key, one in own.items()})
                    for name, own in measures.items()
                },
            }
            for label, chosen in subsets.items()
        },
        "warnings": {name: _warnings(values[name], values, floors, len(rows)) for name in systems},
        "implementations": scorers.implementations,
        "missing": missing,
        "left_out_of_dip": sum(known_to_detector),
    }
    return evaluation._replace(report=report)


def all_values(report: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    return {**report["systems"], **report["floors"]} | ({REFERENCES: report[REFERENCES]} if report[REFERENCES] else {})


def shown_warnings(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Beside a model, the other systems are its own variants, whose warnings would repeat its."""
    warned = [report["subject"]] if "policy" in report else report["warnings"]
    return [(name, warning) for name in warned for warning in report["warnings"][name]]


def headline(report: Mapping[str, Any]) -> list[str]:
    """The metrics by which systems are compared. None has a model that is also a reward or the ranker."""
    known = {name for own in all_values(report).values() for name in own}
    return [name for name in HEADLINE if name in known and name not in report.get("not_independent", ())]


def provenance(report: Mapping[str, Any]) -> str:
    """A warning where the scored posts are not real ones."""
    if described := report.get("described"):
        return (
            f"{described} of the {report['posts']} posts are {'synthetic ' * bool(report.get('synthetic'))}"
            "descriptions that stand in for pictures. Their figures say nothing about real photos."
        )
    if report.get("synthetic"):
        return (
            "These posts are synthetic: model-written comments on pictures drawn by code. The figures say nothing "
            "about real posts."
        )
    return ""


def caveats(report: Mapping[str, Any]) -> list[str]:
    """What the figures leave out, and what could not be checked. These sentences hold nothing of the user's."""
    found = [*filter(None, [provenance(report)]), *_lacking(report), *_withheld(report)]
    if total := report.get("drawn_from"):
        found.append(f"Only {report['posts']} of {total} posts are scored, drawn by the seed (--report_posts).")
    if (left_out := report.get("left_out")) and left_out["posts"]:
        found.append(f"{left_out['posts']} more posts are left out, since they were learnt ({describe(left_out)}).")
    if unparsed := max(own.get("judge_unparsed", 0) for own in all_values(report).values()):
        found.append(f"judge leaves out the comments that it gave no rating: up to {unparsed:.1%} of a system's.")
    if report.get("left_out_of_dip"):
        found.append(f"dip leaves out the {report['left_out_of_dip']} posts that its detector has learnt.")
    if leaked := report["subsets"].get("reference is in training"):
        kind = "references" if report[REFERENCES] else "posts"
        found.append(
            f"Warning: {leaked['posts']} of the {kind} are also training posts, or have the picture of one, "
            "which inflates the scores."
        )
    if dependent := report.get("not_independent"):
        names = ", ".join(glossary(report.get("sarcasm", True))[key].name for key in dependent)
        found.append(f"Not compared, since its model is also a reward or the ranker: {names}.")
    return [*found, *report.get("unchecked", ())]


def conclusions(report: Mapping[str, Any]) -> str:
    """The verdict, with all that qualifies it."""
    posts = f"{report['posts']} {'synthetic ' * bool(report.get('synthetic'))}{report['split']} posts"
    lines = [f"The verdict on {report['subject']}, from {posts}, with paired 95% intervals:"]
    lines += [f"- {line}" for line in verdict_lines(report)]
    lines += [f"Warning, {name}: {warning}." for name, warning in shown_warnings(report)]
    return "\n".join(lines + caveats(report))


def summary(report: Mapping[str, Any]) -> str:
    frame = pd.DataFrame.from_dict(all_values(report), orient="index")
    table = frame[headline(report)].to_string(float_format="{:.2f}".format, na_rep="-")
    missing = [f"Missing, {name}: {fix}" for name, fix in report["missing"].items()]
    return "\n".join([table, *missing, "", conclusions(report)])


def _withheld(report: Mapping[str, Any]) -> list[str]:
    if not (counts := report.get("withheld")):
        return []
    comments = f"{counts['comments']} of the model's {counts['written']} comments, and " * ("policy" in report)
    return [
        f"Withheld as toxic: {comments}{counts['quotes']} of the texts that the report would quote. Every figure is "
        "of the unfiltered comments."
    ]


def _lacking(report: Mapping[str, Any]) -> list[str]:
    posts = report["posts"]
    references, targets = (report.get("posts_with", {}).get(name, posts) for name in ("reference", "target"))
    found = []
    if not references:
        found.append("The posts have no reference comments, so the metrics that need one, such as BLEU, are left out.")
    elif references < posts:
        found.append(f"The metrics that need a reference comment are on the {references} posts that have one.")
    if not targets:
        found.append("The posts have no target, so the floors and metrics that need one are left out.")
    elif targets < posts:
        found.append(f"Only {targets} posts have a target. Its metrics are on those, and its floors are left out.")
    return found


def _warnings(
    own: dict[str, float], values: dict[str, dict[str, float]], floors: Mapping[str, Any], posts: int
) -> list[str]:
    found = warnings_for(own, values.get(REFERENCES, {}), posts)
    for key in ("bleu4", "cider"):
        best = max((name for name in floors if key in values[name]), key=lambda name: values[name][key], default=None)
        if best and key in own and own[key] <= values[best][key]:
            found.append(f"its {glossary(True)[key].name} does not beat the {best} floor")
    return found


def _subsets(rows: Sequence[Row], training: Sequence[Row], learnt: Sequence[bool]) -> dict[str, np.ndarray]:
    texts, targets = column(rows, "text"), column(rows, "target")
    holds_target = np.array(
        [
            f" {' '.join(words(target))} " in f" {' '.join(words(text))} "
            for target, text in zip(targets, texts, strict=True)
        ]
    )
    has_both = having(rows, "text") & having(rows, "target")
    sources = np.array([str(row.get("source") or "") for row in rows])
    subsets = {f"source: {name}": sources == name for name in sorted(set(sources.tolist()) - {""})}
    subsets["reference holds the target"] = has_both & holds_target
    subsets["reference lacks the target"] = has_both & ~holds_target
    known = {completion_key(post["text"], post) for post in training if post.get("text")}
    is_copy = [bool(row.get("text")) and completion_key(row["text"], row) in known for row in rows]
    if (seen := np.array(is_copy) | np.array(learnt)).any():
        subsets |= {"reference is in training": seen, "reference is new": ~seen}
    return {label: chosen for label, chosen in subsets.items() if chosen.any()}
