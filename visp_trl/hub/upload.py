"""Upload a run's models to the Hugging Face Hub, as it trains or afterwards."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from transformers import TrainerCallback

from visp_trl.errors import Interrupted, UserError, first_line
from visp_trl.hub.backlog import Backlog, Parcel
from visp_trl.hub.files import contents, holds_a_model, is_absolute_path
from visp_trl.hub.repository import STAGE_PLACES, Repository
from visp_trl.models.hub_ids import HubId
from visp_trl.policies.loading import base_models
from visp_trl.settings.schema import HubSettings
from visp_trl.storage import read_json

logger = logging.getLogger(__name__)


class Uploader:
    """Creating one checks the token and the repository. Leaving its `with` block waits for the uploads.

    `folder` holds what the run has trained so far, and is None for a run that starts again.
    """

    def __init__(self, settings: HubSettings, run_id: str | None, folder: Path | None = None) -> None:
        self.repository = Repository(settings, run_id, folder)
        self._backlog = Backlog(self._send_or_warn)
        self._results: set[str] = set()
        if settings.push_to_hub:
            logger.info(
                "Every uploaded checkpoint stays in the history of %s, and counts against your storage quota. "
                "HfApi().super_squash_history(%r) frees that space. It cannot be undone, so it is yours to choose.",
                *[self.repository.name] * 2,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if not self._backlog.is_busy:
            return
        if isinstance(error, Interrupted | KeyboardInterrupt):
            self._backlog.abandon()
            logger.warning("An upload was not finished. The run uploads its results when it goes on.")
        else:
            logger.info("Waiting for the uploads to %s.", self.repository.name)
            self._backlog.wait()

    def check_adapter(self, bases: Iterable[str], is_exported: bool) -> None:
        """`bases` are the models that are adapted. `is_exported` says that the adapter is the result."""
        _check_adapter(bases, self.repository.name, is_exported)

    def push(self, folder: Path, place: str = "") -> None:
        self._send(self._parcel(folder, place))

    def try_push(self, folder: Path, place: str = "") -> None:
        """Send a result in the background. Before the root go the stages that an earlier process finished."""
        for stage in () if place else _finished_stages(folder.parent):
            if stage not in self._results:
                self.try_push(folder.parent / stage, stage)
        self._results.add(place)
        self._queue(folder, place, folder.parent)

    def try_push_checkpoint(self, checkpoint: Path, stage: str) -> None:
        self._queue(checkpoint, stage, checkpoint.parent.parent, is_checkpoint=True)

    def checkpoint_callback(self, stage: str) -> TrainerCallback:
        return _PushCheckpoints(self, stage)

    def _parcel(self, folder: Path, place: str, is_checkpoint: bool = False) -> Parcel:
        self.check_adapter(base_models(folder), is_exported=not place)
        return Parcel(folder, place, contents(folder, str(HubId(self.repository.name, place))), is_checkpoint)

    def _queue(self, folder: Path, place: str, run_folder: Path, is_checkpoint: bool = False) -> None:
        """A failed upload does not end a run."""
        try:
            self._backlog.add(self._parcel(folder, place, is_checkpoint).detached(run_folder))
        except (UserError, OSError) as error:
            logger.warning("%s was not uploaded: %s", folder, error)

    def _send(self, parcel: Parcel) -> None:
        message = " ".join(dict.fromkeys(filter(None, ["Upload", parcel.place, parcel.source.name])))
        try:
            self.repository.commit(parcel.place, parcel.contents, message)
        except Exception as error:
            raise UserError(
                f"The upload of {parcel.source} failed: {first_line(error)} "
                "Nothing is lost: send it later with `visp push`."
            ) from None
        logger.info("Uploaded %s to %s.", parcel.source, HubId(self.repository.name, parcel.place))

    def _send_or_warn(self, parcel: Parcel) -> None:
        try:
            self._send(parcel)
        except UserError as error:
            logger.warning("%s", error)


class _PushCheckpoints(TrainerCallback):
    def __init__(self, uploader: Uploader, stage: str) -> None:
        self.uploader, self.stage = uploader, stage

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not control.should_training_stop:  # the stage's result follows at once, or the user is waiting to stop
            self.uploader.try_push_checkpoint(Path(args.output_dir, f"checkpoint-{state.global_step}"), self.stage)


def push(folder: Path, settings: HubSettings) -> None:
    """A model's folder goes to the root. Of a run's folder, each finished stage goes to its own folder too."""
    root = folder if holds_a_model(folder) else _result_of(folder)
    if not holds_a_model(root):
        raise UserError(
            f"{folder} holds no finished model. Give a finished run's folder, or its model, sft, ppo or reward."
        )
    _check_adapter(base_models(root), str(settings.hub_model_id), is_exported=True)
    uploader = Uploader(settings, _run_id(root.resolve()), folder)
    for stage in _finished_stages(folder) if root == folder / "model" else ():
        uploader.push(folder / stage, stage)
    uploader.push(root)


def _result_of(run: Path) -> Path:
    trains_a_policy = any((run / name).exists() for name in ("sft", "ppo", "model"))
    return run / ("model" if trains_a_policy else "reward")


def _finished_stages(run: Path) -> list[str]:
    return [stage for stage in STAGE_PLACES if holds_a_model(run / stage)]


def _run_id(model: Path) -> str | None:
    """A stage that is pushed by itself is another model than its run's result."""
    record = model.parent / "run.json"
    run_id = read_json(record).get("id") if record.exists() else None
    return f"{run_id}/{model.name}" if run_id and model != _result_of(model.parent) else run_id


def _check_adapter(bases: Iterable[str], repo: str, is_exported: bool) -> None:
    for base in filter(None, bases):
        hub_id = HubId.parse(base)
        if hub_id and hub_id.repo.lower() == repo.lower():
            raise UserError(f"An adapter of {base} would replace the weights that it needs. Choose another repository.")
        if is_exported and (is_absolute_path(base) or Path(base).exists()):
            raise UserError(
                f"Nobody could load an adapter of the local model {base}. Export it with --lora_export merged."
            )
