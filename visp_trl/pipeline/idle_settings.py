"""Refuse a policy's setting that the user gave and that could have no effect."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from visp_trl.errors import UserError
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.settings.schema import Settings, Source

# Each with its name in PEFT's config.
_LORA = {"lora_r": "r", **{name: name for name in ("lora_alpha", "use_rslora", "use_dora")}}


def refuse_idle_settings(settings: Settings, policy: Any, processor: PolicyProcessor) -> None:
    """A file's value gives way to a flag, and a run that has begun goes on with the command that began it."""
    if Path(str(settings.output_dir), "run.json").exists() and not settings.overwrite_output_dir:
        return
    for name, cause, why in _idle(settings, policy, processor):
        if settings.given.get(name, 0) >= max(Source.FILE, settings.given.get(cause, 0)):
            raise UserError(f"--{name} would have no effect: {why}")


def _idle(settings: Settings, policy: Any, processor: PolicyProcessor) -> Iterator[tuple[str, str, str]]:
    """Each such setting, the one that makes it so, and the reason with the fix."""
    changed = settings.model_dump(exclude_defaults=True).keys()
    if not settings.use_peft:
        for name in sorted(changed & {*_LORA, "lora_dropout", "lora_target_modules"}):
            yield name, "use_peft", "no adapter is trained. Add --use_peft, or drop it."
    if settings.sft_model:
        for name, kept in _kept(settings, policy, processor).items():
            if _plain(getattr(settings, name)) != _plain(kept):
                yield name, "sft_model", f"--sft_model keeps its own ({kept}). Drop it, or set it when that is trained."
    elif settings.fusion == "none" and "freeze_image_encoder" in changed:
        yield "freeze_image_encoder", "fusion", "--fusion none has no image encoder. Drop one of them."


def _kept(settings: Settings, policy: Any, processor: PolicyProcessor) -> dict[str, Any]:
    """What a saved policy brings in place of the settings."""
    kept = {name: getattr(processor, name) for name in ("max_prompt_length", "max_new_tokens", "controls")}
    kept |= {name: getattr(policy.config, name, None) for name in ("freeze_image_encoder", "fusion")}
    kept |= {"prompt_parts": list(processor.extractors), "max_image_tokens": processor.max_image_tokens}
    if lora := getattr(policy, "peft_config", {}).get("default"):
        kept |= {name: getattr(lora, field) for name, field in _LORA.items()}
    return {name: value for name, value in kept.items() if value is not None}


def _plain(value: Any) -> Any:
    return set(value) if isinstance(value, list) else value
