"""Write a blinded, shuffled spreadsheet on which people rate completions, and read their ratings back."""

import io
import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict

from openpyxl import Workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.drawing.image import Image as SheetImage
from openpyxl.styles import Alignment, Font
from openpyxl.worksheet.datavalidation import DataValidation

from visp_trl.data.images import load_image
from visp_trl.data.listing import listed
from visp_trl.data.rows import Row
from visp_trl.data.spelling import natural_spelling
from visp_trl.data.tables.cells import is_blank
from visp_trl.data.tables.numbers import NumberColumn
from visp_trl.data.tables.reading import read_table
from visp_trl.errors import UserError
from visp_trl.evaluation.statistics import Interval, interval, mean, resample_counts, wilson_interval
from visp_trl.jobs.outputs import check_outputs
from visp_trl.settings.schema import PARTS
from visp_trl.storage import STAMP, atomic, check_format, digest, read_json, write_json

CRITERIA = ("fluent", "on_target", "sarcastic", "fits_picture")
SCALE = range(1, 6)
SHEET, KEY = "sheet.xlsx", "key.json"

_TITLE = (
    "Rate each comment from 1 (not at all) to 5 (fully) in the last four columns. "
    "Where there is no target, on_target means that the comment has a clear butt."
)
_KEPT_COLUMNS = ("image", "target", *PARTS, *(f"{part}_extractor" for part in PARTS))
_WIDTHS = {"item": 16, "picture": 40, "target": 24, "comment": 60, **dict.fromkeys(CRITERIA, 12)}
_IMAGE_PIXELS, _POINTS_PER_PIXEL = 280, 0.75


def write_sheet(systems: Mapping[str, Sequence[str]], rows: Sequence[Row], count: int, seed: int, folder: Path) -> int:
    """Write a sheet for raters, and the key that alone says which system wrote each item.

    Args:
        systems: Each system's completions, one for each row.
        rows: The examples.
        count: How many of them to draw.
        seed: Of the draw and of the order.
        folder: Gets `sheet.xlsx` and `key.json`.

    Returns:
        The number of items to rate.
    """
    if taken := [folder / name for name in (SHEET, KEY) if (folder / name).exists()]:
        raise UserError(f"{taken[0]} exists, and may hold or decode ratings. Choose another --output_dir.")
    chance = random.Random(seed)
    # Systems that wrote the same completion share a row, so that they get the same rating.
    authors: dict[tuple[int, str], list[str]] = {}
    for index in chance.sample(range(len(rows)), min(count, len(rows))):
        for name, texts in systems.items():
            authors.setdefault((index, blind_spelling(texts[index])), []).append(name)
    shuffled = chance.sample(list(authors), len(authors))
    # The mark ties a sheet to its key, and the letter keeps a spreadsheet from reading an item as a number or a date.
    mark = digest([(rows[index]["id"], text, authors[index, text]) for index, text in shuffled])[:6]
    items = {f"x{mark}_{number}": entry for number, entry in enumerate(shuffled, 1)}
    with atomic(folder / SHEET) as scratch:
        _workbook({item: (rows[index], text) for item, (index, text) in items.items()}).save(scratch)
    key = {
        item: {"id": rows[index]["id"], "systems": authors[index, text], "text": text}
        | {"post": {name: rows[index][name] for name in _KEPT_COLUMNS if name in rows[index]}}
        for item, (index, text) in items.items()
    }
    write_json(folder / KEY, {**STAMP, "systems": list(systems), "items": key})
    return len(items)


def blind_spelling(text: str) -> str:
    """Remove what would give a system away: capitals, a last full stop and a tokeniser's spaces."""
    text = natural_spelling(text).lower().translate(str.maketrans("\u2018\u2019\u201c\u201d", "''\"\""))
    return text if text.endswith("..") else text.removesuffix(".")


