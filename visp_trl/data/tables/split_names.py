"""The words by which people name the splits of their data."""

import re

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev", "development"), "validation"),
    **dict.fromkeys(("eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORDS = SPLIT_NAMES | {"holdout": "test", "heldout": "test", "trn": "train", "tst": "test"}
_FILLERS = ("set", "sets", "data", "dataset", "split", "images", "imgs", "photos", "pictures", "public", "private")
_JOINED = re.compile(rf"({'|'.join(_WORDS)})(?:{'|'.join(_FILLERS)})")
_NEGATIONS = {"no", "not", "non"}


def name_words(name: str) -> list[str]:
    """The words of a name, without numbers and fillers such as `set`: `posts` and `test` for `postsTest_2024`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    found = re.findall(r"[^\W\d_]+", re.sub(r"(hold|held)[\W_]out", r"\1out", spaced))
    return [joined[1] if (joined := _JOINED.fullmatch(word)) else word for word in found if word not in _FILLERS]


def splits_mentioned(name: str) -> set[str]:
    """Every split that a word of the name stands for."""
    return {_WORDS[word] for word in name_words(name) if word in _WORDS}


def other_words(name: str) -> tuple[str, ...]:
    """What the name says beside its split."""
    return tuple(word for word in name_words(name) if word not in _WORDS)


def split_mentioned(name: str) -> str | None:
    """The one split in a name such as `posts_test` or `validation_matched`."""
    splits = splits_mentioned(name)
    return splits.pop() if len(splits) == 1 and _NEGATIONS.isdisjoint(other_words(name)) else None


def split_named(name: str) -> str | None:
    """The split of a name that says nothing else, such as `Test set`, `val2017` or `holdout`."""
    return None if other_words(name) else split_mentioned(name)
