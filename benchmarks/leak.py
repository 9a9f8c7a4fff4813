"""Measure the leak in the paper's random split: one model's scores on posts that it has and has not seen.

MSTI and MORE+ share many posts, with different targets, and a random split can train on one copy and test on the
other. So this scores the copies that --data does not use: those of its training posts, and those of the rest.
"""

import argparse
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from visp_trl import SarcasmGenerator, load_posts
from visp_trl.data.rows import Row
from visp_trl.data.task import load_task
from visp_trl.data.text import text_key, words
from visp_trl.evaluation.baselines import trivial_baselines
from visp_trl.evaluation.overlap import overlap_metrics
from visp_trl.evaluation.statistics import interval, resample_counts
from visp_trl.runtime import tune_allocator
from visp_trl.sarcasm.public_data import read_msti

METRICS = ("bleu1", "bleu4", "cider")


def other_copies(rows: Sequence[Row], published: Sequence[Row]) -> list[Row]:
    """Keep the posts that are published with another target, and give them that target."""
    targets = {text_key(row["text"]): row["target"] for row in published if row["target"]}
    copies = [{**row, "target": targets.get(text_key(row["text"]), row["target"])} for row in rows]
    return [copy for copy, row in zip(copies, rows, strict=True) if words(copy["target"]) != words(row["target"])]


def compare(texts: Sequence[str], rows: Sequence[Row], seen: int, seed: int) -> dict[str, Any]:
    """Compare the metrics of the first `seen` posts with those of the rest, resampling each group by itself."""
    groups = {"seen": slice(seen), "new": slice(seen, None)}
    values, draws = {}, {}
    for offset, (name, group) in enumerate(groups.items()):
        metrics = overlap_metrics(texts[group], [row["text"] for row in rows[group]])
        counts = resample_counts(len(texts[group]), seed + offset)
        values[name] = {key: metrics[key].value() for key in METRICS}
        draws[name] = {key: metrics[key].resampled(counts) for key in METRICS}
    differences = {
        key: {
            "difference": values["seen"][key] - values["new"][key],
            "interval": interval(draws["seen"][key] - draws["new"][key]),
        }
        for key in METRICS
    }
    return values | {"differences": differences}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="A model that was trained on --data.")
    parser.add_argument("--data", required=True, help="Posts with MORE+'s target where both sources have one.")
    parser.add_argument("--msti", required=True, type=Path, help="MSTI as published.")
    parser.add_argument("--seed", type=int, default=42, help="That of the model's run.")
    arguments = parser.parse_args()
    tune_allocator()
    posts = {name: list(split) for name, split in load_posts(arguments.data, seed=arguments.seed).items()}
    published = [record.cells for record in read_msti(arguments.msti, [])]
    seen, new = (other_copies(rows, published) for rows in (posts["train"], posts["validation"] + posts["test"]))
    count = min(len(seen), len(new))
    if not count:
        parser.error("--data needs training and held-out posts that MSTI gives another target")
    rows = [row for group in (seen, new) for row in random.Random(arguments.seed).sample(group, count)]
    generator = SarcasmGenerator.from_pretrained(arguments.model, show_toxic=True)
    generator.ranker = None
    generator.cache_images()
    completions = [candidates[0].text for candidates in generator.batch(rows, k=1, seed=arguments.seed)]
    systems = {"model": completions} | trivial_baselines(rows, posts["train"], load_task())
    scores = {name: compare(texts, rows, count, arguments.seed) for name, texts in systems.items()}
    print(json.dumps({"posts_in_each_group": count, "systems": scores}))


if __name__ == "__main__":
    main()
