"""Load pretrained parts and saved models strictly: the named weights, all of them, or an error."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError
from huggingface_hub.utils import tqdm as hub_tqdm
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel
from transformers.utils import find_adapter_config_file
from transformers.utils import logging as transformers_logging

from visp_trl.errors import UserError, first_line
from visp_trl.models.hub_ids import HubId
from visp_trl.storage import STAMP, check_format, read_json

TINY = "tiny:"
BUNDLED = "bundled:"
BUNDLED_FOLDER = Path(__file__).parents[1] / "trained"
ADAPTER_RECORD = "adapter_base.json"
TRAINING_ARGUMENTS = "training_args.bin"
"""It shows that a `Trainer` saved the model. It is a pickle, and is never loaded."""

_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.jinja", TRAINING_ARGUMENTS)
_OTHER_MODELS = ("reward/*", "sft/*", "ppo/*", "checkpoint-*/*", "last-checkpoint/*", "onnx/*", "consolidated*")


def locate(name: str, weights: bool = True) -> str:
    """Resolve a model's name for `from_pretrained`. `tiny:bart` and its kin are built here, with random weights."""
    if name.startswith(TINY):
        from visp_trl.models.tiny import tiny_model

        return str(tiny_model(name.removeprefix(TINY)))
    if name.startswith(BUNDLED):
        folders = {f"{BUNDLED}{folder.name}": folder for folder in BUNDLED_FOLDER.glob("*/")}
        if name not in folders:
            raise UserError(f"`{name}` does not come with the package, which has {', '.join(folders)}.")
        return str(folders[name])
    hub_id = HubId.parse(name)
    if not hub_id or not (hub_id.subfolder or hub_id.revision):
        return name
    with loading(name):
        try:
            return str(_download(hub_id, weights))
        except IncompleteSnapshotError as error:  # offline; Transformers caches only the files that it reads
            return str(Path(error.snapshot_path, hub_id.subfolder))


def local_folder(name: str | Path) -> Path:
    """The folder of a saved model, downloaded first if `name` is a Hub id."""
    if Path(name).is_dir():
        return Path(name)
    if str(name).startswith((TINY, BUNDLED)):
        return Path(locate(str(name)))
    hub_id = HubId.parse(name)
    if not hub_id or Path(hub_id.repo).parent.exists():
        raise UserError(f"{name} is not a folder, nor a Hub id of the form owner/name[/subfolder][@revision].")
    with loading(name):
        return _download(hub_id, weights=True)


def pinned(name: str) -> str:
    """Pin a name to its absolute path or its commit, so that it means the same model anywhere and later."""
    if name.startswith((TINY, BUNDLED)):
        return name
    hub_id = HubId.parse(name)
    if not hub_id:
        return str(local_folder(name).absolute())
    with loading(name):
        return str(hub_id._replace(revision=_snapshot(hub_id, ["config.json", "adapter_config.json"]).name))


