"""Hold some judgements out, so that no picture, or without pictures no text, is on both sides."""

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
    """Each post gets a `split`: the table's, if that holds any out, or else a fifth become `validation`."""
    named = {judgement.post.get("split") for judgement in judgements}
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
        split = judgement.post.get("split") if held_out else None
        post = judgement.post | {"split": split or ("train" if drawn == "train" else "validation")}
        placed.append(replace(judgement, post=post))
    return _without_leaks(placed)


def linked(judgements: Sequence[Judgement]) -> list[int]:
    """A number for each, shared by those that are not independent of one another."""
    return linked_by_keys(judgements, image_groups, _text_keys)


def linked_by_keys(
    judgements: Sequence[Judgement],
    group_pictures: Callable[[Sequence[str]], list[int]],
    text_keys: Callable[[Judgement], Sequence[Hashable]],
) -> list[int]:
    paths = [judgement.post["image"] for judgement in judgements if judgement.post.get("image")]
    pictures = dict(zip(paths, group_pictures(paths), strict=True))
    groups, first = DisjointSet(range(len(judgements))), dict[Hashable, int]()
    for index, judgement in enumerate(judgements):
        keys: list[Hashable] = [judgement.about] if judgement.about else []
        if judgement.post.get("image"):
            keys.append(pictures[judgement.post["image"]])
        elif judgement.is_pair or not judgement.about:  # a stock phrase among a model's samples would link all posts
            keys += text_keys(judgement)
        for key in keys:
            groups.merge(first.setdefault(key, index), index)
    return [groups[index] for index in range(len(judgements))]


def _text_keys(judgement: Judgement) -> list[Hashable]:
    """A short answer to another question is no copy."""
    asked = judgement.about and judgement.about[1]
    return [(text_key(text), asked if is_short(text, judgement.post) else None) for text, _ in judgement.comments]


def _without_leaks(judgements: list[Judgement]) -> list[Judgement]:
    """Beside another picture, the same comment is another example."""
    held_out = [judgement for judgement in judgements if judgement.post["split"] != "train"]
    texts = {key for judgement in held_out for key in _text_keys(judgement)}
    paths = [judgement.post["image"] for judgement in judgements if judgement.post.get("image")]
    originals = {judgement.post["image"] for judgement in held_out if judgement.post.get("image")}
    shown = dict(zip(paths, copies_of(originals, paths), strict=True))
    kept = []
    for judgement in judgements:
        comments, image = judgement.comments, judgement.post.get("image")
        if judgement.post["split"] == "train" and image:
            comments = [] if shown[image] else comments
        elif judgement.post["split"] == "train":
            comments = [rated for rated, key in zip(comments, _text_keys(judgement), strict=True) if key not in texts]
        if len(comments) > judgement.is_pair:
            kept.append(replace(judgement, comments=comments))
    before, after = (
        sum(len(judgement.comments) for judgement in rows if judgement.post["split"] == "train")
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
