"""Which of a classifier's classes is meant, by their names."""

import re
from collections.abc import Mapping

_YES = r"yes|y|true|positive|pos|1"
_NO = r"no|n|false|negative|neg|0|literal|plain|neutral|normal|regular|sincere|serious|genuine|safe|clean|none|other"


def named_class(labels: Mapping[int, str], pattern: str) -> int | None:
    """The class that `pattern` names. Of two, the names that say yes or no decide next, and then it is the second."""
    names = {index: _words(label) for index, label in labels.items()}
    denied = {index for index, name in names.items() if denies(name)}
    exact = [index for index, name in names.items() if re.fullmatch(rf"(is )?({pattern})", name)]
    holding = [index for index, name in names.items() if re.search(rf"\b({pattern})\b", name) and index not in denied]
    if found := exact or holding:
        return found[0] if len(found) == 1 else None
    if len(names) != 2:
        return None
    leaning = {
        index: bool(re.fullmatch(_YES, name)) - bool(index in denied or re.fullmatch(_NO, name))
        for index, name in names.items()
    }
    return max(names, key=lambda index: (leaning[index], index))


def chosen_class(labels: Mapping[int, str], wanted: str) -> int | None:
    """The class of that name; else the one that differs in case alone; else that of that number."""
    for is_it in (
        lambda index: str(labels[index]) == wanted,
        lambda index: str(labels[index]).casefold() == wanted.casefold(),
        lambda index: str(index) == wanted,
    ):
        if found := list(filter(is_it, labels)):
            return found[0] if len(found) == 1 else None
    return None


def denies(label: str) -> bool:
    return bool(re.search(r"\b(not|non|no|without) \w|\b(not|non|no|un)(sarcas|iron|toxic|hate)", _words(label)))


def _words(label: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(label)))).lower()
