"""The chat messages that a model and a reward see for a row.

A row's `prompt` is a text, or TRL's messages up to the assistant's turn, with one image part for each of its images.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from visp_trl.data.rows import images_of
from visp_trl.data.tables.cells import as_text, is_blank

Message = dict[str, Any]

OWN_PROMPT = "{prompt}"
"""The template of a run whose table has prompts. The field stands for the text of the user's last turn."""


def is_chat(row: Mapping[str, Any]) -> bool:
    """Whether the row's prompt is messages."""
    return isinstance(row.get("prompt"), list)


def has_prompts(rows: Iterable[Mapping[str, Any]]) -> bool:
    """Whether a table brings its own prompts."""
    return any(not is_blank(row.get("prompt")) for row in rows)


def parts_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A copy of a message's content, as a list of parts."""
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else [dict(part) for part in content]


def text_of(messages: str | Sequence[Mapping[str, Any]], role: str | None = None) -> str:
    """The text of a string or of chat messages, from one role or from all."""
    if isinstance(messages, str):
        return messages
    chosen = [message for message in messages if role in (None, message.get("role"))]
    return "\n".join(part["text"] for message in chosen for part in parts_of(message) if part.get("text"))


def request_of(row: Mapping[str, Any]) -> Any:
    """What `{prompt}` stands for: the text of a chat's last turn, or else the row's `prompt` as it is."""
    return text_of(row["prompt"][-1:]) if is_chat(row) else row.get("prompt")


def system_message_of(row: Mapping[str, Any]) -> str:
    """The text of the row's own system message, or "" if it has none."""
    return text_of(row["prompt"][:1], "system") if is_chat(row) else ""


def messages_of(row: Mapping[str, Any], text: str, system_prompt: str | None = None) -> list[Message]:
    """The conversation that the assistant continues.

    Args:
        row: The example. Unless its prompt is messages, they are one user's turn: its images, and then `text`.
        text: The text of the user's last turn, such as a filled template.
        system_prompt: Opens the conversation, unless the row has a system prompt of its own.

    Returns:
        New messages whose contents are lists of parts, with one `{"type": "image"}` for each of `images_of(row)`.
    """
    turns = row["prompt"] if is_chat(row) else [{"role": "user", "content": [{"type": "image"}] * len(images_of(row))}]
    if system_prompt and turns[0]["role"] != "system":
        turns = [{"role": "system", "content": system_prompt}, *turns]
    messages: list[Message] = [{"role": turn["role"], "content": parts_of(turn)} for turn in turns]
    messages[-1]["content"] = _reworded(messages[-1]["content"], text)
    return messages


def reward_messages(row: Mapping[str, Any], text: str, system_prompt: str | None = None) -> list[Message]:
    """`messages_of` as TRL gives them to a reward: without images, a content that was a text stays one."""
    messages = messages_of(row, text, system_prompt)
    if images_of(row) or (is_chat(row) and not isinstance(row["prompt"][-1]["content"], str)):
        return messages
    return [message | {"content": text_of([message])} for message in messages]


def _reworded(parts: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """The parts of a turn that says `text`. Images stay between its words if `text` only adds to them."""
    worded = [part for part in parts if part.get("text")]
    said = as_text(text_of([{"content": worded}]))  # as a template shows it
    if not (said and said in text):
        return [*(part for part in parts if part["type"] == "image"), {"type": "text", "text": text}]
    before, _, after = text.partition(said)
    worded[0]["text"] = before + worded[0]["text"]
    worded[-1]["text"] += after
    return parts
