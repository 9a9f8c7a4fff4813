"""Read filled-in rating sheets, and compare the systems by them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, permutations
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict

from visp_trl.data.listing import listed
from visp_trl.data.tables.cells import is_blank
from visp_trl.data.tables.numbers import NumberColumn
from visp_trl.data.tables.reading import read_table
from visp_trl.data.task import DEFAULT_TASK, RatingMarks, load_task
from visp_trl.errors import UserError
from visp_trl.evaluation.statistics import Interval, interval, mean, resample_counts, wilson_interval
from visp_trl.jobs.outputs import check_outputs
from visp_trl.reports.rating_sheets import KEY, RANK, SCALE
from visp_trl.storage import STAMP, check_format, read_json, write_json


class Estimate(TypedDict):
    """A mean over the examples, with its 95% interval."""

    mean: float
    interval: Interval


class Comparison(TypedDict):
    """The systems on one criterion, on the `posts` examples for which every system was rated."""

    posts: int
    systems: dict[str, Estimate]
    differences: dict[str, Estimate]
    """The first system minus each other one."""
    unrated_items: list[str]


class Preferences(TypedDict):
    """The rankings, on the `posts` examples whose completions a rater has all ranked."""

    posts: int
    shares: dict[str, dict[str, Estimate]]
    """For each system, the share of examples on which it is above each other one. A tie counts half."""


class Agreement(TypedDict):
    """The share of `items` that two raters both pass or both fail, and Cohen's kappa where that is defined."""

    items: int
    share: float
    kappa: float | None


class RaterPair(TypedDict):
    """Two raters, counted from 1, and their agreement on each criterion."""

    raters: list[int]
    on: dict[str, Agreement]


class Ratings(TypedDict):
    """What `visp import-ratings` stores in `ratings.json`, after the format's stamp."""

    raters: int
    criteria: dict[str, Comparison]
    good: Comparison | None
    """The share of completions that pass on each of the task's criteria for that."""
    sharp: Comparison | None
    """The share that are good, and pass on the task's further criteria too."""
    preferred: Preferences | None
    agreement: list[RaterPair]
    items: dict[str, dict[str, float]]
    """By item and criterion, the mean over the raters. `rank` is among the criteria."""


Rater = dict[str, dict[str, int]]
"""One sheet's ratings, by criterion and item."""

_ON_EVERY_SHEET = 3
"""So many criteria must have a column. The first sheets had no more."""
_PASS_MARK = 4


def import_ratings(folder: Path, sheets: Sequence[Path]) -> Ratings:
    """Compare the systems by filled-in sheets, and save the result as `ratings.json`.

    Args:
        folder: Holds the key that `write_sheet` wrote, and gets the file.
        sheets: One for each rater.

    Returns:
        The comparisons. Each counts only the examples on which every system was rated, so that they are paired.
    """
    check_outputs([folder / "ratings.json"], inputs=[*sheets, folder / KEY], flag="DIR")
    if not (folder / KEY).is_file():
        raise UserError(f"{folder} has no {KEY}. Give the folder that `visp rating-sheet` wrote.")
    key = read_json(folder / KEY)
    if not isinstance(key, dict) or not {"format_version", "systems", "items"} <= key.keys():
        raise UserError(f"{folder / KEY} is not a key that `visp rating-sheet` wrote.")
    check_format(key["format_version"], folder / KEY)
    if len({path.resolve() for path in sheets}) < len(sheets):
        raise UserError("A sheet is given twice, so its rater would count twice.")
    marks = load_task(key.get("task", DEFAULT_TASK)).rating_marks
    names = [*marks.good, *marks.sharp]
    raters = _read_sheets(sheets, key["items"], names)
    means = {name: _item_means([rater[name] for rater in raters]) for name in [*names, RANK]}
    criteria = {name: comparison for name in names if (comparison := _compare(means[name], key))}
    preferred = _preferences([rater[RANK] for rater in raters], key)
    if not (criteria or preferred):
        raise UserError("No example has a rating for each of its completions yet. Fill in the sheet first.")
    passes = [_passes(rater, marks) for rater in raters]
    ratings = Ratings(
        raters=len(sheets),
        criteria=criteria,
        good=_share([rater["good"] for rater in passes], key),
        sharp=_share([rater["sharp"] for rater in passes], key),
        preferred=preferred,
        agreement=[
            RaterPair(raters=[first + 1, second + 1], on=_agreement(passes[first], passes[second]))
            for first, second in combinations(range(len(sheets)), 2)
        ],
        items={item: {name: means[name][item] for name in means if item in means[name]} for item in key["items"]},
    )
    write_json(folder / "ratings.json", {**STAMP, **ratings})
    return ratings


