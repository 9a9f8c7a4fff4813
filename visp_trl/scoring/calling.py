"""Call rewards as TRL does: with an event loop, a trainer's state, two logging hooks, and chat messages."""

import asyncio
import inspect
import io
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache, wraps
from statistics import fmean
from typing import Any, TypeVar, cast

from PIL import Image
from transformers import TrainerState

from visp_trl.data.images import ImageLike, LazyImage, pixel_digest
from visp_trl.data.messages import parts_of, text_of
from visp_trl.errors import UserError


class RewardLog:
    """What rewards log through `log_metric` and `log_extra`, over several calls."""

    def __init__(self, completions: int) -> None:
        self.values: dict[str, list[float]] = defaultdict(list)
        self.columns: dict[str, list[Any]] = defaultdict(lambda: [None] * completions)

    def hooks(self, start: int, count: int, trainer_state: TrainerState | None) -> dict[str, Any]:
        """The keywords for one call, on `count` completions from `start`."""
        pending: dict[str, int] = defaultdict(int)

        def log_metric(name: str, value: float) -> None:
            self.values[name].append(float(value))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            cells, done = values.tolist() if hasattr(values, "tolist") else list(values), pending[column] % count
            if done + len(cells) > count:
                raise UserError(f"log_extra got {done + len(cells)} values of `{column}` for {count} completions.")
            self.columns[column][start + done : start + done + len(cells)] = cells
            pending[column] += len(cells)

        # Outside training it is step 0 of 1, so that a schedule can divide by `max_steps`.
        state = trainer_state or TrainerState(epoch=0, max_steps=1, num_train_epochs=1)
        return {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}

    def means(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.values.items()}


def started(result: Any) -> Any:
    """Set an async reward's result running, so that several can wait at once. Any other is returned as it is."""
    if not inspect.isawaitable(result):
        return result
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, timeout=None), _event_loop(os.getpid()))


def finished(result: Any) -> Any:
    """Wait for what `started` returned."""
    return result.result() if isinstance(result, Future) else result


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """The loop of all async rewards, since a reward's client or semaphore belongs to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


Function = TypeVar("Function", bound=Callable[..., Any])


def also_for_trl(reward: Function) -> Function:
    """Decorate a reward's `__call__`, so that it also works inside TRL's trainers.

    Chat messages become text, and `images` gets one entry for each completion, from wherever TRL has it.
    """

    @wraps(reward)
    def call(*positional: Any, **arguments: Any) -> Any:
        if "completions" in arguments:
            arguments["images"] = _images_of_completions(arguments)
            arguments["completions"] = [text_of(entry, "assistant") for entry in arguments["completions"]]
        if "prompts" in arguments:
            arguments["prompts"] = [text_of(entry) for entry in arguments["prompts"]]
        return reward(*positional, **arguments)

    return cast(Function, call)


def one_image_each(reward: str, images: Sequence[Any]) -> Sequence[ImageLike]:
    """Return `images`, unless a completion has none or several. `reward` is the name for the message."""
    if any(image is None or isinstance(image, tuple) for image in images):
        raise UserError(f"The reward `{reward}` needs an `image` in every row, and only one.")
    return images


def as_messages(entry: Any, role: str) -> list[dict[str, str]]:
    """A prompt or a completion as chat messages of plain text. A string is one message in this role."""
    messages = [{"role": role, "content": entry}] if isinstance(entry, str) else entry
    return [{"role": message["role"], "content": text_of([message])} for message in messages]


def _images_of_completions(arguments: Mapping[str, Any]) -> list[Any]:
    """For each: None, an image, or a tuple of several. Equal ones share an object, though TRL decodes each anew."""
    given = arguments.get("images")
    if given is not None and not any(isinstance(entry, list | tuple) for entry in given):
        return list(given)
    if given is None and "image" in arguments:
        given = [[] if image is None else [image] for image in arguments["image"]]
    elif given is None:
        prompts = arguments.get("prompts") or [""] * len(arguments["completions"])
        chats: list[Any] = [[] if isinstance(prompt, str) else prompt for prompt in prompts]
        given = [[part["image"] for turn in chat for part in parts_of(turn) if part.get("image")] for chat in chats]
    rows = [tuple(map(_opened, listed_images(entry))) for entry in given]
    shared: dict[tuple[Any, ...], Any] = {(): None}
    return [shared.setdefault(tuple(map(_content_key, row)), row[0] if len(row) == 1 else row) for row in rows]


def listed_images(entry: Any) -> list[Any]:
    """An entry of `images` as a list, whether it is None, one image or several."""
    return list(entry) if isinstance(entry, list | tuple) else [] if entry is None else [entry]


def _opened(image: Any) -> ImageLike:
    """`datasets` gives an image that it was told not to decode as its bytes or its path."""
    if isinstance(image, Mapping):
        return Image.open(io.BytesIO(image["bytes"])) if image.get("bytes") else image["path"]
    return image


def _content_key(image: ImageLike) -> str | int:
    if isinstance(image, LazyImage):  # these are shared already, and need not be decoded
        return id(image)
    return pixel_digest(image) if isinstance(image, Image.Image) else str(image)
