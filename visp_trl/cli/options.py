"""From flags to settings, devices and models."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from visp_trl.errors import UserError
from visp_trl.settings.loading import column_map, flat_fields, load_settings, validated
from visp_trl.settings.schema import PARTS, InferenceSettings, Settings

_FIXED_BY_DECODING = {"beam": {"temperature": 1, "top_k": 0}, "greedy": {"temperature": 1, "top_k": 0, "k": 1}}


def run_settings(arguments: Namespace) -> Settings:
    flags = {name: value for name, value in vars(arguments).items() if name in flat_fields()}
    return load_settings(arguments.config, **flags)


def given_flags(arguments: Namespace, section: Any) -> dict[str, Any]:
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


def chosen_device(arguments: Namespace) -> Any:
    from visp_trl.runtime import choose_device, set_threads, tune_allocator

    tune_allocator()
    if arguments.threads:
        set_threads(arguments.threads)
    return choose_device(arguments.use_cpu)


def chosen_machine(arguments: Namespace) -> tuple[Any, str]:
    from visp_trl.runtime import resolve_precision

    device = chosen_device(arguments)
    return device, resolve_precision(arguments.mixed_precision, device)


def load_generator(arguments: Namespace, show_toxic: bool) -> Any:
    quiet_libraries()
    from visp_trl.generation.generator import SarcasmGenerator

    device, precision = chosen_machine(arguments)
    generator = SarcasmGenerator.from_pretrained(
        arguments.model,
        reward=arguments.reward,
        reward_options=arguments.reward_options,
        extractors=chosen_extractors(arguments),
        device=device,
        precision=precision,
        show_toxic=show_toxic,
    )
    _refuse_unused_decoding(decoding_options(arguments), generator.processor.decoding.method)
    return generator


def _refuse_unused_decoding(given: dict[str, Any], saved_method: str) -> None:
    method = given.get("decoding", saved_method)
    for name, neutral in _FIXED_BY_DECODING.get(method, {}).items():
        if given.get(name, neutral) != neutral:
            raise UserError(f"--{name} has no effect on {method} decoding. Leave it out, or pass --decoding sample.")


def quiet_libraries() -> None:
    """Hide the bars that Transformers draws for each load and save, and keep those of downloads."""
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    shows_downloads = not are_progress_bars_disabled()
    disable_progress_bar()
    if shows_downloads:
        enable_progress_bars()
