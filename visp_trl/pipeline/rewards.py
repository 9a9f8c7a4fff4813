"""A run's rewards: the stage that trains one, the choice of its ranker, and their loading."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from visp_trl import launch
from visp_trl.data.leaks.left_out import without_learnt
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.evaluation.provenance import policy_provenance, rewards_provenance
from visp_trl.hub.upload import Uploader
from visp_trl.jobs.disk_space import Size
from visp_trl.models.sharing_scope import sharing_weights
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.reports.independence import check_judge
from visp_trl.scoring.inference import known_columns, try_on, usable_ranker
from visp_trl.scoring.loading import load_existing
from visp_trl.scoring.ranker import load_run_rewards
from visp_trl.scoring.registry import import_class
from visp_trl.scoring.reward import RewardFunction, TrainingTime
from visp_trl.scoring.specs import RunSpecs, Spec, parse_specs
from visp_trl.scoring.toxicity_filter import ToxicityFilter, asked_filter
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.schema import Settings, Stage

logger = logging.getLogger(__name__)


@dataclass
class RewardStage(ABC):
    """Trains a reward model into a run's `reward/`. A `Reward` that `trains` names its own as its `stage`."""

    settings: Settings
    data: Mapping[str, Sequence[Row]]
    """What it learns from, by split."""
    time: TrainingTime | None = None
    """Its reward's `trains`."""

    title: ClassVar[str]
    data_flag: ClassVar[str]
    """The flag that gives its data. A stopped run goes on only if that data is unchanged."""
    how_to_train_apart: ClassVar[str] = ""
    """Advice for a user who names a second reward to train, which a run has no room for."""

    @classmethod
    @abstractmethod
    def load(cls, settings: Settings, table_rows: Sequence[Row], all_rows: Sequence[Row]) -> Self:
        """Read and check the stage's data, leaving out whatever the policy holds out.

        Args:
            settings: The run's.
            table_rows: The policy's rows, each with its `split`.
            all_rows: Those, and the bundled data.
        """

    @abstractmethod
    def train(self, processor: PolicyProcessor, uploader: Uploader | None) -> None:
        """Train into `folder`, or go on there, unless it is finished. `processor` is the policy's."""

    @abstractmethod
    def size(self, policy: Size) -> Size:
        """The reward model's size on disk, given what a stage saves of the policy."""

    @abstractmethod
    def summary(self, result: Mapping[str, Any]) -> str | None:
        """A line for the run's summary, from the stage's `result.json` and what `evaluate` added."""

    @property
    def folder(self) -> Path:
        return self.settings.folder / "reward"

    @property
    def trainer_settings(self) -> Stage | None:
        """Its steps and checkpoints. None if it is fitted at once, as `plan` then tells a dry run."""
        return None

    def plan(self) -> str:
        return f"learns from {len(self.data['train'])} rows"

    def check_policy(self, processor: PolicyProcessor, rows: Sequence[Row]) -> None:  # noqa: B027
        """Refuse, before any training, a policy or rows that the reward could not work with."""

    def fill_context(self, extractors: Mapping[str, str], device: torch.device) -> None:  # noqa: B027
        """Add to `data` the OCR text, captions and objects that the policy's prompts have, if it needs them."""

    def starting_provenance(self) -> Provenance:
        """What the saved model that it starts from, if any, has learnt already."""
        return Provenance()

    def record(self, folder: Path) -> None:  # noqa: B027
        """Save the provenance of the trained model in `folder`, if an earlier release left it without."""

    def evaluate(self) -> dict[str, Any]:
        """What the run's report adds to the stage's result."""
        return {}


