"""Read a policy's examples: its images or its prompt and, where the task has them, a reference and other columns."""

import logging
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path

from visp_trl.data.images import is_image_file
from visp_trl.data.messages import has_prompts
from visp_trl.data.prompt_templates import completion_fields, filled_completion, template_fields
from visp_trl.data.rows import ASKED, BY_QUESTION, LINKED_BY, PAIR, Row, clean_rows, images_of
from visp_trl.data.tables.cells import as_text, fold, is_blank
from visp_trl.data.tables.chats import CHAT_COLUMNS, STAND_INS, convert_chats
from visp_trl.data.tables.photos import is_photo_folder, read_photos
from visp_trl.data.tables.reading import Record, read_table
from visp_trl.errors import UserError, did_you_mean
from visp_trl.settings.schema import PARTS, Section, Settings
from visp_trl.storage import cache_dir

logger = logging.getLogger(__name__)

REQUIRED = ("image", "target", "text")
"""What every row of the paper's task has."""
COLUMNS = ("id", "split", *REQUIRED, "ocr", "caption", "objects")

_OTHER_NAMES = {"target": ("target", "sarcasm_target", "target_of_sarcasm"), "text": ("text", "comment", "tweet")}


def read_examples(
    source: str | Path,
    required: Collection[str] | None = None,
    *,
    fields: Collection[str] = (),
    optional_target: bool = False,
    columns: Mapping[str, str] | None = None,
    skip_bad_rows: bool = False,
    fetch_images: bool = False,
    any_images: bool = False,
    completion_template: str | None = None,
) -> list[Row]:
    """Read and check the examples in a table, a folder of photos or a Hub data set.

    Args:
        source: What `--data` names.
        required: The columns that every row must fill. By default `image`, and `target` and `text` if any row has them.
        fields: The columns that a prompt template names.
        optional_target: Whether some rows may lack a target.
        columns: The table's name for each of our columns, where it differs.
        skip_bad_rows: Whether to leave out the rows that cannot be used, in place of refusing the table.
        fetch_images: Whether an image may be fetched from its URL.
        any_images: Whether a row may have several images, or a null for none. Where rows have prompts, it always may.
            A table with no column for images may then describe them in `caption`.
        completion_template: Makes each row's `text` from its columns.

    Returns:
        The rows, in the table's order.
    """
    titles = [name for name in required or ("image",) if not (name == "text" and completion_template)]
    records = read_records(source, titles, fields, columns, takes_captions=any_images)
    has_image_column = any(name in record.cells for record in records for name in ("image", "images"))
    asks_by_pairs = "image" in titles and not has_image_column and set(fields) <= {"prompt"}
    convert_chats(records, fetch_images=fetch_images, splits_text_pairs=asks_by_pairs)
    if completion_template is not None:
        _fill_completions(source, records, completion_template)
    filled = columns_to_fill(source, records, fields, optional_target) if required is None else required
    needed = [*filled, *(name for name in fields if name != "target")]
    if "image" in needed and not needs_one_image(source, records, any_images or bool(fields and not has_image_column)):
        needed.remove("image")
    shown = [name for name in fields if name != "prompt"]
    asks_by_captions = any_images and set(shown) <= {"target"} and not has_prompts(record.cells for record in records)
    if asks_by_captions and not has_image_column and any("caption" in record.cells for record in records):
        needed.append("caption")
    rows = clean_rows(records, needed, skip_bad_rows=skip_bad_rows, offers_optional_target=required is None)
    imageless = [row for row in rows if not images_of(row)]
    if "image" in titles and 0 < len(imageless) < len(rows):
        logger.warning("%d of %d rows have no image, such as %s.", len(imageless), len(rows), imageless[0]["id"])
    for row in imageless:
        # A caption is then all that there is of the picture, so its rows share a split, whatever their targets.
        if names := ["caption"] if asks_by_captions and row.get("caption") else shown:
            row[ASKED] = "\n".join(as_text(row.get(name)) for name in names)
    return rows


def needs_one_image(source: str | Path, records: Sequence[Record], any_images: bool) -> bool:
    """Whether every row must have just one image. Refuses a table that seems to have them under another name."""
    rows = [record.cells for record in records]
    if not any("image" in row or images_of(row) for row in rows):
        _refuse_unmapped_images(source, rows)
    if has_prompts(rows):
        return False
    # Beside no prompt, a blank cell is likelier a slip than a row that is meant to have no image.
    return not any_images or any(row.get("image") is not None and is_blank(row["image"]) for row in rows)


