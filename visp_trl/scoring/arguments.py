"""Read what TRL's own trainers pass to a reward as the texts and pictures that ours pass."""

import io
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from PIL import Image

from visp_trl.data.images import ImageLike, pixel_digest
from visp_trl.errors import UserError

Function = TypeVar("Function", bound=Callable[..., Any])


def also_for_trl(reward: Function) -> Function:
    """Chat messages become text, and `images` gets one entry for each completion, from wherever TRL has it."""

    @wraps(reward)
    def call(*positional: Any, **arguments: Any) -> Any:
        if "completions" in arguments:
            arguments["images"] = _pictures(arguments)
            arguments["completions"] = [text_of(one, "assistant") for one in arguments["completions"]]
        if "prompts" in arguments:
            arguments["prompts"] = [text_of(one) for one in arguments["prompts"]]
        return reward(*positional, **arguments)

    return cast(Function, call)


def one_picture_each(reward: str, images: Sequence[Any]) -> Sequence[ImageLike]:
    if any(image is None or isinstance(image, tuple) for image in images):
        raise UserError(f"The reward `{reward}` needs an `image` in every row, and only one.")
    return images


def as_messages(entry: Any, role: str) -> list[dict[str, str]]:
    """A prompt or a completion as chat messages of plain text. A string is one message in this role."""
    messages = [{"role": role, "content": entry}] if isinstance(entry, str) else entry
    return [{"role": message["role"], "content": text_of([message])} for message in messages]


def _parts(messages: Any, role: str | None = None) -> list[Mapping[str, Any]]:
    if isinstance(messages, str):
        return [{"text": messages}]
    contents = [message.get("content") or [] for message in messages if role in (None, message.get("role"))]
    return [part for content in contents for part in ([{"text": content}] if isinstance(content, str) else content)]


def text_of(messages: Any, role: str | None = None) -> str:
    return "\n".join(part["text"] for part in _parts(messages, role) if part.get("text"))


def _pictures(arguments: Mapping[str, Any]) -> list[Any]:
    """None, a picture, or a tuple of several. A post's completions share one object, though TRL decodes it for each."""
    given = arguments.get("images")
    if given is not None and not any(isinstance(entry, list | tuple) for entry in given):
        return list(given)
    if given is None and "image" in arguments:
        given = [[] if image is None else [image] for image in arguments["image"]]
    elif given is None:
        prompts = arguments.get("prompts") or [""] * len(arguments["completions"])
        given = [[part["image"] for part in _parts(prompt) if part.get("image")] for prompt in prompts]
    rows = [tuple(map(_opened, entry or ())) for entry in given]
    shared: dict[tuple[Any, ...], Any] = {(): None}
    return [shared.setdefault(tuple(map(_content, row)), row[0] if len(row) == 1 else row) for row in rows]


def _opened(image: Any) -> ImageLike:
    """`datasets` gives a picture that it was told not to decode as its bytes or its path."""
    if isinstance(image, Mapping):
        return Image.open(io.BytesIO(image["bytes"])) if image.get("bytes") else image["path"]
    return image


def _content(image: ImageLike) -> Any:
    if isinstance(image, Image.Image):
        return pixel_digest(image)
    return str(image)
