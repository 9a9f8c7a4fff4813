"""What lets an exported vision-language policy generate where this package is not installed."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from visp_trl.data.prompt_templates import template_fields
from visp_trl.models.hub_ids import HubId
from visp_trl.models.pretrained import load_config, public_name
from visp_trl.policies.interface import PolicySummary
from visp_trl.policies.lora import adapter_base, is_adapter
from visp_trl.policies.vlm.model import describe
from visp_trl.policies.vlm.processor import VLMProcessor
from visp_trl.policies.vlm.weights import four_bits


def write_generation_config(processor: VLMProcessor, folder: Path) -> None:
    """Save the run's decoding settings, in place of those that the base model came with."""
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
    """Describe a saved policy for its card, with code that runs it in stock Transformers."""
    config, processor = load_config(str(folder)), VLMProcessor.from_pretrained(folder)
    fields = [*template_fields(processor.prompt_template or "{target}"), *processor.extractors]
    prompt = processor.prompt({name: "the weather" if name == "target" else f"[{name}]" for name in fields})
    if is_adapter(folder):
        origin = adapter_base(folder)
        config.sources = {"policy_model": public_name(origin["policy_model"])}
        lines = _loading_an_adapter(origin, config)
    else:
        lines = [
            "from transformers import GenerationConfig, pipeline",
            "",
            "writer = pipeline('image-text-to-text', model='path/to/model')",
        ]
    lines += [
        f"prompt = {prompt!r}",
        "content = [{'type': 'image', 'url': 'photo.jpg'}, {'type': 'text', 'text': prompt}]",
        "settings = {'generation_config': GenerationConfig.from_pretrained('path/to/model')}",
        "chat = [{'role': 'user', 'content': content}]",
        "answer = writer(text=chat, generate_kwargs=settings, return_full_text=False)",
        "print(answer[0]['generated_text'].strip())",
    ]
    return PolicySummary(describe(config), config.sources, "\n".join(lines))


def _loading_an_adapter(origin: dict[str, Any], config: Any) -> list[str]:
    """Code that loads an adapter through PEFT, since Transformers' own `load_adapter` drops DoRA's magnitudes."""
    name = origin["policy_model"]
    imports = [
        "from peft import PeftModel",
        "from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig, pipeline",
    ]
    if Path(name).is_absolute():  # a card holds no path
        imports, arguments = (
            ["import json", *imports],
            ["json.load(open('path/to/model/adapter_base.json', 'rb'))['base']['policy_model']"],
        )
    elif hub_id := HubId.parse(name):
        places = {"revision": hub_id.revision, "subfolder": hub_id.subfolder}
        arguments = [repr(hub_id.repo), *(f"{key}={value!r}" for key, value in places.items() if value)]
    else:
        arguments = [repr(name)]
    if "quantization" in origin:
        imports[-1] += ", BitsAndBytesConfig"
        arguments.append(f"quantization_config=BitsAndBytesConfig(**{four_bits(config)})")
    return [
        *imports,
        "",
        f"base = AutoModelForImageTextToText.from_pretrained({', '.join(arguments)})",
        "model = PeftModel.from_pretrained(base, 'path/to/model')",
        "processor = AutoProcessor.from_pretrained('path/to/model')",
        "writer = pipeline('image-text-to-text', model=model, processor=processor)",
    ]
