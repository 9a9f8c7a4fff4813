"""The interface of a reward, and the bases of the two usual sorts: a rule, and a pretrained model."""

import hashlib
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from visp_trl.data.leaks.provenance import LEARNT, Provenance
from visp_trl.data.rows import Row
from visp_trl.settings.reward_options import Options, checked
from visp_trl.settings.schema import Section

RewardFunction = Callable[..., Any]
"""A reward as TRL takes it: `reward(prompts, completions, **columns)` returns a score for each completion."""
TrainingTime = Literal["before_sft", "after_sft"]

STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "images", "trainer_state", "log_metric", "log_extra")
"""What every reward is called with, beside the data's columns."""

_HASHED_VALUES_PER_WEIGHT = 4096


class Reads(NamedTuple):
    """The columns that a reward reads. One that a user lacks at inference keeps the reward from ranking."""

    required: frozenset[str] = frozenset()
    optional: frozenset[str] = frozenset()
    may_read_more: bool = False
    """Whether others must be found by trying: it hands its `**kwargs` on, or its source cannot be read."""

    def without(self, names: Collection[str]) -> Self:
        return self._replace(required=self.required.difference(names), optional=self.optional.difference(names))


class Reward(ABC):
    """Scores completions, and answers all that training, ranking, export and the leak checks ask of a reward.

    Subclass `RuleReward` or `ModelReward`, and name the class in `registry.REWARDS`. A plain function is wrapped in a
    `FunctionReward`.
    """

    kind: ClassVar[str]
    """Its key in `registry.REWARDS`, as `ranker.json` stores it."""
    options_class: ClassVar[type[Section]] = Section
    """Its `--reward_options`."""
    takes_model: ClassVar[bool] = False
    """Whether its SPEC may be `NAME:MODEL`."""
    default_model: ClassVar[str] = ""
    inspected_in: ClassVar[str] = "no"
    """The precision in which it is loaded only to be named or copied. It must change nothing that is saved."""
    is_reserved: ClassVar[bool] = False
    """Whether its name means this reward even where the user has a file or a folder of that name."""

    trains: ClassVar[TrainingTime | None] = None
    """When a run trains it, where its SPEC names no model. The next four matter only then."""
    trained_as: ClassVar[str | None] = None
    """The name of the model that the run trains. Several kinds may share one."""
    stage: ClassVar[str]
    """The `RewardStage` that trains it, as "module:Class", so that scoring imports no training code."""
    untrained_message: ClassVar[str]
    """For a user who names it where there is no trained model."""
    learns_from_bundled_data: ClassVar[bool] = False
    """Whether it is trained on the ratings of a `--written_set`, and so cannot be without one."""

    is_detector: ClassVar[bool] = False
    """Whether it is the task's detector: the model that `--detector` names, which a report uses as a metric."""
    is_user_code: ClassVar[bool] = False
    """Such code is never saved with a model, since loading one must run no code."""
    groups_by_image: ClassVar[bool] = False
    """Whether it tells examples apart by their image objects, so that two rows with equal images must not share one."""
    always_applies: ClassVar[bool] = False
    """Whether a score of None is a failure, and not "does not apply"."""

    reads: Reads = Reads()
    waits: bool = False
    """Whether it has many requests in flight, so that a small call takes as long as a large one."""
    served_model: str | None = None
    """A server's name for its model, which is saved in place of weights."""
    display_name: str = ""
    """Its name in the weighted sum, for what it logs."""

    @classmethod
    @abstractmethod
    def load(cls, model: str, options: Any, device: torch.device, precision: str) -> Self:
        """Make the reward for a SPEC, or restore it from what `save_pretrained` wrote.

        Args:
            model: A folder or a Hub id; empty for a reward that has no model.
            options: An instance of `options_class`.
            device: Where the model runs.
            precision: "no", "bf16" or "fp16".
        """

    @classmethod
    def load_checked(cls, model: str, options: Options, name: str, device: torch.device, precision: str) -> Self:
        """Check the user's options, then `load`. `name` is what messages call the reward."""
        reward = cls.load(model, checked(cls.options_class, options, name), device, precision)
        reward.display_name = name
        return reward

    @classmethod
    def recognises(cls, config: PretrainedConfig | None) -> bool:
        """Whether a SPEC that is just a model with this config is of this kind. A stock adapter has no config."""
        return False

    @abstractmethod
    def __call__(self, *arguments: Any, **columns: Any) -> Sequence[float | None]:
        """Score a batch, in TRL's convention. Decorate it with `also_for_trl` to get chat messages as plain text.

        Args:
            **columns: `completions`, the other `STANDARD_ARGUMENTS` and the data's columns. Each column is a list with
                one entry for each completion.

        Returns:
            A score for each completion, or None where the reward does not apply.
        """

    @abstractmethod
    def provenance(self) -> Provenance:
        """What the reward adds to the provenance of a policy that it trains or ranks.

        Returns:
            The examples that it learnt from, which reports leave out; and as `reward_models` the identity of its
            model, which may then be neither the judge nor a metric's model.
        """

    @property
    def code(self) -> RewardFunction:
        """What is hashed to notice that a recipe's reward has changed."""
        return self

    def save_pretrained(self, folder: Path) -> None:  # noqa: B027
        """Write the weights that `load` needs, if any, into `folder`, which may not exist yet."""

    def saved_size(self) -> int:
        """The bytes that `save_pretrained` will write."""
        return 0

    def options_to_save(self, given: Options) -> Options:
        """The options for `ranker.json`, from those that the user gave."""
        return given

    @classmethod
    def columns_named_in(cls, options: Options) -> frozenset[str]:
        """The columns that a served reward with these options needs, known without reaching its server."""
        return frozenset()

    def cache_images(self, *, include_large: bool = True) -> None:  # noqa: B027
        """Keep image features on disk from now on. Large ones pay only for images that are met many times."""

    def check_rows(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """Raise a `UserError` if a table lacks something that the reward needs."""

    def try_out(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """As a report's judge, fail before training on what only a call can show, such as a wrong address."""


class RuleReward(Reward):
    """A reward with no model, which has learnt from no example. Its options are its constructor's keywords."""

    @classmethod
    def load(cls, model: str, options: Section, device: torch.device, precision: str) -> Self:
        return cls(**options.model_dump())

    def provenance(self) -> Provenance:
        return Provenance()


class ModelReward(Reward):
    """A reward that runs a pretrained model, from which it gets its identity, its size and its saved form.

    A subclass has `__init__(self, name, device, precision, **options)`, which sets `model` and `tokenizer`.
    """

    takes_model = True
    model: Any
    tokenizer: Any
    folder: Path | None = None
    """Where it was loaded from, if this toolkit trained it, and so recorded its examples there.

    `load` sets it for a local folder with such a record. For a Hub id, `__init__` must.
    """

    @classmethod
    def load(cls, model: str, options: Section, device: torch.device, precision: str) -> Self:
        construct: Callable[..., Self] = cls
        reward = construct(model, device, precision, **options.model_dump())
        if not reward.folder and model and Path(model, LEARNT).exists():
            reward.folder = Path(model)
        return reward

    @property
    def identity(self) -> str:
        """A hash of the model, whatever its name, folder or device."""
        return hash_weights(self.model.named_parameters())

    def provenance(self) -> Provenance:
        return Provenance(reward_models=frozenset([self.identity])) | self.training_record().as_reward()

    def training_record(self) -> Provenance:
        """What the model itself was trained on. Nothing is known of a public model."""
        if not self.folder:
            return Provenance()
        unrecorded = "A learnt reward has no record of what it learnt from, so its posts cannot be left out."
        return Provenance.read(self.folder) or Provenance.unknown(unrecorded)

    def save_pretrained(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if self.folder and (self.folder / LEARNT).exists():
            shutil.copyfile(self.folder / LEARNT, folder / LEARNT)

    def saved_size(self) -> int:
        return weights_size(self.model)


def hash_weights(named_weights: Iterable[tuple[str, Tensor]]) -> str:
    """A hash of the first values of each weight, which is enough to tell two models apart."""
    hashed = hashlib.sha256()
    for _, weight in sorted(named_weights):
        hashed.update(weight.detach().flatten()[:_HASHED_VALUES_PER_WEIGHT].float().cpu().numpy().tobytes())
    return hashed.hexdigest()[:32]


def is_hash_of_weights(identity: str) -> bool:
    """Whether a reward model's identity may be a `hash_weights`. One that is hashed otherwise may have a prefix."""
    return identity.isalnum()


def weights_size(model: nn.Module) -> int:
    """Count the bytes of a model's weights."""
    return sum(weight.numel() * weight.element_size() for weight in model.parameters())
