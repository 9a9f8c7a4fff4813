"""Train the independent judge: a text classifier that no reward, ranking or checkpoint choice ever uses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, set_seed

from visp_trl.data.tables.reading import read_text
from visp_trl.data.text import judge_spelling
from visp_trl.errors import UserError
from visp_trl.jobs.folder import JobFolder
from visp_trl.jobs.outputs import check_outputs
from visp_trl.models.pretrained import load_tokenizer, loading, locate, public_name
from visp_trl.models.texts import longest_input, trying_out
from visp_trl.runtime import machine_arguments
from visp_trl.sarcasm.dip.metrics import classification_metrics
from visp_trl.scoring.builtin.classifier import JUDGE_RESULT, TextClassifier
from visp_trl.storage import STAMP, write_json
from visp_trl.trainers.base import BaseConfig, BaseTrainer

Example = tuple[str, int]


class _JudgeTrainer(BaseTrainer):
    def row_lengths(self) -> Sequence[int]:
        return [len(self.processing_class.tokenize(text)) for text, _ in self.train_dataset]


def train_judge(
    data: Path,
    folder: Path,
    name: str,
    *,
    epochs: float,
    learning_rate: float,
    seed: int,
    device: torch.device,
    precision: str,
) -> dict[str, Any]:
    """Fine-tune a text classifier to detect irony, and save it.

    Args:
        data: A folder in TweetEval's layout: `train_text.txt` and `train_labels.txt`, and so for `val` and `test`.
        folder: Where the judge is saved.
        name: The folder or Hub id of the pretrained model.
        epochs: Passes over the training texts.
        learning_rate: AdamW's peak rate.
        seed: Seeds the new head and the batches.
        device: Where it trains.
        precision: `no`, `bf16` or `fp16`.

    Returns:
        What `judge.json` stores, with the figures on the validation and test splits.
    """
    check_outputs(folders=[folder], inputs=[])  # an empty folder holds no input
    job = JobFolder(folder, "new judge", end_mark=JUDGE_RESULT)
    job.refuse_other_files()
    train, validation, test = (_read_split(data, split) for split in ("train", "val", "test"))
    if len({label for _, label in train}) < 2:
        raise UserError(f"{data / 'train_labels.txt'} needs both ironic (1) and plain (0) texts.")
    set_seed(seed)
    tokenizer = load_tokenizer(name)
    with loading(name):
        model = AutoModelForSequenceClassification.from_pretrained(
            locate(name), dtype=torch.float32, id2label={0: "plain", 1: "irony"}
        )

    def collate(examples: Sequence[Example]) -> dict[str, Any]:
        texts, labels = zip(*examples, strict=True)
        inputs = tokenizer(list(texts), padding=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor(labels)}

    limit = longest_input(model, tokenizer)
    for split, examples in (("train", train), ("val", validation), ("test", test)):
        lengths = map(len, tokenizer([text for text, _ in examples], verbose=False)["input_ids"])
        if line := next((line for line, length in enumerate(lengths, 1) if length > limit), None):
            raise UserError(f"{data / f'{split}_text.txt'} line {line} is over the model's {limit} tokens. Shorten it.")
    with trying_out(name, "a judge"):
        model(**collate(train[:2]))

    with job.locked(), job.finishing() as scratch:
        job.refuse_other_files()  # another command may have finished while the model loaded
        values: dict[str, Any] = {"output_dir": str(scratch), "seed": seed}
        values |= {"num_train_epochs": epochs, "learning_rate": learning_rate}
        values |= {"per_device_train_batch_size": 32, "warmup_steps": 0.1, "logging_steps": 20, "save_strategy": "no"}
        values |= machine_arguments(device, precision)
        trainer = _JudgeTrainer(
            model, BaseConfig(**values), train_dataset=train, data_collator=collate, processing_class=tokenizer
        )
        trainer.train()
        trainer.save_model()
        judge = TextClassifier(str(scratch), device, precision)
        result = {**STAMP, "model": public_name(name), "epochs": epochs, "training_texts": len(train)}
        for split, examples in (("validation", validation), ("test", test)):
            texts, labels = zip(*examples, strict=True)
            result[split] = classification_metrics(labels, judge(list(texts)))
        write_json(scratch / JUDGE_RESULT, result)
    return result


def _read_split(folder: Path, split: str) -> list[Example]:
    texts = read_text(folder / f"{split}_text.txt").rstrip("\n").split("\n")
    labels = read_text(folder / f"{split}_labels.txt").split()
    if len(texts) != len(labels) or not set(labels) <= {"0", "1"}:
        raise UserError(
            f"{folder / f'{split}_labels.txt'} must hold a 0 or a 1 for each of the {len(texts)} lines of text."
        )
    return [(judge_spelling(text), int(label)) for text, label in zip(texts, labels, strict=True)]
