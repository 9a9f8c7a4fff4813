"""A local Transformers model as a judge."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

from visp_trl.engine.sharing import share_prompts, shared_decoder
from visp_trl.errors import UserError
from visp_trl.models.adapters import StockAdapter
from visp_trl.models.kernels import without_cudnn_plans
from visp_trl.models.pretrained import load_config, load_weights, loading, locate
from visp_trl.models.texts import longest_input
from visp_trl.runtime import DTYPES
from visp_trl.scoring.llm.rubric import Question
from visp_trl.scoring.reward import hash_weights
from visp_trl.storage import digest

_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForImageTextToText")
_VALUES_PER_WEIGHT = 4096
_QUESTIONS_PER_BATCH = 16
_BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_SHARE_OF_CHANCE = 0.1


class LocalModel:
    """Rates without generating: the rating is the mean of its distribution over the digits."""

    def __init__(self, name: str, scale: int, device: torch.device, precision: str) -> None:
        adapter = StockAdapter.find(name)
        config = load_config(adapter.base if adapter else name)
        if config.is_encoder_decoder or not any(kind.endswith(_GENERATIVE) for kind in config.architectures or ()):
            raise UserError(f"`{name}` cannot be an LLM judge. Choose a chat model, or a vision-language one.")
        if scale > 9:
            raise UserError("A local judge rates with one digit, so its `scale` is 9 at most.")
        self.sees_images = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        self.device, self.dtype = device, DTYPES[precision]
        model_class = AutoModelForImageTextToText if self.sees_images else AutoModelForCausalLM
        with loading(name):
            processor_class: Any = AutoProcessor if self.sees_images else AutoTokenizer
            file = "processor_config.json" if self.sees_images else "tokenizer_config.json"
            place = locate(adapter.holder_of(file) if adapter else name, weights=False)
            self.processor = processor_class.from_pretrained(place, trust_remote_code=False)
        self.tokenizer = self.processor.tokenizer if self.sees_images else self.processor
        # It stays on the host, in its published type, until it is asked: a run also loads it only to copy or name it.
        if adapter:
            self.model = adapter.merged(model_class, len(self.tokenizer), dtype="auto").eval()
        else:
            self.model = load_weights(model_class, name, dtype="auto", trust_remote_code=False).eval()
        if self.sees_images and not self.processor.chat_template:
            raise UserError(f"`{name}` has no chat template. Choose the model's instruction-tuned version.")
        if self.sees_images and hasattr(self.processor.image_processor, "do_image_splitting"):
            self.processor.image_processor.do_image_splitting = False
        self.reserved = self.tokenizer.all_special_tokens
        self._digits, self._space = _digit_tokens(self.tokenizer, scale, name)
        self._longest = longest_input(self.model, self.tokenizer)
        weights = [weight.detach().flatten() for _, weight in sorted(self.model.named_parameters())]
        self.identity = digest([weight[:_VALUES_PER_WEIGHT].float().tolist() for weight in weights])
        self.weights_hash = hash_weights(self.model.named_parameters())  # by which a `ModelReward` knows this model
        self.fingerprint = (self.identity, self.processor.chat_template, device.type, precision)

    def save_pretrained(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def ratings(self, questions: Sequence[Question]) -> Iterator[tuple[int, float | None]]:
        """Each question's index and rating. Those on one image share a reading of it, where padding changes nothing."""
        for weight in self.model.parameters():  # buffers, such as rotary frequencies, keep their precision
            weight.data = weight.data.to(self.device, self.dtype)
        model = share_prompts(self.model.to(self.device).requires_grad_(False), quiet=True)
        size = _QUESTIONS_PER_BATCH if shared_decoder(model) else 1
        for _, on_one_image in groupby(enumerate(questions), key=lambda numbered: numbered[1].image):
            while batch := {index: self._inputs(question) for index, question in islice(on_one_image, size)}:
                fitting = {
                    index: inputs for index, inputs in batch.items() if inputs["input_ids"].shape[1] <= self._longest
                }
                following = dict(zip(fitting, self._following(list(fitting.values())), strict=True))
                yield from ((index, self._rating(following[index]) if index in fitting else None) for index in batch)

    @torch.no_grad()
    def _following(self, rows: list[dict[str, Any]]) -> Iterable[torch.Tensor]:
        """For each row, the (2, vocabulary) probabilities of the tokens that follow its last two."""
        if not rows:
            return []
        inputs: dict[str, Any] = {}
        for name in rows[0]:
            parts = [row[name] for row in rows]
            if name in _BY_TOKEN:
                inputs[name] = pad_sequence([part[0] for part in parts], batch_first=True, padding_side="left")
            else:
                inputs[name] = torch.cat(parts)
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = 2
        with without_cudnn_plans():
            return self.model(**inputs, use_cache=False).logits[:, -2:].float().cpu().softmax(-1)

    def _rating(self, following: torch.Tensor) -> float | None:
        # A digit may come at once, or after a space that is a token of its own.
        answer = following[1] if self._space is None else following[0] + following[0, self._space] * following[1]
        probabilities = torch.stack([answer[tokens].sum() for tokens in self._digits])
        if not probabilities.sum() >= _SHARE_OF_CHANCE * len(probabilities) / len(answer):
            return None
        return float(probabilities @ torch.arange(1, len(probabilities) + 1.0) / probabilities.sum())

    def _inputs(self, question: Question) -> dict[str, Any]:
        if self.processor.chat_template:
            content: Any = question.text
            if self.sees_images:
                image = [{"type": "image", "image": question.image}] if question.image else []
                content = [*image, {"type": "text", "text": question.text}]
            encoded = self.processor.apply_chat_template(
                [{"role": "user", "content": content}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                **({"enable_thinking": False} if "enable_thinking" in str(self.processor.chat_template) else {}),
            )
        else:
            encoded = self.tokenizer(f"{question.text}\nRating:", return_tensors="pt", verbose=False)
        inputs = {name: tensor for name, tensor in encoded.items() if self.sees_images or name != "token_type_ids"}
        if self._space is not None:
            added = dict(zip(_BY_TOKEN, (self._space, 1, 0, 0), strict=True))
            for name in added.keys() & inputs.keys():
                inputs[name] = torch.nn.functional.pad(inputs[name], (0, 1), value=added[name])
        return {
            name: tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)
            for name, tensor in inputs.items()
        }


def _digit_tokens(tokenizer: Any, scale: int, name: str) -> tuple[list[list[int]], int | None]:
    """The tokens that spell each rating, and the space that may come before one."""
    digits, spaces = [], []
    for digit in map(str, range(1, scale + 1)):
        tokens = [token for text in (digit, f" {digit}") for token in tokenizer.encode(text, add_special_tokens=False)]
        digits.append(sorted({token for token in tokens if tokenizer.decode([token]).strip() == digit}))
        spaces += [token for token in tokens if not tokenizer.decode([token]).strip()]
    if not all(digits):
        raise UserError(f"`{name}` cannot be an LLM judge: its tokenizer lacks a digit from 1 to {scale}.")
    return digits, spaces[0] if spaces else None
