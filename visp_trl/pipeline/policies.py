"""The policy that each stage starts from, and the checks that it suits the run."""

from pathlib import Path
from typing import Any

from transformers import set_seed

from visp_trl.errors import UserError
from visp_trl.models.kernels import check_operators
from visp_trl.models.pretrained import adapted_model
from visp_trl.policies.loading import (
    LIMITS,
    change_limits,
    load_adapted,
    load_for_lora,
    load_policy,
    load_processor,
    new_policy,
)
from visp_trl.policies.lora import base_policy, lora_targets
from visp_trl.policies.processor import Decoding, PolicyProcessor
from visp_trl.settings.schema import LoRASettings, PolicySettings, Settings


def starting_policy(settings: Settings) -> tuple[Any, PolicyProcessor]:
    set_seed(settings.seed)
    if settings.load_in_4bit and not settings.use_peft:
        raise UserError("--load_in_4bit needs --use_peft: quantised weights cannot train.")
    precision = _held_in(settings)
    if not settings.sft_model:
        policy, processor = new_policy(settings, precision, settings.load_in_4bit)
    elif settings.use_peft:
        processor = load_processor(settings.sft_model)
        policy = load_for_lora(settings.sft_model, precision, settings.load_in_4bit, _needs_value_head(settings))
    else:
        processor, policy = load_processor(settings.sft_model), load_policy(settings.sft_model, trainable=True)
    if settings.load_in_4bit and "quantization" not in policy.origin:
        raise UserError("--load_in_4bit is for a --policy_model, and not for an adapter that was trained without it.")
    if settings.sft_model:
        change_limits(policy, processor, {name: getattr(settings, name) for name in LIMITS if name in settings.given})
    processor.decoding = Decoding.of(settings)
    processor.decoding.check_controls(processor.controls)
    return policy, processor


def kept_limits(settings: Settings, saved: PolicyProcessor) -> dict[str, int]:
    """Those of `--sft_model` that the user has not changed. They take the place of a preset's."""
    return {name: getattr(saved, name) for name in LIMITS if name not in settings.given}


def policy_after_sft(settings: Settings, sft: Path) -> Any:
    if settings.use_peft:
        return load_adapted(sft, _held_in(settings), _needs_value_head(settings))
    return load_policy(sft)


def peft_config(settings: LoRASettings) -> Any:
    if not settings.use_peft:
        return None
    from trl import ModelConfig, get_peft_config

    flags = settings.model_dump(include=set(LoRASettings.model_fields) - {"lora_export", "load_in_4bit"})
    return get_peft_config(ModelConfig(**flags | {"lora_target_modules": settings.lora_target_modules or None}))


def check_policy(settings: Settings, policy: Any, processor: PolicyProcessor) -> None:
    check_operators()
    policy.check_lengths(processor.max_prompt_length, processor.max_new_tokens)
    policy.check_precision(settings.mixed_precision)
    if getattr(policy.config, "quantization_config", None) and not settings.use_peft:
        raise UserError(f"`{settings.policy_model}` is quantised, and such weights cannot train. Add --use_peft.")
    if settings.use_peft and base_policy(policy) is policy:
        lora_targets(policy, settings.lora_target_modules)
    if settings.lora_export == "adapter" and not settings.use_peft:
        raise UserError("--lora_export adapter needs --use_peft.")
    if settings.lora_export == "adapter" and (base := policy.origin.get("policy_model")) and adapted_model(base):
        raise UserError(
            f"{base} is an adapter itself, and PEFT could not load another on it. Use --lora_export merged. "
            "A run's own adapter goes on training as --sft_model."
        )
    local = [name for name in policy.origin.values() if Path(name).is_absolute()]
    if settings.lora_export == "adapter" and settings.push_to_hub and local:
        raise UserError(f"Nobody could load an adapter of the local model {local[0]}. Push with --lora_export merged.")
    if settings.ppo.skipped and (settings.sft.skipped or settings.sft_model):
        raise UserError("Both SFT and PPO are skipped, so there is nothing to train.")


def base_models(settings: PolicySettings) -> list[str]:
    """The models that the run's adapter would adapt."""
    name = settings.sft_model or settings.policy_model
    return [name] if name else [settings.text_model, settings.image_encoder]


def _held_in(settings: Settings) -> str:
    """Weights that train are fp32. Those under adapters need no more than the run's precision."""
    return settings.mixed_precision if settings.use_peft and settings.mixed_precision != "auto" else "no"


def _needs_value_head(settings: Settings) -> bool:
    return settings.rl_algorithm.needs_value_head(settings.ppo.estimator)
