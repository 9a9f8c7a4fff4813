"""The processor interface: from rows to a policy's inputs, and from its tokens back to text."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import PushToHubMixin

from visp_trl.data.listing import listed
from visp_trl.data.messages import OWN_PROMPT, Message, is_chat, messages_of, reward_messages
from visp_trl.data.prompt_templates import template_fields
from visp_trl.data.rows import Row, images_of, with_images
from visp_trl.data.tables.cells import as_text
from visp_trl.data.task import DEFAULT_TASK, Task, choose_task
from visp_trl.errors import UserError
from visp_trl.models.pretrained import loading
from visp_trl.policies.distribution import SamplingRules
from visp_trl.policies.interface import IGNORED, EncodedImage, ImageView
from visp_trl.policies.lengths import DEFAULT_POSITIONS, refuse_overlong
from visp_trl.policies.prompts import build_prompt
from visp_trl.settings.schema import CONTROLS, DEFAULT_EXTRACTORS, PARTS, InferenceSettings, PolicySettings
from visp_trl.storage import STAMP, check_format, read_json, write_json

PROCESSOR_FILE = "visp_processor.json"
DEFAULT_IMAGE_TOKENS: int = PolicySettings().max_image_tokens
KEEPS_TEMPLATE = "keeps_template"
"""A key in a row whose messages lead up to the model's own prompt, and so do not replace it."""
_PLAIN_FIELDS = (
    *("extractors", "max_prompt_length", "max_new_tokens", "vocabulary_size"),
    *("controls", "prompt_template", "needs_target", "max_image_tokens", "task_name"),
    *("system_prompt", "limits_own_prompts", "examples_from"),
)

Rows = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Decoding:
    """How completions are generated at inference. The fields are those of `InferenceSettings`."""

    method: str = "sample"
    k: int = 5
    temperature: float = 1.0
    top_k: int = 0
    length: str = "any"
    strength: str = "any"

    @classmethod
    def of(cls, settings: InferenceSettings) -> Self:
        return cls(settings.decoding, **settings.model_dump(include=set(InferenceSettings.model_fields) - {"decoding"}))

    def check_controls(self, taught: Sequence[str]) -> None:
        for control in CONTROLS:
            if getattr(self, control) != "any" and control not in taught:
                raise UserError(f"--{control} needs a model that was trained with --controls {control}.")


