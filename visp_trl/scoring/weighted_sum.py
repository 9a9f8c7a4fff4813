"""A weighted sum of rewards: it calls each one, checks what comes back, and adds the scores up."""

import math
import traceback
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import or_
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from transformers import TrainerState

from visp_trl.data.images import ImageLike, LazyImage
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.messages import Message, text_of
from visp_trl.data.rows import Row, images_of
from visp_trl.errors import UserError
from visp_trl.scoring.calling import RewardLog, finished, started
from visp_trl.scoring.plugins import FunctionReward
from visp_trl.scoring.reward import STANDARD_ARGUMENTS, Reward, RewardFunction
from visp_trl.scoring.specs import unique_names
from visp_trl.settings.reward_options import Options
from visp_trl.storage import file_digest

Arguments = Mapping[str, Any]
"""The keywords of one call to a reward."""

_ROWS_PER_CALL = 64


@dataclass(frozen=True)
class Scores:
    """The scores of some completions. It unpacks as `total, parts`."""

    total: list[float]
    """The weighted sum of the rewards that apply, or NaN where none does."""
    parts: dict[str, list[float]]
    """Each reward's unweighted scores, by its name, with NaN where it does not apply."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The mean of what rewards gave `log_metric`, by name."""
    extras: dict[str, list[Any]] = field(default_factory=dict)
    """What they gave `log_extra`: a cell for each completion, by column."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.total, self.parts))


@dataclass(frozen=True)
class WeightedReward:
    """One term of a weighted sum. Whatever goes wrong in its reward is reported with its name and the completion."""

    name: str
    function: Reward
    weight: float = 1.0
    options: Options = field(default_factory=dict, repr=False, compare=False)
    """The options that the user gave it."""

    @property
    def __name__(self) -> str:
        """What TRL logs it as."""
        return self.name

    def __call__(self, **arguments: Any) -> list[float | None]:
        """Score as one of TRL's `reward_funcs`. The weight is not applied."""
        return list(map(or_none, self.finish(self.start(arguments), arguments)))

    def start(self, arguments: Arguments) -> Any:
        """Call the reward. An async one is left running, so that several can wait at once."""
        with self._reporting_errors(arguments):
            return self._start_on(arguments, slice(None))

    def finish(self, pending: Any, arguments: Arguments) -> list[float]:
        """From what `start` returned: a finite score for each completion, or NaN where the reward returned None."""
        count = len(arguments["completions"])
        with self._reporting_errors(arguments):
            result = finished(pending)
            scores = list(result) if isinstance(result, Iterator) else result
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != count:
            got = f"{len(scores)} scores" if isinstance(scores, list | tuple) else repr(scores)[:80]
            raise UserError(
                f"The reward `{self.name}` returned {got} for {count} completions, the first being "
                f"{_describe(arguments, 0)}. Return a list with one score for each."
            )
        numbers = [math.nan if score is None else _as_number(score) for score in scores]
        for index, (score, number) in enumerate(zip(scores, numbers, strict=True)):
            if score is not None and not math.isfinite(number):
                raise UserError(
                    f"The reward `{self.name}` returned {repr(score)[:80]} for {_describe(arguments, index)}. "
                    "Return one finite number, or None where the reward does not apply."
                )
        return numbers

    def _start_on(self, arguments: Arguments, part: slice) -> Any:
        return started(self.function(**_copy_of(arguments, part, shares_images=not self.function.groups_by_image)))

    @contextmanager
    def _reporting_errors(self, arguments: Arguments) -> Iterator[None]:
        try:
            with torch.no_grad():  # it also undoes a reward's own switching of gradients
                yield
        except UserError:
            raise
        except Exception as error:
            columns = ", ".join(name for name in arguments if name not in STANDARD_ARGUMENTS) or "none"
            are_texts = all(isinstance(completion, str) for completion in arguments["completions"])
            form = "" if are_texts else ' Each completion is a list of messages: its text is completion[0]["content"].'
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise UserError(
                f"The reward `{self.name}` raised {type(error).__name__}: {error} ({frame.filename}, line "
                f"{frame.lineno}) on {_describe(arguments, self._first_failing(arguments))}. A reward is called as "
                f"reward(prompts=..., completions=..., **kwargs). The columns that it gets here are: {columns}.{form}"
            ) from error

    def _first_failing(self, arguments: Arguments) -> int:
        """The first completion that fails by itself; the first of all if only the batch does."""
        for index in range(len(arguments["completions"])):
            try:
                with torch.no_grad():
                    finished(self._start_on(arguments, slice(index, index + 1)))
            except Exception:
                return index
        return 0


