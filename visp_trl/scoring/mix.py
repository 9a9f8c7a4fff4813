"""The reward contract, and weighted mixes of rewards."""

import math
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from visp_trl.data.images import load_image
from visp_trl.data.rows import Row
from visp_trl.errors import UserError

RewardFunction = Callable[..., Any]

_POSTS_PER_CALL = 64


@dataclass(frozen=True)
class Reward:
    name: str
    function: RewardFunction
    weight: float = 1.0
    kind: str = "plugin"
    """`plugin` for the user's code, `classifier`, or the name of a built-in reward."""

    def __call__(self, arguments: dict[str, Any]) -> list[float]:
        """A finite score for each completion, or NaN where the reward returned None."""
        count = len(arguments["completions"])
        try:
            result = self.function(**{name: list(values) for name, values in arguments.items()})
        except UserError:
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise UserError(
                f"The reward `{self.name}` raised {type(error).__name__}: {error} ({place.filename}, line "
                f"{place.lineno}) on {_describe(arguments, self._culprit(arguments))}. A reward is called as "
                "reward(prompts=..., completions=..., **kwargs)."
            ) from error
        scores = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(scores, list | tuple) or len(scores) != count:
            got = f"{len(scores)} scores" if isinstance(scores, list | tuple) else repr(scores)[:80]
            raise UserError(
                f"The reward `{self.name}` returned {got} for {count} completions, the first being "
                f"{_describe(arguments, 0)}. Return a list with one score for each."
            )
        for index, score in enumerate(scores):
            if score is not None and not (hasattr(score, "__float__") and math.isfinite(score)):
                raise UserError(
                    f"The reward `{self.name}` returned {score!r} for {_describe(arguments, index)}. "
                    "Return a finite number, or None where the reward does not apply."
                )
        return [math.nan if score is None else float(score) for score in scores]

    def _culprit(self, arguments: dict[str, Any]) -> int:
        """The first sample that fails by itself; the first of all if only the batch does."""
        for index in range(len(arguments["completions"])):
            try:
                self.function(**{name: [values[index]] for name, values in arguments.items()})
            except Exception:
                return index
        return 0


class Scores(NamedTuple):
    total: list[float]
    """The weighted sum of the rewards that apply."""
    parts: dict[str, list[float]]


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

    def score(
        self,
        rows: Sequence[Row],
        prompts: Sequence[str],
        completions: Sequence[str],
        completion_ids: Sequence[list[int]] | None,
        hidden: Collection[str] = (),
    ) -> Scores:
        """Each row has the same number of consecutive completions. The `hidden` columns are not passed on."""
        k = len(completions) // max(len(rows), 1)
        parts: dict[str, list[float]] = {reward.name: [] for reward in self.rewards}
        for start in range(0, len(rows), _POSTS_PER_CALL):
            posts, own = slice(start, start + _POSTS_PER_CALL), slice(start * k, (start + _POSTS_PER_CALL) * k)
            names = dict.fromkeys(name for row in rows[posts] for name in row if name not in hidden)
            by_post = {name: [row.get(name) for row in rows[posts]] for name in names}
            by_post["prompts"] = list(prompts[posts])
            by_post["images"] = [load_image(row["image"]) if row.get("image") else None for row in rows[posts]]
            arguments = {name: [value for value in values for _ in range(k)] for name, values in by_post.items()}
            arguments["completions"] = list(completions[own])
            if completion_ids is not None:
                arguments["completion_ids"] = list(completion_ids[own])
            for reward in self.rewards:
                parts[reward.name] += reward(arguments)
        weighted = [[reward.weight * score for score in parts[reward.name]] for reward in self.rewards]
        total = [math.fsum(term for term in terms if not math.isnan(term)) for terms in zip(*weighted, strict=True)]
        return Scores(total, parts)


def unique_names(names: Sequence[str]) -> list[str]:
    return [name if name not in names[:index] else f"{name}_{index + 1}" for index, name in enumerate(names)]


def _describe(arguments: dict[str, Any], index: int) -> str:
    post = f" of post {arguments['id'][index]}" if "id" in arguments else ""
    return f"the completion {arguments['completions'][index]!r}{post}"
