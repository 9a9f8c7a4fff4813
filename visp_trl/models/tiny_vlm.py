"""Tiny random chat models of the real classes, each with a processor and a chat template of its kind."""

from collections.abc import Callable, Sequence
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 512}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION |= {"image_size": 64, "patch_size": 16}
_VOCABULARY = 600
_THINKING = (
    "{% if turn.role == 'assistant' %}{% set thought, _, answer = turn.content.rpartition('</think>') %}"
    "{% if loop.last %}{{ '<think>\\n' + thought.replace('<think>', '').strip() + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ answer.lstrip() }}{% else %}{{ turn.content }}{% endif %}"
)

Parts = tuple[Any, Any]
"""A config and a processor."""


def smolvlm_parts(texts: Sequence[str], kind: str = "idefics3") -> Parts:
    """A tiny SmolVLM. The first of them are of Idefics 3's classes."""
    specials = ["<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    tokenizer = _tokenizer(texts, specials)
    template = _template("<s>", "{{ turn.role | capitalize }}:", "<image>", "<end_of_utterance>\n", "Assistant:", " ")
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    config = transformers.AutoConfig.for_model(
        kind,
        text_config={**_TEXT, "model_type": "llama", "vocab_size": len(tokenizer) + 3},
        vision_config=_VISION,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    return config, transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)


def qwen_parts(texts: Sequence[str], kind: str) -> Parts:
    marks = {"vision_start": "vision_start", "vision_end": "vision_end", "image": "image_pad", "video": "video_pad"}
    tokenizer = _tokenizer(texts, ["<|im_end|>", "<|im_start|>", *(f"<|{mark}|>" for mark in marks.values())])
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    template = _template("", "<|im_start|>{{ turn.role }}\n", image, "<|im_end|>\n", "<|im_start|>assistant\n")
    vision: dict[str, Any] = {"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 16}
    by_kind: dict[str, dict[str, Any]] = {
        "qwen2_vl": {"embed_dim": 32},
        "qwen2_5_vl": {"out_hidden_size": 32, "intermediate_size": 64, "fullatt_block_indexes": [1]},
        "qwen3_vl": {"out_hidden_size": 32, "intermediate_size": 64, "deepstack_visual_indexes": [0]},
    }
    vision |= by_kind[kind]
    text: dict[str, Any] = {**_TEXT, "vocab_size": len(tokenizer) + 3}
    if kind == "qwen3_vl":
        text["head_dim"] = 8
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for name, mark in marks.items()}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **ids)
    images = transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 1024, "longest_edge": 8192})
    videos = transformers.Qwen3VLVideoProcessor() if kind == "qwen3_vl" else transformers.Qwen2VLVideoProcessor()
    processor = transformers.PROCESSOR_MAPPING[type(config)](images, tokenizer, videos, chat_template=template)
    return config, processor


def gemma_parts(texts: Sequence[str]) -> Parts:
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer(texts, ["<end_of_turn>", "<start_of_turn>", *marks.values()], extra_special_tokens=marks)
    opening = "<start_of_turn>{{ 'model' if turn.role == 'assistant' else turn.role }}\n"
    template = _template("<s>", opening, "<start_of_image>", "<end_of_turn>\n", "<start_of_turn>model\n")
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12, "head_dim": 8}
    config = transformers.Gemma3Config(
        text_config={**_TEXT, **layers, "query_pre_attn_scalar": 12, "vocab_size": len(tokenizer) + 3},
        vision_config={**_VISION, "vision_use_head": False},
        mm_tokens_per_image=4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    return config, transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=4)


def text_parts(texts: Sequence[str], kind: str) -> Parts:
    """A tiny text-only model and its tokenizer. Qwen3 thinks before its last answer, and drops earlier thoughts."""
    tokenizer, content = _tokenizer(texts, ["<|im_end|>", "<|im_start|>"]), "{{ turn.content }}"
    if kind == "qwen3":
        tokenizer.add_tokens(["<think>", "</think>"])
        content = _THINKING
    turn = "{{ '<|im_start|>' + turn.role + '\\n' }}" + content + "{{ '<|im_end|>\\n' }}"
    cue = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    tokenizer.chat_template = "{% for turn in messages %}" + turn + "{% endfor %}" + cue
    sizes = _TEXT | {"head_dim": 8, "vocab_size": len(tokenizer) + 3}
    return transformers.AutoConfig.for_model(kind, **sizes), tokenizer


TEXT_FAMILIES = ("llama", "qwen3")
FAMILIES: dict[str, Callable[[Sequence[str]], Parts]] = {
    "smolvlm": smolvlm_parts,
    "smolvlm2": lambda texts: smolvlm_parts(texts, "smolvlm"),
    "qwen2-vl": lambda texts: qwen_parts(texts, "qwen2_vl"),
    "qwen2.5-vl": lambda texts: qwen_parts(texts, "qwen2_5_vl"),
    "qwen-vl": lambda texts: qwen_parts(texts, "qwen3_vl"),
    "gemma3": gemma_parts,
}


def build_vlm(family: str, texts: Sequence[str]) -> tuple[Any, Any]:
    """Build a model and its processor. The weights are large enough for so narrow a model to use its inputs."""
    if family in TEXT_FAMILIES:
        config, processor = text_parts(texts, family)
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        config, processor = FAMILIES[family](texts)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.normal_(std=0.15)
    model.generation_config.eos_token_id = [2, 3]
    return model, processor


def _tokenizer(texts: Sequence[str], specials: list[str], **options: Any) -> Any:
    """Train a BPE tokenizer. The first of `specials` ends a turn, and `</s>` is a second end token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>", *specials],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names, **options)


def _template(start: str, opening: str, image: str, closing: str, cue: str, space: str = "") -> str:
    def text(value: str) -> str:
        return value.replace("\n", "{{ '\\n' }}")

    words = f"{{{{ '{space}' * loop.first + part.text }}}}"
    part = f"{{% if part.type == 'image' %}}{image}{{% else %}}{words}{{% endif %}}"
    turn = f"{text(opening)}{{% for part in turn.content %}}{part}{{% endfor %}}{text(closing)}"
    turns = f"{{% for turn in messages %}}{turn}{{% endfor %}}"
    return f"{start}{turns}{{% if add_generation_prompt %}}{text(cue)}{{% endif %}}"
