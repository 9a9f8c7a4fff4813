"""TRL's RLOO and GRPO trainers on GPT-2, with the same prompts, comment lengths and reward."""

import argparse
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from harness import Clock, training_options
from workload import BATCH, MAX_NEW_TOKENS, MIN_NEW_TOKENS, SEED, K, end_logit, load_job, word_tokenizer

_QUICK_PROMPTS = 4
_MICRO_BATCH = 20  # a whole step's activations would not fit in a laptop's memory


def peer_side(algorithm: str, arguments: argparse.Namespace) -> dict[str, Any]:
    import trl
    from datasets import Dataset

    job = load_job(arguments)
    prompts = _QUICK_PROMPTS if arguments.quick else BATCH
    # A step takes minutes on a CPU, so there one is timed, and start-up is a negligible part of it.
    on_cpu = arguments.device.type == "cpu"
    clock = Clock(arguments.device, warm_up=not on_cpu)
    rows = [row for batch in job.batches()[1 if on_cpu else 0 :] for row in batch[:prompts]]
    lengths = [int(job.processor.encode_prompts([row])["attention_mask"].sum()) for row in rows]
    dataset = [
        {"prompt": " ".join(["w5"] * size), "path": row["image"]} for size, row in zip(lengths, rows, strict=True)
    ]

    def reward(completions: list[str], completion_ids: list[list[int]], path: list[str], **_: Any) -> list[float]:
        clock.totals["generated_tokens"] += sum(map(len, completion_ids))
        with clock.phase("reward"):
            return job.reward.score(completions, path)

    with TemporaryDirectory() as folder:
        _random_gpt2().save_pretrained(folder)
        micro_batch = _MICRO_BATCH if on_cpu else prompts * K
        options = training_options(arguments, folder) | {
            "max_steps": 1 if on_cpu else arguments.steps + 1,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": prompts * K // micro_batch,
            "gradient_checkpointing": False,
            "disable_dropout": True,
            "shuffle_dataset": False,
            "num_generations": K,
            "max_completion_length": MAX_NEW_TOKENS,
            "generation_kwargs": {"min_new_tokens": MIN_NEW_TOKENS},
            "beta": 0.05,
        }
        getattr(trl, f"{algorithm}Trainer")(
            model=folder,
            reward_funcs=reward,
            args=getattr(trl, f"{algorithm}Config")(**options),
            train_dataset=Dataset.from_list(dataset),
            processing_class=word_tokenizer(transformers.GPT2Config().vocab_size, "$A"),
            callbacks=[clock],
        ).train()
    return clock.means() | {"prompts": prompts}


@torch.no_grad()
def _random_gpt2() -> Any:
    """Channel 0 of the last state is a constant that only the end token reads."""
    torch.manual_seed(SEED)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, pad_token_id=1, eos_token_id=2))
    embeddings, norm = model.lm_head.weight, model.transformer.ln_f
    norm.weight[0], norm.bias[0] = 0, end_logit(embeddings)
    embeddings[:, 0], embeddings[2] = 0, 0
    embeddings[2, 0] = 1
    return model
