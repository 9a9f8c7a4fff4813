"""Time whole PPO steps of the ViSP family (rollout, reward, reference, update) at batch 16 and k = 5.

The last line is JSON, in which `vs_stock` is the time of the same algorithm from stock parts over ours.
`--side lora` times the tuned step with LoRA, which the comparison leaves out.
"""

import argparse
import copy
from collections.abc import Sequence
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import stock
import torch
from harness import Clock, alternate, matmul_peak, parse_arguments, report, training_options
from peft import LoraConfig
from workload import Job, K, add_flags, fill_caches, load_job

from visp_trl import PPOConfig, PPOTrainer
from visp_trl.policies.collation import PromptEncoder, to_device
from visp_trl.runtime import autocast
from visp_trl.scoring.mix import Reward, RewardMix
from visp_trl.settings.schema import RLSettings
from visp_trl.trainers.reference import MovingAverageReference

ALGORITHM = RLSettings(k=K, num_passes=1, ramp=0)


def tuned_side(arguments: argparse.Namespace, peft_config: Any = None) -> dict[str, Any]:
    """The main job's own trainer."""
    job, clock = load_job(arguments), Clock(arguments.device)

    class CountingTrainer(PPOTrainer):
        def collect_rollouts(self, batches: Sequence[dict[str, Any]]) -> Any:
            with clock.phase("collect"):
                (rollout,) = super().collect_rollouts(batches)
            _count(clock, job, rollout.prompt, rollout.labels, rollout.candidates.mask)
            return [rollout]

    with (
        TemporaryDirectory() as folder,
        clock.timing(RewardMix, "score", "reward"),
        clock.timing(MovingAverageReference, "__call__", "reference"),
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
    collator = PromptEncoder(policy, processor, arguments.precision)
    rules = processor.sampling_rules(min_new_tokens=job.min_new_tokens)
    reference = copy.deepcopy(policy, {id(policy.image_encoder): policy.image_encoder})
    pairs = [pair for pair in zip(policy.parameters(), reference.parameters(), strict=True) if pair[0].requires_grad]
    trained = [weight for weight, _ in pairs]
    optimizer = torch.optim.AdamW(trained, lr=1e-8, fused=True)
    precision = partial(autocast, device, arguments.precision)

    for rows in job.batches():
        with clock.phase("rollout"), precision():
            prompt, labels = (
                to_device(collator(rows), device),
                processor.completion_labels([row["text"] for row in rows]),
            )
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


def _count(clock: Clock, job: Job, prompt: dict[str, Any], labels: Any, mask: torch.Tensor) -> None:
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

if __name__ == "__main__":
    options = parse_arguments(
        __doc__, SIDES | {"lora": partial(tuned_side, peft_config=LoraConfig(r=16))}, steps=3, add_flags=add_flags
    )
    fill_caches(options)
    peak = matmul_peak(options.device, options.precision)
    results = alternate(list(SIDES), options.rounds)
    for own in results.values():
        own["tokens_per_second"] = round(own["generated_tokens"] / own["seconds"], 1)
        own["share_of_matmul_peak"] = round(own["useful_gflop"] / own["seconds"] / peak, 3)
    tuned = results["tuned"]
    ratios = {
        "vs_stock": results["stock"]["seconds"] / tuned["seconds"],
        "memory_vs_stock": tuned["peak_memory_gb"] / results["stock"]["peak_memory_gb"],
        "matmul_peak_gflops": peak,
    }
    report(options, results, ratios)
