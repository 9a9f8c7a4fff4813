"""Load pretrained parts and saved models strictly: the named weights, all of them, or an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel
from transformers.utils import logging as transformers_logging

from visp_trl.errors import UserError, first_line
from visp_trl.storage import check_format

TINY = "tiny:"


def locate(name: str) -> str:
    """What `from_pretrained` needs for a model name. `tiny:bart` and its kin are built here, with random weights."""
    if name.startswith(TINY):
        from visp_trl.models.tiny import tiny_model

        return str(tiny_model(name.removeprefix(TINY)))
    return name


def public_name(name: str) -> str:
    """A model's name without the path to it, which is nobody else's business."""
    return f"{Path(name).absolute().name} (local)" if Path(name).exists() else name


@contextmanager
def loading(name: object) -> Iterator[None]:
    """Turn the libraries' many errors for a wrong name into one, and silence their reports of unused heads."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(
            f"Cannot load the model `{name}`: give a model's folder, or a Hub id that this machine can download. "
            f"({first_line(error)})"
        ) from None
    finally:
        transformers_logging.set_verbosity(verbosity)


def load_config(name: str) -> Any:
    with loading(name):
        return AutoConfig.from_pretrained(locate(name), trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    with loading(name):
        # Text that spells a special token, such as </s>, stays text.
        tokenizer = AutoTokenizer.from_pretrained(locate(name), split_special_tokens=True, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"`{name}` has no tokenizer files.")
    return tokenizer


def load_weights(model_class: Any, name: str, **options: Any) -> Any:
    with loading(name):
        model, report = model_class.from_pretrained(
            locate(name), output_loading_info=True, **{"dtype": torch.float32, **options}
        )
    _refuse_keys(name, "lacks", report["missing_keys"])
    return model


def config_to_dict(config: Any) -> dict[str, Any]:
    return {key: value for key, value in config.to_dict().items() if key != "_name_or_path"}


def config_from_dict(values: dict[str, Any]) -> Any:
    """Without the keys that could make Transformers fetch and run code."""
    plain = {
        key: value
        for key, value in values.items()
        if not key.startswith("_") and not key.endswith("_implementation") and key != "auto_map"
    }
    return AutoConfig.for_model(**plain)


def local_folder(name: str | Path) -> Path:
    """The folder of a saved model, downloaded first if `name` is a Hub id."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).is_absolute() or str(name).count("/") != 1 or Path(name).parent.exists():
        raise UserError(f"{name} is not a folder, nor a Hub id of the form owner/name.")
    with loading(name):
        return Path(
            snapshot_download(
                str(name),
                allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model"],
                ignore_patterns=["reward/*", "sft/*", "ppo/*"],
            )
        )


def inside_run(name: str | Path, part: str) -> str:
    """`name`, or its `part` if it is the folder of a whole run."""
    return str(Path(name, part)) if Path(name, "run.json").exists() else str(name)


def _refuse_keys(name: object, verb: str, keys: Any) -> None:
    if keys:
        raise UserError(f"`{name}` {verb} {len(keys)} weights, such as {min(keys)}. It is damaged or of another kind.")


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
            saved, _ = cls.config_class.get_config_dict(name, **options)
            if saved.get("model_type") != cls.config_class.model_type:
                raise UserError(f"{name} does not hold a saved {cls.__name__}.")
            check_format(saved["format_version"], name)
            model, report = super().from_pretrained(name, use_safetensors=True, output_loading_info=True, **options)
        _refuse_keys(name, "lacks", report["missing_keys"])
        _refuse_keys(name, "has no place for", report["unexpected_keys"])
        return (model, report) if wants_report else model  # type: ignore[return-value]
