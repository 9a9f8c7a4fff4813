"""Turn parsed flags into the plain arguments that the library takes."""

from argparse import Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from visp_trl.errors import UserError
from visp_trl.settings.loading import column_map, flat_fields, load_settings, validated
from visp_trl.settings.schema import PARTS, InferenceSettings, Settings

if TYPE_CHECKING:
    import torch

    from visp_trl.generation.saved_model import SavedModel


def run_flags(arguments: Namespace) -> dict[str, Any]:
    """The settings of a run that were given as flags."""
    return {name: value for name, value in vars(arguments).items() if name in flat_fields()}


def run_settings(arguments: Namespace) -> Settings:
    return load_settings(arguments.config, **run_flags(arguments))


def given_flags(arguments: Namespace, section: type[BaseModel]) -> dict[str, Any]:
    """The fields of a settings class that were given as flags."""
    return {name: value for name, value in vars(arguments).items() if name in section.model_fields}


def refuse_flags(arguments: Namespace, names: Iterable[str], why: str) -> None:
    """Stop at the first of these flags that was given, since it would have no effect."""
    for name in names:
        if getattr(arguments, name) not in (None, False, []):
            raise UserError(f"--{name} {why}")


def decoding_options(arguments: Namespace) -> dict[str, Any]:
    given = given_flags(arguments, InferenceSettings)
    return validated(InferenceSettings, given).model_dump(include=set(given))


def table_options(arguments: Namespace) -> dict[str, Any]:
    return {"columns": column_map(arguments.columns), "skip_bad_rows": arguments.skip_bad_rows}


def chosen_extractors(arguments: Namespace) -> dict[str, str]:
    return {part: spec for part in PARTS if (spec := getattr(arguments, f"{part}_extractor"))}


def chosen_device(arguments: Namespace) -> "torch.device":
    """Set up the threads and the allocator, and choose the device."""
    from visp_trl.runtime import choose_device, set_threads, tune_allocator

    tune_allocator()
    if arguments.threads:
        set_threads(arguments.threads)
    return choose_device(arguments.use_cpu)


def chosen_machine(arguments: Namespace) -> tuple["torch.device", str]:
    """The device, and the mixed precision on it."""
    from visp_trl.runtime import resolve_precision

    device = chosen_device(arguments)
    return device, resolve_precision(arguments.mixed_precision, device)


def saved_model(arguments: Namespace) -> "SavedModel":
    """The model of --model, with the flags of `add_generator` and any of `add_inference`."""
    decoding = decoding_options(arguments)
    quiet_libraries()
    from visp_trl.generation.saved_model import SavedModel

    return SavedModel(
        arguments.model,
        *chosen_machine(arguments),
        reward=arguments.reward,
        reward_options=arguments.reward_options,
        extractors=chosen_extractors(arguments),
        show_toxic=arguments.show_toxic,
        decoding=decoding,
    )


def quiet_libraries() -> None:
    """Hide the bars that Transformers draws for each load and save, and keep those of downloads."""
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    shows_downloads = not are_progress_bars_disabled()
    disable_progress_bar()
    if shows_downloads:
        enable_progress_bars()
