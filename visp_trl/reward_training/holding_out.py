"""Hold some judgements out, so that no image, or without images no text, is on both sides."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from scipy.cluster.hierarchy import DisjointSet

from visp_trl.data.leaks.image_copies import copies_of, image_groups
from visp_trl.data.leaks.near_duplicates import is_short
from visp_trl.data.splits import assign_splits
from visp_trl.data.text import text_key
from visp_trl.errors import UserError
from visp_trl.reward_training.reading import Judgement

logger = logging.getLogger(__name__)


def split_judgements(judgements: Sequence[Judgement], seed: int) -> list[Judgement]:
    """Give each judgement a `split`: the table's, if that holds any out, or else `validation` for a fifth."""
    named = {judgement.example.get("split") for judgement in judgements}
    held_out = [name for name in ("test", "validation") if name in named]
    if len(held_out) == len(named):
        raise UserError(
            f"Every row of the data is marked {' or '.join(held_out)}, and held-out rows are never trained on. Add "
            "rows that are marked train, or remove the split. The ratings of test posts belong in a report."
        )
    if "train" in named and not held_out:
        logger.warning("The data's split has only train posts, so a fifth of them are held out.")
    placed = []
    for judgement, drawn in zip(judgements, assign_splits(linked(judgements), seed), strict=True):
        split = judgement.example.get("split") if held_out else None
        example = judgement.example | {"split": split or ("train" if drawn == "train" else "validation")}
        placed.append(replace(judgement, example=example))
    return _without_leaks(placed)


def linked(judgements: Sequence[Judgement]) -> list[int]:
    """Number the judgements, so that those which are not independent of one another share a number."""
    return linked_by_keys(judgements, image_groups, _text_keys)


def linked_by_keys(
    judgements: Sequence[Judgement],
    group_images: Callable[[Sequence[str]], list[int]],
    text_keys: Callable[[Judgement], Sequence[Hashable]],
) -> list[int]:
    """`linked`, with the given rules for when two images or two texts are the same."""
    paths = [judgement.example["image"] for judgement in judgements if judgement.example.get("image")]
    images = dict(zip(paths, group_images(paths), strict=True))
    groups, first = DisjointSet(range(len(judgements))), dict[Hashable, int]()
    for index, judgement in enumerate(judgements):
        keys: list[Hashable] = [judgement.about] if judgement.about else []
        if judgement.example.get("image"):
            keys.append(images[judgement.example["image"]])
        elif judgement.is_pair or not judgement.about:  # a stock phrase among a model's samples would link all examples
            keys += text_keys(judgement)
        for key in keys:
            groups.merge(first.setdefault(key, index), index)
    return [groups[index] for index in range(len(judgements))]


def _text_keys(judgement: Judgement) -> list[Hashable]:
    """A short answer to another question is no copy."""
    asked = judgement.about and judgement.about[1]
    return [(text_key(text), asked if is_short(text, judgement.example) else None) for text, _ in judgement.completions]


def _without_leaks(judgements: list[Judgement]) -> list[Judgement]:
    """Drop the training completions that share an image, or without images a text, with a held-out one."""
    held_out = [judgement for judgement in judgements if judgement.example["split"] != "train"]
    texts = {key for judgement in held_out for key in _text_keys(judgement)}
    paths = [judgement.example["image"] for judgement in judgements if judgement.example.get("image")]
    originals = {judgement.example["image"] for judgement in held_out if judgement.example.get("image")}
    shown = dict(zip(paths, copies_of(originals, paths), strict=True))
    kept = []
    for judgement in judgements:
        completions, image = judgement.completions, judgement.example.get("image")
        if judgement.example["split"] == "train" and image:
            completions = [] if shown[image] else completions
        elif judgement.example["split"] == "train":
            completions = [
                rated for rated, key in zip(completions, _text_keys(judgement), strict=True) if key not in texts
            ]
        if len(completions) > judgement.is_pair:
            kept.append(replace(judgement, completions=completions))
    before, after = (
        sum(len(judgement.completions) for judgement in rows if judgement.example["split"] == "train")
        for rows in (judgements, kept)
    )
    if 2 * after < before:
        raise UserError(
            f"{before - after} of the {before} training comments would be left out, for sharing a picture or a text "
            "with held-out ones. Correct the data's split, or remove it to get one with no leak."
        )
    if after < before:
        logger.warning(
            "%d training comments are left out, for sharing a picture or a text with held-out ones.", before - after
        )
    return kept
