"""What `visp evaluate` does: report on a saved model, or on files of predictions."""

from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.generation.saved_model import SavedModel
from visp_trl.pipeline.provenance import learnt_by_saved_policy
from visp_trl.reports.scored_rows import ScoredPosts
from visp_trl.settings.schema import RunSettings


def rows_of_split(rows: list[Row], data: str, split: str, model: SavedModel, seed: int | None) -> list[Row]:
    """Select one split of the table `data`. With no `split` column, it is split as it was for the model's training."""
    if "split" in rows[0]:
        if chosen := [row for row in rows if row["split"] == split]:
            return chosen
        raise UserError(f"{data} has no row whose `split` is {split}.")
    provenance = learnt_by_saved_policy(model.name)
    usable = [row for row in rows if row.get("text")] or rows  # training takes no row without a reference completion
    seed = _first_seed(provenance.seed, seed)
    scored = ScoredPosts.of(data, usable, split, seed, model.processor.task, provenance.trained)
    ids = {row["id"] for row in scored.rows}
    return [row for row in rows if row["id"] in ids]


def _first_seed(*seeds: int | None) -> int:
    return next((seed for seed in seeds if seed is not None), RunSettings().seed)
