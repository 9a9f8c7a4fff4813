"""Time 16 comments on one new picture with SmolVLM-256M: ours, and `generate` with `num_return_sequences`.

A ranker would cost both sides the same, so there is none.
"""

import argparse
from typing import Any

import vlm_workload as job
from harness import Clock, alternate, parse_arguments, report

from visp_trl.generation.completions import generate_completions
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.processor import Decoding

K = 16


def _posts(arguments: argparse.Namespace) -> list[Any]:
    return [*job.posts(1, 1, seed=0), *job.posts(arguments.steps, 1)]


def tuned_side(arguments: argparse.Namespace) -> dict[str, Any]:
    """What `SarcasmGenerator` calls."""
    (policy, processor), clock = job.load_ours(arguments), Clock(arguments.device)
    job.count_tower(policy, clock)
    job.end_ours_on_time(policy, processor)
    reader = PromptEncoder(policy, processor, arguments.precision, use_cache=False)
    for seed, row in enumerate(_posts(arguments)):
        with clock.timing(reader, "read", "tower"):
            comments = generate_completions(reader, [row], Decoding(k=K), seed, arguments.precision)
        clock.totals["generated_tokens"] += sum(map(len, comments.ids))
        clock.on_step_end()
    return clock.means()


def stock_side(arguments: argparse.Namespace) -> dict[str, Any]:
    (model, processor), clock = job.load_stock(arguments), Clock(arguments.device)
    job.count_tower(model, clock)
    job.end_stock_on_time(model, processor, clock)
    for row in _posts(arguments):
        inputs = processor.apply_chat_template(
            job.chat_of(row), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(arguments.device)
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": K, "max_new_tokens": job.MAX_NEW_TOKENS}
        ids = model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]
        processor.batch_decode(ids, skip_special_tokens=True)
        clock.totals["generated_tokens"] += int((ids != model.generation_config.pad_token_id).sum())
        clock.on_step_end()
    return {name: value for name, value in clock.means().items() if name != "rollout_seconds"}


if __name__ == "__main__":
    given = parse_arguments(__doc__, {"tuned": tuned_side, "stock": stock_side}, steps=4, add_flags=job.add_flags)
    results = alternate(["tuned", "stock"], given.rounds)
    report(given, results, {"vs_stock": results["stock"]["seconds"] / results["tuned"]["seconds"]})
