"""Find damaged files by their type, whichever model they belong to."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open


def files_of(folder: Path) -> Iterator[Path]:
    """Yield a saved model's files, without its checkpoints and the scratch of unfinished writes."""
    for path in sorted(folder.iterdir()):
        if not path.name.startswith((".", "checkpoint-")):
            yield from files_of(path) if path.is_dir() else [path]


def is_damaged(path: Path) -> bool:
    """Whether a JSON, weights or tokenizer file is cut short or unreadable."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            with safe_open(path, "np"):
                pass
        elif path.suffix in (".pt", ".pth"):
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is not None
    except (ValueError, EOFError, SafetensorError, zipfile.BadZipFile):
        return True
    return not path.stat().st_size and path.suffix in (".jinja", ".model")


def model_damage(folder: Path, *needed: str) -> str | None:
    """Say what is wrong with a saved model's folder, if anything. It must also hold the `needed` files."""
    files = list(files_of(folder))
    if damaged := next(filter(is_damaged, files), None):
        return f"{damaged} is damaged"
    configs = [path for path in files if _describes_a_model(path)]
    for model in {folder, *(path.parent for path in configs)}:
        if not any(model.glob("*.safetensors")):
            return f"{model} lacks its weights"
    if folder not in {path.parent for path in configs}:
        return f"{folder / 'config.json'} is missing"
    wanted = [folder / name for name in needed]
    for index in (path for path in files if path.name.endswith(".safetensors.index.json")):
        wanted += [index.parent / shard for shard in json.loads(index.read_bytes())["weight_map"].values()]
    return next((f"{path} is missing" for path in wanted if not path.exists()), None)


def _describes_a_model(path: Path) -> bool:
    return path.name == "adapter_config.json" or (path.name == "config.json" and b'"model_type"' in path.read_bytes())
