"""The models of `visp baselines`: a base class, those that are only prompted, and those that are fine-tuned."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from PIL.Image import Image
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig
from transformers.modeling_outputs import CausalLMOutput

from visp_trl.data.images import load_image
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.models.pretrained import load_tokenizer, load_weights, loading, locate
from visp_trl.policies.interface import IGNORED
from visp_trl.policies.lengths import positions_of, refuse_overlong
from visp_trl.policies.prompts import build_prompt
from visp_trl.runtime import DTYPES
from visp_trl.settings.baselines import BaselineSettings
from visp_trl.trainers.base import use_one_gpu

_INSTRUCTION = "Answer with the comment alone, in one or two sentences."
_LONGEST_SIDE = 2048
_IN_QUOTES = re.compile(r'\A["“](?:(.*)["”]|([^"”]*))\Z', re.DOTALL)  # the length limit may cut the second off


class BaselineModel:
    """A stock Transformers model that generates one completion for each row when it is called.

    A subclass sets `model`, `tokenizer` and `end_tokens`, and implements `inputs`.
    """

    batch_size = 16
    model: Any
    tokenizer: Any
    end_tokens: list[int]

    def __init__(self, settings: BaselineSettings) -> None:
        self.settings = settings

    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        """Turn a batch of rows into the inputs of `model.generate`."""
        raise NotImplementedError

    def clean(self, answer: str) -> str:
        """Extract the completion from the model's raw answer."""
        return answer.strip()

    def tokens(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def prompt_tokens(self, row: Row) -> list[int]:
        return self.tokens(build_prompt(row, self.settings.prompt_parts))[: self.settings.max_prompt_length]

    def padded(self, sequences: list[list[int]], side: str) -> dict[str, torch.Tensor]:
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        padded = self.tokenizer.pad({"input_ids": sequences}, padding_side=side, return_attention_mask=True)
        return {name: torch.tensor(values) for name, values in padded.items()}

    @torch.no_grad()
    def __call__(self, rows: Sequence[Row]) -> list[str]:
        settings, ends = self.settings, self.end_tokens
        inputs = {name: tensor.to(self.model.device) for name, tensor in self.inputs(rows).items()}
        is_sampling = settings.decoding == "sample"
        # A checkpoint's own config would add its beams, penalties and top-p.
        self.model.generation_config = GenerationConfig(
            do_sample=is_sampling,
            num_beams=4 if settings.decoding == "beam" else 1,
            max_new_tokens=settings.max_new_tokens,
            eos_token_id=ends,
            pad_token_id=ends[0],
            decoder_start_token_id=self.model.generation_config.decoder_start_token_id,
            **({"temperature": settings.temperature, "top_k": settings.top_k} if is_sampling else {}),
        )
        sequences = self.model.generate(**inputs)
        given = inputs.get("decoder_input_ids" if self.model.config.is_encoder_decoder else "input_ids")
        generated = sequences[:, 1 if given is None else given.shape[1] :]
        return [self.clean(text) for text in self.tokenizer.batch_decode(generated, skip_special_tokens=True)]


class Prompted(BaselineModel):
    """A model that is not trained, and is asked for a completion by an instruction."""

    model_class: Any = transformers.AutoModelForCausalLM
    processor_class: Any = transformers.AutoTokenizer
    needs_chat_template = True

    def __init__(self, settings: BaselineSettings, name: str) -> None:
        super().__init__(settings)
        with loading(name):
            self.processor = self.processor_class.from_pretrained(locate(name), trust_remote_code=False)
        if self.needs_chat_template and not getattr(self.processor, "chat_template", None):
            raise UserError(f"`{name}` has no chat template. For a base language model, use --kind completion.")
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.model = load_weights(self.model_class, name, dtype=DTYPES[settings.mixed_precision])
        configured = self.model.generation_config.eos_token_id
        ends = [self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
        self.end_tokens = [end for end in dict.fromkeys(ends) if end is not None]

    def request(self, row: Row) -> str:
        """The prompt and the instruction, without any special token that OCR text spells, which could end the turn."""
        return f"{self.tokenizer.decode(self.prompt_tokens(row), skip_special_tokens=True)}\n{_INSTRUCTION}"

    def clean(self, answer: str) -> str:
        """Drop the reasoning before the completion, and quotes around it. Endless reasoning leaves nothing."""
        return _IN_QUOTES.sub(r"\1\2", answer.rpartition("</think>")[2].partition("<think>")[0].strip()).strip()


class BaseLM(Prompted):
    """A language model with no chat template, which continues the prompt."""

    needs_chat_template = False

    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        return self.padded(self.tokenizer([f"{self.request(row)}\nComment:" for row in rows])["input_ids"], "left")

    def clean(self, answer: str) -> str:
        return super().clean(answer.strip().partition("\n")[0])  # a base model goes on to other things


class Chat(Prompted):
    """A chat model, which gets the prompt and no image."""

    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        chats = [[{"role": "user", "content": self.request(row)}] for row in rows]
        texts = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, enable_thinking=False, tokenize=False
        )
        return self.padded([self.tokens(text) for text in texts], "left")


class VisionChat(Prompted):
    """A vision-language chat model, which gets the prompt and the image."""

    model_class = transformers.AutoModelForImageTextToText
    processor_class = transformers.AutoProcessor

    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            self.processor.image_processor.do_image_splitting = False  # SmolVLM's tiles cost 17 times as much
        self.tokenizer.padding_side = "left"
        chats = [
            [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": self.request(row)}]}]
            for row in rows
        ]
        texts = self.processor.apply_chat_template(chats, add_generation_prompt=True)
        images = [[_load_reduced(row["image"])] for row in rows]
        return dict(self.processor(text=texts, images=images, padding=True, return_tensors="pt").to(self.model.dtype))


def _load_reduced(path: str) -> Image:
    """Load an image at a limited size, since a batch of photos at full size would take gigabytes."""
    image = load_image(path)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image


class FineTuned(BaselineModel):
    """A model that is fine-tuned on the reference completions, with a stock trainer."""

    model_class: Any

    def __init__(self, settings: BaselineSettings, name: str) -> None:
        super().__init__(settings)
        self.model, self.tokenizer = load_weights(self.model_class, name), load_tokenizer(name)
        self.processors: list[Any] = [self.tokenizer]
        end = self.tokenizer.eos_token_id
        self.end_tokens = [self.tokenizer.sep_token_id if end is None else end]  # GIT has BERT's tokenizer

    def trainer(self, rows: Sequence[Row], arguments: dict[str, Any]) -> transformers.Trainer:
        """Make the trainer for these rows, from keyword `arguments` of `TrainingArguments`."""
        raise NotImplementedError

    def save_processors(self, folder: Path) -> None:
        for processor in self.processors:
            processor.save_pretrained(folder)

    def completion_tokens(self, row: Row) -> list[int]:
        return [*self.tokens(f" {row['text']}"), self.end_tokens[0]]

    def room(self, row: Row) -> int:
        """The positions that the decoder has left for a completion."""
        return positions_of(self.model.config) - len(self.prefix_tokens(row))

    def check_room(self, rows: Sequence[Row]) -> None:
        """Refuse rows whose reference completion is too long for the model."""
        problems = {}
        for row in rows:
            if (size := len(self.completion_tokens(row))) > (room := self.room(row)):
                problems[row["id"]] = f"`text` has {size} tokens, and there is room for {room}"
        refuse_overlong(problems)

    def prefix_tokens(self, row: Row) -> list[int]:
        """What the model reads before the completion: the prompt, and a cue that shows where the completion starts."""
        start = [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]
        return [*start, *self.prompt_tokens(row), *self.tokens("\nComment:")]


class Causal(FineTuned):
    """A decoder-only language model, such as GPT-2."""

    model_class = transformers.AutoModelForCausalLM

    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        return self.padded([self.prefix_tokens(row) for row in rows], "left")

    def trainer(self, rows: Sequence[Row], arguments: dict[str, Any]) -> transformers.Trainer:
        import trl

        pairs = [(self.prefix_tokens(row), self.completion_tokens(row)) for row in rows]
        examples = [
            {"input_ids": prompt + completion, "completion_mask": [0] * len(prompt) + [1] * len(completion)}
            for prompt, completion in pairs
        ]
        config = trl.SFTConfig(**arguments, completion_only_loss=True, max_length=None, activation_checkpointing=False)
        return trl.SFTTrainer(
            self.model, use_one_gpu(config), train_dataset=Dataset.from_list(examples), processing_class=self.tokenizer
        )


class Seq2Seq(FineTuned):
    """A text encoder-decoder, such as T5."""

    model_class = transformers.AutoModelForSeq2SeqLM

    def prefix_tokens(self, row: Row) -> list[int]:
        return [*self.prompt_tokens(row), self.tokenizer.eos_token_id]

    def room(self, row: Row) -> int:
        return positions_of(self.model.config)

    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        return self.padded([self.prefix_tokens(row) for row in rows], "right")

    def trainer(self, rows: Sequence[Row], arguments: dict[str, Any]) -> transformers.Trainer:
        examples = [{"input_ids": self.prefix_tokens(row), "labels": self.completion_tokens(row)} for row in rows]
        config = use_one_gpu(transformers.Seq2SeqTrainingArguments(**arguments))
        collate = transformers.DataCollatorForSeq2Seq(self.tokenizer, self.model)
        return transformers.Seq2SeqTrainer(self.model, config, collate, train_dataset=examples)


class Captioner(FineTuned):
    """A vision encoder-decoder or GIT. The prompt opens its caption, or it could not know the target."""

    model_class = transformers.AutoModelForImageTextToText
    batch_size = 1  # these decoders do not shift their positions for left padding

    def __init__(self, settings: BaselineSettings, name: str) -> None:
        super().__init__(settings, name)
        if self.model.config.model_type not in ("vision-encoder-decoder", "git"):
            raise UserError(f"A captioner must be a vision encoder-decoder or GIT, and `{name}` is neither.")
        with loading(name):
            folder = locate(name)
            self.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        self.processors.append(self.image_processor)
        if self.model.config.is_encoder_decoder:
            # Otherwise `generate` would put a start token before the prompt, which training never saw.
            self.model.generation_config.decoder_start_token_id = self.prefix_tokens({"target": ""})[0]

    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        return self._batch(rows, [self.prefix_tokens(row) for row in rows])

    def trainer(self, rows: Sequence[Row], arguments: dict[str, Any]) -> transformers.Trainer:
        def collate(batch: Sequence[Row]) -> dict[str, torch.Tensor]:
            pairs = [(self.prefix_tokens(row), self.completion_tokens(row)) for row in batch]
            labels = [torch.tensor([IGNORED] * len(prompt) + completion) for prompt, completion in pairs]
            inputs = self._batch(batch, [prompt + completion for prompt, completion in pairs])
            return inputs | {"labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED)}

        def loss(outputs: CausalLMOutput, labels: torch.Tensor, **_: object) -> torch.Tensor:
            text_logits = outputs.logits[:, -labels.shape[1] : -1]  # GIT's start with the image's
            return F.cross_entropy(text_logits.flatten(0, 1).float(), labels[:, 1:].flatten())

        unordered = {"train_sampling_strategy": "random", "remove_unused_columns": False}
        config = use_one_gpu(transformers.TrainingArguments(**arguments | unordered))
        return transformers.Trainer(self.model, config, collate, train_dataset=list(rows), compute_loss_func=loss)

    def _batch(self, rows: Sequence[Row], sequences: list[list[int]]) -> dict[str, torch.Tensor]:
        prefix = "decoder_" if self.model.config.is_encoder_decoder else ""
        inputs = {prefix + name: tensor for name, tensor in self.padded(sequences, "right").items()}
        pixels = [self.image_processor(load_image(row["image"]), return_tensors="pt")["pixel_values"] for row in rows]
        return inputs | {"pixel_values": torch.cat(pixels)}