def load_reward_stage(
    specs: Sequence[Spec], settings: Settings, table_rows: Sequence[Row], all_rows: Sequence[Row]
) -> RewardStage | None:
    """The stage of the one reward among `specs` that the run trains, if any, with its data."""
    trained = {spec.trained_as: spec.reward_class for spec in specs if spec.reward_class and spec.trained_as}
    stages: list[type[RewardStage]] = [import_class(reward.stage) for reward in trained.values()]
    if len(stages) > 1:
        names = " or ".join(f"`{name}`" for name in sorted(trained))
        advice = " ".join(filter(None, (stage.how_to_train_apart for stage in stages)))
        raise UserError(f"A run trains {names}, not both. {advice}")
    if settings.reward_data and not any(stage.data_flag == "reward_data" for stage in stages):
        raise UserError(
            "--reward_data trains `dip`, which is not among the rewards. Add `dip` to --reward, or drop it."
        )
    if not stages:
        return None
    (reward,) = trained.values()
    return replace(stages[0].load(settings, table_rows, all_rows), time=reward.trains)


@sharing_weights()
def check_given_models(
    settings: Settings, processor: PolicyProcessor, rows: Sequence[Row], specs: RunSpecs, stage: RewardStage | None
) -> tuple[list[Spec], int]:
    """Try the rewards, rankers and judge that exist already, and warn of held-out rows that they know.

    Returns the ranker, and the bytes of the bundled models.
    """
    machine = launch.state().device, settings.mixed_precision
    mixes = [load_existing(parsed, *machine) for parsed in specs]
    for mix in mixes:
        try_on(mix, processor, rows)
    ranking_specs, ranking = (specs.ranker, mixes[1]) if specs.ranker else (specs.reward, mixes[0])
    ranker = choose_ranker(ranking_specs, ranking, processor, rows, is_named=bool(settings.ranker))
    bundled_size = _bundled_size(ranking, asked_filter(settings))
    provenance = rewards_provenance(mixes)
    if settings.sft_model:
        provenance |= policy_provenance(settings.sft_model)
    if stage:
        provenance |= stage.starting_provenance().as_reward()
    examples = [row | {part: row.get(part) for part in processor.extractors} for row in rows[:2]]
    check_judge(settings.judge, mixes, provenance.reward_models, settings.reward_options, examples, *machine)
    _warn_of_known_rows(rows, provenance, settings.report_split)
    return ranker, bundled_size


def choose_ranker(
    specs: Sequence[Spec], existing: WeightedSum, processor: PolicyProcessor, rows: Sequence[Row], *, is_named: bool
) -> list[Spec]:
    """Those of `specs` that can rank. `existing` has all but the ones that the run trains, which always can."""
    usable = usable_ranker(existing, processor, rows, is_named=is_named)
    try_on(usable, processor, rows, known_columns(processor))
    loaded = iter(existing.rewards)
    return [spec for spec in specs if spec.trains or next(loaded) in usable.rewards]


def rewards_of_run(rewards: Sequence[str | Spec | RewardFunction], settings: Settings) -> WeightedSum:
    """One weighted sum to train with: first the SPECs, then the functions, which have weight 1."""
    specs = [reward for reward in rewards if isinstance(reward, Spec)]
    specs += parse_specs([reward for reward in rewards if isinstance(reward, str)], settings.reward_options)
    loaded = load_run_rewards(specs, settings.folder, launch.state().device, settings.mixed_precision)
    loaded.cache_images()
    functions = [reward for given in filter(callable, rewards) for reward in WeightedSum.of(given).rewards]
    return WeightedSum.named_apart([*loaded.rewards, *functions])


def _bundled_size(ranker: WeightedSum, toxicity_filter: ToxicityFilter | None) -> int:
    rewards = [reward.function for reward in ranker.rewards]
    if toxicity_filter and toxicity_filter.identity not in ranker.provenance().reward_models:  # else they share weights
        rewards.append(toxicity_filter)
    return sum(reward.saved_size() for reward in rewards)


def _warn_of_known_rows(rows: Sequence[Row], provenance: Provenance, split: str) -> None:
    """Warn of held-out rows that the run's starting models have learnt from, which its report must leave out."""
    rows = [row for row in rows if row["split"] == split]
    kept, left_out = without_learnt(rows, provenance, split)
    if left_out.posts:
        logger.warning(
            "The models that this run starts from know %d of its %d %s rows (%s), so it will %s. To keep them out of "
            "a detector, train it with `visp train-dip --data`, and use one --seed throughout.",
            *(left_out.posts, len(rows), split, left_out.reasons),
            "leave them out of its report" if kept else "end without a report",
        )
