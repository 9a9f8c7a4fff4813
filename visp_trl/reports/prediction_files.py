"""Write files of predictions, and read them back, matched to the rows by id."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from visp_trl.data.leaks.left_out import LeftOut
from visp_trl.data.listing import listed
from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import cell_text, id_key, is_blank, plain_spaces, trimmed
from visp_trl.data.tables.reading import Record, read_table
from visp_trl.data.task import load_task
from visp_trl.errors import UserError
from visp_trl.evaluation.baselines import BASELINES
from visp_trl.generation.selection import Candidates
from visp_trl.reports.report import REFERENCES
from visp_trl.reports.scored_rows import LEFT_OUT, NOT_DRAWN, PREDICTIONS, ScoredRows
from visp_trl.scoring.specs import unique_names
from visp_trl.scoring.toxicity_filter import ToxicityFilter, load_filter
from visp_trl.storage import json_lines, read_json, write_text

logger = logging.getLogger(__name__)


def write_predictions(path: Path, rows: Sequence[Row], shown: Sequence[Candidates]) -> None:
    """Write each row's best candidate, as `visp generate` does."""
    lines = ({"id": row["id"]} | candidates.as_prediction() for row, candidates in zip(rows, shown, strict=True))
    write_text(path, json_lines(lines))


def read_systems(paths: Sequence[Path], scored: ScoredRows) -> tuple[ScoredRows, dict[str, list[str]]]:
    """Keep the rows that no file's model has left out, and read each file's completions for them as a system."""
    beside = [path.with_name(LEFT_OUT) for path in paths if path.name == PREDICTIONS]
    notes = [read_json(note) for note in beside if note.exists()]
    learnt = {name for note in notes for name in note["ids"]}
    passed_over = {name for note in notes for name in note.get(NOT_DRAWN, ())} - learnt
    ids, undrawn = ([row["id"] for row in scored.rows if row["id"] in names] for names in (learnt, passed_over))
    if not (kept := [row for row in scored.rows if row["id"] not in learnt and row["id"] not in passed_over]):
        raise UserError(
            "Each of these examples was learnt by one of the models, or passed over by its --report_posts, so none "
            "is left to compare them on."
        )
    systems = {name: read_predictions(path, kept, ids + undrawn) for name, path in _by_system_name(paths).items()}
    left_out = LeftOut(posts=len(ids), learnt_by_a_system=len(ids), ids=ids)
    return replace(scored, rows=kept, left_out=left_out, undrawn=undrawn), systems


def _by_system_name(paths: Sequence[Path]) -> dict[str, Path]:
    """A system is named after its file, and after its folder too if files share a name."""
    stems, reserved = [path.stem for path in paths], {*BASELINES, *load_task().baseline_descriptions, REFERENCES}
    names = []
    for path in paths:
        name = path.stem if stems.count(path.stem) == 1 else f"{path.absolute().parent.name}/{path.stem}"
        names.append(f"{name} (file)" if name in reserved else name)
    return dict(zip(unique_names(names), paths, strict=True))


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
            "Toxic completions were withheld in %d of the %d rows of %s, so it shows the model with its filter, and a "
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


def filter_of_files(
    paths: Sequence[Path], classifier: str, device: torch.device, precision: str
) -> ToxicityFilter | None:
    """The filter for quotes, if one of the files is from a model that filters: that model's, or else `classifier`."""
    for path in paths:
        if path.name == PREDICTIONS and (found := load_filter(path.parent / "model", device, precision)):
            return found
    for path in paths:
        if any("withheld" in record.cells for record in read_table(path, ("id",), has_columns_flag=False)):
            try:
                return ToxicityFilter(classifier, device, precision)
            except UserError as error:
                raise UserError(
                    f"{path} is from a model that withholds toxic completions, so what is quoted beside it is filtered "
                    f"too. {error} Choose another --toxicity_model, or pass --show_toxic."
                ) from None
    return None
