"""The package's model-written comments and model-labelled ratings. docs/sarcasm.md has their origin and format."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from visp_trl.data.descriptions import description_card
from visp_trl.data.rows import OTHER_TEXTS, Row
from visp_trl.data.tables.cells import as_text
from visp_trl.storage import DamagedFile, digest

logger = logging.getLogger(__name__)

FOLDER = Path(__file__).parent

_SETS_WITH_STOCK_REMARKS = ("scenes", "posts")
_SCENE = re.compile(r"S: (.+)(?:\nT: (.+))?((?:\n- .+)*)")
_SPLITS = ("validation", "test", *["train"] * 38)


def scene_posts(name: str) -> list[Row]:
    """Described scenes, with a split of their own."""
    return [
        _described(scene) | _comments(scene) | {"id": f"scene-{number}", "split": scene.get("split", "train")}
        for number, scene in enumerate(_records(name), 1)
    ]


def with_scenes(rows: Sequence[Row], name: str) -> list[Row]:
    """The split `rows`, and the scenes' training split."""
    scenes = [scene for scene in scene_posts(name) if scene["split"] == "train"]
    logger.info("%d described scenes with model-written comments join the training posts.", len(scenes))
    return [*rows, *scenes]


def with_written_comments(rows: Sequence[Row]) -> list[Row]:
    """Put the set's comments in place of the training posts' own, if the split `rows` have most of its pictures."""
    records, training = _records("posts"), _by_picture(rows, is_training=True)
    written = [
        _on_post(record, training[record["picture"]]) | _comments(record)
        for record in records
        if record["picture"] in training
    ]
    if 2 * len(written) < len(records):
        logger.info("These are not the posts that the package has comments for, so SFT learns their own.")
        return list(rows)
    logger.info(
        "Training on model-written comments on %d of the training posts, in place of the table's own comments. "
        "For those, pass --own_comments.",
        len({row["image"] for row in written}),
    )
    return [*written, *(row for row in rows if row["split"] != "train")]


def rated_prompts(name: str, rows: Sequence[Row]) -> list[Row]:
    """Prompts with `rated` comments, on a training post of `rows` or else a description. Held-out posts get none."""
    training, held_out = _by_picture(rows, is_training=True), _by_picture(rows, is_training=False)
    return [
        (_on_post(record, training[record["picture"]]) if record["picture"] in training else _described(record))
        | {"id": f"rated-{number}", "text": None, "rated": record["rated"]}
        for number, record in enumerate(_records(f"{name}_ratings"), 1)
        if record["picture"] not in held_out
    ]


def comments(name: str) -> list[str]:
    """All the comments of a set."""
    return [comment for record in _records(name) for comment in record["comments"]]


def jokes_shown_with(training: Sequence[Row]) -> list[str]:
    """The jokes that a model's prompts draw on: all of them if it learnt scenes of `witty`, and else none."""
    lessons = {scene["description"] for scene in _records("witty")}
    return comments("jokes") if any(as_text(row.get("caption")) in lessons for row in training) else []


def rated_comments() -> Iterator[list[list[str]]]:
    """For each set with stock remarks, the comments that a policy wrote on each picture."""
    for name in _SETS_WITH_STOCK_REMARKS:
        by_picture: dict[str, list[str]] = defaultdict(list)
        for record in _records(f"{name}_ratings"):
            by_picture[record["picture"]] += [text for text, *_ in record["rated"]]
        yield list(by_picture.values())


def read_scenes(path: Path) -> list[dict[str, Any]]:
    """Read blocks of `S: description`, perhaps `T: target`, and a `- comment` on each further line.

    A scene's split follows from its description alone, so it stays as lines are added and deleted.
    """
    scenes = []
    for block in re.split(r"\n{2,}", path.read_text(encoding="utf-8").strip()):
        if not (found := _SCENE.fullmatch(block)):
            raise DamagedFile(f"{path} has a block that is not a scene and its comments:\n{block}")
        description, target, lines = found.groups()
        if texts := lines.split("\n- ")[1:]:
            split = _SPLITS[int(digest(description), 16) % len(_SPLITS)]
            scenes.append({"description": description, "target": target, "comments": texts, "split": split})
    return scenes


def _records(name: str) -> list[dict[str, Any]]:
    if (path := FOLDER / f"{name}.txt").exists():
        return read_scenes(path)
    return [json.loads(line) for line in (FOLDER / f"{name}.jsonl").read_bytes().splitlines()]


def _by_picture(rows: Sequence[Row], is_training: bool) -> dict[str, Row]:
    chosen = [row for row in rows if (row["split"] == "train") == is_training]
    return {name: row for row in chosen for name in (row["id"], Path(row["image"]).stem)}


def _on_post(record: dict[str, Any], post: Row) -> Row:
    return post if record.get("aimed") else post | {"id": f"{post['id']}-no-target", "target": None}


def _described(record: dict[str, Any]) -> Row:
    context = {"ocr": "", "caption": record["description"], "objects": []}
    return {"image": description_card(record["description"]), "target": record.get("target"), **context}


def _comments(record: dict[str, Any]) -> Row:
    return {"text": record["comments"][0], OTHER_TEXTS: record["comments"][1:]}
