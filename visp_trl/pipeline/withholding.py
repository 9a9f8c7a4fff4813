"""Which filter of toxic comments a run's model has. It may change after the run has finished."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from visp_trl.errors import UserError
from visp_trl.models.hub_ids import HubId
from visp_trl.models.pretrained import TINY, adapted_model, load_config, locate, pinned
from visp_trl.pipeline.run_folder import goes_on_from_format_1, settings_so_far
from visp_trl.pipeline.run_record import recorded_settings, run_of
from visp_trl.scoring.toxicity_filter import (
    FILTER_FILE,
    FILTER_FOLDER,
    ToxicityFilter,
    classifier_place,
    has_spare_weights,
    save_filter,
    withholds,
)
from visp_trl.settings.schema import TOXICITY_MODEL, Settings, Source
from visp_trl.storage import DamagedFile, remove

logger = logging.getLogger(__name__)


def with_kept_filter(settings: Settings) -> Settings:
    """Keep the run's toxicity filter, or else that of the model it starts from, unless the user says otherwise."""
    so_far = settings_so_far(settings)
    # Format 1 stored `false` where nobody had chosen.
    has_declined = so_far.get("withhold_toxic") is False and not goes_on_from_format_1(settings)
    if settings.withhold_toxic is False or (settings.withhold_toxic is None and has_declined):
        return settings.model_copy(update={"withhold_toxic": False})
    names_a_classifier = (
        settings.given.get("toxicity_model", 0) > Source.STORED or settings.toxicity_model != TOXICITY_MODEL
    )
    if settings.withhold_toxic and names_a_classifier:
        return settings
    start = settings.sft_model or settings.policy_model
    kept = _classifier_so_far(settings, so_far) or (_classifier_of(start) if start else None)
    if not kept:
        return settings
    if not settings.withhold_toxic:
        logger.info("The model keeps its filter of toxic comments. To drop it, pass --withhold_toxic false.")
    classifier = settings.toxicity_model if names_a_classifier else kept
    return settings.model_copy(update={"withhold_toxic": True, "toxicity_model": classifier})


def _classifier_so_far(settings: Settings, so_far: Mapping[str, Any]) -> str | None:
    """Name the resumed run's classifier, by its first name while that loads, so that its report stays valid."""
    if not so_far:
        return None
    model, first = Path(str(settings.output_dir), "model"), so_far.get("withhold_toxic") and so_far["toxicity_model"]
    if first:
        with suppress(UserError):
            load_config(first)
            return first
    return (classifier_place(model) if model.exists() else None) or first or None


def _classifier_of(model: str) -> str | None:
    """Find the classifier of a saved model, of the run that it is a stage of, or of an adapter's base."""
    if model.startswith(TINY):
        return None
    if not Path(model).is_dir() and (hub_id := HubId.parse(model)) and hub_id.subfolder in ("sft", "ppo"):
        with suppress(UserError):  # a run that stopped has uploaded its stages alone
            return _classifier_of(str(hub_id._replace(subfolder="")))
    folder = Path(locate(pinned(model)))
    if place := classifier_place(folder):
        return place
    if (folder / FILTER_FILE).exists():  # its trainer chose to have none
        return None
    if run := run_of(str(folder)):
        recorded = recorded_settings(run)
        if (run / "model").exists():
            return classifier_place(run / "model")
        return recorded["toxicity_model"] if recorded.get("withhold_toxic") else None
    return _classifier_of(base) if (base := adapted_model(str(folder))) else None


def asked_filter(settings: Settings) -> ToxicityFilter | None:
    """Load the toxicity filter that the settings ask for, on the CPU, as it is only checked and copied."""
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
    """Give an exported model the filter that the settings ask for. Returns whether it began or ceased to filter."""
    if settings.withhold_toxic is None:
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
