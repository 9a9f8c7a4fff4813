"""Check the judge and the metrics' models: that they load, and whether one is also a reward or the ranker."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import torch

from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.evaluation.glossary import DETECTOR
from visp_trl.models.embedders import ImageTextEmbedder, SentenceEmbedder
from visp_trl.scoring.builtin.classifier import ToxicityClassifier
from visp_trl.scoring.loading import load_judge
from visp_trl.scoring.reward import ModelReward, hash_weights, is_hash_of_weights
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.reward_options import RewardOptions
from visp_trl.settings.schema import ReportSettings, Settings, Source

_CPU = torch.device("cpu")
_WHY = "Its model is also a reward or the ranker."
# For each name that `--skip_metrics` takes: its loader, the setting that names its model, and the metrics it gives.
_METRIC_MODELS: dict[str, tuple[Callable[..., Any], str, list[str]]] = {
    "sent_bert": (SentenceEmbedder, "sentence_model", ["sent_bert", "target_relevance"]),
    "incongruity": (ImageTextEmbedder, "incongruity_model", ["incongruity"]),
    "toxicity": (ToxicityClassifier, "toxicity_model", ["toxicity"]),
}


def check_metric_models(settings: Settings) -> None:
    """Refuse a metric's model that the user named and that does not load. A default one is only left out."""
    for name, (load, setting, _) in _METRIC_MODELS.items():
        if settings.given.get(setting, 0) > Source.STORED and name not in settings.skip_metrics:
            try:
                load(getattr(settings, setting), _CPU, "no")
            except UserError as error:
                raise UserError(f"{error}\nChoose another --{setting}, or add {name} to --skip_metrics.") from None


def check_judge(
    name: str | None,
    mixes: Sequence[WeightedSum | None],
    trained_against: Collection[str] = (),
    options: RewardOptions | None = None,
    rows: Sequence[Row] = (),
    device: torch.device = _CPU,
    precision: str = "no",
) -> None:
    """Refuse a judge that does not work, or that the policy was trained against or ranks with.

    Args:
        name: What `--judge` gave, if anything.
        mixes: The loaded rewards and ranker.
        trained_against: The identities of the reward models in the policy's provenance.
        options: The `--reward_options`.
        rows: A few examples to try the judge on.
        device: Where it runs.
        precision: "no", "bf16" or "fp16".
    """
    if name is None:
        return
    judge = load_judge(name, options or {}, device, precision)
    rewards = dict.fromkeys(trained_against, "a reward that the model was trained against")
    for term in (term for mix in mixes if mix for term in mix.rewards):
        rewards |= dict.fromkeys(term.function.provenance().reward_models, f"the reward `{term.name}`")
    identities = sorted(judge.provenance().reward_models)
    if reward := next((rewards[identity] for identity in identities if identity in rewards), None):
        raise UserError(f"The judge `{name}` is also {reward}, so it would not be independent. Choose another --judge.")
    judge.try_out(rows)


def dependent_metrics(
    settings: ReportSettings, rewards: Collection[str], detector: ModelReward | None
) -> dict[str, str]:
    """The metrics whose model's identity is among `rewards`, each with the reason that a report gives."""
    dependent = {DETECTOR: _WHY} if detector and detector.identity in rewards else {}
    if not any(map(is_hash_of_weights, rewards)):  # then no model below need be loaded
        return dependent
    for name, (load, setting, metrics) in _METRIC_MODELS.items():
        if name not in settings.skip_metrics:
            with suppress(UserError):  # what does not load as a reward was not one
                if hash_weights(load(getattr(settings, setting), _CPU, "no").model.named_parameters()) in rewards:
                    dependent |= dict.fromkeys(metrics, _WHY)
    return dependent
