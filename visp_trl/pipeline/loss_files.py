"""The auxiliary losses that `--aux_loss` names."""

from collections.abc import Sequence
from pathlib import Path

from visp_trl.errors import UserError
from visp_trl.scoring.loading import parse_spec
from visp_trl.scoring.plugins import load_function
from visp_trl.trainers.aux_losses import AuxLoss

_BUILT_IN = ("ce", "contrastive", "ranking", "value")


def load_losses(specs: Sequence[str], algorithm: str) -> list[AuxLoss]:
    """Each is `FILE[=WEIGHT]`, and is named for its file."""
    losses: list[AuxLoss] = []
    for spec in map(parse_spec, specs):
        path = Path(spec.source).expanduser()
        if not (path.is_file() and path.suffix == ".py"):
            raise UserError(f"--aux_loss {path} is not a file of Python, such as my_loss.py.")
        if path.stem in (algorithm, *_BUILT_IN, *(loss.name for loss in losses)):
            raise UserError(f"Another loss is logged as loss/{path.stem}. Rename {path}.")
        losses.append(AuxLoss(path.stem, load_function(path, "loss", "rollout, outputs"), spec.weight))
    return losses
