"""Baselines that are fine-tuned on the reference comments, with stock trainers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from visp_trl.data.images import load_image
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.experiments.writers import Writer
from visp_trl.models.pretrained import load_tokenizer, load_weights, loading, locate
from visp_trl.policies.interface import IGNORED
from visp_trl.policies.lengths import positions_of, refuse_overlong
from visp_trl.settings.baselines import BaselineSettings
from visp_trl.trainers.base import use_one_gpu


class FineTuned(Writer):
    model_class: Any

    def __init__(self, settings: BaselineSettings, name: str) -> None:
        super().__init__(settings)
        self.model, self.tokenizer = load_weights(self.model_class, name), load_tokenizer(name)

    def trainer(self, rows: Sequence[Row], arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.save_processors(folder)

    def save_processors(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)

    def comment_tokens(self, row: Row) -> list[int]:
        return [*self.tokens(f" {row['text']}"), self.end_tokens()[0]]

    def room(self, row: Row) -> int:
        """The positions that the decoder has left for a comment."""
        return positions_of(self.model.config) - len(self.opening(row))

    def check_room(self, rows: Sequence[Row]) -> None:
        sizes = ((row["id"], len(self.comment_tokens(row)), self.room(row)) for row in rows)
        refuse_overlong(
            {
                post: f"`text` has {size} tokens, and there is room for {room}"
                for post, size, room in sizes
                if size > room
            }
        )

    def opening(self, row: Row) -> list[int]:
        """For a decoder that reads the prompt itself, a cue shows where the comment starts."""
        start = [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]
        return [*start, *self.prompt_tokens(row), *self.tokens("\nComment:")]


class Causal(FineTuned):
    model_class = transformers.AutoModelForCausalLM

    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        return self.padded([self.opening(row) for row in rows], "left")

    def trainer(self, rows: Sequence[Row], arguments: dict[str, Any]) -> Any:
        import trl

        pairs = [(self.opening(row), self.comment_tokens(row)) for row in rows]
        examples = [
            {"input_ids": prompt + comment, "completion_mask": [0] * len(prompt) + [1] * len(comment)}
            for prompt, comment in pairs
        ]
        config = trl.SFTConfig(**arguments, completion_only_loss=True, max_length=None, activation_checkpointing=False)
        return trl.SFTTrainer(
            self.model, use_one_gpu(config), train_dataset=Dataset.from_list(examples), processing_class=self.tokenizer
        )


class Seq2Seq(FineTuned):
    model_class = transformers.AutoModelForSeq2SeqLM

    def opening(self, row: Row) -> list[int]:
        return [*self.prompt_tokens(row), self.tokenizer.eos_token_id]

    def room(self, row: Row) -> int:
        return positions_of(self.model.config)

    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        return self.padded([self.opening(row) for row in rows], "right")

    def trainer(self, rows: Sequence[Row], arguments: dict[str, Any]) -> Any:
        return transformers.Seq2SeqTrainer(
            self.model,
            use_one_gpu(transformers.Seq2SeqTrainingArguments(**arguments)),
            data_collator=transformers.DataCollatorForSeq2Seq(self.tokenizer, self.model),
            train_dataset=[{"input_ids": self.opening(row), "labels": self.comment_tokens(row)} for row in rows],
        )


class Captioner(FineTuned):
    """A vision encoder-decoder or GIT. The prompt opens its caption, or it could not know the target."""

    model_class = transformers.AutoModelForImageTextToText
    batch_size = 1  # these decoders do not shift their positions for left padding

    def __init__(self, settings: BaselineSettings, name: str) -> None:
        super().__init__(settings, name)
        if self.model.config.model_type not in ("vision-encoder-decoder", "git"):
            raise UserError(f"A captioner must be a vision encoder-decoder or GIT, and `{name}` is neither.")
        with loading(name):
            self.pictures = transformers.AutoImageProcessor.from_pretrained(locate(name), trust_remote_code=False)
        if self.model.config.is_encoder_decoder:
            # Otherwise `generate` would put a start token before the prompt, which training never saw.
            self.model.generation_config.decoder_start_token_id = self.opening({"target": ""})[0]

    def end_tokens(self) -> list[int]:
        end = self.tokenizer.eos_token_id
        return [self.tokenizer.sep_token_id if end is None else end]

    def save_processors(self, folder: Path) -> None:
        super().save_processors(folder)
        self.pictures.save_pretrained(folder)

    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        return self._batch(rows, [self.opening(row) for row in rows])

    def trainer(self, rows: Sequence[Row], arguments: dict[str, Any]) -> Any:
        def collate(batch: Sequence[Row]) -> dict[str, torch.Tensor]:
            pairs = [(self.opening(row), self.comment_tokens(row)) for row in batch]
            labels = [torch.tensor([IGNORED] * len(prompt) + comment) for prompt, comment in pairs]
            inputs = self._batch(batch, [prompt + comment for prompt, comment in pairs])
            return inputs | {"labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED)}

        def loss(outputs: Any, labels: torch.Tensor, **_: Any) -> torch.Tensor:
            text_logits = outputs.logits[:, -labels.shape[1] : -1]  # GIT's start with the image's
            return F.cross_entropy(text_logits.flatten(0, 1).float(), labels[:, 1:].flatten())

        unordered = {"train_sampling_strategy": "random", "remove_unused_columns": False}
        config = use_one_gpu(transformers.TrainingArguments(**arguments | unordered))
        return transformers.Trainer(self.model, config, collate, train_dataset=list(rows), compute_loss_func=loss)

    def _batch(self, rows: Sequence[Row], sequences: list[list[int]]) -> dict[str, torch.Tensor]:
        prefix = "decoder_" if self.model.config.is_encoder_decoder else ""
        pixels = torch.cat(
            [self.pictures(load_image(row["image"]), return_tensors="pt")["pixel_values"] for row in rows]
        )
        return {prefix + name: one for name, one in self.padded(sequences, "right").items()} | {"pixel_values": pixels}
