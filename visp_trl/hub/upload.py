"""Upload a listed set of files to the Hugging Face Hub."""

import json
import logging
import re
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from transformers import TrainerCallback

from visp_trl.errors import UserError, first_line
from visp_trl.hub.cards import MODEL_PLACEHOLDER
from visp_trl.storage import read_json

logger = logging.getLogger(__name__)

_SETTINGS = r"((adapter_|tokenizer_|preprocessor_)?config|adapter_base|visp_processor|dip_processor|ranker)\.json"
_WEIGHTS = r"(adapter_)?model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
_VOCABULARIES = r"(tokenizer|vocab|special_tokens_map|added_tokens)\.json|(vocab|merges)\.txt|(spiece|tokenizer)\.model"
# Nothing else goes up. Optimizer states are pickles; logs, samples and reports quote posts or hold local paths.
_LISTED = re.compile(rf"README\.md|(encoder_tokenizer/|ranker/\d+/)?({_SETTINGS}|{_WEIGHTS}|{_VOCABULARIES})")


class Uploader:
    """Creating one checks the token, and that the repository can be written to."""

    def __init__(self, repo: str | None, private: bool) -> None:
        if not repo:
            raise UserError("--push_to_hub needs --hub_model_id, as owner/name.")
        if not get_token():
            raise UserError(
                "Uploading needs a Hugging Face token with write access. Run `hf auth login`, or set HF_TOKEN."
            )
        self.api = HfApi()
        try:
            self.api.whoami()
            self.repo = self.api.create_repo(repo, private=private or None, exist_ok=True).repo_id
            self.api.auth_check(self.repo, write=True)
            is_private = self.api.model_info(self.repo).private
        except Exception as error:  # the client's errors for a refusal, a bad name and no network share no base
            raise UserError(
                f"Cannot write to {repo} on the Hub: {first_line(error)} "
                "Check the name, and that the token has write access."
            ) from None
        if private and not is_private:
            raise UserError(f"{repo} exists and is public. Make it private on the Hub, or choose another name.")

    def push(self, folder: Path, place: str = "") -> None:
        """One commit that makes `place` in the repository hold this model, and no part of an earlier one."""
        prefix = f"{place}/" if place else ""
        files = {
            f"{prefix}{name}": _content(folder / name, None if place else self.repo) for name in listed_files(folder)
        }
        try:
            stale = [
                name
                for name in self.api.list_repo_files(self.repo)
                if name.startswith(prefix) and _LISTED.fullmatch(name.removeprefix(prefix))
                if name not in files and not name.endswith("README.md")
            ]
            operations: list[Any] = [CommitOperationDelete(name) for name in stale]
            operations += [CommitOperationAdd(name, content) for name, content in files.items()]
            self.api.create_commit(
                self.repo, operations, commit_message=f"Upload {place} {folder.name}".replace("  ", " ")
            )
        except Exception as error:
            raise UserError(
                f"The upload of {folder} failed: {first_line(error)} Nothing is lost: send it later with `visp push`."
            ) from None
        logger.info("Uploaded %s to %s.", folder, f"{self.repo}/{place}".rstrip("/"))

    def try_push(self, folder: Path, place: str = "") -> None:
        """A failed upload does not end a run."""
        try:
            self.push(folder, place)
        except UserError as error:
            logger.warning("%s", error)

    def checkpoint_callback(self, stage: str) -> TrainerCallback:
        return _PushCheckpoints(self, stage)


class _PushCheckpoints(TrainerCallback):
    def __init__(self, uploader: Uploader, stage: str) -> None:
        self.uploader, self.stage = uploader, stage

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not control.should_training_stop:  # the stage's result follows at once, or the user is waiting to stop
            self.uploader.try_push(Path(args.output_dir, f"checkpoint-{state.global_step}"), self.stage)


def push(folder: Path, repo: str, private: bool) -> None:
    """A model's folder goes to the root. Of a run's folder, each finished stage goes to its own folder too."""
    models = [path for path in (folder, folder / "model", folder / "reward") if (path / "config.json").is_file()]
    if not models or (models[0].name == "reward" and models[0] != folder and (folder / "sft").exists()):
        raise UserError(
            f"{folder} holds no finished model. Give a finished run's folder, or its model, sft, ppo or reward."
        )
    root = models[0]
    if (root / "adapter_base.json").exists():
        bases = read_json(root / "adapter_base.json")["base"].values()
        if local := [name for name in bases if _is_local_path(name)]:
            raise UserError(
                f"Nobody could load an adapter of the local model {local[0]}. Export it with --lora_export merged."
            )
    uploader = Uploader(repo, private)
    if root == folder / "model":
        for stage in ("reward", "sft", "ppo"):
            if (folder / stage / "config.json").is_file():
                uploader.push(folder / stage, stage)
    uploader.push(root)


def listed_files(folder: Path) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if _LISTED.fullmatch(name))


def _content(path: Path, repo: str | None) -> Path | bytes:
    if path.name == "README.md" and repo:  # so that the card's example runs as it stands
        return path.read_bytes().replace(MODEL_PLACEHOLDER.encode(), repo.encode())
    if re.fullmatch(_SETTINGS, path.name):
        return json.dumps(_without_paths(read_json(path)), indent=2).encode()
    return path


def _is_local_path(text: str) -> bool:
    return any(path.is_absolute() and path.name for path in (PurePosixPath(text), PureWindowsPath(text)))


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    return f"{PureWindowsPath(value).name} (local)" if isinstance(value, str) and _is_local_path(value) else value
