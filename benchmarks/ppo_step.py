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
from harness import Clock, Figures, Side, alternate, matmul_peak, parse_arguments, report, training_options
from peft import LoraConfig
from workload import Job, K, add_flags, fill_caches, load_job

from visp_trl import PPOConfig, PPOTrainer
from visp_trl.policies.collation import PromptEncoder, to_device
from visp_trl.runtime import autocast
from visp_trl.scoring.weighted_sum import WeightedReward, WeightedSum
from visp_trl.settings.schema import RLSettings
from visp_trl.trainers.reference import MovingAverageReference
from visp_trl.trainers.rollout import Rollout

ALGORITHM = RLSettings(k=K, num_passes=1, ramp=0)


def tuned_side(arguments: argparse.Namespace, peft_config: LoraConfig | None = None) -> Figures:
    """Time `PPOTrainer`, as a run uses it."""
    job, clock = load_job(arguments), Clock(arguments.device)

    class CountingTrainer(PPOTrainer):
        def collect_rollouts(self, batches: Sequence[dict[str, Any]]) -> list[Rollout]:
            with clock.phase("collect"):
                (rollout,) = super().collect_rollouts(batches)
            assert rollout.labels is not None
            _count_work(clock, job, rollout.prompt, rollout.labels, rollout.candidates.mask)
            return [rollout]

    with (
        TemporaryDirectory() as folder,
        clock.timing(WeightedSum, "score", "reward"),
        clock.timing(MovingAverageReference, "__call__", "reference"),
    ):
        algorithm = ALGORITHM.model_dump() | {"min_new_tokens": job.min_new_tokens}
        CountingTrainer(
            job.policy,
            PPOConfig(**training_options(arguments, folder), **algorithm),
            reward=WeightedSum([WeightedReward("dip", job.reward)]),
            processing_class=job.processor,
            peft_config=peft_config,
            train_dataset=job.rows,
            callbacks=[clock],
        ).train()
    means = clock.means()
    collect = means.pop("collect_seconds")
    rollout = collect - means["reward_seconds"] - means["reference_seconds"]
    return {"rollout_seconds": rollout, **means, "update_seconds": means["seconds"] - collect}


def stock_side(arguments: argparse.Namespace) -> Figures:
    """Time the same steps in a plain loop over `stock.py`."""
    job, clock, device = load_job(arguments), Clock(arguments.device), arguments.device
    policy, processor, cache = job.policy.eval(), job.processor, job.reward.cache
    assert cache
    encoder = PromptEncoder(policy, processor, arguments.precision)
    rules = processor.sampling_rules(min_new_tokens=job.min_new_tokens)
    reference = copy.deepcopy(policy, {id(policy.image_encoder): policy.image_encoder})
    pairs = [pair for pair in zip(policy.parameters(), reference.parameters(), strict=True) if pair[0].requires_grad]
    trained = [weight for weight, _ in pairs]
    optimizer = torch.optim.AdamW(trained, lr=1e-8, fused=True)
    precision = partial(autocast, device, arguments.precision)

    for rows in job.batches():
        with clock.phase("rollout"), precision():
            prompt = to_device(encoder(rows), device)
            labels = processor.completion_labels([row["text"] for row in rows])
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
        _count_work(clock, job, prompt, labels, mask)
        clock.on_step_end()
    return clock.means()


def _count_work(clock: Clock, job: Job, prompt: dict[str, Any], labels: torch.Tensor, mask: torch.Tensor) -> None:
    """Count the step's tokens and its matrix products on real tokens: 2 FLOPs a weight forward, 4 more backward."""

    def size(module: torch.nn.Module, shared: bool = False) -> int:
        once_a_prompt = ("encoder_attn.k_proj.weight", "encoder_attn.v_proj.weight")
        matrices = {name: weight for name, weight in module.named_parameters() if weight.ndim == 2}
        return sum(weight.numel() for name, weight in matrices.items() if name.endswith(once_a_prompt) == shared)

    bart, generated = job.policy.text_model, int(mask.sum())
    per_prompt_token = size(bart.get_encoder().layers) + size(bart.get_decoder().layers, shared=True)
    per_completion_token = size(bart.get_decoder().layers) + size(bart.lm_head)
    # The rollout and the reference policy each make a forward pass, and the update goes forward and backward.
    flops = 10 * (per_prompt_token * int(prompt["attention_mask"].sum()) + per_completion_token * generated)
    flops += 6 * per_completion_token * int((labels >= 0).sum())
    clock.totals["useful_gflop"] += (flops + 2 * size(job.reward.model.text_tower.encoder) * generated) / 1e9
    clock.totals["generated_tokens"] += generated


SIDES: dict[str, Side] = {"tuned": tuned_side, "stock": stock_side}

if __name__ == "__main__":
    options = parse_arguments(
        __doc__, SIDES | {"lora": partial(tuned_side, peft_config=LoraConfig(r=16))}, steps=3, add_flags=add_flags
    )
    fill_caches(options)
    peak = matmul_peak(options.device, options.precision)
    results = alternate(list(SIDES), options.rounds)
    for figures in results.values():
        figures["tokens_per_second"] = round(figures["generated_tokens"] / figures["seconds"], 1)
        figures["share_of_matmul_peak"] = round(figures["useful_gflop"] / figures["seconds"] / peak, 3)
    tuned = results["tuned"]
    ratios = {
        "vs_stock": results["stock"]["seconds"] / tuned["seconds"],
        "memory_vs_stock": tuned["peak_memory_gb"] / results["stock"]["peak_memory_gb"],
        "matmul_peak_gflops": peak,
    }
    report(options, results, ratios)
