"""Write the tables and images that tests read, and compare the files that they produce."""

import json
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]


def coloured_posts(folder, count, seed):
    """The prompts are all the same; only the colour says which comment is right."""
    chance, rows = random.Random(seed), []
    for index in range(count):
        colour = [chance.randint(0, 80) for _ in range(3)]
        colour[index % 2] += 170
        Image.new("RGB", (64, 64), tuple(colour)).save(path := folder / f"{seed}-{index}.png")
        rows.append(
            {"image": str(path), "target": "it", "ocr": "", "text": ["great rain", "lovely traffic"][index % 2]}
        )
    return rows


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n") if line]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def same_weights(first, second):
    ours, theirs = load_file(first), load_file(second)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def picture(path, seed, size=96, **options):
    blotches = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8))
    blotches.resize((size, size), Image.Resampling.BICUBIC).save(path, **options)
    return path.name


def write_posts(folder, pictures, comments=1):
    rows = [
        {
            "id": f"{n}-{m}",
            "image": picture(folder / f"{n}.png", n),
            "target": "it",
            "text": f"so post {n} {m}",
            "ocr": "",
        }
        for n in range(pictures)
        for m in range(comments)
    ]
    return write_lines(folder / "posts.jsonl", rows)


def answers(folder, count, **cells):
    return [
        {"id": str(at), "image": str(folder / picture(folder / f"{at}.png", at)), "text": ("3", "red", "15.0")[at % 3]}
        | cells
        for at in range(count)
    ]


def write_predictions(path, rows, write):
    return write_lines(path, [{"id": row["id"], "prediction": write(row)} for row in reversed(rows)])