def ratings_summary(ratings: Ratings) -> str:
    """The comparisons and the raters' agreement, for the terminal."""

    def shown(estimates: Mapping[str, Estimate], form: str, label: str = "  ", scale: int = 1) -> Iterator[str]:
        for name, estimate in estimates.items():
            middle, low, high = (format(scale * value, form) for value in (estimate["mean"], *estimate["interval"]))
            yield f"  {middle} ({low} to {high}){label}{name}"

    lines = []
    for criterion, rated in ratings["criteria"].items():
        unrated = len(rated["unrated_items"])
        lines.append(f"{criterion}, on {rated['posts']} examples ({unrated} completions are not rated):")
        lines += shown(rated["systems"], ".2f")
    for name, share in (("good", ratings["good"]), ("sharp", ratings["sharp"])):
        if share:
            lines.append(f"{name}, on {share['posts']} examples:")
            lines += shown(share["systems"], ".0%")
            lines += shown(share["differences"], "+.0f", f" points  {next(iter(share['systems']))} - ", scale=100)
    if not ratings["good"]:
        lines.append("There is no share of good completions: no example has all the marks that it needs.")
    if preferred := ratings["preferred"]:
        lines.append(f"preferred, on {preferred['posts']} examples (a tie counts half):")
        for first, second in combinations(preferred["shares"], 2):
            lines += shown({second: preferred["shares"][first][second]}, ".0%", f"  {first} to ")
    for pair in ratings["agreement"]:
        finding = f"agree on {_PASS_MARK} or more:" if pair["on"] else "rated no completion in common."
        lines.append(f"Raters {pair['raters'][0]} and {pair['raters'][1]} {finding}")
        for criterion, agreement in pair["on"].items():
            kappa = "undefined" if agreement["kappa"] is None else f"{agreement['kappa']:.2f}"
            lines.append(f"  {agreement['share']:.0%} of {agreement['items']} completions, kappa {kappa}  {criterion}")
    return "\n".join(lines)


def _read_sheets(sheets: Sequence[Path], items: Mapping[str, Any], criteria: Sequence[str]) -> list[Rater]:
    raters, problems, names = [], [], [*criteria, RANK]
    items_of_example = Counter(entry["id"] for entry in items.values())
    for path in sheets:
        given: Rater = {criterion: {} for criterion in names}
        seen = set()
        records = read_table(path, ("item", *criteria[:_ON_EVERY_SHEET]), names, has_columns_flag=False)
        columns = {name: NumberColumn(name, [record.cells.get(name) for record in records]) for name in names}
        for record in records:
            item = str(record.cells["item"]).strip().lower()
            if item not in items or item in seen:
                problem = "repeated" if item in seen else "not in this key"
                problems.append(f"  {record.place}: item {item!r} is {problem}")
                continue
            seen.add(item)
            for criterion in (name for name in names if not is_blank(record.cells.get(name))):
                scale = range(1, items_of_example[items[item]["id"]] + 1) if criterion == RANK else SCALE
                if rating := _rating(record.cells[criterion], columns[criterion], scale):
                    given[criterion][item] = rating
                else:
                    typed = str(getattr(record.cells[criterion], "value", record.cells[criterion])).strip()
                    wanted = f"a whole number from 1 to {scale[-1]}"
                    problems.append(f"  {record.place}: `{criterion}` is {typed!r}, not {wanted}")
        raters.append(given)
    if problems:
        raise UserError("Some ratings cannot be used:\n" + listed(problems))
    return raters


