"""Load the rewards that SPECs stand for."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from visp_trl.errors import UserError, did_you_mean
from visp_trl.models.adapters import StockAdapter
from visp_trl.models.pretrained import inside_run, load_config
from visp_trl.runtime import default_device
from visp_trl.scoring import registry
from visp_trl.scoring.builtin.classifier import TextClassifier
from visp_trl.scoring.llm.judge import LLMJudge
from visp_trl.scoring.plugins import FunctionReward
from visp_trl.scoring.reward import ModelReward, Reward
from visp_trl.scoring.specs import PLUGIN_FOLDER, Spec, option_names, parse_specs, unique_names
from visp_trl.scoring.weighted_sum import WeightedReward, WeightedSum
from visp_trl.settings.reward_options import JUDGE, RewardOptions, checked, read_options, refuse_unknown_rewards

Judge = LLMJudge | TextClassifier
"""A reward that can judge a report: it has `describe`, `on_rows` and a `tokenizer`, which may be None."""
Trained = Mapping[str, str | Path | None]
"""The folder of each reward model that a run trains, by its `trained_as`."""


def load_rewards(
    specs: Sequence[str],
    *,
    options: RewardOptions | str | None = None,
    device: torch.device | None = None,
    precision: str = "no",
    **trained: str | Path | None,
) -> WeightedSum:
    """Load a weighted sum of rewards, for this toolkit's trainers or for TRL's.

    Args:
        specs: `SPEC[=WEIGHT]` strings, as `--reward` takes them.
        options: Each reward's options by its name, as a mapping or as JSON or YAML text.
        device: Where reward models run; by default the best that there is.
        precision: "no", "bf16" or "fp16".
        **trained: The folder of each reward that a run trains, by its name, as in `dip="run/reward"`.

    Returns:
        The sum, which is itself one of TRL's `reward_funcs`. So is each of its `rewards`, which have a `weight`.

    Example:
        >>> total = load_rewards(["coverage", "variety=0.5"], options={"coverage": {"column": "question"}})
        >>> total(prompts=["Why?"], completions=["why not"], question=["why"])
        [1.0]
    """
    if unknown := trained.keys() - registry.NAMES:
        raise TypeError(f"load_rewards() got an unexpected keyword argument {min(unknown)!r}")
    given = read_options(options)
    parsed = parse_specs([specs] if isinstance(specs, str) else specs, given)
    refuse_unknown_rewards(given, option_names(parsed))
    return load_specs(parsed, device or default_device(), precision, trained)


def load_specs(specs: Sequence[Spec], device: torch.device, precision: str | None, trained: Trained) -> WeightedSum:
    """`load_rewards` for SPECs that are parsed already. With no precision, each is loaded as its `inspected_in`."""
    loaded = [(spec, _load_spec(spec, trained, device, precision)) for spec in specs]
    # A folder of a kind that has a name goes by that name.
    names = unique_names([reward.kind if reward.kind in registry.NAMES else spec.name for spec, reward in loaded])
    rewards = []
    for name, (spec, reward) in zip(names, loaded, strict=True):
        reward.display_name = name
        rewards.append(WeightedReward(name, reward, spec.weight, spec.options))
    return WeightedSum(rewards)


def load_existing(specs: Sequence[Spec], device: torch.device, precision: str | None) -> WeightedSum:
    """Load the rewards that need no training, and check the options of the others."""
    for spec in specs:
        if spec.reward_class and spec.trains:
            checked(spec.reward_class.options_class, spec.options, spec.name)
    return load_specs([spec for spec in specs if not spec.trains], device, precision, {})


def load_judge(name: str, options: RewardOptions, device: torch.device, precision: str) -> Judge:
    """Load a report's `--judge`, which is `llm_judge:MODEL` or a text classifier."""
    kind, _, model = name.partition(":")
    if kind == LLMJudge.kind and not Path(name).is_dir():
        return LLMJudge.load_checked(model, options.get(JUDGE, {}), JUDGE, device, precision)
    if model and kind in registry.NAMES and not Path(name).is_dir():
        raise UserError(f"`{name}` is a reward. A judge is {LLMJudge.kind}:MODEL, or a text classifier's name alone.")
    return TextClassifier.load_checked(name, options.get(JUDGE, {}), JUDGE, device, precision)


def _load_spec(spec: Spec, trained: Trained, device: torch.device, precision: str | None) -> Reward:
    if spec.plugin:
        return FunctionReward.load(spec.location, spec.options, device, precision or FunctionReward.inspected_in)
    if named := spec.reward_class:
        model = trained.get(spec.trained_as) if spec.trained_as else spec.location or named.default_model
        if model is None:
            raise UserError(named.untrained_message)
        if not model and issubclass(named, ModelReward):
            raise UserError(f"The reward `{spec.name}` has no default model. Name one, as in {spec.name}:MODEL.")
        return named.load_checked(str(model), spec.options, spec.name, device, precision or named.inspected_in)
    if "/" in spec.source or Path(spec.source).is_dir():
        model = str(inside_run(spec.source, "reward"))
        found = _recognise(model)
        return found.load_checked(model, spec.options, model, device, precision or found.inspected_in)
    names = [*registry.NAMES, *sorted(path.stem for path in PLUGIN_FOLDER.glob("[!_]*.py"))]
    raise UserError(
        f"There is no reward `{spec.source}`.{did_you_mean(spec.source, names)} Choose from {', '.join(names)}, "
        "or give a .py file, or the folder or Hub id of a learnt reward, a trained DIP or a text classifier."
    )


def _recognise(model: str) -> type[Reward]:
    classes = list(map(registry.reward_class, registry.REWARDS))  # first, since an import may register a config
    config = None if StockAdapter.find(model) else load_config(model)
    for candidate in classes:
        if candidate.recognises(config):
            return candidate
    raise UserError(
        f"`{model}` is neither a trained DIP nor a text classifier, so it cannot be a reward. "
        "The detector of a run on the Hub is owner/name/reward."
    )
