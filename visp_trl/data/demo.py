"""The embedded demo set: synthetic, with model-written comments on pictures drawn by code."""

import random
import re
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from visp_trl.data.demo_pictures import draw_picture
from visp_trl.storage import atomic, cache_dir, file_digest, json_lines

_SCENES = Path(__file__).with_name("demo.yaml")
_HELD_OUT = {3: "validation", 11: "validation", 7: "test", 14: "test"}


@cache
def _scenes() -> list[dict[str, Any]]:
    return yaml.safe_load(_SCENES.read_bytes())


def demo_texts() -> list[str]:
    return [text for scene in _scenes() for post in scene["posts"] for text in post]


def demo_folder(format_1: bool = False) -> Path:
    """Holds `posts.jsonl` for the generator, `labelled.jsonl` for the detector, and their pictures.

    `format_1` gives the pictures with no wallpaper, on which runs of that format were trained.
    """
    folder = cache_dir("demo") / f"{file_digest(_SCENES)[:8]}{'' if format_1 else '-wallpaper'}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic(folder) as scratch:
                _write(scratch, with_wallpaper=not format_1)
    return folder


def _write(folder: Path, with_wallpaper: bool) -> None:
    (folder / "images").mkdir(parents=True)
    chance = random.Random(0)
    posts, labelled = [], []
    for scene in _scenes():
        for index, (target, sarcastic, plain) in enumerate(scene["posts"]):
            name = f"{scene['icon']}-{index}"
            lines = [re.sub(r"\{(.*?)\}", lambda slot: _fill(slot[1], chance), line) for line in scene["lines"]]
            wallpaper = random.Random(name) if with_wallpaper else None
            picture = draw_picture(scene["title"], scene["icon"], scene["colour"], lines, chance, wallpaper)
            picture.save(folder / f"images/{name}.png")
            row = {
                "id": name,
                "split": _HELD_OUT.get(index, "train"),
                "image": f"images/{name}.png",
                "source": "synthetic",
            }
            context = {
                "ocr": " ".join(" ".join([scene["title"], *lines]).split()),
                "caption": f"a screen titled {scene['title'].lower()}",
                "objects": [scene["icon"]],
            }
            posts.append(row | {"target": target, "text": sarcastic} | context)
            labelled += [
                row | {"text": sarcastic, "label": 1},
                row | {"id": f"{name}-plain", "text": plain, "label": 0},
            ]
    (folder / "posts.jsonl").write_text(json_lines(posts), encoding="utf-8")
    (folder / "labelled.jsonl").write_text(json_lines(labelled), encoding="utf-8")


def _fill(slot: str, chance: random.Random) -> str:
    low, dots, high = slot.partition("..")
    return str(chance.randint(int(low), int(high))) if dots else chance.choice(slot.split("|"))