def _refuse_unmapped_images(source: str | Path, rows: Sequence[Row]) -> None:
    embedded = ("data:image/", str(cache_dir("images")))
    for title in (title for title in rows[0] if title not in (*COLUMNS, *PAIR, *CHAT_COLUMNS)):
        cell = next(filter(None, (row.get(title) for row in rows)), None)
        cell = cell[0] if isinstance(cell, list) else cell
        if isinstance(cell, str) and (cell.startswith(embedded) or is_image_file(Path(cell.partition("?")[0]))):
            raise UserError(
                f"{source} has no `image` column, but {title!r} seems to hold images. Map it with --columns "
                f"image={title}. If the model is not to see them, add an empty column `image`."
            )


def _fill_completions(source: str | Path, records: Sequence[Record], template: str) -> None:
    titles = {fold(title) for record in records for title in record.cells}
    if lacking := [name for name in completion_fields(template) if fold(name) not in titles]:
        suggestion = did_you_mean(lacking[0], sorted(titles))
        raise UserError(f"{source} has no `{lacking[0]}` column, which --completion_template names.{suggestion}")
    for record in records:
        try:
            record.cells["text"] = filled_completion(template, record.cells)
        except UserError as error:
            record.problem = record.problem or str(error)
        record.cells.setdefault(LINKED_BY, BY_QUESTION)  # equal fields make equal texts, however long


def prompt_fields(settings: Section) -> list[str]:
    """The table's columns that the run's template names. A detector's run and a baseline have none."""
    template = settings.prompt_template if isinstance(settings, Settings) else None
    return [name for name in template_fields(template or "") if name not in PARTS]


def read_records(
    source: str | Path,
    required: Collection[str],
    fields: Collection[str],
    columns: Mapping[str, str] | None,
    takes_captions: bool = False,
) -> list[Record]:
    """The unchecked records of a table or a folder of photos. With `takes_captions`, those may replace images."""
    if not is_photo_folder(source):
        known = (*COLUMNS, *PAIR, *CHAT_COLUMNS)
        stand_ins = STAND_INS | {"image": (*STAND_INS["image"], *fields, *["caption"] * takes_captions)}
        return read_table(source, required, known, columns, expected=REQUIRED, fields=fields, stand_ins=stand_ins)
    if lacking := [name for name in (*required, *fields, *(columns or ())) if name not in ("image", "id")]:
        raise UserError(
            f"{source} holds photos and no table, so it has no `{lacking[0]}`, which "
            f"{'the prompt template names' if lacking[0] in fields else 'is needed here'}. "
            f"Give a table with the columns `image` and `{lacking[0]}`."
        )
    return read_photos(source)


def columns_to_fill(
    source: str | Path, records: Sequence[Record], fields: Collection[str] = (), optional_target: bool = False
) -> list[str]:
    """The columns that may have no blank cell. Takes a `target` or `text` that is all blank out of the records."""
    filled = {name for record in records for name, cell in record.cells.items() if not is_blank(cell)}
    for name in (name for name in _OTHER_NAMES if name not in filled and name not in fields):
        if "prompt" not in filled:
            _refuse_misnamed(source, name, sorted(filled - {*COLUMNS, *fields}))
        for record in records:
            record.cells.pop(name, None)
    # The page's feedback has a target only where one was typed.
    is_optional = optional_target or "prompt" in filled or (filled.issuperset(PAIR) and "text" not in filled)
    names = [name for name in (*REQUIRED, "prompt") if name in {"image", *filled, *fields}]
    return [name for name in names if not (name == "target" and is_optional)]


def _refuse_misnamed(source: str | Path, name: str, titles: Sequence[str]) -> None:
    """Refuse a title that is nearly `name`, since that slip would change the task."""
    for title in titles:
        if get_close_matches(fold(title), _OTHER_NAMES[name], cutoff=0.75):
            raise UserError(
                f"{source} has no `{name}` column, but it has {title!r}. Did you mean {title}? Rename the column, or "
                f"map it with --columns {name}=NAME. If the rows are to have no `{name}`, give it another name."
            )