@dataclass
class PolicyProcessor(PushToHubMixin):
    """Turns rows into a policy's inputs, and holds the settings that are saved with the policy.

    A family implements the methods that raise here, and `from_pretrained`.
    """

    reads_descriptions: ClassVar[bool] = False
    """Whether a description's words can take an image's place."""

    tokenizer: Any
    vocabulary_size: int
    extractors: dict[str, str] = field(default_factory=lambda: {"ocr": DEFAULT_EXTRACTORS["ocr"]})
    """The prompt's parts that come from the image, each with the tool that reads it from a new one."""
    max_prompt_length: int = 256
    max_new_tokens: int = 64
    decoding: Decoding = field(default_factory=Decoding)
    controls: list[str] = field(default_factory=list)
    """What a prompt may ask of this model."""
    prompt_template: str | None = None
    """None leaves the prompt to the task."""
    needs_target: bool = True
    """Whether every example that the model learnt from had one, and its prompt shows it."""
    max_image_tokens: int = field(default=DEFAULT_IMAGE_TOKENS, kw_only=True)
    """The setting that gave the images' resolution, which the family saves."""
    task_name: str | None = field(default=None, kw_only=True)
    """What `--task` gave, if anything."""
    system_prompt: str | None = field(default=None, kw_only=True)
    """Opens each conversation that has none of its own."""
    limits_own_prompts: bool = field(default=False, kw_only=True)
    """Whether the user set `max_prompt_length`, so that it also holds for the rows' own prompts to a chat model."""
    examples_from: str | None = field(default=None, kw_only=True)
    """The task's bundled data whose examples follow the task's own prompt, if any."""
    positions: int = field(default=DEFAULT_POSITIONS, kw_only=True)
    """Those of the model's decoder, without any that open every completion."""

    @property
    def sees_images(self) -> bool:
        """Whether the model has a vision encoder."""
        raise NotImplementedError

    @property
    def drops_thoughts(self) -> bool:
        """Whether `decode` parses a completion, so that its text is not known until it has ended."""
        return False

    def preprocess_image(self, row: Mapping[str, Any]) -> EncodedImage:
        """The vision encoder's inputs for a row's `image`. It runs in a data loader's workers, and so has no model."""
        raise NotImplementedError

    def view_image(self, row: Mapping[str, Any]) -> ImageView:
        """What `preprocess_image` leaves of a row's `image`."""
        raise NotImplementedError

    def image_key(self, row: Mapping[str, Any]) -> str:
        """The feature cache's key for a row: equal wherever the results of `preprocess_image` are."""
        raise NotImplementedError

    def image_settings(self) -> object:
        """The settings that `preprocess_image` depends on."""
        raise NotImplementedError

    def assemble(self, rows: Rows, images: Sequence[EncodedImage]) -> dict[str, Any]:
        """Put a batch's prompts together.

        Args:
            rows: The examples.
            images: All their images in order, each the result of `preprocess_image` or of the policy's `encode_images`.

        Returns:
            The keyword arguments that the policy takes as `prompt`.
        """
        raise NotImplementedError

    def prompt_lengths(self, prompt: Mapping[str, Any]) -> list[int]:
        """The tokens that the language model reads for each row, given what `assemble` returned."""
        raise NotImplementedError

    def count_tokens(self, prompt: str) -> int:
        """The length of a prompt's text, as `max_prompt_length` counts it."""
        raise NotImplementedError

    def obstacle(self, row: Mapping[str, Any]) -> str | None:
        """Why the model cannot take a row's turns or images, and what to do. None if it can."""
        raise NotImplementedError

    def excess(self, row: Mapping[str, Any], text: str) -> str | None:
        """Why a row's prompt is too long with `text` as its last turn, and what to do. None if it fits."""
        if (tokens := self.count_tokens(text)) <= self.max_prompt_length:
            return None
        return (
            f"its text, of {tokens} tokens, does not fit in a prompt of {self.max_prompt_length} tokens. "
            "Shorten it, or raise --max_prompt_length"
        )

    def tokenize_completions(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's token ids, without an end token. Text that spells a control token stays text."""
        raise NotImplementedError

    def end_token_ids(self) -> list[int]:
        """The tokens that end a completion. References end with the first."""
        raise NotImplementedError

    def control_token_ids(self) -> set[int]:
        """The tokens that stand for no text, and so are never sampled."""
        return set(self.tokenizer.all_special_ids)

    def completion_room(self, row: Mapping[str, Any] | None = None) -> int:
        """The tokens that the model has positions for after a row's prompt, or after the longest possible one."""
        return self.positions

    def __call__(self, rows: Rows) -> dict[str, Any]:
        """The policy's `prompt`, for rows with their images and the prompt's other parts."""
        return self.assemble(rows, [self.preprocess_image(row) for row in self.by_image(rows)])

    def by_image(self, rows: Rows) -> list[Row]:
        """For each image that the model is shown, in order, its row with that alone as `image`."""
        return [with_images(row, [image]) for row in rows for image in images_of(row)] if self.sees_images else []

    @cached_property
    def task(self) -> Task:
        """The task that the policy is trained for."""
        return choose_task(self.task_name, self.prompt_template)

    @property
    def prompt_columns(self) -> list[str]:
        """The template's fields that a row must bring, since no tool reads them from its image."""
        return [name for name in template_fields(self.prompt_template or "") if name not in PARTS]

    def template_of(self, row: Mapping[str, Any]) -> str | None:
        """The template of a row's prompt. Its own messages replace one that has no place for them."""
        is_left_to_task = self.prompt_template is None and self.task.name != DEFAULT_TASK
        is_replaced = is_chat(row) and not (is_left_to_task or "prompt" in self.prompt_columns or KEEPS_TEMPLATE in row)
        return OWN_PROMPT if is_replaced else self.prompt_template

    def has_own_prompt(self, row: Mapping[str, Any]) -> bool:
        """Whether the model reads the row's `prompt`."""
        return "prompt" in template_fields(self.template_of(row) or "")

    def prompt(self, row: Mapping[str, Any]) -> str:
        """The text of a row's prompt, which is a conversation's last turn, before any cut."""
        return self._request(row) + self._examples(row)

    def _request(self, row: Mapping[str, Any]) -> str:
        return build_prompt(row, self.extractors, self.controls, self.template_of(row), self.task)

    def _examples(self, row: Mapping[str, Any]) -> str:
        if self.examples_from is None or self.template_of(row) is not None:
            return ""
        find = self.task.bundled_data[self.examples_from].examples
        return find(row) if find else ""

    def messages(self, row: Mapping[str, Any]) -> list[Message]:
        """The conversation that the model continues."""
        return messages_of(row, self.fitted_prompt(row), self.system_prompt)

    def reward_prompt(self, row: Mapping[str, Any]) -> str | list[Message]:
        """The prompt as a reward gets it: messages in the task `chat`, and else a text."""
        text = self.prompt(row)
        return reward_messages(row, text, self.system_prompt) if self.task.rewards_get_messages else text

    def fitted_prompt(self, row: Mapping[str, Any]) -> str:
        """The prompt within its length limit: the longest of what was read from the image loses its end."""
        whole = self.prompt(row)
        if not (self.extractors and self.excess(row, whole)):
            return whole

        def is_long(characters: int) -> bool:
            return bool(self.excess(row, self._with_context_cut(row, characters)))

        return self._with_context_cut(row, bisect_left(range(1, len(whole)), True, key=is_long))

    def _with_context_cut(self, row: Mapping[str, Any], characters: int) -> str:
        cut = {part: as_text(row.get(part) or "")[:characters] for part in self.extractors}
        return self._request({**row, **cut}) + self._examples(row)

    def unfit(self, rows: Rows) -> dict[int, str]:
        """By index, why the model cannot take a row. Only what was read from an image is ever cut to fit."""
        reasons = (self.obstacle(row) or self.excess(row, self._with_context_cut(row, 0)) for row in rows)
        return {index: reason for index, reason in enumerate(reasons) if reason}

    def check_rows(self, rows: Rows) -> None:
        """Refuse the `unfit` rows."""
        if reasons := self.unfit(rows):
            raise UserError(describe_unfit(rows, reasons))

    def check_completions(self, rows: Rows, columns: Sequence[str] = ("text",)) -> None:
        """Refuse, by row, the completions that the model cannot read whole. A cell has one, a list of them, or none."""
        reasons, usual_room = {}, self.completion_room()
        for number, row in enumerate(rows, 1):
            is_usual = not self.has_own_prompt(row) and len(images_of(row)) <= 1
            surely_fits = max(self.max_new_tokens, usual_room if is_usual else 0)
            for column in filter(row.get, columns):
                texts = row[column] if isinstance(row[column], list | tuple) else [row[column]]
                tokens = 1 + max(map(len, self.tokenize_completions([str(text) for text in texts])))
                if tokens > surely_fits and tokens > (room := self.completion_room(row)):
                    reason = f"`{column}` has {tokens} tokens, and there is room for {max(room, surely_fits)}"
                    reasons[row.get("id", number)] = reason
        refuse_overlong(reasons)

    def completion_labels(self, texts: Sequence[str | None]) -> Tensor:
        """The (texts, tokens) labels: each whole text and the end token, padded with -100. None has no token."""
        encoded, end = self.tokenize_completions([text or "" for text in texts]), self.end_token_ids()[0]
        rows = [
            torch.tensor([IGNORED] if text is None else [*ids, end]) for text, ids in zip(texts, encoded, strict=True)
        ]
        return pad_sequence(rows, batch_first=True, padding_value=IGNORED)

    def decode(self, ids: Sequence[Sequence[int]]) -> list[str]:
        """The text of each completion, without its end token."""
        ends = self.end_token_ids()
        words = [[token for token in tokens if token not in ends] for tokens in ids]
        return [
            self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
            for tokens in words
        ]

    def sampling_rules(self, temperature: float = 1.0, top_k: int = 0, min_new_tokens: int = 0) -> SamplingRules:
        """The rules to sample under, with this model's end tokens, banned tokens and length limit."""
        ends, size = self.end_token_ids(), self.vocabulary_size
        # These would vanish from the text, so the reward could not see them.
        banned = {*self.control_token_ids(), *range(len(self.tokenizer), size)} - set(ends)
        in_order = tuple(sorted(token for token in banned if token < size))
        return SamplingRules(tuple(ends), in_order, temperature, min(top_k, size), min_new_tokens, self.max_new_tokens)

    def save_pretrained(self, folder: str | Path, **_: Any) -> None:
        raise NotImplementedError

    def write_settings(self, folder: str | Path, **family_fields: Any) -> None:
        """Save the fields that all families share, and those of this one."""
        shared = {name: getattr(self, name) for name in _PLAIN_FIELDS} | {"decoding": asdict(self.decoding)}
        write_json(Path(folder, PROCESSOR_FILE), {**STAMP, **family_fields, **shared})


def describe_unfit(rows: Rows, reasons: Mapping[int, str]) -> str:
    """The message for what `PolicyProcessor.unfit` found."""
    if len(rows) == 1 and "id" not in rows[0]:
        return f"The model cannot take this prompt: {reasons[0]}."
    names: dict[str, list[str]] = {}
    for index, reason in reasons.items():
        names.setdefault(reason, []).append(str(rows[index].get("id", f"row {index + 1}")))
    lines = [f"  {listed(ids, ', ')}: {reason}." for reason, ids in names.items()]
    return f"The model cannot take {len(reasons)} of {len(rows)} rows:\n{listed(lines)}"


def read_settings(folder: Path, name: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read what `write_settings` wrote. Returns the shared fields as a constructor takes them, and the whole file."""
    if not (folder / PROCESSOR_FILE).exists():
        raise UserError(
            f"{name} does not hold a saved policy. In a run's folder, that is `model`, `sft` or `ppo`. "
            "After a TRL script, it is the folder of `save_model`, or a `checkpoint-N`. "
            "To train a model or an adapter from elsewhere, give it as --policy_model."
        )
    with loading(name):
        saved = read_json(folder / PROCESSOR_FILE)
        check_format(saved["format_version"], name)
        shared = {key: saved[key] for key in _PLAIN_FIELDS if key in saved}
        return shared | {"decoding": Decoding(**saved["decoding"])}, saved
