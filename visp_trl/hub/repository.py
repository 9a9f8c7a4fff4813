"""One run's view of a repository on the Hub: what it may replace there, and the commit that does it."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, get_token

from visp_trl.errors import UserError, first_line
from visp_trl.hub.files import RUN_MARK, is_listed
from visp_trl.hub.retrying import retried
from visp_trl.settings.schema import HubSettings
from visp_trl.storage import file_digest, read_json

logger = logging.getLogger(__name__)

Listing = dict[str, RepoFile]

STAGE_SUBFOLDERS = ("reward", "sft", "ppo")
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|gguf|onnx)")


class Repository:
    """Commits a run's models to the root ("") or a stage's subfolder, and refuses to replace another run's.

    Args:
        settings: The repository's name and visibility.
        run_id: Marks what this run uploads.
        folder: Holds the run's weights, if it has any yet.

    Raises:
        UserError: If the token cannot write there, or the repository is another run's or unexpectedly public.
    """

    def __init__(self, settings: HubSettings, run_id: str | None, folder: Path | None) -> None:
        if not settings.hub_model_id:
            raise UserError("--push_to_hub needs --hub_model_id, as owner/name.")
        if not get_token():
            raise UserError(
                "Uploading needs a Hugging Face token with write access. Run `hf auth login`, or set HF_TOKEN."
            )
        self.api, self.name, self.run_id = HfApi(), settings.hub_model_id, run_id
        self._written: set[str] = set()
        try:
            is_private = retried(lambda: self._open(settings.hub_private_repo))
            files = retried(self._files)
            unmarked = retried(lambda: self._unmarked_weights(files))
        except Exception as error:  # the client's errors for a refusal, a bad name and no network share no base
            raise UserError(
                f"Cannot write to {self.name} on the Hub: {first_line(error)} "
                "Check the name, and that the token has write access."
            ) from None
        self._replaceable = {file.blob_id for file in unmarked}
        # Replacing weights that this folder holds too loses nothing, whoever sent them.
        self._other_runs = {_subfolder_of(file.path) for file in unmarked if not _is_in(folder, file)}
        if self._other_runs and not settings.hub_replace:
            raise self._taken(min(self._other_runs))
        self._check_visibility(settings, is_private, any(map(_WEIGHTS.fullmatch, files)) and not self._other_runs)

    def commit(self, subfolder: str, contents: Mapping[str, Path | bytes], message: str) -> None:
        """Make `subfolder` hold this model, and no part of an earlier one."""
        mark = {RUN_MARK: json.dumps({"id": self.run_id}).encode()} if self.run_id else {}
        new = {_path(subfolder, name): content for name, content in {**contents, **mark}.items()}
        retried(lambda: self._commit(subfolder, new, message))

    def _commit(self, subfolder: str, new: Mapping[str, Path | bytes], message: str) -> None:
        files = self._files()
        unmarked = self._unmarked_weights(files)
        if arrived := [file for file in unmarked if file.blob_id not in self._replaceable]:
            raise self._taken(_subfolder_of(arrived[0].path))
        # The stages of a replaced run go with its model, or they would pass for this one's.
        replaced = set() if subfolder else self._other_runs & {_subfolder_of(file.path) for file in unmarked} - {""}
        stale = [
            path
            for path in files.keys() - new.keys()
            if _subfolder_of(path) in {subfolder, *replaced} and path != "README.md"
            if (name := path.removeprefix(f"{_subfolder_of(path)}/")) == RUN_MARK or is_listed(name)
        ]
        operations: list[CommitOperation] = [CommitOperationDelete(path) for path in sorted(stale)]
        operations += [CommitOperationAdd(path, content) for path, content in new.items()]
        self._written.add(subfolder)  # a commit may arrive though its answer does not
        self.api.create_commit(self.name, operations, commit_message=message)

    def _open(self, private: bool) -> bool:
        self.api.whoami()
        self.name = self.api.create_repo(self.name, private=private, exist_ok=True).repo_id
        self.api.auth_check(self.name, write=True)
        return bool(self.api.model_info(self.name).private)

    def _check_visibility(self, settings: HubSettings, is_private: bool, holds_this_run: bool) -> None:
        if is_private == settings.hub_private_repo:
            return
        if is_private:
            logger.warning("%s exists and is private. It stays so until you change that on the Hub.", self.name)
        elif holds_this_run and "hub_private_repo" not in settings.model_fields_set:
            logger.warning("%s is public. It holds this run already, so the uploads go on.", self.name)
        else:
            raise UserError(
                f"{self.name} exists and is public. To publish there, pass --hub_private_repo false (to `visp push`, "
                "--public). Otherwise make it private on the Hub, or choose another name."
            )

    def _files(self) -> Listing:
        entries = self.api.list_repo_tree(self.name, recursive=True)
        return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}

    def _unmarked_weights(self, files: Listing) -> list[RepoFile]:
        """The weights in the subfolders that do not bear this run's mark."""
        marks = {subfolder: _path(subfolder, RUN_MARK) for subfolder in ("", *STAGE_SUBFOLDERS)}
        marked = {
            subfolder
            for subfolder, mark in marks.items()
            if mark in files and read_json(Path(self.api.hf_hub_download(self.name, mark))) == {"id": self.run_id}
        }
        marked |= set() if self.run_id else self._written  # a folder with no run's id leaves no mark
        return [file for path, file in files.items() if _WEIGHTS.fullmatch(path) and _subfolder_of(path) not in marked]

    def _taken(self, subfolder: str) -> UserError:
        return UserError(
            f"{self.name}{subfolder and f'/{subfolder}'} holds another run's model. Choose another repository, or pass "
            "--hub_replace to replace it."
        )


def _path(subfolder: str, name: str) -> str:
    return f"{subfolder}/{name}" if subfolder else name


def _subfolder_of(path: str) -> str:
    first = path.partition("/")[0]
    return first if first in STAGE_SUBFOLDERS else ""


def _is_in(folder: Path | None, file: RepoFile) -> bool:
    if not folder or not file.lfs:
        return False
    alike = (path for path in folder.rglob(Path(file.path).name) if path.stat().st_size == file.size)
    return any(file.lfs.sha256.startswith(file_digest(path)) for path in alike)  # the start of its SHA-256
