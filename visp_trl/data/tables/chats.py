"""Bring chat tables into one shape, whether they are in TRL's, OpenAI's, LLaVA's or ShareGPT's.

A row ends with its `prompt`, as `data.messages` describes it, its images in `image` or `images`, and its `text`,
`chosen` and `rejected` as plain text. TRL is imported where it is needed, since that takes seconds.
"""

import ast
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from os.path import commonprefix
from typing import Any

from tqdm.auto import tqdm

from visp_trl.data.messages import Message, is_chat, parts_of, text_of
from visp_trl.data.rows import PAIR, with_images
from visp_trl.data.tables.cells import (
    MAX_CELL_LENGTH,
    Cells,
    cell_text,
    is_blank,
    is_message,
    plain_spaces,
    trimmed,
    whole_characters,
)
from visp_trl.data.tables.image_sources import image_file, is_url
from visp_trl.data.tables.reading import Record
from visp_trl.data.text import splits_a_word
from visp_trl.errors import UserError

logger = logging.getLogger(__name__)

_CONVERSATIONS = ("messages", "conversations")
CHAT_COLUMNS = ("prompt", "completion", "images", *_CONVERSATIONS)
STAND_INS = {
    "prompt": (*_CONVERSATIONS, "chosen"),
    "text": ("completion", *_CONVERSATIONS),
    "image": ("images", "prompt", *_CONVERSATIONS, "chosen"),
}
"""For a column that is required, those with which a table can do without it."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}
_IMAGE_MARK = "<image>"
_IMAGE_KEYS = ("image", "image_url", "url", "path")
_SPELT_MESSAGES = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL)
_SPELT_CONTENT = re.compile(r"""["'](content|value)["']\s*:""")
# An item's end with any gap that lacks its comma, or the wrapping of an inner array. Strings are matched whole.
_NUMPY_SPELLING = re.compile(
    r"""('(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?|\})(\s+(?=['"{]))?|array(?=\()|,\s*dtype=object"""
)
_PARALLEL_FETCHES = 8


def convert_chats(records: Sequence[Record], *, fetch_images: bool = False, splits_text_pairs: bool = False) -> None:
    """Convert the records in place. One that cannot be learnt gets a `problem`.

    Args:
        records: A table's.
        fetch_images: Whether an image may be fetched from its URL.
        splits_text_pairs: Whether the start that a pair of plain texts shares is its prompt, where it has none.
    """
    has_images = any(name in record.cells for record in records for name in ("image", "images"))
    is_llava = any(isinstance(record.cells.get("conversations"), list) for record in records)

    def convert(record: Record) -> None:
        try:
            record.cells = _converted(dict(record.cells), has_images, fetch_images, splits_text_pairs)
        except UserError as error:
            record.problem = str(error)

    progress = partial(tqdm, total=len(records), desc="Reading rows", delay=2, leave=False)
    with ThreadPoolExecutor(_PARALLEL_FETCHES) as pool:
        list(progress(pool.map(convert, records) if fetch_images else map(convert, records)))
    rows = [record.cells for record in records if not record.problem]
    if any(map(is_chat, rows)):
        _make_all_chats(rows)
        if longer := sum(any(turn["role"] == "assistant" for turn in row["prompt"]) for row in filter(is_chat, rows)):
            logger.info("%d conversations have earlier answers, which are shown in the prompt and not learnt.", longer)
    if is_llava:
        _number_repeated_ids(rows)


def prompt_cells(messages: Any, images: Sequence[Any] = (), *, fetch_images: bool = False) -> Cells:
    """A row's `prompt` and images, from a text or from messages in any known form that end with the user's turn."""
    cells = {"prompt": messages} | ({"images": list(images)} if images else {})
    return _converted(cells, bool(images), fetch_images, False)


def _converted(cells: Cells, has_images: bool, may_fetch: bool, splits_text_pairs: bool) -> Cells:
    chats = {name: turns for name in (*CHAT_COLUMNS, *PAIR) if (turns := _messages(name, cells.get(name)))}
    reads_marks = has_images or "conversations" in chats
    sources, prompt = _image_sources(cells), _take_prompt(cells, chats, splits_text_pairs)
    if isinstance(prompt, str) and not (reads_marks and _IMAGE_MARK in prompt):
        cells["prompt"] = prompt
    elif prompt:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        cells["prompt"], sources = _with_image_parts(turns, sources, reads_marks)
        # A text needs no messages to say that its images come first.
        parts = cells["prompt"][-1]["content"]
        if isinstance(prompt, str) and (len(sources) == 1 or all(part["type"] == "image" for part in parts[:-1])):
            cells["prompt"] = text_of(cells["prompt"]).strip()
    is_plain = "images" not in cells and sources == ([] if is_blank(cells.get("image")) else [cells["image"]])
    if is_plain and not any(isinstance(source, dict) or is_url(source) for source in sources):
        return cells
    return with_images(cells, [image_file(source, may_fetch) for source in sources]) | (
        {} if sources else {"image": None}
    )


def _image_sources(cells: Cells) -> list[Any]:
    """The images of the columns `image` and `images`, each of which may hold one or a list."""
    found = []
    for name in ("image", "images"):
        cell = cells.get(name)
        if isinstance(cell, str) and re.match(r"""\s*\[\s*["'\]]""", cell):
            cell = _parsed(name, cell)
        if not is_blank(cell) and cell != []:
            found.append(cell if isinstance(cell, list) else [cell])
    if len(found) > 1 and found[0] != found[1]:
        raise UserError("`image` and `images` differ. Keep one, and rename the other")
    return found[0] if found else []


def _take_prompt(cells: Cells, chats: dict[str, list[Message]], splits_text_pairs: bool) -> str | list[Message] | None:
    """Find the row's prompt, and leave its answers in `cells` as plain text."""
    prompt: str | list[Message] | None = chats.get("prompt")
    if not prompt and not is_blank(cell := cells.get("prompt")):
        if isinstance(cell, list | dict):
            raise UserError("`prompt` must be a text, or a list of messages that each have a `role` and a `content`")
        prompt = trimmed(cell_text("prompt", cell))
    answer = None
    if "prompt" not in chats and (name := next(filter(chats.get, _CONVERSATIONS), None)):
        turns = chats[name]
        del cells[name]
        if isinstance(system := cells.get("system"), str) and system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": _clean(cells.pop("system"))}, *turns]
        prompt, answer = _last_answer(name, [], turns) if turns[-1]["role"] == "assistant" else (turns, None)
    if "completion" in chats:
        prompt, answer = _last_answer("completion", prompt, chats["completion"])
    elif not is_blank(cells.get("completion")) and (prompt or "text" not in cells):
        answer = cells["completion"]
    if answer is not None:
        cells.pop("completion", None)
        cells["text"] = answer
    if any(side in chats for side in PAIR):
        return _split_chat_pair(cells, chats, prompt)
    if splits_text_pairs and not prompt and all(isinstance(cells.get(side), str) for side in PAIR):
        prompt = _shared_start([cells[side] for side in PAIR])
        cells |= {"prompt": prompt} | {side: cells[side].removeprefix(prompt) for side in PAIR}
    return prompt


def _shared_start(texts: list[str]) -> str:
    """The whole words with which the texts start, leaving each an answer. TRL would cut "blue" and "black" at "bl"."""
    shared = commonprefix(texts)  # noqa: RUF071, these are no paths
    end = min(len(shared), *(max(len(text.rstrip()) - 1, 0) for text in texts))
    while end and any(splits_a_word(text, end) for text in texts):
        end -= 1
    return shared[:end].removesuffix(" ")


def _split_chat_pair(
    cells: Cells, chats: dict[str, list[Message]], prompt: str | list[Message] | None
) -> str | list[Message] | None:
    from trl.data_utils import extract_prompt

    if lacking := [side for side in PAIR if side not in chats]:
        raise UserError(f"`{lacking[0]}` is not messages, and the other side of the pair is")
    pair = extract_prompt({side: _continued(prompt, chats[side]) for side in PAIR})
    for side in PAIR:
        if [turn["role"] for turn in pair[side]] != ["assistant"]:
            raise UserError("`chosen` and `rejected` must differ only in the last turn, which is the assistant's")
        cells[side] = _last_answer(side, [], pair[side])[1]
    return list(pair["prompt"])


def _continued(prompt: str | list[Message] | None, turns: list[Message]) -> list[Message]:
    """The whole conversation. Turns that open with the user's repeat the prompt, but may lack its system message."""
    if turns[0]["role"] == "system" or not prompt:
        return turns
    before = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [*(turn for turn in before if turns[0]["role"] == "assistant" or turn["role"] == "system"), *turns]


def _last_answer(name: str, prompt: str | list[Message] | None, turns: list[Message]) -> tuple[list[Message], str]:
    """Split a conversation into its prompt and the text of its last turn."""
    *before, last = _continued(prompt, turns)
    if last["role"] != "assistant":
        raise UserError(f"`{name}` must end with the assistant's turn")
    if not (text := text_of([last]).strip()):
        raise UserError(f"the last turn of `{name}` is empty")
    return before, text


def _messages(name: str, cell: Any) -> list[Message] | None:
    """The cell as messages with TRL's roles and parts, or None if it holds something else."""
    if isinstance(cell, str) and _SPELT_MESSAGES.match(cell):
        # An answer may be any text, but one with both keys of a message is a damaged list of them.
        may_be_text = name not in ("prompt", *_CONVERSATIONS) and not _SPELT_CONTENT.search(cell)
        with suppress(*([UserError] if may_be_text else [])):
            cell = _parsed(name, cell)
    if isinstance(cell, dict) and is_message(cell):
        # Older `datasets` stored a list of objects as an object of lists.
        is_transposed = all(isinstance(column, list) for column in cell.values())
        cell = (
            [dict(zip(cell, turn, strict=False)) for turn in zip(*cell.values(), strict=False)]
            if is_transposed
            else [cell]
        )
    if not (isinstance(cell, list) and any(map(is_message, cell))):
        if name in _CONVERSATIONS and isinstance(cell, list) and any(isinstance(turn, dict) for turn in cell):
            raise UserError(f"each turn of `{name}` needs `role` and `content`, or `from` and `value`")
        return None
    from trl.data_utils import maybe_convert_to_chatml

    if not all(isinstance(turn, dict) for turn in cell):
        raise UserError(f"`{name}` has a turn that is no message")
    # Arrow gives each object the keys of all the others.
    turns = [{key: value for key, value in turn.items() if value is not None} for turn in cell]
    return [_message(name, turn) for turn in maybe_convert_to_chatml({"messages": turns})["messages"]]


def _parsed(name: str, text: str) -> Any:
    """The value of a CSV cell that spells a list: in JSON, or as pandas writes a list or a NumPy array."""
    for parse in (json.loads, _printed_list):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    raise UserError(f"`{name}` starts like a list, but is not valid JSON")


def _printed_list(text: str) -> Any:
    return ast.literal_eval(_NUMPY_SPELLING.sub(lambda found: (found[1] or "") + "," * bool(found[2]), text))


def _message(name: str, turn: Message) -> Message:
    if turn.get("tool_calls") or not (role := _ROLES.get(str(turn.get("role")).casefold())):
        what = "a tool call" if turn.get("tool_calls") else f"the role {turn.get('role')!r}"
        raise UserError(f"`{name}` has {what}. Only the system's, the user's and the assistant's words can be learnt")
    content = turn.get("content")
    if not isinstance(content, str | list):
        raise UserError(f"a turn of `{name}` has no `content` that is a text or a list of parts")
    message = {
        "role": role,
        "content": _clean(content) if isinstance(content, str) else [_part(name, part) for part in content],
    }
    if len(text_of([message])) > MAX_CELL_LENGTH:
        raise UserError(f"a turn of `{name}` is over the limit of {MAX_CELL_LENGTH:,} characters")
    if role != "user" and _image_parts([message]):
        raise UserError(f"`{name}` has an image in the {role}'s turn. Only the user's can have one")
    return message


def _part(name: str, part: Any) -> dict[str, Any]:
    """A text part, or an image part whose `image`, if it has one, is its source."""
    part = part if isinstance(part, dict) else {"type": "text", "text": part}
    if part.get("type") in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
        return {"type": "text", "text": _clean(part["text"])}
    if part.get("type") in ("image", "image_url", "input_image"):
        source = next(filter(None, map(part.get, _IMAGE_KEYS)), None)
        return {"type": "image", "image": source} if source else {"type": "image"}
    raise UserError(f"`{name}` has a part of the type {part.get('type')!r:.40} that is neither a text nor an image")


def _clean(text: str) -> str:
    return plain_spaces(whole_characters(text))


def _image_parts(turns: Iterable[Message]) -> list[dict[str, Any]]:
    return [part for turn in turns for part in parts_of(turn) if part["type"] == "image"]


def _with_image_parts(turns: list[Message], sources: list[Any], reads_marks: bool) -> tuple[list[Message], list[Any]]:
    """The prompt with a bare part for each image, and the images in order. `sources` are those of the row's columns."""
    if turns[-1]["role"] != "user":
        raise UserError(f"the prompt ends with the {turns[-1]['role']}'s turn, and must end with the user's")
    if any(turn["role"] == "system" for turn in turns[1:]):
        raise UserError("only the first turn can be the system's")
    if reads_marks and not _image_parts(turns):
        turns = list(map(_with_marks_as_parts, turns))
    parts = _image_parts(turns)
    if not (parts or sources):
        return turns, []
    from trl.data_utils import prepare_multimodal_messages

    marks = sum("image" not in part for part in parts)
    if parts and not marks and len(sources) == len(parts):  # the column repeats what the parts hold
        sources = []
    if parts and marks != len(sources):
        raise UserError(f"the prompt has {marks} image mark(s), and the row has {len(sources)} image(s)")
    # TRL puts the images before the first of the user's turns that is a plain text.
    plain = [turn | {"content": parts_of(turn) if parts else text_of([turn])} for turn in turns]
    filled = prepare_multimodal_messages(plain, sources)
    bare = [
        turn | {"content": [{"type": "image"} if "image" in part else part for part in turn["content"]]}
        for turn in filled
    ]
    return bare, [part["image"] for part in _image_parts(filled)]


def _with_marks_as_parts(turn: Message) -> Message:
    if turn["role"] != "user" or _IMAGE_MARK not in (text := text_of([turn])):
        return turn
    pieces = filter(str.strip, re.split(rf"\n*({_IMAGE_MARK})\n*", text))
    parts = [{"type": "image"} if piece == _IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]
    return turn | {"content": parts}


def _make_all_chats(rows: Sequence[Cells]) -> None:
    """Make messages of the text prompts among messages, so that a reward gets one form."""
    for row in rows:
        if isinstance(text := row.get("prompt"), str) and not is_blank(text):
            turns = [{"role": "user", "content": text}]
            row["prompt"] = _with_image_parts(turns, _image_sources(row), False)[0]


def _number_repeated_ids(rows: Sequence[Cells]) -> None:
    """LLaVA's id is that of the image, which several conversations share."""
    seen: Counter[str] = Counter()
    for row in (row for row in rows if not is_blank(row.get("id"))):
        seen[name := str(row["id"])] += 1
        if seen[name] > 1:
            row["id"] = f"{name}#{seen[name]}"
