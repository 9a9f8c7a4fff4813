"""Turn parsed flags into the plain arguments that the library takes."""

from argparse import Namespace
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from visp_trl.cli.flags import PROMPTING
from visp_trl.errors import UserError
from visp_trl.settings.loading import Model, column_map, flat_fields, load_settings, validated
from visp_trl.settings.schema import PARTS, InferenceSettings, Settings

if TYPE_CHECKING:
    import torch

    from visp_trl.generation.saved_model import SavedModel


def given_flags(arguments: Namespace, names: Collection[str]) -> dict[str, Any]:
    """The values of the flags with these names. A setting whose flag was not given has none."""
    return {name: value for name, value in vars(arguments).items() if name in names}


def given_settings(arguments: Namespace, section: type[Model]) -> Model:
    return validated(section, given_flags(arguments, section.model_fields))


def run_settings(arguments: Namespace) -> Settings:
    return load_settings(arguments.config, **given_flags(arguments, flat_fields()))


def refuse_flags(arguments: Namespace, names: Iterable[str], why: str) -> None:
    """Stop at the first of these flags that was given, since it would have no effect."""
    for name in names:
        if getattr(arguments, name) not in (None, False, []):
            raise UserError(f"--{name} {why}")


def table_options(arguments: Namespace) -> dict[str, Any]:
    return {"columns": column_map(arguments.columns), **given_flags(arguments, ["skip_bad_rows", "fetch_images"])}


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
    """The device, and the mixed precision on it, for a command that is about to load models."""
    quiet_libraries()
    from visp_trl.runtime import resolve_precision

    device = chosen_device(arguments)
    return device, resolve_precision(arguments.mixed_precision, device)


def saved_model(arguments: Namespace) -> "SavedModel":
    """The model of --model, with the flags of `add_generator` and any of `add_inference` and `add_prompting`."""
    decoding = given_settings(arguments, InferenceSettings).model_dump(exclude_unset=True)
    device, precision = chosen_machine(arguments)
    from visp_trl.generation.saved_model import SavedModel

    options = given_flags(arguments, ["reward", "reward_options", "show_toxic"])
    options["prompting"] = given_flags(arguments, [*PROMPTING, "task"])
    extractors = chosen_extractors(arguments)
    return SavedModel(arguments.model, device, precision, extractors=extractors, decoding=decoding, **options)


def quiet_libraries() -> None:
    """Hide the bars that Transformers draws for each load and save, and keep those of downloads."""
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    shows_downloads = not are_progress_bars_disabled()
    disable_progress_bar()
    if shows_downloads:
        enable_progress_bars()
