"""Hold some judgements out, so that no picture, or without pictures no text, is on both sides."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace

from scipy.cluster.hierarchy import DisjointSet

from visp_trl.data.likeness import Marks
from visp_trl.data.pictures_alike import picture_groups
from visp_trl.data.splits import assign_splits
from visp_trl.data.text import text_key
from visp_trl.preferences.reading import Judgement

logger = logging.getLogger(__name__)


def split_judgements(judgements: Sequence[Judgement], seed: int) -> list[Judgement]:
    """Each post gets a `split`: the table's, or else a fifth become `validation`."""
    named = {one.post["split"] for one in judgements if "split" in one.post}
    is_followed = "train" in named and len(named) > 1
    if named and not is_followed:
        logger.warning("The data's split has only %s posts, so it is split anew.", " and ".join(sorted(named)))
    drawn = assign_splits(linked(judgements), seed)
    placed = []
    for one, split in zip(judgements, drawn, strict=True):
        own = one.post.get("split") if is_followed else None
        placed.append(replace(one, post=one.post | {"split": own or ("train" if split == "train" else "validation")}))
    return _without_leaks(placed)


def linked(judgements: Sequence[Judgement]) -> list[int]:
    """A number for each, shared by those that are not independent of one another."""
    paths = [one.post["image"] for one in judgements if one.post.get("image")]
    pictures = dict(zip(paths, picture_groups(paths), strict=True))
    groups, first = DisjointSet(range(len(judgements))), dict[Hashable, int]()
    for index, one in enumerate(judgements):
        keys: list[Hashable] = [one.about] if one.about else []
        if one.post.get("image"):
            keys.append(pictures[one.post["image"]])
        elif one.is_pair or not one.about:  # a stock phrase among a model's samples would link all their posts
            keys += [text_key(text) for text, _ in one.comments]
        for key in keys:
            groups.merge(first.setdefault(key, index), index)
    return [groups[index] for index in range(len(judgements))]


def _without_leaks(judgements: list[Judgement]) -> list[Judgement]:
    """Beside another picture, the same comment is another example."""
    held_out = [one for one in judgements if one.post["split"] != "train"]
    texts = {text_key(text) for one in held_out for text, _ in one.comments}
    paths = [one.post["image"] for one in judgements if one.post.get("image")]
    shown = dict(zip(paths, Marks.of(one.post | {"text": ""} for one in held_out).shows(paths), strict=True))
    kept, lost = [], 0
    for one in judgements:
        comments = one.comments
        if one.post["split"] == "train" and one.post.get("image"):
            comments = [] if shown[one.post["image"]] else comments
        elif one.post["split"] == "train":
            comments = [rated for rated in comments if text_key(rated[0]) not in texts]
        if len(comments) > one.is_pair:
            kept.append(replace(one, comments=comments))
            lost -= len(comments)
        lost += len(one.comments)
    if lost:
        logger.warning("%d training comments are left out, for sharing a picture or a text with held-out ones.", lost)
    return kept
