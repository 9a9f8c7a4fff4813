"""The reward contract, and weighted mixes of rewards."""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import torch

from visp_trl.data.images import ImageLike, LazyImage
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.scoring.calling import RewardLog, finished, started
from visp_trl.scoring.columns import CONTRACT, Reads, reads_of

RewardFunction = Callable[..., Any]

_POSTS_PER_CALL = 64


@dataclass(frozen=True)
class Reward:
    name: str
    function: RewardFunction
    weight: float = 1.0
    kind: str = "plugin"
    """`plugin` for the user's code, `classifier`, or the name of a built-in reward."""
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """What `function` was set up with."""

    @property
    def __name__(self) -> str:
        """What TRL logs it as."""
        return self.name

    @cached_property
    def reads(self) -> Reads:
        """The built-in rewards say which columns they need."""
        return reads_of(self.function) if self.kind == "plugin" else getattr(self.function, "reads", Reads())

    def __call__(self, **arguments: Any) -> list[float | None]:
        """As one of TRL's `reward_funcs`. The weight is not applied."""
        return _with_none(self.finish(self.start(arguments), arguments))

    def start(self, arguments: dict[str, Any]) -> Any:
        with self._blamed(arguments):
            return started(self.function(**_part(arguments, slice(None))))

    def finish(self, pending: Any, arguments: dict[str, Any]) -> list[float]:
        """A finite score for each completion, or NaN where the reward returned None."""
        count = len(arguments["completions"])
        with self._blamed(arguments):
            result = finished(pending)
            scores = list(result) if isinstance(result, Iterator) else result
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != count:
            got = f"{len(scores)} scores" if isinstance(scores, list | tuple) else repr(scores)[:80]
            raise UserError(
                f"The reward `{self.name}` returned {got} for {count} completions, the first being "
                f"{_describe(arguments, 0)}. Return a list with one score for each."
            )
        numbers = [math.nan if score is None else _number(score) for score in scores]
        for index, (score, number) in enumerate(zip(scores, numbers, strict=True)):
            if score is not None and not math.isfinite(number):
                raise UserError(
                    f"The reward `{self.name}` returned {repr(score)[:80]} for {_describe(arguments, index)}. "
                    "Return one finite number, or None where the reward does not apply."
                )
        return numbers

    @contextmanager
    def _blamed(self, arguments: dict[str, Any]) -> Iterator[None]:
        try:
            with torch.no_grad():  # it also undoes a reward's own switching of gradients
                yield
        except UserError:
            raise
        except Exception as error:
            columns = ", ".join(name for name in arguments if name not in CONTRACT) or "none"
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise UserError(
                f"The reward `{self.name}` raised {type(error).__name__}: {error} ({place.filename}, line "
                f"{place.lineno}) on {_describe(arguments, self._culprit(arguments))}. A reward is called as "
                f"reward(prompts=..., completions=..., **kwargs). The columns that it gets here are: {columns}."
            ) from error

    def _culprit(self, arguments: dict[str, Any]) -> int:
        """The first sample that fails by itself; the first of all if only the batch does."""
        for index in range(len(arguments["completions"])):
            try:
                with torch.no_grad():
                    finished(started(self.function(**_part(arguments, slice(index, index + 1)))))
            except Exception:
                return index
        return 0


