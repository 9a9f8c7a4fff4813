"""Hold some judgements out, so that no image, or without images no text, is on both sides."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import compress

from scipy.cluster.hierarchy import DisjointSet

from visp_trl.data.leaks.image_copies import copies_of, image_groups
from visp_trl.data.leaks.near_duplicates import is_short
from visp_trl.data.splits import assign_splits
from visp_trl.data.text import text_key
from visp_trl.errors import UserError
from visp_trl.reward_training.reading import Judgement

logger = logging.getLogger(__name__)

TextKeys = Callable[[Judgement], Sequence[Hashable]]
"""Gives a key for each completion of a judgement. Two that have the same key count as one text."""


def split_judgements(judgements: Sequence[Judgement], seed: int) -> list[Judgement]:
    """Give each judgement a `split`: the table's, if that holds any out, or else `validation` for a fifth."""
    named = {judgement.example.get("split") for judgement in judgements}
    held_out = [name for name in ("test", "validation") if name in named]
    if len(held_out) == len(named):
        raise UserError(
            f"Every row of the data is marked {' or '.join(held_out)}, and held-out rows are never trained on. Add "
            "rows that are marked train, or remove the split. The ratings of test rows belong in a report."
        )
    if "train" in named and not held_out:
        logger.warning("The data's split has only train rows, so a fifth of them are held out.")
    placed = with_splits(judgements, linked(judgements), seed, keeps_given=bool(held_out))
    originals = {path for judgement in placed if judgement.example["split"] != "train" for path in judgement.images}
    paths = [path for judgement in placed for path in judgement.images]
    kept = without_leaks(placed, set(compress(paths, copies_of(originals, paths))), _text_keys)
    before, after = _training_completions(placed), _training_completions(kept)
    why = "left out, for sharing an image or a text with held-out ones"
    if 2 * after < before:
        raise UserError(
            f"{before - after} of the {before} training completions would be {why}. Correct the data's split, or "
            "remove it to get one with no leak."
        )
    if after < before:
        logger.warning("%d training completions are %s.", before - after, why)
    return kept


def with_splits(judgements: Sequence[Judgement], groups: list[int], seed: int, keeps_given: bool) -> list[Judgement]:
    """Draw a side for each group of judgements. With `keeps_given`, a judgement that has a `split` keeps it."""
    placed = []
    for judgement, drawn in zip(judgements, assign_splits(groups, seed), strict=True):
        split = judgement.example.get("split") if keeps_given else None
        example = judgement.example | {"split": split or ("train" if drawn == "train" else "validation")}
        placed.append(replace(judgement, example=example))
    return placed


def _text_keys(judgement: Judgement) -> list[Hashable]:
    """Key each completion by its text, and a short one by its question too: as an answer to another it is no copy."""
    asked = judgement.about and judgement.about[1]
    return [(text_key(text), asked if is_short(text, judgement.example) else None) for text, _ in judgement.completions]


def linked(
    judgements: Sequence[Judgement],
    group_images: Callable[[Sequence[str]], list[int]] = image_groups,
    text_keys: TextKeys = _text_keys,
) -> list[int]:
    """Number the judgements, so that those which are not independent of one another share a number."""
    paths = [path for judgement in judgements for path in judgement.images]
    images = dict(zip(paths, group_images(paths), strict=True))
    groups, first = DisjointSet(range(len(judgements))), dict[Hashable, int]()
    for index, judgement in enumerate(judgements):
        keys: list[Hashable] = [judgement.about] if judgement.about else []
        if judgement.images:
            keys += [images[path] for path in judgement.images]
        elif judgement.is_pair or not judgement.about:  # a stock phrase among a model's samples would link all examples
            keys += text_keys(judgement)
        for key in keys:
            groups.merge(first.setdefault(key, index), index)
    return [groups[index] for index in range(len(judgements))]


def without_leaks(judgements: Sequence[Judgement], held_out_images: set[str], text_keys: TextKeys) -> list[Judgement]:
    """Drop the training completions that share an image, or without images a text, with a held-out one."""
    texts = {key for judgement in judgements if judgement.example["split"] != "train" for key in text_keys(judgement)}
    kept = []
    for judgement in judgements:
        completions, trains = judgement.completions, judgement.example["split"] == "train"
        if trains and not judgement.images:
            completions = list(compress(completions, (key not in texts for key in text_keys(judgement))))
        is_leak = trains and not held_out_images.isdisjoint(judgement.images)
        if len(completions) > judgement.is_pair and not is_leak:
            kept.append(replace(judgement, completions=completions))
    return kept


def _training_completions(judgements: Sequence[Judgement]) -> int:
    return sum(len(judgement.completions) for judgement in judgements if judgement.example["split"] == "train")
