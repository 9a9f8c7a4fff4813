"""Count what held-out posts share with training posts."""

from collections.abc import Sequence

from visp_trl.data.leaks.near_duplicates import completion_key, completions_of
from visp_trl.data.rows import Row


def overlap(rows: Sequence[Row], pictures: Sequence[int]) -> dict[str, dict[str, int]]:
    """For each held-out split, how many of its posts have a training post's text, or its picture."""
    keyed = [
        (row["split"], next((completion_key(text, row) for text in completions_of(row)), ""), picture)
        for row, picture in zip(rows, pictures, strict=True)
    ]
    texts = {text for split, text, _ in keyed if split == "train" and text}
    seen = {picture for split, _, picture in keyed if split == "train"}
    return {
        name: {
            "posts": sum(split == name for split, _, _ in keyed),
            "text_in_train": sum(split == name and text in texts for split, text, _ in keyed),
            "image_in_train": sum(split == name and picture in seen for split, _, picture in keyed),
        }
        for name in ("validation", "test")
    }
