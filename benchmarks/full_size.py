"""SmolVLM's and SmolLM's shapes with random weights, for machines that cannot download them."""

from typing import NamedTuple

import torch
import transformers

from visp_trl.data.demo import demo_texts
from visp_trl.models.tiny_vlm import smolvlm_parts
from visp_trl.runtime import default_device
from visp_trl.storage import atomic, cache_dir

_VOCABULARY = 49280
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


class Shape(NamedTuple):
    """The sizes of a published SmolVLM."""

    decoder: tuple[int, int, int, int]  # in the order of `_SIZES`
    key_heads: int
    vision_encoder: tuple[int, int, int, int]
    image_size: int
    patch_size: int
    scale_factor: int  # how many patches wide an image token is


SHAPES = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": Shape((576, 1536, 30, 9), 3, (768, 3072, 12, 12), 512, 16, 4),
    "HuggingFaceTB/SmolVLM-500M-Instruct": Shape((960, 2560, 32, 15), 5, (768, 3072, 12, 12), 512, 16, 4),
    "HuggingFaceTB/SmolVLM-Instruct": Shape((2048, 8192, 24, 32), 32, (1152, 4304, 27, 16), 384, 14, 3),
}


def random_smolvlm(name: str) -> str:
    """Build, once, a folder that stands in for the SmolVLM with the Hub id `name`."""
    folder = cache_dir("benchmark") / name.replace("/", "--")
    if folder.exists():
        return str(folder)
    decoder, key_heads, vision_encoder, side, patch, scale = SHAPES[name]
    tiny, processor = smolvlm_parts(list(demo_texts()))
    processor.tokenizer.add_tokens([f"w{n}" for n in range(len(processor.tokenizer), _VOCABULARY)])
    processor.image_seq_len = (side // patch // scale) ** 2
    processor.image_processor = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 4 * side}, max_image_size={"longest_edge": side}
    )
    text = {"model_type": "llama", "vocab_size": _VOCABULARY, "num_key_value_heads": key_heads, "pad_token_id": 0}
    config = transformers.Idefics3Config(
        text_config=dict(zip(_SIZES, decoder, strict=True)) | text,
        vision_config=dict(zip(_SIZES, vision_encoder, strict=True)) | {"image_size": side, "patch_size": patch},
        image_token_id=tiny.image_token_id,
        scale_factor=scale,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    with torch.device(default_device()):  # a CPU takes minutes to draw two billion weights
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    with atomic(folder) as scratch:
        model.save_pretrained(scratch)
        processor.save_pretrained(scratch)
    return str(folder)


def random_smollm(name: str) -> str:
    """Build, once, a folder that stands in for SmolLM2-135M, which is the smallest SmolVLM's decoder."""
    folder = cache_dir("benchmark") / name.replace("/", "--")
    if not folder.exists():
        source = random_smolvlm("HuggingFaceTB/SmolVLM-256M-Instruct")
        config = transformers.AutoConfig.from_pretrained(source).text_config
        with atomic(folder) as scratch:
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(scratch)
            transformers.AutoTokenizer.from_pretrained(source).save_pretrained(scratch)
    return str(folder)
