"""Tiny random models of every architecture that shares prompts, and batches whose rows start alike."""

import numpy as np
import torch
import transformers
from PIL import Image

from visp_trl.models import tiny_vlm

VOCABULARY = 64
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": VOCABULARY, "head_dim": 8}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_WINDOW = {"sliding_window": 5}
_MIXED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 100.0}
_SETTINGS = {
    **dict.fromkeys(("mistral", "starcoder2"), _WINDOW),
    **dict.fromkeys(("gemma2", "gemma3_text", "olmo3", "cohere2", "ministral", "exaone4"), _MIXED),
    **dict.fromkeys(("qwen2", "qwen3", "smollm3"), _MIXED | {"use_sliding_window": True}),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "olmoe"), _EXPERTS | {"num_experts": 4}),
    "mixtral": _WINDOW | _EXPERTS | {"num_local_experts": 4},
    "granitemoe": _EXPERTS | {"num_local_experts": 4},
    "gpt_oss": _MIXED | _EXPERTS | {"num_local_experts": 4},
    "granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.5, "residual_multiplier": 0.7},
    # Past position 16, all of a call's positions get other frequencies.
    "phi3": _WINDOW | {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 16},
}
_WORDS = ["a cat sits on the mat", "describe this picture", "what is it"] * 2


def language_model(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _SETTINGS.get(kind, {}) | settings)
    return _lively(transformers.AutoModelForCausalLM.from_config(config))


def _llava_parts(kind):
    _, smol = tiny_vlm.smolvlm_parts(_WORDS)
    size = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    grid = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]} if kind == "llava_next" else {}
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=_SIZES | {"model_type": "llama", "vocab_size": len(smol.tokenizer)},
        vision_config=vision | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16},
        image_token_index=smol.tokenizer.convert_tokens_to_ids("<image>"),
        **grid,
    )
    images = (transformers.LlavaNextImageProcessor if grid else transformers.CLIPImageProcessor)(**size, **grid)
    options = {"patch_size": 16, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.PROCESSOR_MAPPING[type(config)]
    return config, processor(images, smol.tokenizer, chat_template=smol.chat_template, **options)


def _qwen_moe_parts():
    dense, processor = tiny_vlm.qwen_parts(_WORDS, "qwen3_vl")
    settings = {name: value for name, value in dense.to_dict().items() if name != "model_type"}
    for part in ("text_config", "vision_config"):
        del settings[part]["model_type"]
    settings["text_config"] |= _EXPERTS | {"num_experts": 4}
    return transformers.AutoConfig.for_model("qwen3_vl_moe", **settings), processor


def vision_language_model(kind):
    """The model and its processor."""
    torch.manual_seed(0)
    if kind == "qwen3_vl_moe":
        config, processor = _qwen_moe_parts()
    elif kind.startswith("qwen"):
        config, processor = tiny_vlm.qwen_parts(_WORDS, kind)
    elif kind.startswith("llava"):
        config, processor = _llava_parts(kind)
    else:
        config, processor = tiny_vlm.gemma_parts(_WORDS) if kind == "gemma3" else tiny_vlm.smolvlm_parts(_WORDS, kind)
    return _lively(transformers.AutoModelForImageTextToText.from_config(config)), processor


def _lively(model):
    """Weights so large that every input matters."""
    for weight in model.parameters():
        if weight.ndim >= 2:
            weight.data.normal_(std=0.2)
    return model.eval()


def image(seed, size=(64, 48)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (*size[::-1], 3), dtype="uint8"))


def text_batch():
    """Two prompts with a common system prompt, padded on the left, and completions padded on the right."""
    system, first, second = [1, 9, 8, 7], [11, 12, 13, 14, 15, 16, 17], [21, 22, 23]
    rows = [
        (first, [31, 32, 33, 34]),
        (second, [31, 41]),
        (first, [31, 32, 35, 36, 37, 38, 39]),
        (first, [31, 32]),
        (second, [31, 41]),
        (second, [42, 43, 44, 45, 46, 47, 48, 49, 50]),
    ]
    ids = torch.tensor([[0] * (7 - len(a)) + system + a + b + [0] * (10 - len(b)) for a, b in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def chat(text, *images):
    return [{"role": "user", "content": [*({"type": "image", "image": each} for each in images), _text(text)]}]


def _text(text):
    return {"type": "text", "text": text}


def image_batch(processor, **options):
    """Equal words on different images, one image under different words, and a row with two images."""
    wide, other, tall = image(0), image(1), image(2, (40, 120))
    chats = [chat("what is it", wide), chat("what is it", other), chat("what is it a cat", wide)]
    chats += [chat("describe this", tall, wide), chat("describe this picture", tall, wide), chat("what is it", wide)]
    return processor.apply_chat_template(
        chats, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs={"padding": True, **options}
    )


def count_rows(module):
    """A list that gets the number of rows, or of tokens, in each of the module's outputs."""
    counts = []
    module.register_forward_hook(lambda _, __, output: counts.append(output.shape[:-1].numel()))
    return counts


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_tensors(found, expected, tolerance=1e-3):
    """Each within that share of its own largest value. What is rounding alone is judged by the others' size."""
    assert expected and found.keys() == expected.keys()
    floor = 1e-2 * max(tensor.abs().max() for tensor in expected.values())
    for name, tensor in expected.items():
        assert (found[name] - tensor).abs().max() <= tolerance * max(tensor.abs().max(), floor), name
