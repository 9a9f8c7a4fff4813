"""Read a policy's examples: an image and, where the task has them, a target, a reference and other columns."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path

from visp_trl.data.prompt_templates import template_fields
from visp_trl.data.rows import Row, clean_rows
from visp_trl.data.tables.cells import fold, is_blank
from visp_trl.data.tables.photos import is_photo_folder, read_photos
from visp_trl.data.tables.reading import Record, read_table
from visp_trl.errors import UserError
from visp_trl.settings.schema import PARTS, Section, Settings

REQUIRED = ("image", "target", "text")
"""What every row of the paper's task has."""
COLUMNS = ("id", "split", *REQUIRED, "ocr", "caption", "objects")
PAIR = ("chosen", "rejected")

_OTHER_NAMES = {"target": ("target", "sarcasm_target", "target_of_sarcasm"), "text": ("text", "comment", "tweet")}


def read_examples(
    source: str | Path,
    required: Collection[str] | None = None,
    *,
    fields: Collection[str] = (),
    optional_target: bool = False,
    columns: Mapping[str, str] | None = None,
    skip_bad_rows: bool = False,
) -> list[Row]:
    """Read and check the examples in a table, a folder of photos or a Hub data set.

    Args:
        source: What `--data` names.
        required: The columns that every row must fill. By default `image`, and `target` and `text` if any row has them.
        fields: The columns that a prompt template names.
        optional_target: Whether some rows may lack a target.
        columns: The table's name for each of our columns, where it differs.
        skip_bad_rows: Whether to leave out the rows that cannot be used, in place of refusing the table.

    Returns:
        The rows, in the table's order.
    """
    records = read_records(source, required or ("image",), fields, columns)
    filled = columns_to_fill(source, records, fields, optional_target) if required is None else required
    needed = [*filled, *(name for name in fields if name != "target")]
    return clean_rows(records, needed, skip_bad_rows=skip_bad_rows, offers_optional_target=required is None)


def prompt_fields(settings: Section) -> list[str]:
    """The table's columns that the run's template names. A detector's run and a baseline have none."""
    template = settings.prompt_template if isinstance(settings, Settings) else None
    return [name for name in template_fields(template or "") if name not in PARTS]


def read_records(
    source: str | Path, required: Collection[str], fields: Collection[str], columns: Mapping[str, str] | None
) -> list[Record]:
    """The unchecked records of a table or a folder of photos."""
    if not is_photo_folder(source):
        return read_table(source, required, (*COLUMNS, *PAIR), columns, expected=REQUIRED, fields=fields)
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
        _refuse_misnamed(source, name, sorted(filled - {*COLUMNS, *fields}))
        for record in records:
            record.cells.pop(name, None)
    # The page's feedback has a target only where one was typed.
    is_optional = optional_target or (filled.issuperset(PAIR) and "text" not in filled)
    return [name for name in REQUIRED if name in {"image", *filled, *fields} and not (name == "target" and is_optional)]


def _refuse_misnamed(source: str | Path, name: str, titles: Sequence[str]) -> None:
    """Refuse a title that is nearly `name`, since that slip would change the task."""
    for title in titles:
        if get_close_matches(fold(title), _OTHER_NAMES[name], cutoff=0.75):
            raise UserError(
                f"{source} has no `{name}` column, but it has {title!r}. Did you mean {title}? Rename the column, or "
                f"map it with --columns {name}=NAME. If the posts are to have no `{name}`, give it another name."
            )
