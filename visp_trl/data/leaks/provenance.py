"""`learnt.json`: the hashes of the rows that a policy or a reward model has learnt from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.errors import UserError
from visp_trl.storage import STAMP, check_format, read_json, write_json

LEARNT = "learnt.json"
_SETS = ("trained", "tuned", "through_rewards")
_KINDS = ("texts", "pictures", "ids")


@dataclass(frozen=True)
class Provenance:
    """What a model has learnt from, so that those rows and reward models can be kept out of its evaluation.

    `a | b` joins two records.
    """

    trained: ExampleHashes = field(default_factory=ExampleHashes)
    tuned: ExampleHashes = field(default_factory=ExampleHashes)
    """Validation rows that chose a checkpoint or calibrated a reward model."""
    through_rewards: ExampleHashes = field(default_factory=ExampleHashes)
    """What the reward models that rewarded it were trained on."""
    reward_models: frozenset[str] = frozenset()
    """A hash of the weights of each model that rewarded it."""
    unchecked: frozenset[str] = frozenset()
    """A sentence for each part of its past that has no record."""
    seed: int | None = None
    """The seed that split its data."""

    @classmethod
    def unknown(cls, sentence: str) -> Self:
        """The record of a past that cannot be checked. `sentence` tells the user why."""
        return cls(unchecked=frozenset([sentence]))

    def __or__(self, other: Self) -> Self:
        """Both records in one. The seed is the left one's, if it has one."""
        joined = {name: getattr(self, name) | getattr(other, name) for name in (*_SETS, "reward_models", "unchecked")}
        return type(self)(**joined, seed=other.seed if self.seed is None else self.seed)

    def as_reward(self) -> Self:
        """A reward model's record, as part of that of a policy which it rewards, ranks or scores."""
        return type(self)(tuned=self.tuned, through_rewards=self.trained, unchecked=self.unchecked)

    def save(self, folder: Path) -> None:
        """Write the record into a model's folder."""
        sets = {
            name: {kind: sorted(f"{value:016x}" for value in getattr(getattr(self, name), kind)) for kind in _KINDS}
            for name in _SETS
        }
        metadata = {"seed": self.seed, "reward_models": sorted(self.reward_models), "unchecked": sorted(self.unchecked)}
        write_json(folder / LEARNT, {**STAMP, **metadata, **sets})

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The record in a model's folder, or None if it has none."""
        if not (folder / LEARNT).exists():
            return None
        try:
            saved = read_json(folder / LEARNT)
            check_format(saved["format_version"], folder)
            trained, tuned, through_rewards = (_read_hashes(saved[name]) for name in _SETS)
            models, unchecked = frozenset(saved["reward_models"]), frozenset(saved["unchecked"])
            return cls(trained, tuned, through_rewards, models, unchecked, saved["seed"])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(
                f"{folder / LEARNT} is damaged. Restore it, or delete it to go on without the check for seen examples."
            ) from None


def _read_hashes(saved: dict[str, list[str]]) -> ExampleHashes:
    texts, pictures, ids = (frozenset(int(value, 16) for value in saved[kind]) for kind in _KINDS)
    return ExampleHashes(texts, pictures, ids)
