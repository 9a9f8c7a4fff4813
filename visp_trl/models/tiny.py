"""Tiny random models, laid out like the real checkpoints, for the `smoke` preset. They need no download."""

import string
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from visp_trl.data.demo import demo_texts
from visp_trl.data.text import words
from visp_trl.errors import UserError
from visp_trl.models import tiny_vlm
from visp_trl.storage import atomic, cache_dir, digest, file_digest, write_json

_SPECIALS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_STACK = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
_IMAGE = {"image_size": 64, "patch_size": 32}
_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 64))
}
_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 1}
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "bart": ("BartForConditionalGeneration", {"d_model": 32, "max_position_embeddings": 300, **_BART, **_IDS}),
    "t5": ("T5ForConditionalGeneration", {**_T5, "pad_token_id": 1, "eos_token_id": 2}),
    "bert": ("BertModel", {**_STACK, "pad_token_id": 1}),
    "vit": ("ViTModel", {**_STACK, **_IMAGE}),
    "vilt": ("ViltForMaskedLM", {**_STACK, "image_size": 384, "patch_size": 32, "max_position_embeddings": 40}),
    "siglip": ("SiglipModel", {"text_config": {**_STACK, **_IDS}, "vision_config": {**_STACK, **_IMAGE}}),
}


def tiny_model(family: str) -> Path:
    """The folder of `tiny:FAMILY`, which is built in the cache on first use."""
    known = [*_FAMILIES, *tiny_vlm.FAMILIES, *tiny_vlm.TEXT_FAMILIES]
    if family not in known:
        raise UserError(f"There is no tiny:{family}. The tiny models are {', '.join(known)}.")
    sizes = _FAMILIES[family][1] if family in _FAMILIES else file_digest(tiny_vlm.__file__)
    folder = cache_dir("tiny", digest(sizes, _word_pieces())) / f"tiny-{family}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with atomic(folder) as scratch, torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                if family in _FAMILIES:
                    _save_part(family, scratch)
                else:
                    for part in tiny_vlm.build_vlm(family, list(demo_texts())):
                        part.save_pretrained(scratch)
    return folder


def _save_part(family: str, folder: Path) -> None:
    class_name, sizes = _FAMILIES[family]
    model_class, pieces = getattr(transformers, class_name), _word_pieces()
    config = model_class.config_class(**sizes)
    if family != "vit":
        config.get_text_config().vocab_size = len(pieces)
    model_class(config).save_pretrained(folder)
    _tokenizer(pieces, "$A </s>" if family == "t5" else "<s> $A </s>").save_pretrained(folder)
    write_json(folder / "preprocessor_config.json", {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})


@cache
def _word_pieces() -> list[str]:
    letters = string.ascii_lowercase + string.digits
    known = sorted({word for text in demo_texts() for word in words(text)})
    singles = [*letters, *string.punctuation, *(f"##{letter}" for letter in letters)]
    return list(dict.fromkeys([*_SPECIALS.values(), *singles, *known]))


def _tokenizer(pieces: list[str], template: str) -> Any:
    tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=[("<s>", 0), ("</s>", 2)])
    tokenizer.decoder = decoders.WordPiece()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIALS)
