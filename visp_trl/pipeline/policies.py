"""The policy that each stage starts from, what it inherits from a saved model, and whether it suits the run."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from peft import PeftConfig
from transformers import set_seed

from visp_trl.errors import UserError
from visp_trl.models.hub_ids import HubId
from visp_trl.models.kernels import check_operators
from visp_trl.models.pretrained import TINY, adapted_model, load_config, locate, pinned
from visp_trl.pipeline.run_folder import is_finished, run_of
from visp_trl.pipeline.run_record import recorded_settings, settings_so_far, unheeded_so_far
from visp_trl.policies import loading
from visp_trl.policies.interface import Policy
from visp_trl.policies.lora import base_policy, lora_targets, top_layers
from visp_trl.policies.processor import Decoding, PolicyProcessor
from visp_trl.scoring.toxicity_filter import FILTER_FILE, classifier_place
from visp_trl.settings.schema import TOXICITY_MODEL, LoRASettings, Settings, Source

logger = logging.getLogger(__name__)


def starting_policy(settings: Settings) -> tuple[Policy, PolicyProcessor]:
    """Load the policy that the run starts from, a base model or `--sft_model`, and its processor."""
    set_seed(settings.seed)
    if settings.load_in_4bit and not settings.use_peft:
        raise UserError("--load_in_4bit needs --use_peft: quantised weights cannot train.")
    precision = _held_in(settings)
    if not (saved := settings.sft_model):
        policy, processor = loading.new_policy(settings, precision, settings.load_in_4bit)
    else:
        processor = loading.load_processor(saved)
        if settings.use_peft:
            policy = loading.load_for_lora(saved, precision, settings.load_in_4bit, _needs_value_head(settings))
        else:
            policy = loading.load_policy(saved, trainable=True)
        loading.change_limits(policy, processor, settings.model_dump(include=settings.given.keys() & loading.LIMITS))
        processor.system_prompt = settings.system_prompt or processor.system_prompt
    processor.limits_own_prompts |= settings.given.get("max_prompt_length", 0) > Source.STORED
    if settings.load_in_4bit and "quantization" not in policy.origin:
        raise UserError("--load_in_4bit is for a --policy_model, and not for an adapter that was trained without it.")
    processor.decoding = Decoding.of(settings)
    processor.decoding.check_controls(processor.controls)
    return policy, processor


def policy_after_sft(settings: Settings) -> Policy:
    """Load the policy that SFT saved, or else the starting one, ready for the RL stage."""
    if not is_finished(sft := settings.folder / "sft"):
        return starting_policy(settings)[0]
    if settings.use_peft:
        return loading.load_adapted(sft, _held_in(settings), _needs_value_head(settings))
    return loading.load_policy(sft)


def policy_before_rl(settings: Settings) -> Policy | None:
    """Load the policy from before the RL stage, unless its folder has been removed."""
    if settings.sft.skipped or settings.sft_model:
        return starting_policy(settings)[0]
    sft = settings.folder / "sft"
    return loading.load_policy(sft, settings.mixed_precision) if is_finished(sft) else None


def peft_config(settings: LoRASettings) -> PeftConfig | None:
    """Build PEFT's config from the LoRA settings, or None if the run trains no adapters."""
    if not settings.use_peft:
        return None
    from trl import ModelConfig, get_peft_config

    flags = settings.model_dump(include=set(LoRASettings.model_fields) - {"lora_export", "load_in_4bit"})
    layers = top_layers(flags.pop("lora_top_layers"))
    config = get_peft_config(ModelConfig(**flags | {"lora_target_modules": settings.lora_target_modules or None}))
    config.layers_to_transform = layers
    return config


def check_policy(settings: Settings, policy: Policy, processor: PolicyProcessor) -> None:
    """Refuse settings that this policy cannot be trained or exported with."""
    check_operators()
    policy.check_lengths(processor.max_prompt_length, processor.max_new_tokens)
    policy.check_precision(settings.mixed_precision)
    if getattr(policy.config, "quantization_config", None) and not settings.use_peft:
        raise UserError(f"`{settings.policy_model}` is quantised, and such weights cannot train. Add --use_peft.")
    if settings.use_peft and base_policy(policy) is policy:
        lora_targets(policy, settings.lora_target_modules, top_layers(settings.lora_top_layers))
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
        raise UserError("Both SFT and RL are skipped, so there is nothing to train.")


def _held_in(settings: Settings) -> str:
    """Choose the weights' precision: fp32 if they train, and the run's own under adapters."""
    return settings.mixed_precision if settings.use_peft and settings.mixed_precision != "auto" else "no"


def _needs_value_head(settings: Settings) -> bool:
    return settings.rl_algorithm.needs_value_head(settings.ppo.estimator)


def with_kept_filter(settings: Settings) -> Settings:
    """Keep the run's toxicity filter, or else that of the model it starts from, unless the user says otherwise."""
    so_far = settings_so_far(settings)
    has_declined = so_far.get("withhold_toxic") is False and "withhold_toxic" not in unheeded_so_far(settings)
    if settings.withhold_toxic is False or (settings.withhold_toxic is None and has_declined):
        return settings.model_copy(update={"withhold_toxic": False})
    is_given = settings.given.get("toxicity_model", 0) > Source.STORED
    names_a_classifier = is_given or settings.toxicity_model != TOXICITY_MODEL
    if settings.withhold_toxic and names_a_classifier:
        return settings
    start = settings.sft_model or settings.policy_model
    kept = _classifier_so_far(settings, so_far) or (_classifier_of(start) if start else None)
    if not kept:
        return settings
    if not settings.withhold_toxic:
        logger.info("The model keeps its toxicity filter. To drop it, pass --withhold_toxic false.")
    classifier = settings.toxicity_model if names_a_classifier else kept
    return settings.model_copy(update={"withhold_toxic": True, "toxicity_model": classifier})


def _classifier_so_far(settings: Settings, so_far: Mapping[str, Any]) -> str | None:
    """Name the resumed run's classifier, by its first name while that loads, so that its report stays valid."""
    if not so_far:
        return None
    model, first = settings.folder / "model", so_far.get("withhold_toxic") and so_far["toxicity_model"]
    if first:
        with suppress(UserError):
            load_config(first)
            return first
    return (classifier_place(model) if model.exists() else None) or first or None


def _classifier_of(model: str) -> str | None:
    """Find the classifier of a saved model, of the run that it is a stage of, or of an adapter's base."""
    if model.startswith(TINY):
        return None
    if not Path(model).is_dir() and (hub_id := HubId.parse(model)) and hub_id.subfolder in ("sft", "ppo"):
        with suppress(UserError):  # a run that stopped has uploaded its stages alone
            return _classifier_of(str(hub_id._replace(subfolder="")))
    folder = Path(locate(pinned(model)))
    if place := classifier_place(folder):
        return place
    if (folder / FILTER_FILE).exists():  # its trainer chose to have none
        return None
    if run := run_of(str(folder)):
        recorded = recorded_settings(run)
        if (run / "model").exists():
            return classifier_place(run / "model")
        return recorded["toxicity_model"] if recorded.get("withhold_toxic") else None
    return _classifier_of(base) if (base := adapted_model(str(folder))) else None
