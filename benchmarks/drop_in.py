"""Time one TRL script with either import: `from trl import GRPOTrainer`, and `from visp_trl import GRPOTrainer`.

Each side of each case has a fresh process, the same settings and allocator, and a short untimed step first. Times are
for whole optimizer steps, with the rollout. On a CPU, TRL's head would also score the prompt's positions, which on a
GPU it does not, so its side is spared that. The last line is JSON: for each case, TRL's time over ours; under `flops`,
its counted FLOPs over ours; and under `memory`, our peak over its.
"""

import argparse
import importlib
import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
import trl
from datasets import Dataset
from full_size import random_smollm, random_smolvlm
from harness import Clock, parse_arguments, run_side, setup, training_options
from peft import LoraConfig
from PIL import Image

from visp_trl.engine.trl_trainers import score_labels_only
from visp_trl.runtime import DTYPES

VISION_MODEL, TEXT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
LIBRARIES = ("visp_trl", "trl")
PROMPTS, COMPLETIONS, PAIRS = 2, 8, 4
_WORDS = "the cat dog house river green small runs over under light stone bread window market winter".split()  # noqa: SIM905
_ADAPTED = r"(?!.*vis(ion|ual)).*layers\.\d+\..*_proj"


@dataclass(frozen=True)
class Case:
    algorithm: str
    prompt_tokens: int
    tiles: int = 0
    completion_tokens: int = 32


CASES = {
    "grpo_pictures": Case("GRPO", 16, tiles=1),
    "grpo_tiles": Case("GRPO", 16, tiles=5),
    "grpo_text": Case("GRPO", 500),
    "grpo_worst_case": Case("GRPO", 30, completion_tokens=300),
    "rloo_pictures": Case("RLOO", 16, tiles=1),
    "rloo_text": Case("RLOO", 500),
    "dpo_pictures": Case("DPO", 16, tiles=1),
    "dpo_text": Case("DPO", 500),
}
QUICK = ("grpo_pictures", "grpo_text", "grpo_worst_case")
SEEN_AGAIN = "grpo_pictures"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(mixed_precision="no", rounds=1)
    parser.add_argument("--cases", nargs="+", choices=CASES, help=f"By default all; with --quick, {', '.join(QUICK)}.")
    parser.add_argument("--model", help="In place of SmolVLM-256M or SmolLM2-135M.")
    parser.add_argument("--random_weights", action="store_true", help="Those models' shapes, with no download.")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="Keep each side's figures here, and reuse them.")


def load(case: Case, arguments: argparse.Namespace) -> tuple[Any, Any]:
    name = arguments.model or (VISION_MODEL if case.tiles else TEXT_MODEL)
    name = (random_smolvlm if case.tiles else random_smollm)(name) if arguments.random_weights else name
    kind = transformers.AutoModelForImageTextToText if case.tiles else transformers.AutoModelForCausalLM
    processor = transformers.AutoProcessor.from_pretrained(name)
    if case.tiles and hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = case.tiles > 1
        processor.image_processor.size = {"longest_edge": 1024}  # four tiles and the whole picture
    return kind.from_pretrained(name, dtype=DTYPES[arguments.precision]), processor


def rows(case: Case, count: int, seed: int) -> Dataset:
    """Each has its own picture and words. A word is a token, and prompts differ in length by up to a tenth."""
    chance = np.random.default_rng(seed)

    def words(tokens: float) -> str:
        return " ".join(chance.choice(_WORDS, round(tokens)))

    def turn(role: str, tokens: float) -> Any:
        return [{"role": role, "content": words(tokens)}] if case.tiles else " " + words(tokens)

    made = []
    for share in np.resize([0.95, 1.05], count):
        row = {"prompt": turn("user", case.prompt_tokens * share)}
        if case.tiles:
            row["image"] = Image.fromarray(chance.integers(0, 256, (18, 24, 3), dtype=np.uint8)).resize((640, 480))
        if case.algorithm == "DPO":
            row |= {side: turn("assistant", case.completion_tokens - 1) for side in ("chosen", "rejected")}
        made.append(row)
    return Dataset.from_list(made)


def count_flops(model: Any, clock: Clock) -> list[Any]:
    """Of the linear layers and the encoder's attention. Under LoRA, a backward pass costs as much as a forward one."""

    def weights(module: Any) -> int:
        return sum(
            weight.numel() for name, weight in module.named_parameters() if weight.ndim == 2 and "embed" not in name
        )

    def count(per_token: int, attention: int = 0) -> Any:
        def hook(_: Any, __: Any, states: torch.Tensor) -> None:
            each = per_token + attention * states.shape[-2]
            clock.totals["gflop"] += 2e-9 * each * states.shape[:-1].numel() * (1 + states.requires_grad)

        return hook

    decoder, tower = model.get_decoder(), getattr(model.base_model, "vision_model", None)
    hooks = [decoder.norm.register_forward_hook(count(weights(decoder)))]
    if tower:
        attention = 2 * tower.config.hidden_size * tower.config.num_hidden_layers
        hooks.append(tower.post_layernorm.register_forward_hook(count(weights(tower), attention)))
    return hooks


