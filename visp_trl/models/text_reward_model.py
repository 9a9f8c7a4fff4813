"""A text reward model, as it is trained. Saved, it is a stock classifier with one output."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from visp_trl.data.rows import Row
from visp_trl.data.text import as_read_by
from visp_trl.errors import UserError
from visp_trl.models.pretrained import load_tokenizer, load_with_new_head, public_name
from visp_trl.models.texts import SAMPLE_TEXTS, encode_each, longest_whole_input, spare_token, trying_out
from visp_trl.runtime import autocast

# On a CPU, one more pass through the weights costs about as much as this many tokens.
_TOKENS_PER_PASS = 48


class TextRewardModel:
    """Scores each row's `text`."""

    def __init__(self, name: str, precision: str, *, max_length: int | None, plain_text: bool) -> None:
        self.model, self.tokenizer, self.precision = _with_one_output(name), load_tokenizer(name), precision
        room = longest_whole_input(self.model, self.tokenizer)
        self.max_length = min(max_length or room, room)
        """The most tokens of a completion that it learns from. None is cut."""
        config = self.model.config
        config.update({"plain_text": plain_text, "sources": getattr(config, "sources", {"model": public_name(name)})})
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = spare_token(self.tokenizer)
        # A few thousand texts hold few of the words, and this is a third of what the optimizer would go through.
        self.model.get_input_embeddings().requires_grad_(False)
        for module in self.model.modules():
            if isinstance(module, nn.Dropout):  # as in TRL: both sides of a pair meet the same network
                module.p = 0.0
        with trying_out(name, "a reward for text"):
            self([{"text": text} for text in SAMPLE_TEXTS])

    def save_pretrained(self, folder: Path) -> None:
        self.model.save_pretrained(folder, save_original_format=False)
        self.tokenizer.save_pretrained(folder)

    export = save_pretrained

    def encode(self, rows: Sequence[Row]) -> list[list[int]]:
        texts = as_read_by(self.model.config, [row["text"] for row in rows])
        return encode_each(self.tokenizer, texts)["input_ids"]

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        """The (rows,) scores."""
        encoded, device = self.encode(rows), self.model.device
        order = sorted(range(len(rows)), key=lambda place: len(encoded[place]))
        sizes = pass_sizes([len(encoded[place]) for place in order]) if device.type == "cpu" else [len(rows)]
        scores = []
        for indices in torch.tensor(order).split(sizes):
            ids = pad_sequence([torch.tensor(encoded[index]) for index in indices], batch_first=True, padding_value=-1)
            mask, ids = (ids >= 0).to(device), ids.masked_fill(ids < 0, self.model.config.pad_token_id).to(device)
            with autocast(device, self.precision):
                scores.append(self.model(input_ids=ids, attention_mask=mask.long()).logits[:, 0].float())
        return torch.cat(scores)[torch.tensor(order).argsort()]


def pass_sizes(lengths: Sequence[int]) -> list[int]:
    """How many of the texts, shortest first, go in each pass. A cut is made where it saves more than it costs."""
    saved, cut = max((count * (lengths[-1] - length), count) for count, length in enumerate(lengths, 1))
    return [*pass_sizes(lengths[:cut]), *pass_sizes(lengths[cut:])] if saved > _TOKENS_PER_PASS else [len(lengths)]


def _with_one_output(name: str) -> Any:
    """Load a model as a classifier with one output. Only the head may be new."""
    head = {"id2label": {0: "reward"}, "label2id": {"reward": 0}, "problem_type": "regression"}
    model, new = load_with_new_head(AutoModelForSequenceClassification, name, **head)
    if lacking := [key for key in new if key.startswith(f"{model.base_model_prefix}.") and ".pooler." not in key]:
        raise UserError(f"`{name}` lacks {len(lacking)} weights, such as {min(lacking)}. Choose another --model.")
    return model
