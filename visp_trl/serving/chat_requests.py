"""The body of a request to /v1/chat/completions, and the row that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

from visp_trl.data.messages import Message, parts_of, text_of
from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import as_text, plain_spaces
from visp_trl.errors import UserError
from visp_trl.policies.processor import KEEPS_TEMPLATE, PolicyProcessor
from visp_trl.serving.prompts import check_fields, needs_image, takes_chats, typed_fields
from visp_trl.serving.refusals import Refusal
from visp_trl.serving.uploads import Upload

MAX_COMPLETIONS, MAX_IMAGES, MAX_NEW_TOKENS = 32, 16, 8192

# Clients send these unasked. At these values they ask for what the server does anyway.
_DEFAULTS = {
    "top_p": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
    "store": False,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "tool_choice": "none",
    "parallel_tool_calls": True,
    "service_tier": "auto",
    "detail": "auto",
}
_IMAGE = {"type": "image"}
_LABELS = ("user", "metadata", "safety_identifier")  # they never change an answer


class _Strict(BaseModel):
    """An object of the request. A key that it lacks is refused, unless its value asks for nothing."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, given: Any) -> Any:
        def asks_nothing(name: str, value: Any) -> bool:
            is_default = name in _LABELS or value in ([], {}, _DEFAULTS.get(name))
            return value is None or (name not in cls.model_fields and is_default)

        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if not asks_nothing(name, value)}


class _ImageUrl(_Strict):
    url: str


class _ImagePart(_Strict):
    type: Literal["image_url"]
    image_url: _ImageUrl


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]]

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def as_turn(self) -> Message:
        """The message as a table's `prompt` holds it. A lone text stays one, since a ranker may expect that."""
        parts = [
            {"type": "text", "text": plain_spaces(part.text)} if isinstance(part, _TextPart) else _IMAGE
            for part in self.content
        ]
        content = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class _StreamOptions(_Strict):
    include_usage: bool = False


class ChatOptions(_Strict):
    """All of a request but its messages. What is None is as saved with the model."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_COMPLETIONS)
    max_tokens: int | None = Field(
        None, ge=1, le=MAX_NEW_TOKENS, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    temperature: float | None = Field(None, ge=0, le=2)
    seed: int | None = Field(None, ge=0, lt=2**64)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    # OpenAI has none of these. Its client sends them in `extra_body`.
    k: int | None = Field(None, ge=1, le=MAX_COMPLETIONS)
    top_k: int | None = Field(None, ge=0)
    length: str | None = None
    strength: str | None = None


class ChatRequest(ChatOptions):
    """A whole request. `fields` fills the prompt's fields by name."""

    messages: list[_Message] = Field(min_length=1)
    fields: dict[str, Any] = {}

    def options(self) -> ChatOptions:
        """A copy that can wait in the queue without the images' text."""
        return ChatOptions.model_construct(**{name: getattr(self, name) for name in ChatOptions.model_fields})

    def uploads(self) -> list[Upload]:
        urls = {
            f"messages[{turn}].content[{index}]": part.image_url.url
            for turn, message in enumerate(self.messages)
            for index, part in enumerate(message.content)
            if isinstance(part, _ImagePart)
        }
        if len(urls) > MAX_IMAGES:
            raise Refusal(f"The request has {len(urls)} images, and the limit is {MAX_IMAGES}.", param="messages")
        return [Upload.from_data_url(url, name) for name, url in urls.items()]

    def row(self, processor: PolicyProcessor) -> Row:
        """The row to generate for, but for its images."""
        turns = [message.as_turn() for message in self.messages]
        if turns[-1]["role"] != "user":
            raise Refusal("The last message must be the user's.", param="messages")
        if any(turn["role"] == "system" for turn in turns[1:]):
            raise Refusal("Only the first message can be the system's. Join them into one.", param="messages")
        if any(_IMAGE in parts_of(turn) for turn in turns if turn["role"] != "user"):
            raise Refusal("Only the user's messages can have an image.", param="messages")
        known = [name for name in (*typed_fields(processor), *processor.extractors) if name != "prompt"]
        if unknown := [name for name in self.fields if name not in known]:
            message = f"This model's prompt has no field `{unknown[0]}`. Its fields are: {', '.join(known) or 'none'}."
            raise Refusal(message, param="fields")
        row: Row = {name: value for name, value in self.fields.items() if value is not None}
        if not takes_chats(processor):
            row = _in_template(turns, row, processor)
        elif as_text(text_of(turns[-1:])) or _IMAGE in parts_of(turns[-1]):
            row["prompt"] = turns
        else:
            raise Refusal("The last message is empty.", param="messages")
        check_fields(row, processor)
        return row


def _in_template(turns: list[Message], given: Row, processor: PolicyProcessor) -> Row:
    """The row for a model with a prompt of its own. The last message's text fills the field that is not `given`."""
    prompt = processor.prompt_template or processor.prompt({"target": "{target}"})
    fields, text = typed_fields(processor), as_text(text_of(turns[-1:]))
    has_image = any(_IMAGE in parts_of(turn) for turn in turns)
    if needs_image(processor) and not has_image and (not text or processor.obstacle({})):
        raise UserError("This model needs an image. Send it as an `image_url` part of the message.")
    unfilled = [name for name in fields if name not in given]
    if len(unfilled) > 1 and not fields.get("target", True):  # an optional target gives way to a field that is needed
        unfilled = [name for name in unfilled if name != "target"]
    if len(unfilled) > 1:
        raise Refusal(
            f"A message's text fills one field, and this model's prompt has {', '.join(unfilled)}. Give the others in "
            f'`fields`, as in extra_body={{"fields": {{"{unfilled[-1]}": "..."}}}}. The prompt is: {prompt}',
            param="fields",
        )
    if text and not unfilled and text != prompt:
        if given:
            raise UserError(f"This model's prompt has no field left for the message's text. Send none. It is: {prompt}")
        return {"prompt": turns}  # it replaces the template, as `visp generate --prompt` does
    row = given | dict.fromkeys(unfilled, text)
    if len(turns) == 1:
        return row
    last = {"role": "user", "content": [part for part in parts_of(turns[-1]) if part == _IMAGE]}
    return row | {"prompt": [*turns[:-1], last], KEEPS_TEMPLATE: True}
