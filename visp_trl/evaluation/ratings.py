"""Read filled rating sheets, and unblind them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from visp_trl.data.tables import is_blank, read_table
from visp_trl.errors import UserError
from visp_trl.evaluation.measures import interval, mean, resample_counts
from visp_trl.evaluation.rating_sheet import CRITERIA, KEY, SCALE
from visp_trl.storage import FORMAT_VERSION, check_format, read_json

_SPELLINGS = {spelling: value for value in SCALE for spelling in (f"{value}", f"{value}.0", f"{value},0")}


def import_ratings(folder: Path, sheets: Sequence[Path]) -> dict[str, Any]:
    """A sheet is one rater's. A criterion counts the posts on which every system was rated, so they are paired."""
    if not (folder / KEY).is_file():
        raise UserError(f"{folder} has no {KEY}. Give the folder that `visp rating-sheet` wrote.")
    key = read_json(folder / KEY)
    check_format(key["format_version"], folder / KEY)
    if len({path.resolve() for path in sheets}) < len(sheets):
        raise UserError("A sheet is given twice, so its rater would count twice.")
    given = _read_sheets(sheets, key["items"])
    report: dict[str, Any] = {"format_version": FORMAT_VERSION, "raters": len(sheets), "criteria": {}}
    for criterion in CRITERIA:
        by_post: dict[str, dict[str, float]] = defaultdict(dict)
        for item, values in sorted(given[criterion].items()):
            by_post[key["items"][item]["id"]].update(dict.fromkeys(key["items"][item]["systems"], fmean(values)))
        if complete := [post for post in by_post.values() if len(post) == len(key["systems"])]:
            unrated = [item for item in key["items"] if item not in given[criterion]]
            report["criteria"][criterion] = _compare(complete, key["systems"]) | {"unrated_items": unrated}
    if not report["criteria"]:
        raise UserError("No post has a rating for each of its comments yet. Fill in the sheet first.")
    return report


def ratings_summary(report: Mapping[str, Any]) -> str:
    lines = []
    for criterion, own in report["criteria"].items():
        lines.append(f"{criterion}, on {own['posts']} posts ({len(own['unrated_items'])} comments are not rated):")
        lines += [
            f"  {one['mean']:.2f} ({one['interval'][0]:.2f} to {one['interval'][1]:.2f})  {name}"
            for name, one in own["systems"].items()
        ]
    return "\n".join(lines)


def _read_sheets(sheets: Sequence[Path], items: Mapping[str, Any]) -> dict[str, dict[str, list[int]]]:
    given: dict[str, dict[str, list[int]]] = {criterion: {} for criterion in CRITERIA}
    problems = []
    for path in sheets:
        seen = set()
        for record in read_table(path, ("item", *CRITERIA)):
            item = str(record.cells["item"]).strip().lower()
            if item not in items or item in seen:
                problems.append(
                    f"  {record.place}: item {item!r} is {'repeated' if item in seen else 'not in this key'}"
                )
                continue
            seen.add(item)
            for criterion in (name for name in CRITERIA if not is_blank(record.cells[name])):
                if (typed := str(record.cells[criterion]).strip()) in _SPELLINGS:
                    given[criterion].setdefault(item, []).append(_SPELLINGS[typed])
                else:
                    problems.append(f"  {record.place}: `{criterion}` is {typed!r}, not a whole number from 1 to 5")
    if problems:
        raise UserError("Some ratings cannot be used:\n" + "\n".join(problems))
    return given


def _compare(posts: Sequence[Mapping[str, float]], systems: Sequence[str]) -> dict[str, Any]:
    counts = resample_counts(len(posts), seed=0)

    def estimate(values: list[float]) -> dict[str, Any]:
        return {"mean": fmean(values), "interval": interval(mean(values).resampled(counts))}

    return {
        "posts": len(posts),
        "systems": {name: estimate([post[name] for post in posts]) for name in systems},
        "differences": {name: estimate([post[systems[0]] - post[name] for post in posts]) for name in systems[1:]},
    }
