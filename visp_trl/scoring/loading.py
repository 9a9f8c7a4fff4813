"""From a SPEC to a reward."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from visp_trl.errors import UserError, did_you_mean
from visp_trl.models.adapters import StockAdapter
from visp_trl.models.hub_ids import HubId
from visp_trl.models.pretrained import inside_run, load_config
from visp_trl.policies.reward_model import is_vlm_reward_model
from visp_trl.runtime import default_device
from visp_trl.sarcasm.dip.model import DIPConfig
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.scoring.builtin import DIP, DIP_LOGIT, OPTIONS, READER, WITH_A_MODEL, WITHOUT_A_MODEL
from visp_trl.scoring.classifier import TextClassifier
from visp_trl.scoring.llm.judge import LLMJudge
from visp_trl.scoring.mix import Reward, RewardFunction, RewardMix, unique_names
from visp_trl.scoring.plugins import load_plugin, with_options
from visp_trl.scoring.reward_models import PICTURE_REWARD, PictureReward
from visp_trl.settings.reward_options import (
    JUDGE,
    LLM_JUDGE,
    ClassOptions,
    JudgeOptions,
    Options,
    RewardOptions,
    checked,
    read_options,
    refuse_unknown,
    refuse_unknown_rewards,
)
from visp_trl.settings.schema import Section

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
        is_known = name in (*WITH_A_MODEL, LLM_JUDGE) or self.source in WITHOUT_A_MODEL
        return (name, model) if is_known and not self.plugin and not Path(self.source).is_dir() else None

    @property
    def uses_own_dip(self) -> bool:
        """Whether it stands for the detector that the run trains."""
        return self.source == DIP or self.builtin == (DIP_LOGIT, "")

    @property
    def uses_own_reader(self) -> bool:
        """Whether it stands for the reward that the run learns from ratings."""
        return self.source == READER and not self.plugin and not Path(READER).is_dir()

    @property
    def is_trained_by_run(self) -> bool:
        return self.uses_own_dip or self.uses_own_reader

    @property
    def location(self) -> str:
        return self.builtin[1] if self.builtin else self.source

    @property
    def name(self) -> str:
        if self.builtin:
            return self.builtin[0]
        return (
            self.plugin.stem
            if self.plugin
            else Path(self.source.partition("@")[0] if HubId.parse(self.source) else self.source).absolute().name
        )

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


def option_keys(specs: Sequence[str]) -> list[tuple[str, str]]:
    """Where each reward's options may stand: under its SPEC, or else under its name, which is numbered if repeated."""
    parsed = [parse_spec(text) for text in specs]
    names = unique_names([spec.name for spec in parsed])
    return [(name if spec.source == spec.name else spec.source, name) for spec, name in zip(parsed, names, strict=True)]


def own_options(specs: Sequence[str], options: RewardOptions) -> list[Options]:
    return [options.get(source, options.get(name, {})) for source, name in option_keys(specs)]


def option_names(*mixes: Sequence[str], judge: str | None = None) -> list[str]:
    """All that `reward_options` may name, for these lists of SPECs and this --judge."""
    names = [key for specs in mixes for keys in option_keys(specs) for key in reversed(keys)]
    return [*names, JUDGE] if judge else names


def load_rewards(
    specs: Sequence[str],
    *,
    options: RewardOptions | str | None = None,
    dip: str | Path | None = None,
    reader: str | Path | None = None,
    device: torch.device | None = None,
    precision: str = "no",
) -> RewardMix:
    """A weighted mix from `SPEC[=WEIGHT]` strings. `dip` and `reader` are the folders that those names stand for.

    `options` maps a reward's name to its keyword arguments.
    """
    specs, given = [specs] if isinstance(specs, str) else specs, read_options(options)
    refuse_unknown_rewards(given, option_names(specs))
    return load_mix(specs, given, dip=dip, reader=reader, device=device or default_device(), precision=precision)