def _rating(cell: object, column: NumberColumn, scale: range) -> int | None:
    """Read a step of the scale, in any script's digits and with a decimal point or comma. A tick or a share is none."""
    try:
        number = column.read(cell)
    except UserError:
        return None
    return int(number) if number in scale and str(cell).strip()[-1].isdigit() else None


def _passes(rater: Rater, marks: RatingMarks) -> Rater:
    """1 where a rating is high enough, and under `good` and `sharp` where all of theirs are."""
    criteria = (*marks.good, *marks.sharp)
    passed = {name: {item: int(rating >= _PASS_MARK) for item, rating in rater[name].items()} for name in criteria}

    def on_all(names: Sequence[str]) -> dict[str, int]:
        complete = [item for item in passed[names[0]] if all(item in passed[name] for name in names)]
        return {item: min(passed[name][item] for name in names) for item in complete}

    return passed | {"good": on_all(marks.good), "sharp": on_all(criteria) if marks.sharp else {}}


def _share(passes: Sequence[Mapping[str, int]], key: Mapping[str, Any]) -> Comparison | None:
    """Compare the systems by the share of their items that pass, averaged over the raters."""
    if comparison := _compare(_item_means(passes), key):
        for share in comparison["systems"].values():
            share["interval"] = wilson_interval(share["mean"], comparison["posts"])
    return comparison


def _preferences(rankings: Sequence[Mapping[str, int]], key: Mapping[str, Any]) -> Preferences | None:
    """Compare each two systems by the raters' ranks. An example counts once, however many ranked it."""
    by_example: dict[str, list[dict[str, float]]] = defaultdict(list)
    for ranking in rankings:
        for example, ranks in _complete_examples(ranking, key).items():
            by_example[example].append(ranks)
    if not by_example:
        return None
    shares: dict[str, dict[str, Estimate]] = {name: {} for name in key["systems"]}
    for ours, theirs in permutations(key["systems"], 2):
        share = fmean(
            fmean((ranks[ours] < ranks[theirs]) + (ranks[ours] == ranks[theirs]) / 2 for ranks in by_rater)
            for by_rater in by_example.values()
        )
        shares[ours][theirs] = Estimate(mean=share, interval=wilson_interval(share, len(by_example)))
    return Preferences(posts=len(by_example), shares=shares)


def _agreement(first: Rater, second: Rater) -> dict[str, Agreement]:
    agreements = {}
    for name in first:
        if shared := first[name].keys() & second[name].keys():
            share = fmean(first[name][item] == second[name][item] for item in shared)
            first_rate, second_rate = (fmean(rater[name][item] for item in shared) for rater in (first, second))
            chance = first_rate * second_rate + (1 - first_rate) * (1 - second_rate)
            kappa = (share - chance) / (1 - chance) if chance < 1 else None
            agreements[name] = Agreement(items=len(shared), share=share, kappa=kappa)
    return agreements


def _item_means(sheets: Sequence[Mapping[str, int]]) -> dict[str, float]:
    return {item: fmean(sheet[item] for sheet in sheets if item in sheet) for item in sorted(set().union(*sheets))}


def _complete_examples(by_item: Mapping[str, float], key: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """By the id of each example for which all systems have a value, those values."""
    by_example: dict[str, dict[str, float]] = defaultdict(dict)
    for item, value in by_item.items():
        by_example[key["items"][item]["id"]].update(dict.fromkeys(key["items"][item]["systems"], value))
    return {example: values for example, values in by_example.items() if len(values) == len(key["systems"])}


def _compare(by_item: Mapping[str, float], key: Mapping[str, Any]) -> Comparison | None:
    """Compare the systems on the examples for which all have a value, if there are any."""
    items, systems = key["items"], key["systems"]
    if not (complete := list(_complete_examples(by_item, key).values())):
        return None
    counts = resample_counts(len(complete), seed=0)

    def estimate(values: list[float]) -> Estimate:
        return Estimate(mean=fmean(values), interval=interval(mean(values).resampled(counts)))

    return Comparison(
        posts=len(complete),
        systems={name: estimate([example[name] for example in complete]) for name in systems},
        differences={
            name: estimate([example[systems[0]] - example[name] for example in complete]) for name in systems[1:]
        },
        unrated_items=[item for item in items if item not in by_item],
    )
