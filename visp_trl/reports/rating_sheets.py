"""A blinded, shuffled spreadsheet on which people rate comments."""

import io
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from openpyxl import Workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.drawing.image import Image as Picture
from openpyxl.styles import Alignment, Font
from openpyxl.worksheet.datavalidation import DataValidation

from visp_trl.data.images import load_image
from visp_trl.data.listing import listed
from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import is_blank
from visp_trl.data.tables.numbers import NumberColumn
from visp_trl.data.tables.reading import read_table
from visp_trl.errors import UserError
from visp_trl.evaluation.statistics import interval, mean, resample_counts, wilson_interval
from visp_trl.sarcasm.spelling import natural_spelling
from visp_trl.settings.schema import PARTS
from visp_trl.storage import STAMP, atomic, check_format, digest, read_json, write_json

CRITERIA = ("fluent", "on_target", "sarcastic", "fits_picture")
SCALE = range(1, 6)
SHEET, KEY = "sheet.xlsx", "key.json"

_TITLE = (
    "Rate each comment from 1 (not at all) to 5 (fully) in the last four columns. "
    "Where there is no target, on_target means that the comment has a clear butt."
)
_POST = ("image", "target", *PARTS, *(f"{part}_extractor" for part in PARTS))
_WIDTHS = {"item": 16, "picture": 40, "target": 24, "comment": 60, **dict.fromkeys(CRITERIA, 12)}
_PICTURE_PIXELS, _POINTS_PER_PIXEL = 280, 0.75


def write_sheet(systems: Mapping[str, Sequence[str]], rows: Sequence[Row], posts: int, seed: int, folder: Path) -> int:
    """Every system's comment on `posts` random posts. Only the key says who wrote what. Returns the sheet's rows."""
    if taken := [folder / name for name in (SHEET, KEY) if (folder / name).exists()]:
        raise UserError(f"{taken[0]} exists, and may hold or decode ratings. Choose another --output_dir.")
    chance = random.Random(seed)
    # Systems that wrote the same comment share a row, so that they get the same rating.
    authors: dict[tuple[int, str], list[str]] = {}
    for index in chance.sample(range(len(rows)), min(posts, len(rows))):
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
        | {"post": {name: rows[index][name] for name in _POST if name in rows[index]}}
        for item, (index, text) in items.items()
    }
    write_json(folder / KEY, {**STAMP, "systems": list(systems), "items": key})
    return len(items)


def blind_spelling(text: str) -> str:
    """Capitals, a last full stop and a tokeniser's spaces would tell a rater who wrote a comment."""
    text = natural_spelling(text).lower().translate(str.maketrans("\u2018\u2019\u201c\u201d", "''\"\""))
    return text if text.endswith("..") else text.removesuffix(".")


def _workbook(items: Mapping[str, tuple[Row, str]]) -> Any:
    book = Workbook()
    sheet = book.worksheets[0]
    sheet.append([_TITLE])
    sheet.append(list(_WIDTHS))
    sheet.freeze_panes = "A3"
    for column, width in zip("ABCDEFGH", _WIDTHS.values(), strict=True):
        sheet[f"{column}2"].font, sheet.column_dimensions[column].width = Font(bold=True), width
    for number, (item, (row, comment)) in enumerate(items.items(), 3):
        for column, text in (("A", item), ("C", row.get("target") or "(none)"), ("D", comment)):
            cell = sheet[f"{column}{number}"]
            cell.value, cell.alignment = ILLEGAL_CHARACTERS_RE.sub(" ", text), Alignment(wrap_text=True, vertical="top")
            cell.data_type, cell.number_format = "s", "@"  # or a comment that starts with = would be a formula
        image, buffer = load_image(row["image"]), io.BytesIO()
        image.thumbnail((_PICTURE_PIXELS, _PICTURE_PIXELS))
        image.save(buffer, "JPEG")
        sheet.add_image(Picture(buffer), f"B{number}")
        sheet.row_dimensions[number].height = (max(image.height, 100) + 8) * _POINTS_PER_PIXEL
    scale = DataValidation(type="list", formula1=f'"{",".join(map(str, SCALE))}"', showErrorMessage=True)
    scale.add(f"E3:H{len(items) + 2}")
    sheet.add_data_validation(scale)
    return book


Rater = dict[str, dict[str, int]]
"""By criterion and item."""

_ON_EVERY_SHEET = CRITERIA[:3]
_GOOD, _ENOUGH = "good", 4


