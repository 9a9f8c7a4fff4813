"""Parse a reward's SPEC: `NAME[:MODEL]`, `FILE.py[:FUNCTION]`, or a model's folder or Hub id, then `[=WEIGHT]`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from visp_trl.errors import UserError
from visp_trl.models.hub_ids import HubId
from visp_trl.scoring import registry
from visp_trl.scoring.reward import Reward, TrainingTime
from visp_trl.settings.reward_options import JUDGE, Options, RewardOptions
from visp_trl.settings.schema import Settings

PLUGIN_FOLDER = Path("rewards")


@dataclass(frozen=True)
class Spec:
    """A SPEC, resolved against the registry and the user's files."""

    text: str
    """As the user wrote it."""
    source: str
    """The text without its weight."""
    weight: float
    name: str
    """What the reward is logged as, unless the name is repeated."""
    location: str
    """The MODEL of `NAME[:MODEL]`, which may be empty; a plug-in's `FILE:FUNCTION`; otherwise the source."""
    reward_class: type[Reward] | None = None
    """That of a NAME. The class of a bare model is known only once its config is read."""
    plugin: Path | None = None
    """The user's Python file."""
    options: Options = field(default_factory=dict, repr=False, compare=False)

    @property
    def trains(self) -> TrainingTime | None:
        """When the run trains this reward; None for one that exists already."""
        return self.reward_class.trains if self.reward_class and not self.location else None

    @property
    def trained_as(self) -> str | None:
        """The name of the model that the run trains for this reward."""
        return self.reward_class.trained_as if self.reward_class and self.trains else None

    @property
    def trains_detector(self) -> bool:
        return bool(self.trains and self.reward_class and self.reward_class.is_detector)

    @property
    def learns_from_bundled_data(self) -> bool:
        return bool(self.trains and self.reward_class and self.reward_class.learns_from_bundled_data)

    def with_trained(self, folder: str | Path) -> str:
        """As text, with the model in `folder` in place of the one that the run would train."""
        prefix = f"{self.name}:" if self.reward_class and self.reward_class.takes_model else ""
        return f"{f'{prefix}{folder}' if self.trains else self.source}={self.weight}"


class RunSpecs(NamedTuple):
    """The SPECs of a run's `--reward` and `--ranker`, each with its options. An open run has them as `inputs.specs`."""

    reward: list[Spec]
    ranker: list[Spec]

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(*(parse_specs(texts, settings.reward_options) for texts in (settings.reward, settings.ranker)))

    @property
    def both(self) -> list[Spec]:
        return [*self.reward, *self.ranker]


def parse_specs(texts: Sequence[str], options: RewardOptions | None = None) -> list[Spec]:
    """Parse the SPECs of one weighted sum, and give each its entry of `--reward_options`."""
    specs, options = [parse_spec(text) for text in texts], options or {}
    given = [options.get(source, options.get(name, {})) for name, source in _option_keys(specs)]
    return [replace(spec, options=its_options) for spec, its_options in zip(specs, given, strict=True)]


def parse_spec(text: str) -> Spec:
    """Parse `SPEC` or `SPEC=WEIGHT`. A user's own file or folder comes before a built-in reward of the same name."""
    source, weight = _split_weight(text)
    name, _, model = source.partition(":")
    named = registry.reward_class(name) if name in registry.NAMES else None
    file, colon, function = source.rpartition(":")
    if colon and file.endswith(".py"):
        plugin_file = Path(file).expanduser()
        return Spec(text, source, weight, function, f"{plugin_file}:{function}", plugin=plugin_file)
    plugin = _plugin_file(source)
    if named and (source == name or named.takes_model) and (named.is_reserved or not (plugin or Path(source).is_dir())):
        return Spec(text, source, weight, name, model, reward_class=named)
    if plugin:
        return Spec(text, source, weight, plugin.stem, f"{plugin}:reward", plugin=plugin)
    folder = source.partition("@")[0] if HubId.parse(source) else source
    return Spec(text, source, weight, Path(folder).absolute().name, source)


def option_names(*sums: Sequence[Spec], judge: str | None = None) -> list[str]:
    """All the keys that `--reward_options` may have, for these lists of SPECs and this `--judge`."""
    names = [key for specs in sums for keys in _option_keys(specs) for key in keys]
    return [*names, JUDGE] if judge else names


def unique_names(names: Sequence[str]) -> list[str]:
    """Number each repeated name by its position: a, b, a_3."""
    return [name if name not in names[:index] else f"{name}_{index + 1}" for index, name in enumerate(names)]


def _split_weight(text: str) -> tuple[str, float]:
    source, equals, tail = text.rpartition("=")
    if not equals or Path(text).exists():
        return text, 1.0
    try:
        weight = float(tail)
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise UserError(f"The weight in the reward `{text}` is not a number. Write it as {source}=0.5.")
    return source, weight


def _plugin_file(source: str) -> Path | None:
    if source.endswith(".py"):
        return Path(source).expanduser()
    dropped_in = PLUGIN_FOLDER / f"{source}.py"
    return dropped_in if dropped_in.is_file() else None


def _option_keys(specs: Sequence[Spec]) -> list[tuple[str, str]]:
    """A reward's options stand under its name, which is numbered if repeated, or under its whole source."""
    names = unique_names([spec.name for spec in specs])
    return [(name, name if spec.source == spec.name else spec.source) for spec, name in zip(specs, names, strict=True)]
