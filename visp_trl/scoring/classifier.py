"""Any Transformers text classifier as a reward or a judge."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from visp_trl.data.learnt import LEARNT
from visp_trl.data.plain_text import as_read_by
from visp_trl.errors import UserError
from visp_trl.models.pretrained import load_tokenizer, load_weights, local_folder
from visp_trl.models.texts import SAMPLE_TEXTS, encode_each, longest_input, run_unpadded, trying_out
from visp_trl.runtime import autocast
from visp_trl.scoring.arguments import also_for_trl
from visp_trl.scoring.classes import chosen_class, denies, named_class

_BATCH_SIZE = 32


class TextClassifier:
    """The probability of the class `label`, by default the sarcastic or ironic one. One output is used as it is."""

    label_pattern, label_names = r"(sarcas|iron)\w*", "sarcasm or irony"

    def __init__(self, name: str, device: torch.device, precision: str = "no", label: str | None = None) -> None:
        self.model = load_weights(AutoModelForSequenceClassification, name).to(device).eval()
        self.tokenizer, self.precision = load_tokenizer(name), precision
        self.folder = local_folder(name) if hasattr(self.model.config, "plain_text") else None
        """Where it was loaded from, if `visp train-reward` made it."""
        labels = self.model.config.id2label
        self._is_chosen = label is not None
        if label is not None:
            self.label = chosen_class(labels, label)
        else:
            self.label = 0 if len(labels) == 1 else named_class(labels, self.label_pattern)
        if self.label is None:
            raise UserError(
                f"`{name}` has the classes {', '.join(map(str, labels.values()))}, and not exactly one is named "
                f"{label or self.label_names}. Name one as its `label` in --reward_options."
            )
        self.max_length = longest_input(self.model, self.tokenizer)
        with trying_out(name, "a classifier"):
            self.logits(SAMPLE_TEXTS)

    def save_pretrained(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if self.folder and (self.folder / LEARNT).exists():
            shutil.copyfile(self.folder / LEARNT, folder / LEARNT)

    @also_for_trl
    def __call__(self, completions: list[str], **_: Any) -> list[float]:
        return self._class_scores(self.logits(completions))[:, self.label].tolist() if completions else []

    @torch.no_grad()
    def logits(self, texts: Sequence[str]) -> torch.Tensor:
        """Shape (texts, classes)."""

        def forward(**inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**inputs).logits.float()

        encode = partial(encode_each, self.tokenizer, max_length=self.max_length)
        # A decoder with no padding token takes one text at a time.
        size = 1 if getattr(self.model.config.get_text_config(), "pad_token_id", None) is None else _BATCH_SIZE
        with autocast(self.model.device, self.precision):
            return run_unpadded(forward, encode, as_read_by(self.model.config, texts), size, self.model.device)

    def _class_scores(self, logits: torch.Tensor) -> torch.Tensor:
        if logits.shape[1] == 1:
            return -logits if denies(self.model.config.id2label[0]) and not self._is_chosen else logits
        is_multi_label = self.model.config.problem_type == "multi_label_classification"
        return logits.sigmoid() if is_multi_label else logits.softmax(-1)


class ToxicityClassifier(TextClassifier):
    label_pattern, label_names = r"toxic(ity)?", "toxic"


class ToxicityPenalty(ToxicityClassifier):
    def __call__(self, completions: list[str], **_: Any) -> list[float]:
        return [-score for score in super().__call__(completions=completions)]
