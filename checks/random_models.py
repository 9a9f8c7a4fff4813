"""The presets' pretrained models, rebuilt from their sizes with random weights, and rows for them to read."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from full_size import SHAPES, random_smolvlm
from PIL import Image
from workload import word_tokenizer

from visp_trl.data.demo import demo_texts
from visp_trl.models.tiny_vlm import FAMILIES
from visp_trl.settings.schema import BERT, TOXICITY_MODEL, VIT
from visp_trl.storage import atomic, cache_dir, json_lines, write_json

_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 6), ("attention_heads", 12), ("ffn_dim", 3072))
}
_TOXIC_CLASSES = dict(enumerate(("toxic", "severe_toxic", "obscene", "threat", "insult", "identity_hate")))
# Each class, with what differs from its config's defaults.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "facebook/bart-base": ("BartForConditionalGeneration", {"d_model": 768, **_BART}),
    "dandelin/vilt-b32-mlm": ("ViltForMaskedLM", {"pad_token_id": 1}),
    "distilbert/distilbert-base-uncased": ("DistilBertModel", {"pad_token_id": 1}),
    BERT: ("BertModel", {"pad_token_id": 1}),
    VIT: ("ViTModel", {"patch_size": 32}),
    TOXICITY_MODEL: (
        "BertForSequenceClassification",
        {"pad_token_id": 1, "id2label": _TOXIC_CLASSES, "problem_type": "multi_label_classification"},
    ),
}
_DECODER_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
# Those of Qwen2.5-VL-3B, Qwen3-VL-2B and Gemma 3 4B.
_DECODERS = {
    "qwen2.5-vl": (2048, 11008, 16, 2, 128),
    "qwen-vl": (2048, 6144, 16, 8, 128),
    "gemma3": (2560, 10240, 8, 4, 256),
}
_TINY_DECODER = (128, 64, 1, 1, 128)  # whole blocks of the quantiser
_WORDS = 200
_TINY_SIZES = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 12),
    **dict.fromkeys(("num_hidden_layers", "decoder_layers", "num_attention_heads", "decoder_attention_heads"), 1),
    "vocab_size": _WORDS,
    "image_size": 64,
}


class CannotBuild(Exception):
    """A model has no stand-in here, so its case is left out."""


def architecture(name: str, tiny: bool = False) -> transformers.PreTrainedModel:
    """Build the architecture of the Hub's `name`, with random weights."""
    if name not in ARCHITECTURES:
        raise CannotBuild(f"{name} cannot be built without a download")
    class_name, changes = ARCHITECTURES[name]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**changes)
    if tiny:
        config.update({key: size for key, size in _TINY_SIZES.items() if hasattr(config, key)})
    return model_class(config)


def random_model(name: str, tiny: bool) -> str:
    """Build, once, a folder that stands in for the Hub's `name`. A local or tiny model stands for itself."""
    if name.startswith("tiny:") or Path(name).is_dir():
        return name
    if name in SHAPES:
        return "tiny:smolvlm" if tiny else random_smolvlm(name)
    folder = cache_dir("check", "tiny" if tiny else "full") / name.replace("/", "--")
    if not folder.exists():
        torch.manual_seed(0)
        model = architecture(name, tiny)
        with atomic(folder) as scratch:
            model.save_pretrained(scratch)
            word_tokenizer(getattr(model.config, "vocab_size", _WORDS)).save_pretrained(scratch)
            write_json(scratch / "preprocessor_config.json", {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    return str(folder)


def random_vlm(family: str, tiny: bool) -> str:
    """Build, once, a folder with the family's tiny model, whose two decoder layers have a published model's width."""
    folder = cache_dir("check", "tiny" if tiny else "full") / family
    if not folder.exists():
        config, processor = FAMILIES[family](list(demo_texts()))
        decoder = config.text_config
        decoder.update(dict(zip(_DECODER_SIZES, _TINY_DECODER if tiny else _DECODERS[family], strict=True)))
        if "mrope_section" in decoder.rope_parameters:
            decoder.rope_parameters["mrope_section"] = [16, 24, 24]  # half a head
            config.vision_config.out_hidden_size = decoder.hidden_size
        torch.manual_seed(0)
        with atomic(folder) as scratch:
            transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(scratch)
            processor.save_pretrained(scratch)
    return str(folder)


def random_table(name: str, tiny: bool) -> Path:
    """Write, once, labelled rows with wide and tall images, and OCR text from none to more than a prompt holds."""
    folder = cache_dir("check", "tiny" if tiny else "full") / name
    if folder.exists():
        return folder / "table.jsonl"
    rng = np.random.default_rng(list(name.encode()))
    splits = ["train"] * (6 if tiny else 64) + ["validation", "test"] * (2 if tiny else 4)

    def words(fewest: int, most: int) -> str:
        return " ".join(f"w{n}" for n in rng.integers(4, _WORDS, rng.integers(fewest, most)))

    with atomic(folder) as scratch:
        scratch.mkdir()
        rows = []
        for index, split in enumerate(splits):
            blotches = Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8))
            blotches.resize((640, 480) if index % 2 else (480, 640)).save(scratch / f"{name}-{index}.jpg")
            row = {"id": f"{name}-{index}", "split": split, "image": f"{name}-{index}.jpg", "label": index // 2 % 2}
            context = {"ocr": words(0, 260), "caption": words(5, 15), "objects": ["w4"]}
            rows.append(row | {"target": words(1, 4), "text": words(5, 40)} | context)
        (scratch / "table.jsonl").write_text(json_lines(rows), encoding="utf-8")
    return folder / "table.jsonl"
