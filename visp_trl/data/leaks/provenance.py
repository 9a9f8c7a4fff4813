"""`learnt.json`: the hashes of the posts that a model or a detector has learnt from."""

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
    trained: ExampleHashes = field(default_factory=ExampleHashes)
    tuned: ExampleHashes = field(default_factory=ExampleHashes)
    """Validation posts that chose a checkpoint or calibrated a detector."""
    through_rewards: ExampleHashes = field(default_factory=ExampleHashes)
    """What the detectors that rewarded it were trained on."""
    reward_models: frozenset[str] = frozenset()
    """A hash of the weights of each model that rewarded it."""
    unchecked: frozenset[str] = frozenset()
    """A sentence for each part of its past that has no record."""
    seed: int | None = None
    """That of its data's split."""

    def __or__(self, other: Self) -> Self:
        """The seed is the left one's, if it has one."""
        joined = {name: getattr(self, name) | getattr(other, name) for name in (*_SETS, "reward_models", "unchecked")}
        return type(self)(**joined, seed=other.seed if self.seed is None else self.seed)

    def as_reward(self) -> Self:
        """A detector's record, as part of that of a policy which it rewards, ranks or scores."""
        return type(self)(tuned=self.tuned, through_rewards=self.trained, unchecked=self.unchecked)

    def save(self, folder: Path) -> None:
        sets = {
            name: {kind: sorted(f"{mark:016x}" for mark in getattr(getattr(self, name), kind)) for kind in _KINDS}
            for name in _SETS
        }
        facts = {"seed": self.seed, "reward_models": sorted(self.reward_models), "unchecked": sorted(self.unchecked)}
        write_json(folder / LEARNT, {**STAMP, **facts, **sets})

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for a model that has no record."""
        if not (folder / LEARNT).exists():
            return None
        try:
            saved = read_json(folder / LEARNT)
            check_format(saved["format_version"], folder)
            trained, tuned, through_rewards = (_marks(saved[name]) for name in _SETS)
            models, unchecked = frozenset(saved["reward_models"]), frozenset(saved["unchecked"])
            return cls(trained, tuned, through_rewards, models, unchecked, saved["seed"])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(
                f"{folder / LEARNT} is damaged. Restore it, or delete it to go on with no check for learnt posts."
            ) from None


def _marks(saved: dict[str, list[str]]) -> ExampleHashes:
    texts, pictures, ids = (frozenset(int(mark, 16) for mark in saved[kind]) for kind in _KINDS)
    return ExampleHashes(texts, pictures, ids)
