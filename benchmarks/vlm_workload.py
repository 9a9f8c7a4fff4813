"""The job that both sides of a vision-language benchmark do: the same model, pictures, prompts and comment lengths."""

import argparse
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from full_size import random_smolvlm
from harness import Clock
from peft import LoraConfig
from PIL import Image
from workload import COMMENT_TOKENS, MAX_NEW_TOKENS, PROMPT_TOKENS, SEED, spread

from visp_trl.data.rows import Row
from visp_trl.models.pretrained import locate
from visp_trl.policies.interface import Step
from visp_trl.policies.vlm.chat import user_turn
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.policies.vlm.processor import VLMProcessor
from visp_trl.runtime import DTYPES

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_PROMPT_TOKENS = 96
_LAYERS = r"model\.text_model\..*\.(q_proj|k_proj|v_proj|o_proj|gate_proj|up_proj|down_proj)"
_SCRATCH = TemporaryDirectory()


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL, help="A SmolVLM. (default: %(default)s)")
    parser.add_argument("--random_weights", action="store_true", help="The default model's shape, with no download.")


def model_name(arguments: argparse.Namespace) -> str:
    return random_smolvlm(MODEL) if arguments.random_weights else locate(arguments.model)


def lora() -> Any:
    return LoraConfig(r=16, lora_alpha=32, lora_dropout=0.0, target_modules=_LAYERS)


def load_ours(arguments: argparse.Namespace) -> tuple[Any, VLMProcessor]:
    """With a cache that is empty, so that no picture is known from an earlier run."""
    policy = VLMPolicy.from_base(model_name(arguments), precision=arguments.precision).to(arguments.device)
    os.environ["VISP_CACHE"] = str(Path(_SCRATCH.name, "cache"))
    options: dict[str, Any] = {"extractors": {}, "prompt_template": "{prompt}", "max_new_tokens": MAX_NEW_TOKENS}
    return policy, VLMProcessor.for_model(policy, **options)


def load_stock(arguments: argparse.Namespace) -> tuple[Any, Any]:
    name = model_name(arguments)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=DTYPES[arguments.precision])
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.image_processor.do_image_splitting = False
    return model.to(arguments.device), processor


def posts(size: int, steps: int, seed: int = SEED) -> list[Row]:
    """`size` posts for each step, each with a picture of its own. `prompt` and `text` have a word for each token."""
    chance, rows = np.random.default_rng(seed), []
    for step in range(steps):
        lengths = zip(spread(PROMPT_TOKENS, size, chance), spread(COMMENT_TOKENS, size, chance), strict=True)
        for index, (prompt, comment) in enumerate(lengths):
            path = Path(_SCRATCH.name, f"{seed}-{step}-{index}.jpg")
            Image.fromarray(chance.integers(0, 256, (18, 24, 3), dtype=np.uint8)).resize((384, 288)).save(path)
            words = {"prompt": min(round(prompt), MAX_PROMPT_TOKENS), "text": round(comment) - 1}
            rows.append({"image": str(path)} | {name: " ".join(["the"] * count) for name, count in words.items()})
    return rows


def chat_of(row: Row) -> list[dict[str, Any]]:
    return user_turn(Image.open(row["image"]), row["prompt"])


def comment_lengths(count: int) -> list[int]:
    """Tokens in each comment of a step, the end token included."""
    return [round(length) for length in spread(COMMENT_TOKENS, count, np.random.default_rng(SEED))]


def count_tower(model: Any, clock: Clock) -> None:
    def count(_: Any, __: Any, outputs: Any) -> None:
        clock.totals["tower_calls"] += 1
        clock.totals["tower_pictures"] += len(outputs[0])

    model.model.vision_model.register_forward_hook(count)


def _end_where(due: torch.Tensor, logits: torch.Tensor, end: int) -> torch.Tensor:
    logits[:, end] = torch.where(due, 1e4, -1e4)
    return logits


def end_stock_on_time(model: Any, processor: Any, clock: Clock) -> None:
    """Each comment ends at its place in `comment_lengths`, whatever the model would like."""
    generate, end = model.generate, processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")

    def timed(**options: Any) -> Any:
        start = options["input_ids"].shape[1]

        def on_time(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            lengths = torch.tensor(comment_lengths(len(ids)), device=ids.device)
            return _end_where(lengths == ids.shape[1] - start + 1, logits, end)

        with clock.phase("rollout"):
            return generate(**options, logits_processor=[on_time])

    model.generate = timed


def end_ours_on_time(policy: Any, processor: VLMProcessor) -> None:
    start, end = policy.start, processor.end_token_ids()[0]

    def started(**prompt: Any) -> tuple[Any, Step]:
        stepper, first = start(**prompt)
        _end_where(torch.tensor(False, device=policy.device), first.logits, end)
        return _OnTime(stepper, end), first

    policy.start = started


class _OnTime:
    def __init__(self, stepper: Any, end: int) -> None:
        self.stepper, self.end, self.written = stepper, end, 1
        self.lengths: Any = None

    def select(self, rows: torch.Tensor) -> None:
        self.stepper.select(rows)
        is_first = self.lengths is None  # it repeats each prompt for its comments
        self.lengths = rows.new_tensor(comment_lengths(len(rows))) if is_first else self.lengths[rows]

    def step(self, tokens: torch.Tensor) -> Step:
        step, self.written = self.stepper.step(tokens), self.written + 1
        _end_where(self.lengths == self.written, step.logits, self.end)
        return step


def needed_gflop(model: Any, pictures: int, prompt_tokens: int, comment_tokens: int, passes: int) -> float:
    """The matrix products that a job needs at the least. With LoRA, a backward pass costs as much as a forward one."""

    def weights(modules: Sequence[Any]) -> Iterator[int]:
        return (
            one.numel()
            for module in modules
            for name, one in module.named_parameters()
            if one.ndim == 2 and "lora" not in name
        )

    tower = model.config.vision_config
    patches = (tower.image_size // tower.patch_size) ** 2
    attention = 2 * patches * tower.hidden_size * tower.num_hidden_layers
    picture = patches * (sum(weights([model.model.vision_model.encoder])) + attention)
    decoder, head = sum(weights(model.model.text_model.layers)), model.lm_head.weight.numel()
    return 2 * (pictures * picture + passes * (decoder * prompt_tokens + (decoder + head) * comment_tokens)) / 1e9
