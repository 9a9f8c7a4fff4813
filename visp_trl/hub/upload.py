"""Upload a run's models to the Hugging Face Hub, as it trains or afterwards."""

import logging
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType
from typing import Self

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from visp_trl.errors import Interrupted, UserError, first_line
from visp_trl.hub.backlog import Backlog, Upload
from visp_trl.hub.files import contents, holds_a_model, is_absolute_path
from visp_trl.hub.repository import STAGE_SUBFOLDERS, Repository
from visp_trl.models.hub_ids import HubId
from visp_trl.policies.loading import base_models
from visp_trl.settings.schema import HubSettings
from visp_trl.storage import read_json

logger = logging.getLogger(__name__)


class Uploader:
    """Uploads a run's models. Creating it checks the token and the repository, and its `with` block waits for the rest.

    Args:
        settings: The repository's name and visibility.
        run_id: Marks what this run uploads.
        folder: Holds what the run has trained so far. None for a run that starts again.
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

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not self._backlog.is_busy:
            return
        if isinstance(error, Interrupted | KeyboardInterrupt):
            self._backlog.abandon()
            logger.warning("An upload was not finished. The run uploads its results when it goes on.")
        else:
            logger.info("Waiting for the uploads to %s.", self.repository.name)
            self._backlog.wait()

    def check_adapter(self, bases: Iterable[str], is_exported: bool) -> None:
        """Refuse an adapter of `bases` that would replace them, or that `is_exported` though nobody could load it."""
        _check_adapter(bases, self.repository.name, is_exported)

    def push(self, folder: Path, subfolder: str = "") -> None:
        """Upload a model now, and raise a `UserError` if that fails."""
        self._send(self._prepare(folder, subfolder))

    def try_push(self, folder: Path, subfolder: str = "") -> None:
        """Upload a result in the background. The stages that an earlier process finished go before the root."""
        for stage in () if subfolder else _finished_stages(folder.parent):
            if stage not in self._results:
                self.try_push(folder.parent / stage, stage)
        self._results.add(subfolder)
        self._queue(folder, subfolder, folder.parent)

    def try_push_checkpoint(self, checkpoint: Path, stage: str) -> None:
        """Upload a checkpoint's model in the background."""
        self._queue(checkpoint, stage, checkpoint.parent.parent, is_checkpoint=True)

    def checkpoint_callback(self, stage: str) -> TrainerCallback:
        """A callback that uploads each checkpoint of this stage."""
        return _PushCheckpoints(self, stage)

    def _prepare(self, folder: Path, subfolder: str, is_checkpoint: bool = False) -> Upload:
        self.check_adapter(base_models(folder), is_exported=not subfolder)
        return Upload(folder, subfolder, contents(folder, str(HubId(self.repository.name, subfolder))), is_checkpoint)

    def _queue(self, folder: Path, subfolder: str, run_folder: Path, is_checkpoint: bool = False) -> None:
        try:
            self._backlog.add(self._prepare(folder, subfolder, is_checkpoint).detached(run_folder))
        except (UserError, OSError) as error:  # a failed upload does not end a run
            logger.warning("%s was not uploaded: %s", folder, error)

    def _send(self, upload: Upload) -> None:
        message = " ".join(dict.fromkeys(filter(None, ["Upload", upload.subfolder, upload.source.name])))
        try:
            self.repository.commit(upload.subfolder, upload.contents, message)
        except Exception as error:
            raise UserError(
                f"The upload of {upload.source} failed: {first_line(error)} "
                "Nothing is lost: send it later with `visp push`."
            ) from None
        logger.info("Uploaded %s to %s.", upload.source, HubId(self.repository.name, upload.subfolder))

    def _send_or_warn(self, upload: Upload) -> None:
        try:
            self._send(upload)
        except UserError as error:
            logger.warning("%s", error)


class _PushCheckpoints(TrainerCallback):
    def __init__(self, uploader: Uploader, stage: str) -> None:
        self.uploader, self.stage = uploader, stage

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if not control.should_training_stop:  # the stage's result follows at once, or the user is waiting to stop
            self.uploader.try_push_checkpoint(Path(str(args.output_dir), f"checkpoint-{state.global_step}"), self.stage)


def push(folder: Path, settings: HubSettings) -> None:
    """Upload a finished model to a repository's root. Given a run's folder, upload each finished stage too."""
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
    return [stage for stage in STAGE_SUBFOLDERS if holds_a_model(run / stage)]


def _run_id(model: Path) -> str | None:
    """What marks this model's uploads. A stage that is pushed by itself is another model than its run's result."""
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
