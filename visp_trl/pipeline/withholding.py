"""Keep a run's `model/` in step with `withhold_toxic`, which may change after the run has finished."""

import logging
from contextlib import suppress
from pathlib import Path

import torch

from visp_trl.errors import UserError
from visp_trl.scoring.toxicity_filter import (
    FILTER_FILE,
    FILTER_FOLDER,
    ToxicityFilter,
    has_spare_weights,
    save_filter,
    withholds,
)
from visp_trl.settings.schema import Settings
from visp_trl.storage import DamagedFile, remove

logger = logging.getLogger(__name__)


def asked_filter(settings: Settings) -> ToxicityFilter | None:
    """It is only checked and copied, which needs no GPU."""
    if not settings.withhold_toxic:
        return None
    try:
        return ToxicityFilter(settings.toxicity_model, torch.device("cpu"))
    except UserError as error:
        raise UserError(
            f"--withhold_toxic needs a classifier with a class named toxic. {error}\n"
            "Choose another --toxicity_model, or pass --withhold_toxic false."
        ) from None


def update_filter(model: Path, settings: Settings) -> bool:
    """Returns whether the model has begun or ceased to withhold, which its card must then say."""
    # The settings of an older run lack `withhold_toxic`, which is no wish to drop the filter that its ranker implies.
    if not (settings.withhold_toxic or (model / FILTER_FILE).exists()):
        return False
    before = None
    with suppress(DamagedFile):
        before = withholds(model)
    save_filter(asked_filter(settings), model)
    is_an_input = Path(settings.toxicity_model).resolve() == (model / FILTER_FOLDER).resolve()
    if has_spare_weights(model) and not is_an_input:
        remove(model / FILTER_FOLDER)
    if before == settings.withhold_toxic:
        return False
    if settings.withhold_toxic:
        logger.info("%s now withholds toxic comments.", model)
    else:
        logger.warning("%s no longer withholds toxic comments. To have it do so, pass --withhold_toxic.", model)
    return True