@dataclass(frozen=True)
class WeightedSum:
    """A weighted sum of rewards. A reward that returns None for a completion is left out of that sum."""

    rewards: Sequence[WeightedReward]

    @classmethod
    def of(cls, rewards: RewardFunction | Sequence[RewardFunction]) -> Self:
        """A sum as it is, or else one reward or plain function, or a list of them, each with weight 1."""
        if isinstance(rewards, cls):
            return rewards
        functions = rewards if isinstance(rewards, Sequence) else [rewards]
        names = [getattr(function, "__name__", type(function).__name__) for function in functions]
        wrapped = [function if isinstance(function, Reward) else FunctionReward(function) for function in functions]
        return cls.named_apart(list(map(WeightedReward, names, wrapped)))

    @classmethod
    def named_apart(cls, rewards: Sequence[WeightedReward]) -> Self:
        """The sum of rewards whose names may repeat. A repeated name gets a number."""
        names = unique_names([reward.name for reward in rewards])
        return cls([replace(reward, name=name) for name, reward in zip(names, rewards, strict=True)])

    @property
    def waits(self) -> bool:
        """Whether any of the rewards `waits`."""
        return any(reward.function.waits for reward in self.rewards)

    def provenance(self) -> Provenance:
        """What all the rewards add to the provenance of a policy that they train or rank."""
        return reduce(or_, (reward.function.provenance() for reward in self.rewards), Provenance())

    def cache_images(self, *, include_large: bool = True) -> None:
        for reward in self.rewards:
            reward.function.cache_images(include_large=include_large)

    def __call__(self, **arguments: Any) -> list[float | None]:
        """Score as one of TRL's `reward_funcs`."""
        return list(map(or_none, self._total(self._parts(arguments))))

    def score(
        self,
        rows: Sequence[Row],
        prompts: Sequence[str | list[Message]],
        completions: Sequence[str],
        completion_ids: Sequence[list[int]] | None,
        *,
        trainer_state: TrainerState | None = None,
    ) -> Scores:
        """Score k completions for each row.

        Args:
            rows: The examples, whose columns the rewards get. Those whose image files are equal share an object in
                `images`, so that a reward can read it once.
            prompts: One for each row. Where they are messages, the rewards get what TRL gives for a conversation: the
                images in their parts, a list of them in `images`, and each completion as the assistant's message.
            completions: The first row's k, then the second's, and so on.
            completion_ids: Their tokens, if there is a tokenizer.
            trainer_state: The trainer's, during training.
        """
        k = len(completions) // max(len(rows), 1)
        parts: dict[str, list[float]] = {reward.name: [] for reward in self.rewards}
        log = RewardLog(len(completions))
        names = dict.fromkeys(name for row in rows for name in row)
        for start in range(0, len(rows), _ROWS_PER_CALL):
            end = start + _ROWS_PER_CALL
            by_row = {name: [row.get(name) for row in rows[start:end]] for name in names}
            shown = list(map(_as_shown, prompts[start:end], rows[start:end]))
            by_row |= {"prompts": [prompt for prompt, _ in shown], "images": [images for _, images in shown]}
            arguments = {name: [value for value in values for _ in range(k)] for name, values in by_row.items()}
            arguments["completions"] = [
                text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
                for prompt, text in zip(arguments["prompts"], completions[start * k : end * k], strict=True)
            ]
            if completion_ids is not None:
                arguments["completion_ids"] = list(completion_ids[start * k : end * k])
            hooks = log.hooks(start * k, len(arguments["completions"]), trainer_state)
            for name, scores in self._parts(arguments | hooks).items():
                parts[name] += scores
        return Scores(self._total(parts), parts, log.means(), dict(log.columns))

    def _parts(self, arguments: Arguments) -> dict[str, list[float]]:
        pending = [(reward, reward.start(arguments)) for reward in self.rewards]
        return {reward.name: reward.finish(result, arguments) for reward, result in pending}

    def _total(self, parts: dict[str, list[float]]) -> list[float]:
        weighted = [[reward.weight * score for score in parts[reward.name]] for reward in self.rewards]
        applying = [[term for term in terms if not math.isnan(term)] for terms in zip(*weighted, strict=True)]
        return [math.fsum(terms) if terms else math.nan for terms in applying]


def or_none(score: float) -> float | None:
    """A score as TRL and JSON hold it: None in place of the NaN of a reward that does not apply."""
    return None if math.isnan(score) else score


@dataclass(frozen=True, eq=False)
class _UnopenedImage:
    """A row's image, which each reward opens for itself."""

    source: ImageLike

    @cached_property
    def content(self) -> Hashable:
        """A key that is equal for files with equal content."""
        is_file = isinstance(self.source, str | PathLike) and Path(self.source).is_file()
        return file_digest(str(self.source)) if is_file else self


def _as_shown(prompt: str | list[Message], row: Row) -> tuple[Any, Any]:
    """A row's entries in `prompts` and `images`. Beside a text, the second is None, an image, or a list of several."""
    images = list(map(_UnopenedImage, images_of(row)))
    if isinstance(prompt, str):
        return prompt, images[0] if len(images) == 1 else images or None
    if not images:
        return prompt, images
    remaining = iter(images)

    def filled(part: dict[str, Any]) -> dict[str, Any]:
        return part | {"image": next(remaining)} if part["type"] == "image" else part

    return [message | {"content": list(map(filled, message["content"]))} for message in prompt], images


def _copy_of(arguments: Arguments, part: slice, shares_images: bool) -> dict[str, Any]:
    """Copy each cell, so that what a reward does to it reaches no other completion, reward or step.

    A row's completions get one image object. With `shares_images`, so do all the rows whose files are equal.
    """
    opened: dict[Hashable, LazyImage] = {}

    def copied(cell: Any) -> Any:
        # `deepcopy` would decode the images, and would leave one list shared by a row's completions.
        if type(cell) in (list, tuple):
            return type(cell)(map(copied, cell))
        if isinstance(cell, dict):
            return {key: copied(value) for key, value in cell.items()}
        if isinstance(cell, _UnopenedImage):
            return opened.setdefault(cell.content if shares_images else cell, LazyImage(cell.source))
        return cell.copy() if isinstance(cell, set | bytearray | np.ndarray) else cell

    return {name: copied(value[part]) if isinstance(value, list) else value for name, value in arguments.items()}


def _as_number(score: Any) -> float:
    """NaN unless it is a number, or a list, array or tensor that holds just one."""
    score = score.tolist() if hasattr(score, "tolist") else score
    while isinstance(score, list | tuple) and len(score) == 1:
        score = score[0]
    try:
        return float(score) if hasattr(score, "__float__") else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _describe(arguments: Arguments, index: int) -> str:
    row = f" of row {arguments['id'][index]}" if "id" in arguments else ""
    return f"the completion {text_of(arguments['completions'][index])!r}{row}"
