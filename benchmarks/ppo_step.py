"""Time whole PPO steps (rollout, reward, reference, update) at batch 16 and k = 5, against stock parts and TRL.

The last line is JSON: `vs_stock` is stock's time over ours, and `vs_trl` our generated tokens a second over those
of the faster TRL trainer; `--quick` runs GRPO alone, on four prompts.
`--side lora` times the tuned step with LoRA, which the comparison leaves out.
"""

import argparse
import copy
from collections.abc import Callable, Sequence
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import stock
import torch
from harness import Clock, alternate, matmul_peak, parse_arguments, report, training_options
from peft import LoraConfig
from trl_peer import peer_side
from workload import Job, K, fill_caches, load_job

from visp_trl import PPOConfig, PPOTrainer
from visp_trl.data.rows import Row
from visp_trl.models.collation import PromptCollator, to_device
from visp_trl.runtime import autocast, tune_allocator
from visp_trl.scoring.mix import Reward, RewardMix
from visp_trl.settings.schema import PPOAlgorithm
from visp_trl.trainers.reference import MovingAverageReference

ALGORITHM = PPOAlgorithm(k=K, num_passes=1, ramp=0)


def tuned_side(arguments: argparse.Namespace, peft_config: Any = None) -> dict[str, Any]:
    """The main job's own trainer."""
    tune_allocator()
    job, clock = load_job(arguments), Clock(arguments.device)

    def timed(owner: Any, method: str, phase: str) -> Any:
        original: Callable[..., Any] = getattr(owner, method)
        return mock.patch.object(owner, method, lambda *args, **kwargs: clock.phase(phase)(original)(*args, **kwargs))

    class CountingTrainer(PPOTrainer):
        def collate(self, rows: Sequence[Row]) -> dict[str, Any]:
            return super().collate(_step_rows(rows, clock, arguments))

        def collect_rollout(self, batch: dict[str, Any], first_row: int = 0) -> Any:
            with clock.phase("collect"):
                rollout = super().collect_rollout(batch, first_row)
            _count(clock, job, rollout.prompt, rollout.labels, rollout.candidates.mask)
            return rollout

    with (
        TemporaryDirectory() as folder,
        timed(RewardMix, "score", "reward"),
        timed(MovingAverageReference, "__call__", "reference"),
    ):
        algorithm = ALGORITHM.model_dump() | {"min_new_tokens": job.min_new_tokens}
        CountingTrainer(
            job.policy,
            PPOConfig(**training_options(arguments, folder), **algorithm),
            reward=RewardMix([Reward("dip", job.reward)]),
            processing_class=job.processor,
            peft_config=peft_config,
            train_dataset=job.rows,
            callbacks=[clock],
        ).train()
    means = clock.means()
    collect = means.pop("collect_seconds")
    rollout = collect - means["reward_seconds"] - means["reference_seconds"]
    return {"rollout_seconds": rollout, **means, "update_seconds": means["seconds"] - collect}


def stock_side(arguments: argparse.Namespace) -> dict[str, Any]:
    job, clock, device = load_job(arguments), Clock(arguments.device), arguments.device
    policy, processor, cache = job.policy.eval(), job.processor, job.reward.cache
    assert cache
    collator = PromptCollator(policy, processor, arguments.precision)
    rules = processor.sampling_rules(min_new_tokens=job.min_new_tokens)
    reference = copy.deepcopy(policy, {id(policy.image_encoder): policy.image_encoder})
    pairs = [pair for pair in zip(policy.parameters(), reference.parameters(), strict=True) if pair[0].requires_grad]
    trained = [weight for weight, _ in pairs]
    optimizer = torch.optim.AdamW(trained, lr=1e-8, fused=True)
    precision = partial(autocast, device, arguments.precision)

    for batch in job.batches():
        rows = _step_rows(batch, clock, arguments)
        with clock.phase("rollout"), precision():
            prompt, labels = to_device(collator(rows), device), processor.encode_comments([row["text"] for row in rows])
            ids, mask = stock.generate(policy, prompt, K, rules)
            texts = processor.decode(ids.flatten(0, 1).tolist())
        with clock.phase("reward"), precision():
            rewards = stock.dip_scores(job.reward, texts, torch.stack(cache([row["image"] for row in rows])).to(device))
        with clock.phase("reference"), precision(), torch.no_grad():
            old = stock.teacher_force(reference, stock.encode(reference, prompt), ids, rules).logprobs
        with clock.phase("update"):
            with precision():
                terms = stock.losses(
                    policy, prompt, labels.to(device), (ids, mask), texts, rewards, old, rules, ALGORITHM
                )
            (terms["ppo"] + terms["ce"] + ALGORITHM.contrastive_weight * terms["contrastive"]).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            for weight, average in pairs:
                average.data.lerp_(weight.data, 1 - ALGORITHM.reference_momentum)
        _count(clock, job, prompt, labels, mask)
        clock.on_step_end()
    return clock.means()


def _step_rows(rows: Sequence[Row], clock: Clock, arguments: argparse.Namespace) -> Sequence[Row]:
    """`--quick` warms up on two prompts."""
    return rows[:2] if arguments.quick and not clock.warm else rows


def _count(clock: Clock, job: Job, prompt: dict[str, Any], labels: torch.Tensor, mask: torch.Tensor) -> None:
    """The matrix products that the step needs, at real tokens only: 2 FLOPs a weight forward, 4 more backward."""

    def size(module: Any, shared: bool = False) -> int:
        once_a_prompt = ("encoder_attn.k_proj.weight", "encoder_attn.v_proj.weight")
        return sum(
            w.numel() for name, w in module.named_parameters() if w.ndim == 2 and name.endswith(once_a_prompt) == shared
        )

    bart, generated = job.policy.text_model, int(mask.sum())
    read = size(bart.get_encoder().layers) + size(bart.get_decoder().layers, shared=True)
    write = size(bart.get_decoder().layers) + size(bart.lm_head)
    flops = 10 * (read * int(prompt["attention_mask"].sum()) + write * generated) + 6 * write * int((labels >= 0).sum())
    clock.totals["useful_gflop"] += (flops + 2 * size(job.reward.model.text_tower.encoder) * generated) / 1e9
    clock.totals["generated_tokens"] += generated


SIDES: dict[str, Any] = {"tuned": tuned_side, "stock": stock_side}
PEERS: dict[str, Any] = {"rloo": partial(peer_side, "RLOO"), "grpo": partial(peer_side, "GRPO")}

if __name__ == "__main__":
    options = parse_arguments(
        __doc__, SIDES | PEERS | {"lora": partial(tuned_side, peft_config=LoraConfig(r=16))}, steps=3
    )
    fill_caches(options)
    peak = matmul_peak(options.device, options.precision)
    peers = ["grpo"] if options.quick else list(PEERS)
    results = alternate(list(SIDES), options.rounds) | alternate(peers, 1)
    for own in results.values():
        own["tokens_per_second"] = round(own["generated_tokens"] / own["seconds"], 1)
        if "useful_gflop" in own:
            own["share_of_matmul_peak"] = round(own["useful_gflop"] / own["seconds"] / peak, 3)
    tuned = results["tuned"]
    ratios = {
        "vs_stock": results["stock"]["seconds"] / tuned["seconds"],
        "vs_trl": tuned["tokens_per_second"] / max(results[name]["tokens_per_second"] for name in peers),
        "memory_vs_stock": tuned["peak_memory_gb"] / results["stock"]["peak_memory_gb"],
        "matmul_peak_gflops": peak,
    }
    report(options, results, ratios)
