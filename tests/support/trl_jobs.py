"""Tiny jobs that run under TRL's trainers and under ours."""

import copy
from types import SimpleNamespace

import torch
import trl
from architectures import count_rows, image, language_model
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.tensor import DTensor

from visp_trl.models import tiny_vlm

COMMON = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "max_grad_norm": 0.0, "use_cpu": True, "bf16": False}
COMMON |= {
    "report_to": [],
    "save_strategy": "no",
    "disable_tqdm": True,
    "logging_steps": 1,
    "gradient_checkpointing": False,
}
ONLINE = {
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "max_completion_length": 6,
    "beta": 0.1,
}
QUESTIONS = [
    f"describe this picture of a cat on the mat, and say what is {word}"
    for word in ("it", "on it", "this", "a cat sits")
]
DECODER_ONLY = r".*(text|language|^)_?model\.layers\..*(q|v|down)_proj"


def text_parts(kind="llama"):
    tokenizer = tiny_vlm.smolvlm_parts(QUESTIONS)[1].tokenizer
    model = language_model(kind, vocab_size=len(tokenizer))
    # A fifth of the tokens end a completion, so that their lengths differ.
    model.generation_config.eos_token_id = [2, *range(10, len(tokenizer), 5)]
    return model, tokenizer


def text_rows():
    return [{"prompt": question} for question in QUESTIONS]


def image_rows(counts=(1, 2, 1, 1)):
    return [
        {
            "prompt": [{"role": "user", "content": "what is it"}],
            "images": [image(10 * row + at, (64, 48 + 40 * at)) for at in range(count)],
        }
        for row, count in enumerate(counts)
    ]


def pairs(rows):
    def answer(row, text):
        return text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]

    return [
        row | {"chosen": answer(row, " a cat sits"), "rejected": answer(row, " a mat is on this picture")}
        for row in rows
    ]


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def train(library, name, parts, rows, folder, lora=None, subclass=None, arguments=None, **settings):
    model, processor = parts
    if not model.name_or_path:  # TRL loads the reference from there
        model.save_pretrained(folder / "base")
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        model.name_or_path = model.config._name_or_path = str(folder / "base")
    torch.manual_seed(0)
    config = getattr(trl, f"{name}Config")(
        str(folder / library.__name__),
        **COMMON | ({"per_device_train_batch_size": 2} if name == "DPO" else ONLINE) | settings,
    )
    given = {"args": config, "train_dataset": Dataset.from_list(rows), "processing_class": copy.deepcopy(processor)}
    given |= {"peft_config": lora and LoraConfig(r=4, init_lora_weights=False, **lora)} | (
        {} if name == "DPO" else {"reward_funcs": reward}
    )
    trainer_class = getattr(library, f"{name}Trainer")
    trainer = (subclass(trainer_class) if subclass else trainer_class)(
        copy.deepcopy(model), **given | (arguments or {})
    )
    before, counts = trained_weights(trainer.model), count_rows(trainer.model.get_decoder().norm)
    trainer.train()
    update = {name: weight - before[name] for name, weight in trained_weights(trainer.model).items()}
    assert any(change.any() for change in update.values())
    return SimpleNamespace(trainer=trainer, update=update, tokens=sum(counts), log=trainer.state.log_history[:-1])


def trained_weights(model):
    weights = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    return {
        name: weight.full_tensor() if isinstance(weight, DTensor) else weight.clone()
        for name, weight in weights.items()
    }
