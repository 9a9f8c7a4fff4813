"""Write files of predictions, and read them back, matched to the rows by id."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from visp_trl.data.leaks.left_out import LeftOut
from visp_trl.data.rows import Row
from visp_trl.data.tables.predictions import read_predictions
from visp_trl.data.tables.reading import read_table
from visp_trl.data.task import load_task
from visp_trl.errors import UserError
from visp_trl.evaluation.baselines import BASELINES
from visp_trl.generation.selection import Candidates
from visp_trl.reports.report import REFERENCES
from visp_trl.reports.scored_rows import LEFT_OUT, NOT_DRAWN, PREDICTIONS, ScoredRows
from visp_trl.scoring.specs import unique_names
from visp_trl.scoring.toxicity_filter import ToxicityFilter, load_filter
from visp_trl.storage import json_lines, read_json, write_text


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
                    f"{path} is from a model that filters toxic completions, so what is quoted beside it is filtered "
                    f"too. {error} Choose another --toxicity_model, or pass --show_toxic."
                ) from None
    return None