def _workbook(items: Mapping[str, tuple[Row, str]]) -> Workbook:
    book = Workbook()
    sheet = book.worksheets[0]
    sheet.append([_TITLE])
    sheet.append(list(_WIDTHS))
    sheet.freeze_panes = "A3"
    for column, width in zip("ABCDEFGH", _WIDTHS.values(), strict=True):
        sheet[f"{column}2"].font, sheet.column_dimensions[column].width = Font(bold=True), width
    for number, (item, (row, completion)) in enumerate(items.items(), 3):
        for column, text in (("A", item), ("C", row.get("target") or "(none)"), ("D", completion)):
            cell = sheet[f"{column}{number}"]
            cell.value, cell.alignment = ILLEGAL_CHARACTERS_RE.sub(" ", text), Alignment(wrap_text=True, vertical="top")
            cell.data_type, cell.number_format = "s", "@"  # or a completion that starts with = would be a formula
        image, buffer = load_image(row["image"]), io.BytesIO()
        image.thumbnail((_IMAGE_PIXELS, _IMAGE_PIXELS))
        image.save(buffer, "JPEG")
        sheet.add_image(SheetImage(buffer), f"B{number}")
        sheet.row_dimensions[number].height = (max(image.height, 100) + 8) * _POINTS_PER_PIXEL
    scale = DataValidation(type="list", formula1=f'"{",".join(map(str, SCALE))}"', showErrorMessage=True)
    scale.add(f"E3:H{len(items) + 2}")
    sheet.add_data_validation(scale)
    return book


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
    """What `visp import-ratings` stores as `ratings.json`."""

    format_version: int
    visp_trl_version: str
    raters: int
    criteria: dict[str, Comparison]
    good: Comparison | None
    """The share of completions that pass on every criterion."""
    agreement: list[RaterPair]
    items: dict[str, dict[str, float]]
    """By item and criterion, the mean over the raters."""


Rater = dict[str, dict[str, int]]
"""One sheet's ratings, by criterion and item."""

_ON_EVERY_SHEET = CRITERIA[:3]
_PASS_MARK = 4


def import_ratings(folder: Path, sheets: Sequence[Path]) -> Ratings:
    """Compare the systems by filled-in sheets.

    Args:
        folder: Holds the key that `write_sheet` wrote.
        sheets: One for each rater.

    Returns:
        The comparisons. Each counts only the examples on which every system was rated, so that they are paired.
    """
    if not (folder / KEY).is_file():
        raise UserError(f"{folder} has no {KEY}. Give the folder that `visp rating-sheet` wrote.")
    key = read_json(folder / KEY)
    if not isinstance(key, dict) or not {"format_version", "systems", "items"} <= key.keys():
        raise UserError(f"{folder / KEY} is not a key that `visp rating-sheet` wrote.")
    check_format(key["format_version"], folder / KEY)
    if len({path.resolve() for path in sheets}) < len(sheets):
        raise UserError("A sheet is given twice, so its rater would count twice.")
    raters = _read_sheets(sheets, key["items"])
    means = {name: _item_means([rater[name] for rater in raters]) for name in CRITERIA}
    criteria = {name: comparison for name in CRITERIA if (comparison := _compare(means[name], key))}
    if not criteria:
        raise UserError("No post has a rating for each of its comments yet. Fill in the sheet first.")
    passes = [_passes(rater) for rater in raters]
    if good := _compare(_item_means([rater["good"] for rater in passes]), key):
        for share in good["systems"].values():
            share["interval"] = wilson_interval(share["mean"], good["posts"])
    return Ratings(
        format_version=STAMP["format_version"],
        visp_trl_version=STAMP["visp_trl_version"],
        raters=len(sheets),
        criteria=criteria,
        good=good,
        agreement=[
            RaterPair(raters=[first + 1, second + 1], on=_agreement(passes[first], passes[second]))
            for first, second in combinations(range(len(sheets)), 2)
        ],
        items={item: {name: means[name][item] for name in CRITERIA if item in means[name]} for item in key["items"]},
    )


def save_ratings(folder: Path, sheets: Sequence[Path]) -> Ratings:
    """Save what `import_ratings` returns as the folder's `ratings.json`, and return it."""
    check_outputs([folder / "ratings.json"], inputs=[*sheets, folder / KEY], flag="DIR")
    ratings = import_ratings(folder, sheets)
    write_json(folder / "ratings.json", ratings)
    return ratings


