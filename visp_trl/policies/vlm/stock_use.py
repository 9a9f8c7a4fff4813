"""What lets an exported vision-language policy write where this package is not installed."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from visp_trl.data.templates import template_fields
from visp_trl.models.hub_ids import HubId
from visp_trl.models.pretrained import load_config
from visp_trl.policies.interface import PolicySummary
from visp_trl.policies.lora import adapter_base, is_adapter
from visp_trl.policies.vlm.model import describe
from visp_trl.policies.vlm.processor import VLMProcessor


def write_generation_config(processor: VLMProcessor, folder: Path) -> None:
    """The run's decoding settings, in place of those that the base model came with."""
    decoding, rules = processor.decoding, processor.sampling_rules()
    options: dict[str, dict[str, Any]] = {
        "sample": {"do_sample": True, "temperature": decoding.temperature, "top_k": decoding.top_k, "top_p": 1.0},
        "beam": {"do_sample": False, "num_beams": max(decoding.k, 4)},
        "greedy": {"do_sample": False},
    }
    GenerationConfig(
        **options[decoding.method],
        repetition_penalty=1.0,  # under an adapter, what is not set here comes from the base model
        min_new_tokens=1,
        max_new_tokens=rules.max_new_tokens,
        eos_token_id=list(rules.end_token_ids),
        pad_token_id=processor.tokenizer.pad_token_id,
        suppress_tokens=list(rules.banned_token_ids),
        use_cache=True,
    ).save_pretrained(folder)


def summarise(folder: Path) -> PolicySummary:
    config, processor = load_config(str(folder)), VLMProcessor.from_pretrained(folder)
    fields = [*template_fields(processor.prompt_template or "{target}"), *processor.extractors]
    prompt = processor.prompt({name: "the weather" if name == "target" else f"[{name}]" for name in fields})
    lines = [f"from transformers import {'AutoProcessor, ' * is_adapter(folder)}GenerationConfig, pipeline", ""]
    if is_adapter(folder):
        base = HubId.parse(adapter_base(folder)["policy_model"])
        name = base.repo if base else config.sources["policy_model"]
        pin = f", revision={base.revision!r}" if base else ""
        pin += f", model_kwargs={{'subfolder': {base.subfolder!r}}}" if base and base.subfolder else ""
        lines += [
            "processor = AutoProcessor.from_pretrained('path/to/model')",
            f"writer = pipeline('image-text-to-text', model={name!r}{pin}, processor=processor)",
            "writer.model.load_adapter('path/to/model')",
        ]
    else:
        lines += ["writer = pipeline('image-text-to-text', model='path/to/model')"]
    lines += [
        f"prompt = {prompt!r}",
        "content = [{'type': 'image', 'url': 'photo.jpg'}, {'type': 'text', 'text': prompt}]",
        "settings = {'generation_config': GenerationConfig.from_pretrained('path/to/model')}",
        "chat = [{'role': 'user', 'content': content}]",
        "answer = writer(text=chat, generate_kwargs=settings, return_full_text=False)",
        "print(answer[0]['generated_text'].strip())",
    ]
    return PolicySummary(describe(config), config.sources, "\n".join(lines))
