"""Write a blinded, shuffled spreadsheet on which people rate completions."""

import io
import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from openpyxl import Workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.drawing.image import Image as SheetImage
from openpyxl.styles import Alignment, Border, Font, Side
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.datavalidation import DataValidation

from visp_trl.data.images import jpeg_thumbnail
from visp_trl.data.rows import Row
from visp_trl.data.spelling import natural_spelling
from visp_trl.data.task import RatingMarks, Task, load_task
from visp_trl.errors import UserError
from visp_trl.settings.schema import PARTS
from visp_trl.storage import STAMP, atomic, digest, write_json

SCALE = range(1, 6)
RANK = "rank"
SHEET, KEY = "sheet.xlsx", "key.json"

_TITLE = (
    "Rate each comment from 1 (not at all) to 5 (fully) on {criteria}. {explanation} "
    "Then rank the comments on each picture, from 1 for the best. Equals may share a rank."
)
_KEPT_COLUMNS = ("image", "target", *PARTS, *(f"{part}_extractor" for part in PARTS))
_WIDTHS = {"item": 16, "picture": 40, "target": 24, "comment": 60}
_MARK_WIDTH, _TITLE_POINTS = 12, 50
_IMAGE_PIXELS, _POINTS_PER_PIXEL = 280, 0.75


def write_sheet(
    systems: Mapping[str, Sequence[str]],
    rows: Sequence[Row],
    count: int,
    seed: int,
    folder: Path,
    task: Task | None = None,
) -> int:
    """Write a sheet for raters, and the key that alone says which system wrote each item.

    Args:
        systems: Each system's completions, one for each row.
        rows: The examples.
        count: How many of them to draw.
        seed: Of the draw and of the order.
        folder: Gets `sheet.xlsx` and `key.json`.
        task: Says what is marked, and may add baselines. By default the default task.

    Returns:
        The number of items to rate.
    """
    if taken := [folder / name for name in (SHEET, KEY) if (folder / name).exists()]:
        raise UserError(f"{taken[0]} exists, and may hold or decode ratings. Choose another --output_dir.")
    chance, task = random.Random(seed), task or load_task()
    systems = {**systems, **task.sheet_baselines(systems, seed)}
    # Systems that wrote the same completion share a row, so that they get the same rating.
    authors: dict[tuple[int, str], list[str]] = {}
    drawn = chance.sample(range(len(rows)), min(count, len(rows)))
    for index in drawn:
        for name, texts in systems.items():
            authors.setdefault((index, blind_spelling(texts[index])), []).append(name)
    # An example's completions stand together, to be ranked.
    numbers = {index: number for number, index in enumerate(drawn, 1)}
    shuffled = sorted(chance.sample(list(authors), len(authors)), key=lambda entry: numbers[entry[0]])
    # The mark ties a sheet to its key, and the letter keeps a spreadsheet from reading an item as a number or a date.
    mark = digest([(rows[index]["id"], text, authors[index, text]) for index, text in shuffled])[:6]
    items = {f"x{mark}_{number}": entry for number, entry in enumerate(shuffled, 1)}
    with atomic(folder / SHEET) as scratch:
        shown = {item: (numbers[index], rows[index], text) for item, (index, text) in items.items()}
        _workbook(shown, task.rating_marks).save(scratch)
    key = {
        item: {"id": rows[index]["id"], "systems": authors[index, text], "text": text}
        | {"post": {name: rows[index][name] for name in _KEPT_COLUMNS if name in rows[index]}}
        for item, (index, text) in items.items()
    }
    write_json(folder / KEY, {**STAMP, "task": task.name, "systems": list(systems), "items": key})
    return len(items)


def blind_spelling(text: str) -> str:
    """Remove what would give a system away: capitals, a last full stop and a tokeniser's spaces."""
    text = natural_spelling(text).lower().translate(str.maketrans("\u2018\u2019\u201c\u201d", "''\"\""))
    return text if text.endswith("..") else text.removesuffix(".")


def _workbook(items: Mapping[str, tuple[int, Row, str]], marks: RatingMarks) -> Workbook:
    """The sheet of these items, each of which has its example's number, that example and a completion."""
    book, criteria = Workbook(), [*marks.good, *marks.sharp]
    widths = _WIDTHS | dict.fromkeys([*criteria, RANK], _MARK_WIDTH)
    letters = {title: get_column_letter(number) for number, title in enumerate(widths, 1)}
    sheet = book.worksheets[0]
    sheet.append([_TITLE.format(criteria=", ".join(criteria), explanation=marks.explanation)])
    sheet.merge_cells(f"A1:{letters[RANK]}1")
    sheet["A1"].alignment, sheet.row_dimensions[1].height = Alignment(wrap_text=True, vertical="top"), _TITLE_POINTS
    sheet.append(list(widths))
    sheet.freeze_panes = "A3"
    for column, width in zip(letters.values(), widths.values(), strict=True):
        sheet[f"{column}2"].font, sheet.column_dimensions[column].width = Font(bold=True), width
    for number, (item, (example, row, completion)) in enumerate(items.items(), 3):
        sheet[f"B{number}"] = example  # it lies under the image, and tells the examples apart in a CSV
        for column in letters.values() if example != sheet[f"B{number - 1}"].value else ():
            sheet[f"{column}{number}"].border = Border(top=Side("thick"))
        for column, text in (("A", item), ("C", row.get("target") or "(none)"), ("D", completion)):
            cell = sheet[f"{column}{number}"]
            cell.value, cell.alignment = ILLEGAL_CHARACTERS_RE.sub(" ", text), Alignment(wrap_text=True, vertical="top")
            cell.data_type, cell.number_format = "s", "@"  # or a completion that starts with = would be a formula
        image = SheetImage(io.BytesIO(jpeg_thumbnail(row["image"], _IMAGE_PIXELS)))
        sheet.add_image(image, f"B{number}")
        sheet.row_dimensions[number].height = (max(image.height, 100) + 8) * _POINTS_PER_PIXEL
    scale = DataValidation(type="list", formula1=f'"{",".join(map(str, SCALE))}"', showErrorMessage=True)
    scale.add(f"{letters[criteria[0]]}3:{letters[criteria[-1]]}{len(items) + 2}")
    sheet.add_data_validation(scale)
    return book
