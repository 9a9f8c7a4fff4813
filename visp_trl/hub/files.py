"""Which files of a model's folder are uploaded, and with what content."""

import json
import os
import re
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from pydantic import JsonValue
from safetensors import safe_open

from visp_trl.hub.cards import MODEL_PLACEHOLDER
from visp_trl.migrations.formats import updated_reward_card
from visp_trl.models.pretrained import loading
from visp_trl.scoring.ranker import SavedReward
from visp_trl.settings.reward_options import texts_in
from visp_trl.storage import read_json

RUN_MARK = "visp_run.json"
"""Says which run uploaded the model beside it."""

_SETTINGS = (
    r"((adapter_|tokenizer_|generation_|processor_|(video_)?preprocessor_)?config"
    r"|adapter_base|visp_processor|dip_processor|ranker)\.json"
)
_WEIGHTS = r"((adapter_)?model(-\d+-of-\d+)?|value_head|probe)\.safetensors|model\.safetensors\.index\.json"
_VOCABULARIES = (
    r"(tokenizer|vocab|special_tokens_map|added_tokens)\.json|(vocab|merges)\.txt|bpe\.codes"
    r"|(spiece|spm|tokenizer|sentencepiece(\.bpe)?)\.model|(source|target)\.spm"
)
_TEMPLATES = r"chat_template\.(jinja|json)|additional_chat_templates/[\w-]+\.jinja"
# Nothing else goes up. Optimizer states are pickles; logs, samples and reports quote the data or hold local paths.
_LISTED = re.compile(
    r"README\.md|toxicity_filter\.json|(encoder_tokenizer/|ranker/\d+/|toxicity_filter/)?"
    rf"({_SETTINGS}|{_WEIGHTS}|{_VOCABULARIES}|{_TEMPLATES}|learnt\.json)"
)
# Only these can name a file. Elsewhere a value such as `/think` is a token, a label or a prompt.
_NAMES_A_FILE = re.compile(r"(.*_)?(path|file|dir|folder)|base|sources|extractors")


def is_listed(name: str) -> bool:
    """Whether a file of this name, relative to a model's folder, may be uploaded."""
    return bool(_LISTED.fullmatch(name))


def listed_files(folder: Path) -> list[str]:
    """The names of the files in `folder` that may be uploaded."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(filter(is_listed, names))


def holds_a_model(folder: Path) -> bool:
    """Whether `folder` has the config and the weights of a model or an adapter."""
    has_config = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    return has_config and any(folder.glob("*model*.safetensors"))


def contents(folder: Path, hub_id: str) -> dict[str, Path | bytes]:
    """What to upload, by name: the path of each file of weights, and the other files' bytes without local paths."""
    return {name: _content(folder / name, hub_id) for name in listed_files(folder)}


def is_absolute_path(text: str) -> bool:
    """Whether `text` is an absolute path on any system."""
    return any(path.is_absolute() and path.name for path in (PurePosixPath(text), PureWindowsPath(text)))


def _content(path: Path, hub_id: str) -> Path | bytes:
    if path.suffix == ".safetensors":
        with loading(path.parent), safe_open(path, "pt"):  # a damaged file must not replace a sound one
            return path
    if path.name == "README.md":  # with the model's id, the card's example runs as it stands
        return updated_reward_card(path.read_bytes()).replace(MODEL_PLACEHOLDER.encode(), hub_id.encode())
    if re.fullmatch(_SETTINGS, path.name):
        saved = read_json(path)
        public = _without_local_options(saved) if path.name == "ranker.json" else _without_paths(saved)
        if public != saved:
            return json.dumps(public, indent=2).encode()
    return path.read_bytes()


def _without_local_options(ranker: dict[str, Any]) -> dict[str, Any]:
    """Drop a plug-in's options that hold a path, and name them, so that whoever loads the model is asked for them."""
    rewards = []
    for entry in ranker["rewards"]:
        options = entry.get("options", {}) if SavedReward(**entry).is_plugin else {}
        local = [name for name, value in options.items() if any(_is_path(text) for _, text in texts_in(value))]
        kept = {name: value for name, value in options.items() if name not in local}
        rewards.append(entry | {"options": kept, "withheld": [*entry.get("withheld", ()), *local]} if local else entry)
    return ranker | {"rewards": rewards}


def _is_path(text: str) -> bool:
    return is_absolute_path(text) or text.startswith(("~/", "./", "../")) or ("/" in text and os.path.lexists(text))


def _without_paths(value: JsonValue, names_a_file: bool = False) -> JsonValue:
    if isinstance(value, dict):
        return {
            key: _without_paths(item, names_a_file or bool(_NAMES_A_FILE.fullmatch(key))) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_paths(item, names_a_file) for item in value]
    if not (names_a_file and isinstance(value, str)):
        return value
    tool, path = re.fullmatch(r"(\w{2,}:)?(.*)", value, re.DOTALL).groups("")  # type: ignore[union-attr]
    is_local = not path.startswith("//") and (is_absolute_path(path) or ("/" in path and Path(path).exists()))
    return f"{tool}{PureWindowsPath(path).name} (local)" if is_local else value
