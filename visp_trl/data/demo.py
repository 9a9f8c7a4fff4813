"""The embedded demo set: synthetic, with model-written completions on images drawn by code."""

import random
import re
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock
from PIL import Image, ImageDraw, ImageFont

from visp_trl.storage import atomic, cache_dir, file_digest, json_lines

Scene = dict[str, Any]

_SCENES = Path(__file__).with_name("demo.yaml")
_HELD_OUT = {3: "validation", 11: "validation", 7: "test", 14: "test"}


@cache
def _scenes() -> list[Scene]:
    return yaml.safe_load(_SCENES.read_bytes())


def demo_texts() -> list[str]:
    """Every text of the demo set, from which tiny models learn a vocabulary."""
    return [text for scene in _scenes() for example in scene["posts"] for text in example]


def demo_folder(with_wallpaper: bool = True) -> Path:
    """The demo set's folder in the cache, which is written on first use.

    It holds `posts.jsonl` for the policy, `labelled.jsonl` for a detector, and their images. Without
    `with_wallpaper`, the images have a plain background.
    """
    folder = cache_dir("demo") / f"{file_digest(_SCENES)[:8]}{'-wallpaper' if with_wallpaper else ''}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic(folder) as scratch:
                _write(scratch, with_wallpaper)
    return folder


def _write(folder: Path, with_wallpaper: bool) -> None:
    (folder / "images").mkdir(parents=True)
    rng = random.Random(0)
    examples, labelled = [], []
    for scene in _scenes():
        for index, (target, reference, plain) in enumerate(scene["posts"]):
            name = f"{scene['icon']}-{index}"
            lines = [re.sub(r"\{(.*?)\}", lambda slot: _fill(slot[1], rng), line) for line in scene["lines"]]
            path = f"images/{name}.png"
            _draw_screen(scene, lines, rng, random.Random(name) if with_wallpaper else None).save(folder / path)
            row = {"id": name, "split": _HELD_OUT.get(index, "train"), "image": path, "source": "synthetic"}
            ocr = " ".join(" ".join([scene["title"], *lines]).split())
            context = {"ocr": ocr, "caption": f"a screen titled {scene['title'].lower()}", "objects": [scene["icon"]]}
            examples.append(row | {"target": target, "text": reference} | context)
            labelled.append(row | {"text": reference, "label": 1})
            labelled.append(row | {"id": f"{name}-plain", "text": plain, "label": 0})
    (folder / "posts.jsonl").write_text(json_lines(examples), encoding="utf-8")
    (folder / "labelled.jsonl").write_text(json_lines(labelled), encoding="utf-8")


def _fill(slot: str, rng: random.Random) -> str:
    low, dots, high = slot.partition("..")
    return str(rng.randint(int(low), int(high))) if dots else rng.choice(slot.split("|"))


_SIZE = 320
_TILE = 64
# Shapes in a 100 by 100 box; those marked True are red.
_ICONS: dict[str, list[tuple[str, tuple[int, int, int, int], bool]]] = {
    "rain": [("ellipse", (5, 20, 60, 55), False), ("ellipse", (35, 5, 95, 55), False)]
    + [("line", (x, 65, x - 10, 95), False) for x in (30, 55, 80)],
    "board": [("rectangle", (0, y, 55, y + 18), False) for y in (10, 40, 70)]
    + [("rectangle", (62, y, 100, y + 18), True) for y in (10, 40, 70)],
    "receipt": [("rectangle", (20, 0, 80, 100), False)] + [("line", (30, y, 70, y), True) for y in (25, 50, 75)],
    "gauge": [("ellipse", (0, 0, 100, 100), False), ("line", (50, 50, 14, 76), True)],
    "road": [("rectangle", (25, 0, 75, 100), False)] + [("rectangle", (38, y, 62, y + 24), True) for y in (6, 38, 70)],
    "battery": [
        ("rectangle", (0, 25, 90, 75), False),
        ("rectangle", (90, 40, 100, 60), False),
        ("line", (8, 30, 8, 70), True),
    ],
    "calendar": [("rectangle", (x, y, x + 28, y + 28), (x + y) % 68 == 0) for x in (0, 34, 68) for y in (0, 34, 68)],
    "parcel": [("rectangle", (5, 20, 95, 90), False), ("line", (50, 20, 50, 90), True)],
    "progress": [("rectangle", (0, 40, 100, 60), False), ("rectangle", (2, 42, 10, 58), True)],
    "phone": [("rectangle", (28, 0, 72, 100), False), ("ellipse", (40, 68, 60, 88), True)],
}


def _draw_screen(scene: Scene, lines: list[str], rng: random.Random, wallpaper: random.Random | None) -> Image.Image:
    """Draw a phone's screen with the scene's title and icon, and lines of text."""
    image = Image.new("RGB", (_SIZE, _SIZE), tuple(rng.randint(228, 255) for _ in range(3)))
    pen = ImageDraw.Draw(image)
    if wallpaper:  # without it, the images of a scene are near-identical by their perceptual hashes
        for x, y in product(range(0, _SIZE, _TILE), repeat=2):
            light = wallpaper.choice((185, 245))
            pen.rectangle((x, y, x + _TILE, y + _TILE), fill=tuple(light + wallpaper.randint(0, 10) for _ in range(3)))
    pen.rectangle((0, 0, _SIZE, 52), fill=scene["colour"])
    pen.text((16, 12), scene["title"], fill="white", font=ImageFont.load_default(26))
    left, top = rng.randint(30, 190), rng.randint(64, 80)
    for shape, (x0, y0, x1, y1), is_red in _ICONS[scene["icon"]]:
        box = (left + x0, top + y0, left + x1, top + y1)
        getattr(pen, shape)(box, fill="#e5484d" if is_red else scene["colour"], width=6)
    for index, line in enumerate(lines):
        pen.text((16, 200 + 36 * index), line, fill="#1c1c1c", font=ImageFont.load_default(22))
    return image
