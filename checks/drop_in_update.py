"""Train a small model with TRL's GRPOTrainer and with ours, and fail unless they agree. A launcher may start it.

With vLLM, which draws other completions at each start, ours trains alone: after large steps, vLLM must still give its
samples the trainer's log-probabilities, which it does only if the weights have reached it.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from accelerate import PartialState
from datasets import Dataset
from torch.distributed.tensor import DTensor

import visp_trl
from visp_trl.engine.sharing import shared_decoder
from visp_trl.models.tiny_vlm import smolvlm_parts

_PROMPTS = [f"{number} " + "the cat sat on the mat and " * 20 for number in range(8)]


def save_model(folder: Path) -> None:
    """Its heads are as wide as FlashAttention and vLLM need."""
    tokenizer = smolvlm_parts(_PROMPTS)[1].tokenizer
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, vocab_size=len(tokenizer), pad_token_id=0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def fixed_rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
    """The same completions for both trainers, whatever their rounding."""
    completions = [[20 + row * step % 50 for step in range(4 + row)] for row in range(len(prompts))]
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids) % 7) for ids in completion_ids]


def weights(model: torch.nn.Module) -> torch.Tensor:
    whole = (weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in model.parameters())
    return torch.cat([weight.detach().float().flatten().cpu() for weight in whole])


def train(library: Any, arguments: argparse.Namespace) -> tuple[Any, torch.Tensor]:
    """Returns the trainer, and the change in its weights."""
    settings = {"max_steps": 3, "optim": "sgd", "learning_rate": 1.0, "beta": 0.1, "logging_steps": 1}
    settings |= {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    config = trl.GRPOConfig(
        str(arguments.folder / library.__name__),
        **settings,
        max_completion_length=16,
        model_init_kwargs={"attn_implementation": arguments.attention, "dtype": torch.float32},
        bf16=arguments.bf16,
        use_cpu=not torch.cuda.is_available(),
        use_vllm=arguments.vllm,
        save_strategy="no",
        report_to=[],
    )
    data, rollout = Dataset.from_dict({"prompt": _PROMPTS}), None if arguments.vllm else fixed_rollout
    trainer = library.GRPOTrainer(str(arguments.folder / "model"), reward, config, data, rollout_func=rollout)
    before = weights(trainer.model)
    trainer.train()
    return trainer, weights(trainer.model) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--attention", default="sdpa")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--vllm", action="store_true")
    arguments = parser.parse_args()
    with PartialState().main_process_first():
        if PartialState().is_main_process:
            save_model(arguments.folder / "model")
    trainer, ours = train(visp_trl, arguments)
    decoder = shared_decoder(trainer.model)
    if decoder is None or "shared" not in decoder.told:
        raise SystemExit("No prompt was shared.")
    if arguments.vllm:
        error, limit = trainer.state.log_history[-2]["sampling/sampling_logp_difference/mean"], 0.05
    else:
        theirs = train(trl, arguments)[1]
        error, limit = float((ours - theirs).norm() / theirs.norm()), 0.1 if arguments.bf16 else 0.01
    if not error < limit:
        raise SystemExit(f"They differ by {error:.1e}.")
    print(f"differs by {error:.1e}")


if __name__ == "__main__":
    main()
