"""The classifier by which a saved model filters toxic completions, and its place in the model's folder."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, NonNegativeInt, StrictBool, ValidationError

from visp_trl import __version__
from visp_trl.errors import UserError
from visp_trl.migrations.formats import implied_filter_record
from visp_trl.models.hub_ids import HubId
from visp_trl.models.pretrained import load_config, pinned
from visp_trl.policies.lora import is_adapter
from visp_trl.scoring.builtin.classifier import ToxicityClassifier
from visp_trl.scoring.ranker import saved_rewards, weights_folder
from visp_trl.settings.schema import Settings
from visp_trl.storage import FORMAT_VERSION, DamagedFile, atomic, check_format, read_json, remove, write_json

FILTER_FILE = "toxicity_filter.json"
FILTER_FOLDER = "toxicity_filter"
THRESHOLD = 0.5

_CPU = torch.device("cpu")
logger = logging.getLogger(__name__)


class ToxicityFilter(ToxicityClassifier):
    """Flags the texts that a model must not show."""

    def flags(self, texts: Sequence[str]) -> list[bool]:
        scores = torch.tensor([torch.nan if score is None else score for score in self(completions=list(texts))])
        probabilities = scores.sigmoid() if self.model.config.num_labels == 1 else scores  # a lone output is a logit
        return (~(probabilities < THRESHOLD)).tolist()  # so that NaN, from an overflow, is flagged too


class _Record(BaseModel):
    format_version: int = FORMAT_VERSION
    visp_trl_version: str = __version__
    withholds: StrictBool
    ranker: NonNegativeInt | None = None
    """The place of the ranker's reward that holds the weights. None if they are in `FILTER_FOLDER`."""
    hub_id: str | None = None
    """The classifier at its commit, where the model holds no copy."""
    label: Any = None

    def place(self, folder: Path) -> str:
        if self.hub_id:
            return self.hub_id
        name = FILTER_FOLDER if self.ranker is None else f"ranker/{self.ranker}"
        return str(folder.absolute() / name)  # never taken for a Hub id


def withholds(folder: Path) -> bool:
    """Whether the saved model filters toxic completions."""
    return _record(folder).withholds


def filter_hub_id(folder: Path) -> str | None:
    """The classifier at its commit, if the model names it and holds no copy."""
    return _record(folder).hub_id


def classifier_place(folder: Path) -> str | None:
    """The folder or the Hub id of the model's classifier, if it withholds."""
    record = _record(folder)
    return record.place(folder) if record.withholds else None


def load_filter(folder: Path, device: torch.device, precision: str) -> ToxicityFilter | None:
    """Load a saved model's filter; None if it has none. A model that should filter, and cannot, is refused."""
    record = _record(folder)
    if not record.withholds:
        return None
    try:
        label = None if record.label is None else str(record.label)
        return ToxicityFilter(record.place(folder), device, precision, label)
    except UserError as error:
        raise UserError(
            f"This model filters toxic completions, and its classifier cannot be used. {error} Run its `visp train` "
            "command again to save one, or pass --show_toxic."
        ) from None


def save_filter(classifier: ToxicityFilter | None, folder: Path) -> None:
    """Save the filter, or with None that there is none. Call it after `save_ranker`, whose weights it may share."""
    record = _Record(withholds=classifier is not None)
    if classifier is not None:
        places = [weights_folder(folder, index) for index in range(len(saved_rewards(folder)))]
        record.ranker = next((index for index, place in enumerate(places) if _is_saved_in(place, classifier)), None)
        if record.ranker is None and not _is_saved_in(folder / FILTER_FOLDER, classifier):
            # An adapter names its base too, and a copy of the classifier would be many times its size.
            if is_adapter(folder) and HubId.parse(classifier.name):
                record.hub_id = pinned(classifier.name)
            else:
                with atomic(folder / FILTER_FOLDER) as scratch:
                    classifier.save_pretrained(scratch)
                    remove(folder / FILTER_FOLDER)
    write_json(folder / FILTER_FILE, record.model_dump(exclude_none=True))


def _record(folder: Path) -> _Record:
    if not (folder / FILTER_FILE).exists():
        has_folder = (folder / FILTER_FOLDER).exists()
        ranker = [] if has_folder else [entry.model_dump() for entry in saved_rewards(folder)]
        return _Record(**implied_filter_record(has_folder, ranker))
    try:
        saved = read_json(folder / FILTER_FILE)
        check_format(saved["format_version"], folder)
        return _Record(**saved)
    except (KeyError, TypeError, ValidationError):
        raise DamagedFile(
            f"{folder / FILTER_FILE} is damaged: it does not say whether the model filters toxic completions. Restore "
            "it, or run the model's `visp train` command again."
        ) from None


def _is_saved_in(place: Path, classifier: ToxicityFilter) -> bool:
    """Whether the folder holds this classifier. It goes by content, since one model has many names."""
    with suppress(UserError):  # what is absent, damaged or has no toxic class is not it
        if not ToxicityFilter.recognises(load_config(str(place.absolute()))):
            return False
        saved = ToxicityFilter(str(place.absolute()), _CPU)
        ours, theirs = classifier.model.state_dict(), saved.model.state_dict()
        if (saved.label, saved.model.config.problem_type) == (classifier.label, classifier.model.config.problem_type):
            return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    return False


def asked_filter(settings: Settings) -> ToxicityFilter | None:
    """Load the toxicity filter that the settings ask for, on the CPU, as it is only checked and copied."""
    if not settings.withhold_toxic:
        return None
    try:
        return ToxicityFilter(settings.toxicity_model, _CPU)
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
    still_needed = [Path(name).resolve() for name in (classifier_place(model), settings.toxicity_model) if name]
    if (model / FILTER_FOLDER).resolve() not in still_needed:
        remove(model / FILTER_FOLDER)
    if before == settings.withhold_toxic:
        return False
    if settings.withhold_toxic:
        logger.info("%s now filters toxic completions.", model)
    else:
        logger.warning("%s no longer filters toxic completions. To have it do so, pass --withhold_toxic.", model)
    return True
