"""DIP's data, extra text and rated prompts as 0.1.0 and 0.2.0 made them, so that their stopped runs go on.

Each `resumed_` function is like `migrations.stopped_runs.resumed_run_splits`: it takes what this release made and the
fingerprint that the run recorded, and returns what an earlier release made if that has this fingerprint.
"""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from visp_trl.data.demo import demo_folder
from visp_trl.data.leaks.image_copies import near_hashes, perceptual_hashes
from visp_trl.data.rows import Row, has_own_image
from visp_trl.data.spelling import natural_spelling
from visp_trl.data.splits import Splits
from visp_trl.data.tables.reading import Record
from visp_trl.migrations.splits import matcher_0_1, matcher_0_2, released_splits, split_rows_0_2, splits_0_1
from visp_trl.migrations.stopped_runs import as_recorded, refuse_held_out, run_rows_0_2, run_splits_0_1
from visp_trl.migrations.tables import released_records, with_texts_as_typed
from visp_trl.sarcasm import synthetic
from visp_trl.sarcasm.dip import data
from visp_trl.sarcasm.extra_text import MAX_WORDS, as_posts, content_phrases, subjects
from visp_trl.settings.schema import RunSettings, Settings


def resumed_detector_data(labelled: Splits, recorded: str | None, settings: RunSettings, *, has_posts: bool) -> Splits:
    """DIP's splits. With `has_posts`, the generator's held-out posts were kept out of them."""
    in_0_2, in_0_1 = partial(_detector_data_0_2, settings, has_posts), partial(detector_data_0_1, settings, has_posts)
    resumed = as_recorded(recorded, labelled, in_0_2, in_0_1)
    if resumed is not labelled and settings.reward_data:
        marked = data.labelled_rows(data.read_texts(settings.reward_data), settings.skip_bad_rows)
        refuse_held_out(resumed.train, marked, settings.output_dir)
    return resumed


def resumed_extra_text(extra: list[Row], recorded: str | None, settings: Settings, posts: Splits) -> list[Row]:
    """The examples that were made of `--extra_text`."""
    source, seed = str(settings.extra_text), settings.seed
    in_0_2, in_0_1 = partial(_extra_posts_0_2, source, posts, seed), partial(_extra_posts_0_1, source, posts, seed)
    resumed = as_recorded(recorded, extra, in_0_2, in_0_1)
    if resumed is not extra:
        marked = (row | {"id": f"extra-{row['id']}"} for row in data.labelled_rows(data.read_texts(source)))
        refuse_held_out(resumed, marked, settings.output_dir)
    return resumed


def resumed_rated_prompts(
    rated: list[Row], recorded: str | None, settings: Settings, fill: Callable[[Sequence[Row]], list[Row]]
) -> list[Row]:
    """The prompts that the linear-probe reward learns from. `fill` adds their image context."""

    def in_0_2() -> list[Row]:
        return fill(synthetic.rated_prompts(settings.written_set, run_rows_0_2(settings)))

    return as_recorded(recorded if rated else None, rated, in_0_2)


def detector_data_0_1(settings: RunSettings, has_posts: bool) -> Splits:
    """DIP's splits in 0.1.0, where any picture could be borrowed and only training lost the held-out posts."""
    held_out = run_splits_0_1(settings).held_out if has_posts else []
    records, borrowers, pool = _labelled_records(settings, with_wallpaper=False)
    choice = random.Random(settings.seed).choice
    for record in borrowers:
        record.cells.update(image=choice(pool), borrowed=True)
    rows = with_texts_as_typed(records, lambda: data.labelled_rows(records, settings.skip_bad_rows))
    splits, is_held_out = splits_0_1(rows, settings.seed), matcher_0_1(held_out)
    return replace(splits, train=[row for row in splits.train if not is_held_out(row)])


def _detector_data_0_2(settings: RunSettings, has_posts: bool) -> Splits:
    posts = run_rows_0_2(settings) if has_posts else []
    records, borrowers, pool = _labelled_records(settings, with_wallpaper=True)
    for record in borrowers:
        record.cells.update(image=None, borrowed=True)
    rows = split_rows_0_2(data.labelled_rows(records, settings.skip_bad_rows), settings.seed)
    held_out = [row["image"] for row in (*posts, *rows) if row["split"] != "train" and has_own_image(row)]
    hashes, choice = np.array(perceptual_hashes(held_out), dtype=np.uint64), random.Random(settings.seed).choice
    pool = [path for path, value in zip(pool, perceptual_hashes(pool), strict=True) if not near_hashes(value, hashes)]
    rows = [row | {"image": row["image"] or choice(pool)} for row in rows]
    is_out = {
        "train": matcher_0_2(post for post in posts if post["split"] != "train"),
        "validation": matcher_0_2(
            post for post in posts if data.tunes_detector(settings.dip) and post["split"] == "test"
        ),
    }
    return released_splits([row for row in rows if row["split"] == "test" or not is_out[row["split"]](row)])


def _labelled_records(settings: RunSettings, with_wallpaper: bool) -> tuple[list[Record], list[Record], list[str]]:
    """The table's records, those of them that borrow a picture, and the pictures in the folder that lends."""
    source = settings.reward_data or demo_folder(with_wallpaper) / "labelled.jsonl"
    records = released_records(lambda: data.read_labelled(source, settings.reward_images))
    borrowers = data.without_image(records) if settings.dip.borrow_missing_images else []
    pool = data.usable_images(data.lending_folder(borrowers, settings.reward_images)) if borrowers else []
    return records, borrowers, pool


def _extra_posts_0_1(source: str, posts: Splits, seed: int) -> list[Row]:
    def subjects_0_1(text: str) -> list[str]:
        tokens = re.findall(r"<\w+>|[\w']+|\S", text) if len(text.split()) <= MAX_WORDS else []
        return content_phrases(tokens, str.isalpha)

    records, is_known = released_records(lambda: data.read_texts(source)), matcher_0_1(posts.rows)
    texts = data.sarcastic_training(with_texts_as_typed(records, lambda: data.labelled_rows(records)))
    return as_posts([row for row in texts if not is_known(row)], posts.train, seed, subjects_0_1)


def _extra_posts_0_2(source: str, posts: Splits, seed: int) -> list[Row]:
    records, is_known = released_records(lambda: data.read_texts(source)), matcher_0_2(posts.rows)
    texts = data.sarcastic_training(data.labelled_rows(records))
    new = [row for row in texts if not (is_known(row) or is_known(row | {"text": natural_spelling(row["text"])}))]
    return as_posts(new, posts.train, seed, subjects)