def load_mix(
    specs: Sequence[str],
    options: RewardOptions,
    *,
    device: torch.device,
    dip: str | Path | None = None,
    reader: str | Path | None = None,
    precision: str = "no",
    skip: Callable[[Spec], object] = lambda _: False,
) -> RewardMix:
    """`load_rewards` for a run, whose `options` also hold those of its other rewards."""
    parsed = list(zip(map(parse_spec, specs), own_options(specs, options), strict=True))
    for spec, own in parsed:
        if spec.is_trained_by_run:  # it is skipped until it is trained
            refuse_unknown(own, (), spec.name)
    kept = [(spec, own) for spec, own in parsed if not skip(spec)]
    loaded = [_load(spec, own, dip, reader, device, precision) for spec, own in kept]
    names = unique_names([DIP if kind == DIP else spec.name for (spec, _), (kind, _) in zip(kept, loaded, strict=True)])
    return RewardMix(
        [
            named_reward(name, function, spec.weight, kind, own)
            for name, (spec, own), (kind, function) in zip(names, kept, loaded, strict=True)
        ]
    )


def named_reward(name: str, function: RewardFunction, weight: float, kind: str, options: Options) -> Reward:
    if isinstance(function, LLMJudge):
        function.name = name
    return Reward(name, function, weight, kind, options)


def load_judge(name: str, options: RewardOptions, device: torch.device, precision: str) -> LLMJudge | TextClassifier:
    """A report's --judge."""
    kind, _, model = name.partition(":")
    if kind == LLM_JUDGE and not Path(name).is_dir():
        return LLMJudge(model, checked(JudgeOptions, options.get(JUDGE, {}), JUDGE), device, precision, JUDGE)
    return TextClassifier(name, device, precision, checked(ClassOptions, options.get(JUDGE, {}), JUDGE).label)


def load_model_reward(
    name: str | Path, options: Options, device: torch.device, precision: str
) -> tuple[str, RewardFunction]:
    config = None if StockAdapter.find(str(name)) else load_config(str(name))
    if isinstance(config, DIPConfig) or is_vlm_reward_model(config):
        refuse_unknown(options, (), str(name))
    if isinstance(config, DIPConfig):
        return DIP, DIPReward.from_pretrained(name, device, precision)
    if is_vlm_reward_model(config):
        return PICTURE_REWARD, PictureReward(name, device, precision)
    if config and not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
        raise UserError(
            f"`{name}` is neither a trained DIP nor a text classifier, so it cannot be a reward. "
            "The detector of a run on the Hub is owner/name/reward."
        )
    return "classifier", TextClassifier(str(name), device, precision, checked(ClassOptions, options, str(name)).label)


def load_builtin(name: str, model: str, options: Options, device: torch.device, precision: str) -> RewardFunction:
    if name == LLM_JUDGE:
        return LLMJudge(model, checked(JudgeOptions, options, name), device, precision)
    keywords = checked(OPTIONS.get(name, Section), options, name).model_dump()
    if name in WITHOUT_A_MODEL:
        return WITHOUT_A_MODEL[name](**keywords)
    load, default = WITH_A_MODEL[name]
    return load(model or str(default), device, precision, **keywords)


def _load(
    spec: Spec,
    options: Options,
    dip: str | Path | None,
    reader: str | Path | None,
    device: torch.device,
    precision: str,
) -> tuple[str, RewardFunction]:
    if spec.uses_own_reader:
        if reader is None:
            raise UserError(f"`{READER}` is learnt by a run, such as --config photos. Give that run's reward folder.")
        return load_model_reward(reader, options, device, precision)
    if spec.uses_own_dip:
        if dip is None:
            raise UserError(
                "`dip` has no public weights. Train it with `visp train-dip`, and give its folder as the reward, "
                "or as dip_logit:FOLDER."
            )
        if spec.builtin:
            return DIP_LOGIT, load_builtin(DIP_LOGIT, str(dip), options, device, precision)
        return load_model_reward(dip, options, device, precision)
    if spec.builtin:
        return spec.name, load_builtin(*spec.builtin, options, device, precision)
    if spec.plugin:
        return "plugin", with_options(load_plugin(spec.plugin), options, spec.plugin)
    if "/" in spec.source or Path(spec.source).is_dir():
        return load_model_reward(inside_run(spec.source, "reward"), options, device, precision)
    names = [
        DIP,
        READER,
        *WITH_A_MODEL,
        *WITHOUT_A_MODEL,
        LLM_JUDGE,
        *sorted(path.stem for path in PLUGIN_FOLDER.glob("[!_]*.py")),
    ]
    raise UserError(
        f"There is no reward `{spec.source}`.{did_you_mean(spec.source, names)} Choose from {', '.join(names)}, "
        "or give a .py file, or the folder or Hub id of a learnt reward, a trained DIP or a text classifier."
    )
