"""The policy that a run starts from."""

from pathlib import Path
from typing import Any

from transformers import set_seed

from visp_trl.models.policy import VispModel
from visp_trl.models.pretrained import local_folder
from visp_trl.models.processor import Decoding, VispProcessor
from visp_trl.settings.schema import LoRASettings, Settings


def starting_policy(settings: Settings) -> tuple[VispModel, VispProcessor]:
    set_seed(settings.seed)
    if settings.sft_model:
        folder = local_folder(settings.sft_model)
        processor, policy = VispProcessor.from_pretrained(folder), VispModel.from_pretrained(folder)
        if not Path(settings.sft_model).is_dir():
            policy.origin = {"policy": settings.sft_model}
    else:
        policy = VispModel.from_parts(
            settings.text_model,
            settings.image_encoder,
            fusion=settings.fusion,
            freeze_image_encoder=settings.freeze_image_encoder,
            vilt_tokenizer=settings.vilt_tokenizer,
        )
        processor = VispProcessor.for_model(
            policy,
            extractors=dict.fromkeys(settings.prompt_parts, ""),
            max_prompt_length=settings.max_prompt_length,
            max_new_tokens=settings.max_new_tokens,
        )
    processor.decoding = Decoding(settings.decoding, settings.k, settings.temperature, settings.top_k)
    return policy, processor


def peft_config(settings: Settings) -> Any:
    if not settings.use_peft:
        return None
    from trl import ModelConfig, get_peft_config

    flags = settings.model_dump(include=set(LoRASettings.model_fields) - {"lora_export"})
    return get_peft_config(ModelConfig(**flags | {"lora_target_modules": settings.lora_target_modules or None}))