def ratings_summary(ratings: Ratings) -> str:
    """The comparisons and the raters' agreement, for the terminal."""

    def shown(estimates: Mapping[str, Estimate], form: str, label: str = "  ", scale: int = 1) -> Iterator[str]:
        for name, estimate in estimates.items():
            middle, low, high = (format(scale * value, form) for value in (estimate["mean"], *estimate["interval"]))
            yield f"  {middle} ({low} to {high}){label}{name}"

    lines = []
    for criterion, rated in ratings["criteria"].items():
        lines.append(f"{criterion}, on {rated['posts']} posts ({len(rated['unrated_items'])} comments are not rated):")
        lines += shown(rated["systems"], ".2f")
    if good := ratings["good"]:
        lines.append(f"good (all four at {_PASS_MARK} or more), on {good['posts']} posts:")
        lines += shown(good["systems"], ".0%")
        lines += shown(good["differences"], "+.0f", f" points  {next(iter(good['systems']))} - ", scale=100)
    else:
        lines.append(f"There is no share of good comments: it needs a post with ratings of {', '.join(CRITERIA)}.")
    for pair in ratings["agreement"]:
        heading = (
            "Raters {} and {} agree on {} or more:" if pair["on"] else "Raters {} and {} rated no comment in common."
        )
        lines.append(heading.format(*pair["raters"], _PASS_MARK))
        for criterion, agreement in pair["on"].items():
            kappa = "undefined" if agreement["kappa"] is None else f"{agreement['kappa']:.2f}"
            lines.append(f"  {agreement['share']:.0%} of {agreement['items']} comments, kappa {kappa}  {criterion}")
    return "\n".join(lines)


def _read_sheets(sheets: Sequence[Path], items: Collection[str]) -> list[Rater]:
    raters, problems = [], []
    for path in sheets:
        given: Rater = {criterion: {} for criterion in CRITERIA}
        seen = set()
        records = read_table(path, ("item", *_ON_EVERY_SHEET), CRITERIA, has_columns_flag=False)
        columns = {name: NumberColumn(name, [record.cells.get(name) for record in records]) for name in CRITERIA}
        for record in records:
            item = str(record.cells["item"]).strip().lower()
            if item not in items or item in seen:
                problems.append(
                    f"  {record.place}: item {item!r} is {'repeated' if item in seen else 'not in this key'}"
                )
                continue
            seen.add(item)
            for criterion in (name for name in CRITERIA if not is_blank(record.cells.get(name))):
                if rating := _rating(record.cells[criterion], columns[criterion]):
                    given[criterion][item] = rating
                else:
                    typed = str(getattr(record.cells[criterion], "value", record.cells[criterion])).strip()
                    problems.append(f"  {record.place}: `{criterion}` is {typed!r}, not a whole number from 1 to 5")
        raters.append(given)
    if problems:
        raise UserError("Some ratings cannot be used:\n" + listed(problems))
    return raters


def _rating(cell: object, column: NumberColumn) -> int | None:
    """Read a step of the scale, in any script's digits and with a decimal point or comma. A tick or a share is none."""
    try:
        number = column.read(cell)
    except UserError:
        return None
    return int(number) if number in SCALE and str(cell).strip()[-1].isdigit() else None


def _passes(rater: Rater) -> Rater:
    """1 where a rating is high enough, and under `good` where all four are."""
    passed = {name: {item: int(rating >= _PASS_MARK) for item, rating in rater[name].items()} for name in CRITERIA}
    complete = [item for item in rater[CRITERIA[0]] if all(item in rater[name] for name in CRITERIA)]
    return passed | {"good": {item: min(passed[name][item] for name in CRITERIA) for item in complete}}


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


def _compare(by_item: Mapping[str, float], key: Mapping[str, Any]) -> Comparison | None:
    """Compare the systems on the examples for which all have a value, if there are any."""
    items, systems = key["items"], key["systems"]
    by_example: dict[str, dict[str, float]] = defaultdict(dict)
    for item, value in by_item.items():
        by_example[items[item]["id"]].update(dict.fromkeys(items[item]["systems"], value))
    if not (complete := [example for example in by_example.values() if len(example) == len(systems)]):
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
