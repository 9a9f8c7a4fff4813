"""Comments that bring no joke of their own: a metric that counts them, and a baseline that is made of them."""

import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from visp_trl.data.task import Metric
from visp_trl.data.text import words
from visp_trl.sarcasm import synthetic

_ENDING_WORDS, _STOCK_USES = 4, 3
_COMMONEST_REMARKS = 40
_STOCK_SHARE = 0.25


def stock_endings(training_comments: Iterable[str]) -> Metric:
    """The share of comments whose last four words also end three or more of the training comments."""
    uses = Counter(ending for ending in map(_ending, training_comments) if len(ending) == _ENDING_WORDS)

    def score(comments: Sequence[str]) -> list[float]:
        return [float(uses[_ending(comment)] >= _STOCK_USES) for comment in comments]

    return Metric(score, "share of completions whose last four words end three or more training examples")


def borrowed_endings(jokes: Iterable[str]) -> Metric:
    """The share of comments whose last four words end one of the jokes."""
    endings = set(map(_ending, jokes))
    return Metric(
        lambda comments: [float(_ending(comment) in endings) for comment in comments],
        "share of completions whose last four words end a bundled joke",
    )


def with_random_remarks(systems: Mapping[str, Sequence[str]], seed: int) -> list[str] | None:
    """Each comment's subject with a common remark drawn at random, of the system that has the most stock remarks.

    Returns None if every system has few, since a comment of another form has no subject to take.
    """
    uses = _remark_uses()
    counts = {name: sum(bool(_remark_of(comment, uses)) for comment in systems[name]) for name in systems}
    comments = systems[max(counts, key=counts.__getitem__)]
    if max(counts.values()) < _STOCK_SHARE * len(comments):
        return None
    remarks = Counter(filter(None, (_remark_of(comment, uses) for comment in synthetic.comments("scenes"))))
    commonest, chance = [remark for remark, _ in remarks.most_common(_COMMONEST_REMARKS)], random.Random(seed)
    return [f"{_subject_of(comment, uses)}, {chance.choice(commonest)}" for comment in comments]


def _ending(comment: str) -> tuple[str, ...]:
    return tuple(words(comment)[-_ENDING_WORDS:])


def _tails(comment: str) -> list[str]:
    """What follows each comma, longest first."""
    clauses = comment.split(", ")
    return [", ".join(clauses[start:]) for start in range(1, len(clauses))]


def _remark_uses() -> Counter[tuple[str, ...]]:
    comments = [*synthetic.comments("scenes"), *synthetic.comments("posts")]
    return Counter(tuple(words(tail)) for comment in comments for tail in _tails(comment))


def _remark_of(comment: str, uses: Counter[tuple[str, ...]]) -> str:
    """The stock remark that ends a comment, if one does. A lone "obviously" is none."""
    stock = (tail for tail in _tails(comment) if len(words(tail)) > 1 and uses[tuple(words(tail))] >= _STOCK_USES)
    return next(stock, "")


def _subject_of(comment: str, uses: Counter[tuple[str, ...]]) -> str:
    remark = _remark_of(comment, uses) or "".join(_tails(comment)[-1:])
    return comment.removesuffix(remark).rstrip(" ,.!?")
