"""The models that a run starts from: its policy, its detector and its rewards."""

from pathlib import Path
from typing import Any

from transformers import set_seed

from visp_trl.models.dip import DIPModel
from visp_trl.models.dip_processor import DIPProcessor
from visp_trl.models.policy import VispConfig, VispModel
from visp_trl.models.pretrained import inside_run, local_folder
from visp_trl.models.processor import Decoding, VispProcessor
from visp_trl.pipeline import processes
from visp_trl.scoring.dip import DIPReward
from visp_trl.scoring.loading import load_rewards
from visp_trl.scoring.mix import RewardMix
from visp_trl.settings.schema import DIPSettings, LoRASettings, Settings


def starting_policy(settings: Settings, checkpoint: Path | None = None) -> tuple[VispModel, VispProcessor]:
    """With a `checkpoint`, the policy that its weights fit: a run may have controls and no vectors for them."""
    set_seed(settings.seed)
    if settings.sft_model:
        folder = local_folder(settings.sft_model)
        processor, policy = VispProcessor.from_pretrained(folder), VispModel.from_pretrained(folder)
        if not Path(settings.sft_model).is_dir():
            policy.origin = {"policy": settings.sft_model}
    else:
        vectors = VispConfig.from_pretrained(checkpoint).control_vectors if checkpoint else bool(settings.controls)
        policy = VispModel.from_parts(
            settings.text_model,
            settings.image_encoder,
            fusion=settings.fusion,
            freeze_image_encoder=settings.freeze_image_encoder,
            vilt_tokenizer=settings.vilt_tokenizer,
            control_vectors=vectors,
        )
        processor = VispProcessor.for_model(
            policy,
            extractors=dict.fromkeys(settings.prompt_parts, ""),
            max_prompt_length=settings.max_prompt_length,
            max_new_tokens=settings.max_new_tokens,
            controls=sorted(set(settings.controls)),
        )
    processor.decoding = Decoding.of(settings)
    processor.decoding.check_controls(processor.controls)
    return policy, processor


def starting_detector(settings: DIPSettings) -> tuple[DIPModel, DIPProcessor]:
    if settings.model:
        folder = local_folder(inside_run(settings.model, "reward"))
        return DIPModel.from_pretrained(folder), DIPProcessor.from_pretrained(folder)
    towers = settings.text_model, settings.image_model
    model = DIPModel.from_parts(*towers, freeze_image_tower=settings.freeze_image_tower)
    return model, DIPProcessor.from_parts(*towers)


def run_rewards(settings: Settings, specs: list[str]) -> RewardMix:
    folder = Path(str(settings.output_dir), "reward")
    mix = load_rewards(specs, dip=folder, device=processes.state().device, precision=settings.mixed_precision)
    for reward in mix.rewards:
        if isinstance(reward.function, DIPReward):
            reward.function.cache_images()
    return mix


def peft_config(settings: Settings) -> Any:
    if not settings.use_peft:
        return None
    from trl import ModelConfig, get_peft_config

    flags = settings.model_dump(include=set(LoRASettings.model_fields) - {"lora_export"})
    return get_peft_config(ModelConfig(**flags | {"lora_target_modules": settings.lora_target_modules or None}))
