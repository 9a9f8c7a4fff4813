"""Time whole GRPO steps (rollout, reward, reference, update) on SmolVLM-256M: ours, and TRL's `GRPOTrainer`.

A step is 4 prompts with 8 comments each. The last line is JSON: `vs_trl` is TRL's time over ours on new pictures,
`vs_trl_cached` the same on pictures seen before, and `memory_vs_trl` our peak over TRL's. TRL keeps nothing of a
picture, so its one time serves both. `--quick` times one step, after an untimed one of two comments. On a CPU,
TRL's head would also score the prompt's positions, which on a GPU it does not, so its side is spared that.
"""

import argparse
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import vlm_workload as job
from harness import Clock, alternate, matmul_peak, parse_arguments, report, training_options
from PIL import Image

from visp_trl.data.rows import Row

PROMPTS, K, MICRO_BATCH, BETA = 4, 8, 8, 0.04
# Its fastest that run without vLLM or Liger. With one iteration, it makes no pass for the old log-probabilities.
TRL_SETTINGS = {"gradient_checkpointing": False, "disable_dropout": True, "num_iterations": 1, "loss_type": "grpo"}


def cheap_reward(clock: Clock, completion_ids: list[list[int]], **_: Any) -> list[float]:
    with clock.phase("reward"):
        clock.totals["generated_tokens"] += sum(map(len, completion_ids))
        return [float(len(ids)) for ids in completion_ids]


def tuned_side(arguments: argparse.Namespace) -> dict[str, Any]:
    """The main job's own trainer."""
    from visp_trl import PPOConfig, PPOTrainer
    from visp_trl.policies.collation import PromptEncoder
    from visp_trl.policies.lora import add_lora
    from visp_trl.trainers.reference import MovingAverageReference

    (policy, processor), clock = job.load_ours(arguments), Clock(arguments.device, warm_up=False)
    job.count_tower(policy, clock)
    job.end_ours_on_time(policy, processor)
    model = add_lora(policy, job.lora())

    def train(rows: list[Row], prompts: int, k: int) -> dict[str, float]:
        with (
            TemporaryDirectory() as folder,
            clock.timing(PPOTrainer, "draw", "rollout"),
            clock.timing(PromptEncoder, "read", "tower"),
            clock.timing(MovingAverageReference, "__call__", "reference"),
            clock.timing(PPOTrainer, "training_step", "update"),
        ):
            sizes = {"per_device_train_batch_size": MICRO_BATCH // K, "gradient_accumulation_steps": prompts}
            options = training_options(arguments, folder) | sizes | {"max_steps": len(rows) // prompts}
            config = PPOConfig(**options, algorithm="grpo", k=k, kl_coef=BETA)
            reward = partial(cheap_reward, clock)
            PPOTrainer(
                model, config, reward=reward, processing_class=processor, train_dataset=rows, callbacks=[clock]
            ).train()
        return clock.means()

    train(*_warm_up(arguments))
    rows = job.posts(PROMPTS, arguments.steps)
    new, cached = train(rows, PROMPTS, K), train(rows, PROMPTS, K)
    prompt_tokens = sum(len(chat.ids) for chat in processor(rows)["chats"]) // arguments.steps
    needed = job.needed_gflop(policy, PROMPTS, prompt_tokens, round(new["generated_tokens"]), passes=4)
    return new | {
        "cached_seconds": cached["seconds"],
        "cached_tower_calls": cached.get("tower_calls", 0),
        "needed_gflop": needed,
    }


def trl_side(arguments: argparse.Namespace) -> dict[str, Any]:
    import trl
    from datasets import Dataset

    from visp_trl.engine.trl_trainers import score_labels_only

    (stock, processor), clock = job.load_stock(arguments), Clock(arguments.device, warm_up=False)
    job.count_tower(stock, clock)
    job.end_stock_on_time(stock, processor, clock)
    model = stock

    def reward(**columns: Any) -> list[float]:
        return cheap_reward(clock, **columns)

    def train(rows: list[Row], prompts: int, k: int) -> dict[str, float]:
        nonlocal model
        chats = [
            {"prompt": [{"role": "user", "content": row["prompt"]}], "image": Image.open(row["image"])} for row in rows
        ]
        with (
            TemporaryDirectory() as folder,
            clock.timing(trl.GRPOTrainer, "training_step", "whole"),
            clock.timing(trl.GRPOTrainer, "compute_loss", "update"),
        ):
            sizes = {"per_device_train_batch_size": min(k, MICRO_BATCH), "gradient_accumulation_steps": prompts}
            options = training_options(arguments, folder) | sizes | {"max_steps": len(rows) // prompts}
            options |= {"num_generations": k, "max_completion_length": job.MAX_NEW_TOKENS, "beta": BETA}
            options |= {"shuffle_dataset": False}
            trainer = trl.GRPOTrainer(
                model,
                reward,
                trl.GRPOConfig(**options, **TRL_SETTINGS),
                Dataset.from_list(chats),
                processing_class=processor,
                peft_config=job.lora(),
                callbacks=[clock],
            )
            score_labels_only(trainer.model)
            with clock.timing(trainer.accelerator, "backward", "update"):
                trainer.train()
            model = trainer.model.unload()
        return clock.means()

    train(*_warm_up(arguments))
    means = train(job.posts(PROMPTS, arguments.steps), PROMPTS, K)
    rest = means.pop("whole_seconds") - sum(means[f"{name}_seconds"] for name in ("rollout", "reward", "update"))
    return means | {"reference_seconds": rest}


def _warm_up(arguments: argparse.Namespace) -> tuple[list[Row], int, int]:
    prompts, k = (1, 2) if arguments.quick else (PROMPTS, K)
    return job.posts(prompts, 1, seed=0), prompts, k


if __name__ == "__main__":
    sides = {"tuned": tuned_side, "trl": trl_side}
    given = parse_arguments(__doc__, sides, steps=2, add_flags=job.add_flags)
    job.model_name(given)
    peak, results = matmul_peak(given.device, given.precision), alternate(list(sides), given.rounds)
    ours, theirs = results["tuned"], results["trl"]
    for own in results.values():
        own["share_of_matmul_peak"] = round(ours["needed_gflop"] / own["seconds"] / peak, 3)
    print(f"TRL's settings: {TRL_SETTINGS}")
    ratios = {
        "vs_trl": theirs["seconds"] / ours["seconds"],
        "vs_trl_cached": theirs["seconds"] / ours["cached_seconds"],
        "memory_vs_trl": ours["peak_memory_gb"] / theirs["peak_memory_gb"],
        "matmul_peak_gflops": peak,
    }
    report(given, results, ratios)