@dataclass(frozen=True)
class Scores:
    total: list[float]
    """The weighted sum of the rewards that apply, or NaN where none does."""
    parts: dict[str, list[float]]
    metrics: dict[str, float] = field(default_factory=dict)
    """The mean of what rewards gave `log_metric`, by name."""
    extras: dict[str, list[Any]] = field(default_factory=dict)
    """What they gave `log_extra`: a cell for each completion, by column."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.total, self.parts))


@dataclass(frozen=True)
class RewardMix:
    rewards: Sequence[Reward]

    @classmethod
    def of(cls, reward: Any) -> Self:
        """A mix as it is, or one function or a list of them, with weight 1."""
        if isinstance(reward, cls):
            return reward
        functions = reward if isinstance(reward, list | tuple) else [reward]
        names = unique_names([getattr(function, "__name__", type(function).__name__) for function in functions])
        return cls([Reward(name, function) for name, function in zip(names, functions, strict=True)])

    @property
    def waits(self) -> bool:
        """Whether a reward has many requests in flight, so that a small call takes as long as a large one."""
        functions = [inspect.unwrap(reward.function) for reward in self.rewards]
        calls = [*functions, *(type(function).__call__ for function in functions)]
        return any(map(inspect.iscoroutinefunction, calls)) or any(reward.options.get("url") for reward in self.rewards)

    def __call__(self, **arguments: Any) -> list[float | None]:
        """The weighted sum, as one of TRL's `reward_funcs`."""
        return _with_none(self._total(self._parts(arguments)))

    def score(
        self,
        rows: Sequence[Row],
        prompts: Sequence[str],
        completions: Sequence[str],
        completion_ids: Sequence[list[int]] | None,
        *,
        trainer_state: Any = None,
    ) -> Scores:
        """Each row has the same number of consecutive completions."""
        k = len(completions) // max(len(rows), 1)
        parts: dict[str, list[float]] = {reward.name: [] for reward in self.rewards}
        log = RewardLog(len(completions))
        names = dict.fromkeys(name for row in rows for name in row)
        for start in range(0, len(rows), _POSTS_PER_CALL):
            posts, own = slice(start, start + _POSTS_PER_CALL), slice(start * k, (start + _POSTS_PER_CALL) * k)
            by_post = {name: [row.get(name) for row in rows[posts]] for name in names}
            by_post["prompts"] = list(prompts[posts])
            by_post["images"] = [_Picture(row["image"]) if row.get("image") else None for row in rows[posts]]
            arguments = {name: [value for value in values for _ in range(k)] for name, values in by_post.items()}
            arguments["completions"] = list(completions[own])
            if completion_ids is not None:
                arguments["completion_ids"] = list(completion_ids[own])
            hooks = log.hooks(start * k, len(arguments["completions"]), trainer_state)
            for name, scores in self._parts(arguments | hooks).items():
                parts[name] += scores
        return Scores(self._total(parts), parts, log.means(), dict(log.columns))

    def _parts(self, arguments: dict[str, Any]) -> dict[str, list[float]]:
        pending = [(reward, reward.start(arguments)) for reward in self.rewards]
        return {reward.name: reward.finish(result, arguments) for reward, result in pending}

    def _total(self, parts: dict[str, list[float]]) -> list[float]:
        weighted = [[reward.weight * score for score in parts[reward.name]] for reward in self.rewards]
        applying = [[term for term in terms if not math.isnan(term)] for terms in zip(*weighted, strict=True)]
        return [math.fsum(terms) if terms else math.nan for terms in applying]


@dataclass(frozen=True, eq=False)
class _Picture:
    """A post's picture, which each reward opens for itself."""

    source: ImageLike


def unique_names(names: Sequence[str]) -> list[str]:
    return [name if name not in names[:index] else f"{name}_{index + 1}" for index, name in enumerate(names)]


def _part(arguments: dict[str, Any], places: slice) -> dict[str, Any]:
    """Each cell is a copy, so that what a reward does to it reaches no other comment, reward or step."""
    opened = cache(lambda picture: LazyImage(picture.source))  # one object for a post's comments

    def copied(cell: Any) -> Any:
        """`deepcopy` would decode the pictures, and would leave one list shared by a post's comments."""
        if type(cell) in (list, tuple):
            return type(cell)(map(copied, cell))
        if isinstance(cell, dict):
            return {key: copied(value) for key, value in cell.items()}
        if isinstance(cell, _Picture):
            return opened(cell)
        return cell.copy() if isinstance(cell, set | bytearray | np.ndarray) else cell

    return {name: copied(value[places]) if isinstance(value, list) else value for name, value in arguments.items()}


def _number(score: Any) -> float:
    """NaN unless it is a number, or a list, array or tensor that holds just one."""
    score = score.tolist() if hasattr(score, "tolist") else score
    while isinstance(score, list | tuple) and len(score) == 1:
        score = score[0]
    try:
        return float(score) if hasattr(score, "__float__") else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _with_none(scores: list[float]) -> list[float | None]:
    return [None if math.isnan(score) else score for score in scores]


def _describe(arguments: dict[str, Any], index: int) -> str:
    post = f" of post {arguments['id'][index]}" if "id" in arguments else ""
    return f"the completion {arguments['completions'][index]!r}{post}"


def or_none(score: float) -> float | None:
    """A score as JSON holds it: None in place of the NaN of a reward that does not apply."""
    return None if math.isnan(score) else score