def import_ratings(folder: Path, sheets: Sequence[Path]) -> dict[str, Any]:
    """A sheet is one rater's. A criterion counts the posts on which every system was rated, so they are paired."""
    if not (folder / KEY).is_file():
        raise UserError(f"{folder} has no {KEY}. Give the folder that `visp rating-sheet` wrote.")
    key = read_json(folder / KEY)
    if not isinstance(key, dict) or not {"format_version", "systems", "items"} <= key.keys():
        raise UserError(f"{folder / KEY} is not a key that `visp rating-sheet` wrote.")
    check_format(key["format_version"], folder / KEY)
    if len({path.resolve() for path in sheets}) < len(sheets):
        raise UserError("A sheet is given twice, so its rater would count twice.")
    raters = _read_sheets(sheets, key["items"])
    ratings = {name: _item_means([rater[name] for rater in raters]) for name in CRITERIA}
    criteria = {name: own for name in CRITERIA if (own := _by_system(ratings[name], key))}
    if not criteria:
        raise UserError("No post has a rating for each of its comments yet. Fill in the sheet first.")
    verdicts = [_verdicts(rater) for rater in raters]
    good = _by_system(_item_means([own[_GOOD] for own in verdicts]), key)
    for share in good["systems"].values() if good else ():
        share["interval"] = wilson_interval(share["mean"], good["posts"])
    return {
        **STAMP,
        "raters": len(sheets),
        "criteria": criteria,
        _GOOD: good or None,
        "agreement": [
            {"raters": [one + 1, other + 1], "on": _agreement(verdicts[one], verdicts[other])}
            for one, other in combinations(range(len(sheets)), 2)
        ],
        "items": {item: {name: own[item] for name, own in ratings.items() if item in own} for item in key["items"]},
    }


def ratings_summary(report: Mapping[str, Any]) -> str:
    def shown(one: Mapping[str, Any], form: str, scale: int = 1) -> str:
        return "{} ({} to {})".format(*(format(scale * value, form) for value in (one["mean"], *one["interval"])))

    lines = []
    for criterion, own in report["criteria"].items():
        lines.append(f"{criterion}, on {own['posts']} posts ({len(own['unrated_items'])} comments are not rated):")
        lines += [f"  {shown(one, '.2f')}  {name}" for name, one in own["systems"].items()]
    if good := report[_GOOD]:
        lines.append(f"good (all four at {_ENOUGH} or more), on {good['posts']} posts:")
        lines += [f"  {shown(one, '.0%')}  {name}" for name, one in good["systems"].items()]
        first = next(iter(good["systems"]))
        lines += [f"  {shown(one, '+.0f', 100)} points  {first} - {name}" for name, one in good["differences"].items()]
    else:
        lines.append(f"There is no share of good comments: it needs a post with ratings of {', '.join(CRITERIA)}.")
    for pair in report["agreement"]:
        heading = (
            "Raters {} and {} agree on {} or more:" if pair["on"] else "Raters {} and {} rated no comment in common."
        )
        lines.append(heading.format(*pair["raters"], _ENOUGH))
        for name, one in pair["on"].items():
            kappa = "undefined" if one["kappa"] is None else f"{one['kappa']:.2f}"
            lines.append(f"  {one['share']:.0%} of {one['items']} comments, kappa {kappa}  {name}")
    return "\n".join(lines)


def _read_sheets(sheets: Sequence[Path], items: Mapping[str, Any]) -> list[Rater]:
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


def _verdicts(rater: Rater) -> Rater:
    """1 where a rating is high enough, and for `good` where all four are."""
    passed = {name: {item: int(rating >= _ENOUGH) for item, rating in own.items()} for name, own in rater.items()}
    whole = [item for item in rater[CRITERIA[0]] if all(item in own for own in rater.values())]
    return passed | {_GOOD: {item: min(own[item] for own in passed.values()) for item in whole}}


def _agreement(one: Rater, other: Rater) -> dict[str, Any]:
    """The share of equal verdicts, and Cohen's kappa, which is None where chance alone would make them all equal."""
    found = {}
    for name in one:
        if shared := one[name].keys() & other[name].keys():
            share = fmean(one[name][item] == other[name][item] for item in shared)
            first, second = (fmean(rater[name][item] for item in shared) for rater in (one, other))
            chance = first * second + (1 - first) * (1 - second)
            kappa = (share - chance) / (1 - chance) if chance < 1 else None
            found[name] = {"items": len(shared), "share": share, "kappa": kappa}
    return found


def _item_means(raters: Sequence[Mapping[str, int]]) -> dict[str, float]:
    return {item: fmean(own[item] for own in raters if item in own) for item in sorted(set().union(*raters))}


def _by_system(values: Mapping[str, float], key: Mapping[str, Any]) -> dict[str, Any]:
    """Empty if no post is complete."""
    by_post: dict[str, dict[str, float]] = defaultdict(dict)
    for item, value in values.items():
        by_post[key["items"][item]["id"]].update(dict.fromkeys(key["items"][item]["systems"], value))
    complete = [post for post in by_post.values() if len(post) == len(key["systems"])]
    unrated = [item for item in key["items"] if item not in values]
    return _compare(complete, key["systems"]) | {"unrated_items": unrated} if complete else {}


def _rating(cell: Any, column: NumberColumn) -> int | None:
    """In the digits of any script, and with a decimal point or comma. A tick or a share is no step of the scale."""
    try:
        number = column.read(cell)
    except UserError:
        return None
    return int(number) if number in SCALE and str(cell).strip()[-1].isdigit() else None


def _compare(posts: Sequence[Mapping[str, float]], systems: Sequence[str]) -> dict[str, Any]:
    counts = resample_counts(len(posts), seed=0)

    def estimate(values: list[float]) -> dict[str, Any]:
        return {"mean": fmean(values), "interval": interval(mean(values).resampled(counts))}

    return {
        "posts": len(posts),
        "systems": {name: estimate([post[name] for post in posts]) for name in systems},
        "differences": {name: estimate([post[systems[0]] - post[name] for post in posts]) for name in systems[1:]},
    }
