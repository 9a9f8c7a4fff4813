"""Any Transformers text classifier as a reward or a judge."""

import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from visp_trl.errors import UserError
from visp_trl.models.pretrained import load_tokenizer, load_weights
from visp_trl.runtime import autocast

_BATCH_SIZE = 32
_MAX_LENGTH = 128


class TextClassifier:
    """The probability of the class named sarcasm or irony, else of the second of two. One output is used as it is."""

    label_pattern, label_names = r"(sarcas|iron)\w*", "sarcasm or irony"

    def __init__(self, name: str, device: torch.device, precision: str = "no") -> None:
        self.model = load_weights(AutoModelForSequenceClassification, name, use_safetensors=True).to(device).eval()
        self.tokenizer, self.precision = load_tokenizer(name), precision
        labels = self.model.config.id2label
        named = [index for index, label in labels.items() if re.fullmatch(self.label_pattern, label, re.IGNORECASE)]
        if len(named) != 1 and len(labels) > 2:
            raise UserError(
                f"`{name}` has the classes {', '.join(labels.values())}, and none is named {self.label_names}. "
                "Write a plug-in that picks one: see rewards/README.md."
            )
        self.label = named[0] if len(named) == 1 else len(labels) - 1

    def save_pretrained(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def __call__(self, completions: list[str], **_: Any) -> list[float]:
        texts = sorted(set(completions), key=lambda text: (len(text), text))
        scores: list[float] = []
        with autocast(self.model.device, self.precision):
            for start in range(0, len(texts), _BATCH_SIZE):
                batch = texts[start : start + _BATCH_SIZE]
                inputs = self.tokenizer(
                    batch, padding=True, truncation=True, max_length=_MAX_LENGTH, return_tensors="pt"
                )
                logits = self.model(**inputs.to(self.model.device)).logits.float()
                scores += self._class_scores(logits)[:, self.label].tolist()
        by_text = dict(zip(texts, scores, strict=True))
        return [by_text[text] for text in completions]

    def _class_scores(self, logits: torch.Tensor) -> torch.Tensor:
        if logits.shape[1] == 1:
            return logits
        is_multi_label = self.model.config.problem_type == "multi_label_classification"
        return logits.sigmoid() if is_multi_label else logits.softmax(-1)


class ToxicityClassifier(TextClassifier):
    label_pattern, label_names = r"toxic(ity)?", "toxic"


class ToxicityPenalty(ToxicityClassifier):
    def __call__(self, completions: list[str], **_: Any) -> list[float]:
        return [-score for score in super().__call__(completions)]
