"""From a SPEC to a reward."""

import importlib.util
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from visp_trl.errors import UserError, did_you_mean
from visp_trl.models.dip import DIPConfig
from visp_trl.models.pretrained import inside_run, load_config
from visp_trl.runtime import default_device
from visp_trl.scoring.builtin import DIP, DIP_LOGIT, WITH_A_MODEL, WITHOUT_A_MODEL
from visp_trl.scoring.classifier import TextClassifier
from visp_trl.scoring.dip import DIPReward
from visp_trl.scoring.mix import Reward, RewardFunction, RewardMix, unique_names
from visp_trl.storage import digest

PLUGIN_FOLDER = Path("rewards")


class Spec(NamedTuple):
    source: str
    weight: float

    @property
    def plugin(self) -> Path | None:
        if self.source.endswith(".py"):
            return Path(self.source).expanduser()
        dropped_in = PLUGIN_FOLDER / f"{self.source}.py"
        return dropped_in if self.source != DIP and dropped_in.is_file() else None

    @property
    def builtin(self) -> tuple[str, str] | None:
        """The two parts of NAME[:MODEL]. A user's own file or folder keeps its name."""
        name, _, model = self.source.partition(":")
        is_known = name in WITH_A_MODEL or self.source in WITHOUT_A_MODEL
        return (name, model) if is_known and not self.plugin and not Path(self.source).is_dir() else None

    @property
    def uses_own_dip(self) -> bool:
        """Whether it stands for the detector that the run trains."""
        return self.source == DIP or self.builtin == (DIP_LOGIT, "")

    @property
    def location(self) -> str:
        return self.builtin[1] if self.builtin else self.source

    @property
    def name(self) -> str:
        if self.builtin:
            return self.builtin[0]
        return self.plugin.stem if self.plugin else Path(self.source).absolute().name

    def with_dip(self, folder: str | Path) -> str:
        """As text, with a trained detector in place of the run's own."""
        prefix = f"{DIP_LOGIT}:" if self.builtin else ""
        return f"{f'{prefix}{folder}' if self.uses_own_dip else self.source}={self.weight}"


def parse_spec(text: str) -> Spec:
    """`SPEC` or `SPEC=WEIGHT`."""
    source, equals, tail = text.rpartition("=")
    if not equals or Path(text).exists():
        return Spec(text, 1.0)
    try:
        weight = float(tail)
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise UserError(f"The weight in the reward `{text}` is not a number. Write it as {source}=0.5.")
    return Spec(source, weight)


def load_rewards(
    specs: Sequence[str], *, dip: str | Path | None = None, device: torch.device | None = None, precision: str = "no"
) -> RewardMix:
    """A weighted mix from `SPEC[=WEIGHT]` strings. `dip` is the trained detector that the name `dip` stands for."""
    parsed = [parse_spec(text) for text in ([specs] if isinstance(specs, str) else specs)]
    loaded = [_load(spec, dip, device or default_device(), precision) for spec in parsed]
    names = unique_names([DIP if kind == DIP else spec.name for spec, (kind, _) in zip(parsed, loaded, strict=True)])
    return RewardMix(
        [
            Reward(name, function, spec.weight, kind)
            for name, spec, (kind, function) in zip(names, parsed, loaded, strict=True)
        ]
    )


def load_model_reward(name: str | Path, device: torch.device, precision: str) -> tuple[str, RewardFunction]:
    config = load_config(str(name))
    if isinstance(config, DIPConfig):
        return DIP, DIPReward.from_pretrained(name, device, precision)
    if not any(architecture.endswith("ForSequenceClassification") for architecture in config.architectures or ()):
        raise UserError(f"`{name}` is neither a trained DIP nor a text classifier, so it cannot be a reward.")
    return "classifier", TextClassifier(str(name), device, precision)


def load_builtin(name: str, model: str, device: torch.device, precision: str) -> RewardFunction:
    if name in WITHOUT_A_MODEL:
        return WITHOUT_A_MODEL[name]
    load, default = WITH_A_MODEL[name]
    return load(model or str(default), device, precision)


def _load(spec: Spec, dip: str | Path | None, device: torch.device, precision: str) -> tuple[str, RewardFunction]:
    if spec.uses_own_dip:
        if dip is None:
            raise UserError(
                "`dip` has no public weights. Train it with `visp train-dip`, and give its folder as the reward, "
                "or as dip_logit:FOLDER."
            )
        if spec.builtin:
            return DIP_LOGIT, load_builtin(DIP_LOGIT, str(dip), device, precision)
        return load_model_reward(dip, device, precision)
    if spec.builtin:
        return spec.name, load_builtin(*spec.builtin, device, precision)
    if spec.plugin:
        return "plugin", _load_plugin(spec.plugin)
    if "/" in spec.source or Path(spec.source).is_dir():
        return load_model_reward(inside_run(spec.source, "reward"), device, precision)
    names = [DIP, *WITH_A_MODEL, *WITHOUT_A_MODEL, *sorted(path.stem for path in PLUGIN_FOLDER.glob("[!_]*.py"))]
    raise UserError(
        f"There is no reward `{spec.source}`.{did_you_mean(spec.source, names)} Choose from {', '.join(names)}, "
        "or give a .py file, or the folder or Hub id of a trained DIP or a text classifier."
    )


def _load_plugin(path: Path) -> RewardFunction:
    if not path.is_file():
        raise UserError(f"The reward file {path} does not exist.")
    module_spec = importlib.util.spec_from_file_location(f"visp_reward_{digest(path.absolute())}", path)
    assert module_spec and module_spec.loader
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    try:
        module_spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"The reward file {path} failed to load: {type(error).__name__}: {error}") from error
    if not callable(getattr(module, "reward", None)):
        raise UserError(f"{path} must define `reward(prompts, completions, **kwargs)`.")
    return module.reward
