"""Read files of predictions, and match them to the rows by id."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from visp_trl.data.listing import listed
from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import cell_text, id_key, is_blank, plain_spaces, trimmed
from visp_trl.data.tables.reading import Record, read_table
from visp_trl.errors import UserError
from visp_trl.evaluation.baselines import BASELINES
from visp_trl.reports.report import REFERENCES
from visp_trl.scoring.specs import unique_names

logger = logging.getLogger(__name__)

_RESERVED = (*BASELINES, REFERENCES)


def read_systems(paths: Sequence[Path], rows: Sequence[Row], left_out: Collection[str] = ()) -> dict[str, list[str]]:
    """Read each file as a system, named after the file, and after its folder too if files share a name."""
    stems = [path.stem for path in paths]
    names = [
        path.stem if stems.count(path.stem) == 1 else f"{path.absolute().parent.name}/{path.stem}" for path in paths
    ]
    names = unique_names([f"{name} (file)" if name in _RESERVED else name for name in names])
    return {name: read_predictions(path, rows, left_out) for name, path in zip(names, paths, strict=True)}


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
        "not among the scored posts": [name for name in given if name not in known],
        "repeated": [name for name, count in given.items() if count > 1],
    }
    if found := [f"  {len(ids)} {kind}: {listed(ids, ', ')}" for kind, ids in problems.items() if ids]:
        raise UserError(
            f"The ids in {path} do not match the data's:\n" + "\n".join(found) + "\nCheck --data and --split."
        )
    if filtered := sum(str(record.cells.get("withheld") or 0) != "0" for record in records):
        logger.warning(
            "Toxic comments were withheld in %d of the %d rows of %s, so it shows the model with its filter, and a "
            "post with none left counts as an empty comment. For the model alone, generate with --show_toxic.",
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
