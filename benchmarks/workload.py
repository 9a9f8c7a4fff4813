"""The job that every side does: full-size models, and examples as long as real ones. It needs no download."""

import argparse
import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from visp_trl import DIPModel, DIPProcessor, VispModel, VispProcessor, load_posts
from visp_trl.data.demo import demo_folder
from visp_trl.data.rows import Row
from visp_trl.policies.collation import PromptEncoder
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.scoring.ranker import saved_trained_models
from visp_trl.storage import atomic, cache_dir, write_json
from visp_trl.trainers.batching import WindowSampler

BATCH, K, MAX_NEW_TOKENS, SEED = 16, 5, 48, 42
# With random weights, a completion has at least this many tokens and then ends with a fixed chance at each.
# That gives the real mean of about 25 tokens.
MIN_NEW_TOKENS, END_CHANCE = 10, 1 / 16
# Token counts at these percentiles, in 2,144 real examples with their OCR text.
_PERCENTILES = (0, 10, 50, 75, 90, 96, 100)
PROMPT_TOKENS = (18, 26, 51, 91, 155, 256, 256)
COMMENT_TOKENS = (3, 11, 24, 31, 37, 43, 47)
_TEMPLATE_TOKENS = 17


class Job(NamedTuple):
    """The models and rows that a side works on."""

    policy: VispModel
    processor: VispProcessor
    reward: DIPReward
    rows: list[Row]
    min_new_tokens: int

    def batches(self) -> list[list[Row]]:
        """The rows in batches, in the order in which our trainers take them."""
        sampler = WindowSampler(len(self.rows), BATCH, 1, 0, 1, SEED, lambda: 0)
        return [[self.rows[index] for index in batch] for batch in sampler]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="A run's model/ with a frozen encoder and a DIP, in place of random weights.")
    parser.add_argument("--data", help="A table of examples for --model.")


def spread(lengths: tuple[int, ...], count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` lengths at even steps through the percentiles in `lengths`, in a random order."""
    return np.interp(rng.permutation((np.arange(count) + 0.5) * 100 / count), _PERCENTILES, lengths)


def load_job(arguments: argparse.Namespace) -> Job:
    """Load --model and --data, or else build the model with random weights and rows of random words."""
    if bool(arguments.model) != bool(arguments.data):
        raise SystemExit("--model and --data go together")
    folder = Path(arguments.model or _random_model())
    policy, processor = VispModel.from_pretrained(folder).to(arguments.device), VispProcessor.from_pretrained(folder)
    reward = DIPReward.from_pretrained(
        saved_trained_models(folder).get("dip") or folder / "dip", arguments.device, arguments.precision
    )
    reward.cache_images()
    count = BATCH * (arguments.steps + 1)
    rows = list(load_posts(arguments.data)["train"].shuffle(SEED))[:count] if arguments.data else _random_rows(count)
    return Job(policy, processor, reward, rows, 1 if arguments.model else MIN_NEW_TOKENS)


def fill_caches(arguments: argparse.Namespace) -> None:
    """Cache the image features before any side runs, so that no side's time includes them."""
    job = load_job(arguments)
    PromptEncoder(job.policy, job.processor, arguments.precision).prepare(job.rows)
    assert job.reward.cache
    job.reward.cache.fill([row["image"] for row in job.rows])


def word_tokenizer(size: int, template: str = "<s> $A </s>") -> transformers.PreTrainedTokenizerFast:
    """Build a tokenizer of `size` tokens, one for each of the words `w4`, `w5` and so on."""
    specials = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    vocabulary = {word: index for index, word in enumerate([*specials.values(), *(f"w{n}" for n in range(4, size))])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=[("<s>", 0), ("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials)


def end_logit(embeddings: torch.Tensor) -> float:
    """The logit at which a model with these random embeddings draws its end token with `END_CHANCE`."""
    variance = embeddings.var().item() * embeddings.shape[1]
    return math.log(len(embeddings) * END_CHANCE / (1 - END_CHANCE)) + variance / 2


def _random_rows(count: int) -> list[Row]:
    rng = np.random.default_rng(SEED)
    images = sorted((demo_folder() / "images").iterdir())

    def texts(lengths: tuple[int, ...], fixed_tokens: int) -> list[str]:
        counts = spread(lengths, count, rng) - fixed_tokens
        return [" ".join(f"w{n}" for n in rng.integers(4, 30000, round(size))) for size in counts]

    pairs = zip(texts(PROMPT_TOKENS, _TEMPLATE_TOKENS), texts(COMMENT_TOKENS, 0), strict=True)
    return [
        {"id": str(index), "image": str(images[index % len(images)]), "target": "w5", "ocr": ocr, "text": text}
        for index, (ocr, text) in enumerate(pairs)
    ]


def _random_model() -> Path:
    """BART-base with a frozen ViLT from ViT-B/32, and DIP on BERT-base and ViT-B/32."""
    folder = cache_dir("benchmark") / "random-weights"
    if folder.exists():
        return folder
    torch.manual_seed(SEED)
    sizes = {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(d_model=768, attention_dropout=0.1, activation_dropout=0.1, **stacks)
    bart = transformers.BartForConditionalGeneration(config)
    with torch.no_grad():
        bart.lm_head.weight[2] = 0
        bart.final_logits_bias[0, 2] = end_logit(bart.lm_head.weight)
    parts = {"bart": bart, "bert": transformers.BertModel(transformers.BertConfig(pad_token_id=1))}
    parts["vit"] = transformers.ViTModel(transformers.ViTConfig(patch_size=32))
    with atomic(folder) as scratch, TemporaryDirectory() as temporary:
        sources = Path(temporary)
        for name, model in parts.items():
            model.save_pretrained(sources / name)
            word_tokenizer(getattr(model.config, "vocab_size", 5)).save_pretrained(sources / name)
        write_json(sources / "vit/preprocessor_config.json", {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
        bart, bert, vit = (str(sources / name) for name in parts)
        policy = VispModel.from_parts(bart, vit, freeze_image_encoder=True, vilt_tokenizer=bert)
        policy.save_pretrained(scratch)
        VispProcessor.for_model(policy, max_new_tokens=MAX_NEW_TOKENS).save_pretrained(scratch)
        DIPModel.from_parts(bert, vit, freeze_image_tower=True).save_pretrained(scratch / "dip")
        DIPProcessor.from_parts(bert, vit).save_pretrained(scratch / "dip")
    return folder