def _download(hub_id: HubId, weights: bool) -> Path:
    snapshot = _snapshot(hub_id, [*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES)
    folder = snapshot / hub_id.subfolder
    if not folder.is_dir():
        raise UserError(f"There is no model at `{hub_id}` on the Hub. Check the subfolder and the revision.")
    if weights and not any(folder.glob("*.safetensors")):
        _snapshot(hub_id._replace(revision=snapshot.name), ["pytorch_model*.bin", "adapter_model.bin"])
    return folder


class _LateBar(hub_tqdm):
    """Shows a download, and not each of the many times that cached files are looked up."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1})


def _snapshot(hub_id: HubId, patterns: Sequence[str]) -> Path:
    """The cache's folder for the repository, which is named after the commit."""
    prefix = f"{hub_id.subfolder}/".lstrip("/")
    wanted = [prefix + pattern for pattern in patterns]
    others = [prefix + pattern for pattern in _OTHER_MODELS]
    files: dict[str, Any] = {"allow_patterns": wanted, "ignore_patterns": others}
    return Path(snapshot_download(hub_id.repo, revision=hub_id.revision, tqdm_class=_LateBar, **files))


def public_name(name: str) -> str:
    """A model's name without the path to it, which is nobody else's business."""
    return f"{Path(name).absolute().name} (local)" if Path(name).exists() or Path(name).is_absolute() else name


@contextmanager
def loading(name: object) -> Iterator[None]:
    """Turn the libraries' many errors for a wrong name or a damaged file into one, and silence their reports."""
    # For weights that are only in .bin, Transformers would ask a service to open a pull request on the repository.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises the bare class, and a damaged config can raise anything
        advice = (
            "a file of it is missing, damaged or of another kind. Restore it, or give another model's folder"
            if Path(str(name)).is_dir()
            else "give a model's folder, or a Hub id that this machine can download"
        )
        raise UserError(
            f"Cannot load the model `{name}`: {advice}. ({type(error).__name__}: {first_line(error)})"
        ) from None
    finally:
        transformers_logging.set_verbosity(verbosity)


def load_config(name: str) -> Any:
    """Load a model's config. An adapter that has none gets its base's."""
    with loading(name):
        try:
            return AutoConfig.from_pretrained(locate(name, weights=False), trust_remote_code=False)
        except (OSError, ValueError):
            if (base := adapted_model(name)) is None:
                raise
        if saved := saved_config(local_folder(name)):
            return config_from_dict(saved)
        try:
            return load_config(base)
        except UserError as error:
            raise UserError(
                f"`{name}` is an adapter, and needs the base that `base_model_name_or_path` names in its "
                f"adapter_config.json. A path there starts from the working folder. {error}"
            ) from None


def saved_config(folder: Path) -> dict[str, Any]:
    """The values of a saved model's config, or none. Our adapter of a stock model keeps them in its record."""
    if (folder / "config.json").exists():
        return read_json(folder / "config.json")
    return read_json(folder / ADAPTER_RECORD).get("config", {}) if (folder / ADAPTER_RECORD).exists() else {}


def adapted_model(name: str) -> str | None:
    """The name of an adapter's base. None if `name` is no adapter."""
    with loading(name):
        if not (found := find_adapter_config_file(locate(name, weights=False))):
            return None
        record, adapter = local_folder(name) / ADAPTER_RECORD, read_json(Path(found))
        if record.exists():
            return read_json(record)["base"].get("policy_model")
        base = adapter.get("base_model_name_or_path")
        if not base or not (Path(base).is_dir() or HubId.parse(base)):
            raise UserError(
                f"`{name}` is an adapter, and its base ({base or 'unnamed'}) is neither a folder nor a Hub id. "
                "Set `base_model_name_or_path` in its adapter_config.json."
            )
        return f"{base}@{adapter['revision']}" if adapter.get("revision") and HubId.parse(base) else base


def refuse_quantised(*names: str) -> None:
    """Raise a `UserError` for a quantised model, where it would have to train or be saved as plain weights."""
    for name in names:
        if getattr(load_config(name), "quantization_config", None):
            raise UserError(f"`{name}` is quantised, so it cannot be trained here. Choose its unquantised version.")


def load_tokenizer(name: str) -> Any:
    with loading(name):
        # Text that spells a special token, such as </s>, stays text.
        tokenizer = AutoTokenizer.from_pretrained(
            locate(name, weights=False), split_special_tokens=True, trust_remote_code=False
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"`{name}` has no tokenizer files.")
    return tokenizer


def load_weights(model_class: Any, name: str, **options: Any) -> Any:
    """Load a model as `model_class`, in fp32 unless `options` say otherwise. A missing weight is an error."""
    model, lacking = _load_reporting(model_class, name, **options)
    _refuse_keys(name, "lacks", lacking)
    return model


def load_with_new_head(model_class: Any, name: str, **options: Any) -> tuple[Any, set[str]]:
    """Load a model whose missing or misshapen weights start anew. Returns it, and the names of those."""
    return _load_reporting(model_class, name, ignore_mismatched_sizes=True, trust_remote_code=False, **options)


def _load_reporting(model_class: Any, name: str, **options: Any) -> tuple[Any, set[str]]:
    options = {"dtype": torch.float32, **options}
    with loading(name):
        model, info = model_class.from_pretrained(locate(name), output_loading_info=True, weights_only=True, **options)
    return model, {*info["missing_keys"], *(entry[0] for entry in info["mismatched_keys"])}


def config_to_dict(config: Any) -> dict[str, Any]:
    return {key: value for key, value in config.to_dict().items() if key != "_name_or_path"}


def config_from_dict(values: dict[str, Any]) -> Any:
    return AutoConfig.for_model(**_architecture(values))


def _architecture(values: dict[str, Any]) -> dict[str, Any]:
    """A config's values, less those that could make Transformers run fetched code or use a published dtype."""
    return {
        key: _architecture(value) if isinstance(value, dict) and "model_type" in value else value
        for key, value in values.items()
        if not key.startswith("_") and not key.endswith("_implementation")
        if key not in ("auto_map", "dtype", "torch_dtype")
    }


def inside_run(name: str | Path, part: str) -> str:
    """`name`, or its `part` if it is the folder of a whole run."""
    return str(Path(name, part)) if Path(name, "run.json").exists() else str(name)


def _refuse_keys(name: object, verb: str, keys: Any) -> None:
    if keys:
        raise UserError(f"`{name}` {verb} {len(keys)} weights, such as {min(keys)}. It is damaged or of another kind.")


class StampedConfig(PreTrainedConfig):
    """A config that is saved with this release's stamp, whichever release wrote the one that was loaded."""

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), **STAMP}


class CompositeModel(PreTrainedModel):
    """A model made of other Transformers models, which saves and loads without losing a weight."""

    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def init_weights(self) -> None:
        """Each part arrives initialised or pretrained."""

    def _init_weights(self, module: torch.nn.Module) -> None:
        """Nothing is left to initialise after loading: a missing weight is an error."""

    def save_pretrained(self, save_directory: str | Path, **options: Any) -> None:
        # The original format renames ViT's weights, and resuming would then skip them.
        super().save_pretrained(save_directory, **{**options, "save_original_format": False})

    @classmethod
    def from_pretrained(cls, name: str | Path, **options: Any) -> Self:
        wants_report = options.pop("output_loading_info", False)
        with loading(name):
            location = locate(str(name))
            saved, _ = cls.config_class.get_config_dict(location, **options)
            if saved.get("model_type") != cls.config_class.model_type:
                raise UserError(f"{name} does not hold a saved {cls.__name__}.")
            check_format(saved["format_version"], name)
            model, report = super().from_pretrained(
                location, use_safetensors=True, output_loading_info=True, **{"dtype": torch.float32, **options}
            )
        _refuse_keys(name, "lacks", report["missing_keys"])
        _refuse_keys(name, "has no place for", report["unexpected_keys"])
        return (model, report) if wants_report else model  # type: ignore[return-value]
