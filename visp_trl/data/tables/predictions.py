"""Read a file of `id` and `prediction`, matched to the rows of a table."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from visp_trl.data.listing import listed
from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import cell_text, id_key, is_blank, plain_spaces, trimmed
from visp_trl.data.tables.reading import Record, read_table
from visp_trl.errors import UserError

logger = logging.getLogger(__name__)


def predicted_rows(path: Path, rows: Sequence[Row] | None) -> list[Row]:
    """Those of the rows that the file has a prediction for. With no table, they are its ids alone."""
    records = read_table(path, ("id", "prediction"), has_columns_flag=False)
    ids = dict.fromkeys(str(record.cells["id"]).strip() for record in records)
    if rows is None:
        return [{"id": name} for name in ids]
    inexact = set(map(id_key, ids.keys() - {row["id"] for row in rows}))
    return [row for row in rows if row["id"] in ids or id_key(row["id"]) in inexact]


def read_predictions(path: Path, rows: Sequence[Row], left_out: Collection[str] = ()) -> list[str]:
    """Read one completion for each row, in the rows' order. The file may or may not hold the ids in `left_out`."""
    records = read_table(path, ("id", "prediction"), has_columns_flag=False)
    texts = _texts(records)
    known = {*left_out, *(row["id"] for row in rows)}
    by_key = {id_key(name): name for name in known}
    typed = [str(record.cells["id"]).strip() for record in records]
    names = [name if name in known else by_key.get(id_key(name), name) for name in typed]
    given = Counter(names)
    problems = {
        "missing": [row["id"] for row in rows if row["id"] not in given],
        "not among the scored examples": [name for name in given if name not in known],
        "repeated": [name for name, count in given.items() if count > 1],
    }
    if found := [f"  {len(ids)} {kind}: {listed(ids, ', ')}" for kind, ids in problems.items() if ids]:
        raise UserError(
            f"The ids in {path} do not match the data's:\n" + "\n".join(found) + "\nCheck --data and --split."
        )
    if filtered := sum(str(record.cells.get("withheld") or 0) != "0" for record in records):
        logger.warning(
            "Toxic completions were filtered in %d of the %d rows of %s, so it shows the model with its filter, and an "
            "example with none left counts as an empty completion. For the model alone, generate with --show_toxic.",
            *(filtered, len(records), path),
        )
    by_id = dict(zip(names, texts, strict=True))
    return [by_id[row["id"]] for row in rows]


def _texts(records: Sequence[Record]) -> list[str]:
    texts, problems = [], []
    for record in records:
        try:
            if is_blank(record.cells["id"]):
                raise UserError("`id` is empty")
            if record.cells["prediction"] is None:
                raise UserError(f"id {record.cells['id']} is without a prediction")
            texts.append(trimmed(plain_spaces(cell_text("prediction", record.cells["prediction"]))))
        except UserError as error:
            problems.append(f"  {record.place}: {error}")
    if problems:
        raise UserError("Some predictions cannot be used:\n" + listed(problems) + "\nGive one text for each id.")
    return texts
