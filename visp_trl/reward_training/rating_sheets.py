"""The folder of a rating sheet whose results were imported, as a table of ratings."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from visp_trl.data.tables.reading import Record
from visp_trl.errors import UserError
from visp_trl.migrations.tables import fill_rated_texts
from visp_trl.reports.rating_sheets import KEY, SHEET
from visp_trl.storage import check_format, read_json

_RESULTS = "ratings.json"


def is_sheet_folder(source: str) -> bool:
    return Path(source, KEY).expanduser().is_file()


def sheet_records(folder: Path, criteria: Sequence[str]) -> list[Record]:
    """Read a sheet's results. A `rating` is the mean over the raters and `criteria`, by default all that were rated."""
    results = read_json(folder / _RESULTS) if (folder / _RESULTS).exists() else {}
    if "items" not in results:
        raise UserError(f"{folder} holds no ratings of single comments. Run `visp import-ratings {folder} SHEET...`.")
    check_format(results["format_version"], folder / _RESULTS)
    if unknown := [name for name in criteria if name not in results["criteria"]]:
        raise UserError(f"--rating names `{unknown[0]}`, but {folder} has ratings of {', '.join(results['criteria'])}.")
    criteria, items = criteria or list(results["criteria"]), read_json(folder / KEY)["items"]
    if results["items"].keys() != items.keys():
        raise UserError(f"{folder / _RESULTS} is of another sheet. Run `visp import-ratings` again.")
    fill_rated_texts(items, folder / SHEET)
    records = []
    for item, entry in items.items():
        given = results["items"][item]
        rating = fmean(given[name] for name in criteria) if given.keys() >= set(criteria) else None
        cells = entry.get("post", {}) | {"id": entry["id"], "text": entry.get("text"), "rating": rating}
        if cells["text"]:
            records.append(Record(f"{folder} item {item}", folder.absolute(), cells))
    return records
