"""Time best-of-5 inference on batches of 16 examples against `generate` and one padded scoring pass.

Both sides read cached image features.
"""

import argparse

import stock
import torch
from harness import Clock, Figures, alternate, parse_arguments, report
from workload import K, add_flags, fill_caches, load_job

from visp_trl.generation.completions import generate_completions
from visp_trl.generation.selection import rank
from visp_trl.policies.collation import PromptEncoder, to_device
from visp_trl.policies.processor import Decoding
from visp_trl.runtime import autocast
from visp_trl.scoring.weighted_sum import WeightedReward, WeightedSum


def tuned_side(arguments: argparse.Namespace) -> Figures:
    """Time the two calls that `SarcasmGenerator` makes: generating and ranking."""
    job, clock = load_job(arguments), Clock(arguments.device)
    encoder = PromptEncoder(job.policy, job.processor, arguments.precision)
    ranker = WeightedSum([WeightedReward("dip", job.reward)])
    for seed, rows in enumerate(job.batches()):
        with clock.phase("writing"):
            completions = generate_completions(
                encoder, rows, Decoding(k=K), seed, arguments.precision, job.min_new_tokens
            )
        with clock.phase("ranking"):
            rank(ranker, rows, [job.processor.prompt(row) for row in rows], completions)
        clock.totals["generated_tokens"] += sum(map(len, completions.ids))
        clock.on_step_end()
    return clock.means()


def stock_side(arguments: argparse.Namespace) -> Figures:
    job, clock, device = load_job(arguments), Clock(arguments.device), arguments.device
    encoder, cache = PromptEncoder(job.policy, job.processor, arguments.precision), job.reward.cache
    assert cache
    rules = job.processor.sampling_rules(min_new_tokens=job.min_new_tokens)
    for rows in job.batches():
        with clock.phase("writing"), autocast(device, arguments.precision):
            ids, mask = stock.generate(job.policy, to_device(encoder(rows), device), K, rules)
            texts = job.processor.decode(ids.flatten(0, 1).tolist())
        with clock.phase("ranking"), autocast(device, arguments.precision):
            stock.dip_scores(job.reward, texts, torch.stack(cache([row["image"] for row in rows])).to(device)).argmax(1)
        clock.totals["generated_tokens"] += int(mask.sum())
        clock.on_step_end()
    return clock.means()


if __name__ == "__main__":
    options = parse_arguments(__doc__, {"tuned": tuned_side, "stock": stock_side}, steps=2, add_flags=add_flags)
    fill_caches(options)
    results = alternate(["tuned", "stock"], options.rounds)
    report(options, results, {"vs_stock": results["stock"]["seconds"] / results["tuned"]["seconds"]})
