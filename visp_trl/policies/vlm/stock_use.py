"""What lets an exported chat model generate where this package is not installed."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from visp_trl.data.messages import messages_of, text_of
from visp_trl.data.prompt_templates import template_fields
from visp_trl.models.hub_ids import HubId
from visp_trl.models.pretrained import load_config, public_name
from visp_trl.policies.interface import PolicySummary
from visp_trl.policies.lora import adapter_base, is_adapter
from visp_trl.policies.vlm.model import describe
from visp_trl.policies.vlm.processor import VLMProcessor
from visp_trl.policies.vlm.weights import four_bits, sees_images, stock_class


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
    task = pipeline_task(config)
    if is_adapter(folder):
        origin = adapter_base(folder)
        config.sources = {"policy_model": public_name(origin["policy_model"])}
        lines = _loading_an_adapter(origin, config)
    else:
        imports = "from transformers import GenerationConfig, pipeline"
        lines = [imports, "", f"writer = pipeline({task!r}, model='path/to/model')"]
    turns = messages_of({}, prompt, processor.system_prompt)
    if processor.sees_images:
        turns[-1]["content"].insert(0, {"type": "image", "url": "photo.jpg"})
        call = "text=chat, generate_kwargs=settings"
    else:
        turns, call = [turn | {"content": text_of([turn])} for turn in turns], "chat, **settings"
    if processor.examples_from:
        lines.append("# Replace the listed examples with some that suit your caption, as visp-trl does for each image.")
    lines += [
        *["chat = [", *(f"    {turn!r}," for turn in turns), "]"],
        "settings = {'generation_config': GenerationConfig.from_pretrained('path/to/model')}",
        f"answer = writer({call}, return_full_text=False)",
        "print(answer[0]['generated_text'].strip())",
    ]
    return PolicySummary(describe(config), config.sources, "\n".join(lines), task)


def pipeline_task(config: Any) -> str:
    return "image-text-to-text" if sees_images(config) else "text-generation"


def _loading_an_adapter(origin: dict[str, Any], config: Any) -> list[str]:
    """Code that loads an adapter through PEFT, since Transformers' own `load_adapter` drops DoRA's magnitudes."""
    name, model_class = origin["policy_model"], stock_class(config).__name__
    reader, reader_class = ("processor", "AutoProcessor") if sees_images(config) else ("tokenizer", "AutoTokenizer")
    imports = [
        "from peft import PeftModel",
        f"from transformers import {model_class}, {reader_class}, GenerationConfig, pipeline",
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
    if grids := getattr(config, "image_grid_pinpoints", None):
        arguments.append(f"image_grid_pinpoints={grids}")
    if "quantization" in origin:
        imports[-1] += ", BitsAndBytesConfig"
        arguments.append(f"quantization_config=BitsAndBytesConfig(**{four_bits(config)})")
    return [
        *imports,
        "",
        f"base = {model_class}.from_pretrained({', '.join(arguments)})",
        "model = PeftModel.from_pretrained(base, 'path/to/model')",
        f"{reader} = {reader_class}.from_pretrained('path/to/model')",
        f"writer = pipeline({pipeline_task(config)!r}, model=model, {reader}={reader})",
    ]
