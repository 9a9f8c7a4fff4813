"""Build a new policy, or open a saved or a stock one, of any family."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from visp_trl.data.prompt_templates import checked_template, template_fields
from visp_trl.data.task import bundled_source
from visp_trl.errors import UserError
from visp_trl.models.pretrained import TRAINING_ARGUMENTS, load_config, loading, local_folder, pinned, saved_config
from visp_trl.policies.interface import Policy, PolicySummary
from visp_trl.policies.lora import adapter_base, attach_adapter, is_adapter, save_policy
from visp_trl.policies.processor import DEFAULT_IMAGE_TOKENS, PROCESSOR_FILE, Decoding, PolicyProcessor, read_settings
from visp_trl.policies.visp.model import VispConfig, VispModel
from visp_trl.policies.visp.processor import VispProcessor
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.policies.vlm.processor import VLMProcessor
from visp_trl.policies.vlm.stock_use import summarise, write_generation_config
from visp_trl.policies.vlm.weights import TEXT_ONLY
from visp_trl.settings.loading import validated
from visp_trl.settings.schema import DEFAULT_EXTRACTORS, PARTS, PolicySettings

LIMITS = ("max_prompt_length", "max_new_tokens", "max_image_tokens")
_LEFT_BY_TRAINING = ("adapter_config.json", TRAINING_ARGUMENTS)
_ONE_SIZE = "--max_image_tokens is for a --policy_model: ViSP's encoder reads images at one size. Drop it."


def new_policy(
    settings: PolicySettings, precision: str, load_in_4bit: bool, keep_resolution: bool = False
) -> tuple[Policy, PolicyProcessor]:
    """Build a policy and its processor from pretrained models. A VLM is held in `precision`, and ViSP in fp32.

    With `keep_resolution`, a VLM reads images as its stock processor does, whatever `max_image_tokens` is.
    """
    template = settings.prompt_template
    parts = settings.prompt_parts if template is None else [part for part in template_fields(template) if part in PARTS]
    fields = settings.model_dump(include={*LIMITS, "prompt_template", "system_prompt"})
    fields |= {"extractors": dict.fromkeys(parts, ""), "controls": sorted(set(settings.controls))}
    fields["task_name"] = settings.task
    if (source := bundled_source(settings)) and source.examples:
        fields["examples_from"] = settings.written_set
    fields["needs_target"] = template is None or "target" in template_fields(template)
    if name := settings.policy_model:
        policy = VLMPolicy.from_base(
            name, freeze_image_encoder=settings.freeze_image_encoder, precision=precision, load_in_4bit=load_in_4bit
        )
        return policy, VLMProcessor.for_model(policy, keep_resolution=keep_resolution, **fields)
    if settings.max_image_tokens != DEFAULT_IMAGE_TOKENS:
        raise UserError(_ONE_SIZE)
    model = VispModel.from_parts(
        settings.text_model,
        settings.image_encoder,
        fusion=settings.fusion,
        freeze_image_encoder=settings.freeze_image_encoder,
        vilt_tokenizer=settings.vilt_tokenizer,
        control_vectors=bool(settings.controls),
    )
    return model, VispProcessor.for_model(model, **fields)


def is_text_only(name: str) -> bool:
    """Whether a `--policy_model` has no vision encoder."""
    return load_config(name).model_type in TEXT_ONLY


def is_stock(name: str | Path) -> bool:
    """Whether a model or an adapter comes from elsewhere, and so has none of our settings saved with it."""
    folder = local_folder(name)
    is_model = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
    return is_model and not ((folder / PROCESSOR_FILE).exists() or "sources" in saved_config(folder))


def open_policy(
    name: str | Path, precision: str, device: torch.device, prompting: Mapping[str, Any]
) -> tuple[Policy, PolicyProcessor]:
    """Load a saved or a stock model to generate with.

    Args:
        name: A folder or a Hub id.
        precision: That of a chat model's weights.
        device: Where it runs.
        prompting: Values for `task`, `prompt_template`, `system_prompt` and `LIMITS`. They replace a saved model's,
            which keeps its task and template.
    """
    if unknown := prompting.keys() - {*LIMITS, "task", "prompt_template", "system_prompt"}:
        raise UserError(f"A model has no setting `{min(unknown)}`.")
    given = {key: value for key, value in prompting.items() if value is not None}
    if "prompt_template" in given:
        given["prompt_template"] = checked_template(given["prompt_template"])
    settings = validated(PolicySettings, {"policy_model": str(name), "prompt_parts": [], **given})
    if is_stock(name):
        # A model that was fine-tuned elsewhere has learnt at its processor's resolution, and not at our default.
        is_tuned = any((local_folder(name) / file).exists() for file in _LEFT_BY_TRAINING)
        frozen = settings.model_copy(update={"freeze_image_encoder": True})
        policy, processor = new_policy(frozen, precision, False, is_tuned and "max_image_tokens" not in given)
        processor.extractors = {part: DEFAULT_EXTRACTORS[part] for part in processor.extractors}
        processor.decoding, processor.needs_target = Decoding("greedy"), False
    else:
        processor = load_processor(name)
        for key, saved in {"prompt_template": processor.prompt_template, "task": processor.task.name}.items():
            if given.get(key, saved) != saved:
                raise UserError(f"{name} keeps the prompt that it was trained with. Drop --{key}, or give a --prompt.")
        policy = load_policy(name, precision, device=device)
        change_limits(policy, processor, settings.model_dump(include=given.keys() & LIMITS))
        processor.system_prompt = given.get("system_prompt", processor.system_prompt)
    processor.limits_own_prompts |= "max_prompt_length" in given
    if given.keys() & LIMITS:
        policy.check_lengths(processor.max_prompt_length, processor.max_new_tokens)
    return policy.to(device), processor


def load_policy(
    name: str | Path, precision: str = "no", trainable: bool = False, device: torch.device | None = None
) -> Policy:
    """Load a saved policy from a folder or a Hub id, with any adapter applied. `trainable` undoes quantisation."""
    policy = (
        VispModel.from_pretrained(name)
        if _is_visp(name)
        else VLMPolicy.from_pretrained(name, precision, trainable, device)
    )
    return policy if device is None else policy.to(device)


def load_processor(name: str | Path) -> PolicyProcessor:
    """Load a saved policy's processor, of whichever family."""
    if _config_of(name).get("scores_comments"):
        raise UserError(f"{name} is a reward, and generates no text. Give it as --reward, beside a run's `model`.")
    return VispProcessor.from_pretrained(name) if _is_visp(name) else VLMProcessor.from_pretrained(name)


