"""Files of predictions, matched to posts by id."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from visp_trl.data.rows import Row
from visp_trl.data.tables import read_table
from visp_trl.errors import UserError
from visp_trl.scoring.mix import unique_names
from visp_trl.storage import json_lines, write_text

_RESERVED = ("echo", "template", "nearest", "references")


def read_systems(paths: Sequence[Path], rows: Sequence[Row]) -> dict[str, list[str]]:
    """Each file's predictions, under its name; with its folder's, if files share a name."""
    stems = [path.stem for path in paths]
    names = [
        path.stem if stems.count(path.stem) == 1 else f"{path.absolute().parent.name}/{path.stem}" for path in paths
    ]
    names = unique_names([f"{name} (file)" if name in _RESERVED else name for name in names])
    return {name: read_predictions(path, rows) for name, path in zip(names, paths, strict=True)}


def read_predictions(path: Path, rows: Sequence[Row]) -> list[str]:
    """One for each row, in the rows' order."""
    cells = [record.cells for record in read_table(path, ("id", "prediction"))]
    given = Counter(str(one["id"]).strip() for one in cells)
    wanted = {row["id"] for row in rows}
    problems = {
        "missing": [row["id"] for row in rows if row["id"] not in given],
        "not among the scored posts": [name for name in given if name not in wanted],
        "repeated": [name for name, count in given.items() if count > 1],
        "without a prediction": [str(one["id"]) for one in cells if one["prediction"] is None],
    }
    if found := [f"  {len(ids)} {kind}: {', '.join(ids)}" for kind, ids in problems.items() if ids]:
        raise UserError(
            f"The ids in {path} do not match the data's:\n" + "\n".join(found) + "\nCheck --data and --split."
        )
    by_id = {str(one["id"]).strip(): str(one["prediction"]) for one in cells}
    return [by_id[row["id"]] for row in rows]


def write_predictions(path: Path, rows: Sequence[Row], texts: Sequence[str]) -> None:
    write_text(path, json_lines({"id": row["id"], "prediction": text} for row, text in zip(rows, texts, strict=True)))