def head_gflop(case: Case, model: Any) -> float:
    """The same for both sides: a completion's tokens meet the head in each pass."""
    passes, completions = {
        "GRPO": (4, PROMPTS * COMPLETIONS),
        "RLOO": (5, PROMPTS * COMPLETIONS),
        "DPO": (3, 2 * PAIRS),
    }[case.algorithm]
    return 2e-9 * model.get_output_embeddings().weight.numel() * completions * case.completion_tokens * passes


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids) % 10) for ids in completion_ids]


def side(library: str, arguments: argparse.Namespace) -> dict[str, Any]:
    (name,) = arguments.cases
    case, clock = CASES[name], Clock(arguments.device, warm_up=False)
    model, processor = load(case, arguments)
    trainer_class = getattr(importlib.import_module(library), f"{case.algorithm}Trainer")

    def train(case: Case, data: Dataset, steps: int, group: int) -> dict[str, float]:
        nonlocal model
        prompts = len(data) // steps
        settings: dict[str, Any] = {"max_steps": steps, "gradient_checkpointing": False, "report_to": []}
        given: dict[str, Any] = {"train_dataset": data, "processing_class": processor, "callbacks": [clock]}
        if case.algorithm == "DPO":
            settings |= {
                "per_device_train_batch_size": min(prompts, 2),
                "gradient_accumulation_steps": max(prompts // 2, 1),
            }
        else:
            length = case.completion_tokens
            settings |= {"per_device_train_batch_size": group, "gradient_accumulation_steps": prompts, "beta": 0.04}
            settings |= {"num_generations": group, "max_completion_length": length}
            # An image token in a completion would stop either side.
            banned = [model.config.image_token_id] if case.tiles else None
            settings["generation_kwargs"] = {"min_new_tokens": length, "suppress_tokens": banned}
            given["reward_funcs"] = reward
        with TemporaryDirectory() as folder:
            config = getattr(trl, f"{case.algorithm}Config")(**training_options(arguments, folder) | settings)
            torch.manual_seed(0)
            trainer = trainer_class(model, args=config, peft_config=LoraConfig(r=16, target_modules=_ADAPTED), **given)
            if library == "trl":
                score_labels_only(trainer.model)
            hooks = count_flops(model, clock)
            trainer.train()
        for hook in hooks:
            hook.remove()
        model, means = trainer.model.unload(), clock.means()
        return means | {"gflop": means["gflop"] + head_gflop(case, model)}

    short = replace(case, prompt_tokens=min(case.prompt_tokens, 30), completion_tokens=2)
    train(short, rows(short, 1, seed=0), steps=1, group=2)
    data = rows(case, (PAIRS if case.algorithm == "DPO" else PROMPTS) * arguments.steps, seed=1)
    figures = train(case, data, arguments.steps, COMPLETIONS)
    if name == SEEN_AGAIN and library != "trl":  # TRL keeps nothing of a picture, so its one time serves for both
        figures |= {f"seen_{key}": value for key, value in train(case, data, arguments.steps, COMPLETIONS).items()}
    return figures


def measure(name: str, library: str, arguments: argparse.Namespace) -> dict[str, float]:
    kept = arguments.keep and arguments.keep / f"{name}-{library}.json"
    if kept and kept.exists():
        return json.loads(kept.read_text())
    figures = {key: round(value, 3) for key, value in run_side(library, "--cases", name).items()}
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(figures))
    return figures


if __name__ == "__main__":
    sides = {library: lambda arguments, library=library: side(library, arguments) for library in LIBRARIES}
    given = parse_arguments(__doc__, sides, steps=1, add_flags=add_flags)
    results: dict[str, Any] = {"flops": {}, "memory": {}, "sides": {}}
    print(f"{'':24}{'ours, s':>10}{'TRL, s':>10}{'ratio':>8}{'of FLOPs':>10}{'memory':>8}")
    for case_name in given.cases or (QUICK if given.quick else CASES):
        ours, theirs = (measure(case_name, library, given) for library in LIBRARIES)
        results["sides"][case_name] = {"visp_trl": ours, "trl": theirs}
        for label, prefix in ((case_name, ""), (f"{case_name}_seen", "seen_"))[: 1 + (case_name == SEEN_AGAIN)]:
            seconds = ours[f"{prefix}seconds"]
            speed = results[label] = round(theirs["seconds"] / seconds, 2)
            flops = results["flops"][label] = round(theirs["gflop"] / ours[f"{prefix}gflop"], 2)
            memory = results["memory"][label] = round(ours["peak_memory_gb"] / theirs["peak_memory_gb"], 2)
            print(f"{label:24}{seconds:>10.1f}{theirs['seconds']:>10.1f}{speed:>8.2f}{flops:>10.2f}{memory:>8.2f}")
            sys.stdout.flush()
    weights = "random" if given.random_weights else "trained"
    print(json.dumps(results | {"setup": setup(given) | {"weights": weights, "trl": trl.__version__}}))