def change_limits(policy: Any, processor: PolicyProcessor, limits: Mapping[str, int]) -> None:
    """Give a saved policy other values for some of `LIMITS`."""
    if (tokens := limits.get("max_image_tokens", processor.max_image_tokens)) != processor.max_image_tokens:
        if not isinstance(processor, VLMProcessor):
            raise UserError(_ONE_SIZE)
        processor.set_resolution(policy, tokens)
    for name, limit in limits.items():
        setattr(processor, name, limit)


def load_adapted(folder: Path, precision: str = "no", value_head: bool | None = None) -> Any:
    """Load a saved adapter on its base, ready to train on."""
    base = VispModel.under_adapter(folder) if _is_visp(folder) else VLMPolicy.under_adapter(folder, precision)
    return attach_adapter(base, folder, value_head)


def load_for_lora(name: str | Path, precision: str, load_in_4bit: bool, value_head: bool) -> Any:
    """Load a saved policy for LoRA to train. A VLM's adapter is trained on unmerged, as merging would round it."""
    if _is_visp(name):
        return load_policy(name)
    if is_adapter(folder := local_folder(name)):
        return load_adapted(folder, precision, value_head)
    return VLMPolicy.from_base(pinned(str(name)), precision=precision, load_in_4bit=load_in_4bit)


def export_policy(stage: Path, folder: Path, processor: PolicyProcessor, as_adapter: bool) -> None:
    """Save a stage's result as users get it: with no value head, and with the run's decoding settings."""
    if as_adapter:
        model = load_adapted(stage, "no" if _is_visp(stage) else "bf16", value_head=False)
    else:
        model = load_policy(stage, trainable=True, device=torch.device("cpu"))
        model.set_value_head(False)
    save_policy(model, folder)
    processor.save_pretrained(folder)
    if isinstance(processor, VLMProcessor):
        write_generation_config(processor, folder)


def policy_summary(folder: Path) -> PolicySummary:
    if not _is_visp(folder):
        return summarise(folder)
    with loading(folder):
        config = VispConfig.from_pretrained(folder)
    return PolicySummary(config.describe(), config.sources or {})


def base_models(folder: Path) -> list[str]:
    """The models that a saved adapter loads."""
    return [name for key, name in adapter_base(folder).items() if key != "quantization"] if is_adapter(folder) else []


def _is_visp(name: str | Path) -> bool:
    if _config_of(name).get("model_type") == "visp":
        return True
    return read_settings(local_folder(name), name)[1].get("family") != VLMProcessor.family


def _config_of(name: str | Path) -> dict[str, Any]:
    return saved_config(local_folder(name))
