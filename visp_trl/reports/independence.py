"""Find the measures of a report whose model is also a reward or a ranker."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch

from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.models.embedders import ImageTextEmbedder, SentenceEmbedder
from visp_trl.scoring.classifier import ToxicityClassifier
from visp_trl.scoring.loading import load_judge
from visp_trl.scoring.mix import RewardMix
from visp_trl.scoring.reward import ModelReward, hash_weights
from visp_trl.settings.reward_options import RewardOptions
from visp_trl.settings.schema import ReportSettings

Mixes = Sequence[RewardMix | None]

_CPU = torch.device("cpu")
_WHY = "Its model is also a reward or the ranker."


def check_judge(
    name: str | None,
    mixes: Mixes,
    trained_against: Collection[str] = (),
    options: RewardOptions | None = None,
    rows: Sequence[Row] = (),
    device: torch.device = _CPU,
    precision: str = "no",
) -> None:
    """A judge must load, and must not be a model that the policy was trained against or ranks with.

    An LLM judge is also tried on `rows`.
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
    """Why each metric whose model is among `rewards` shows nothing."""
    found = {"dip": _WHY} if detector and detector.identity in rewards else {}
    if all(identity.startswith("dip-") for identity in rewards):  # no metric below has such a model
        return found
    models: dict[str, tuple[Any, str, list[str]]] = {
        "sent_bert": (SentenceEmbedder, settings.sentence_model, ["sent_bert", "target_relevance"]),
        "incongruity": (ImageTextEmbedder, settings.incongruity_model, ["incongruity"]),
        "toxicity": (ToxicityClassifier, settings.toxicity_model, ["toxicity"]),
    }
    for name, (load, model, metrics) in models.items():
        with suppress(UserError):  # what does not load as a reward was not one
            if (
                name not in settings.skip_metrics
                and hash_weights(load(model, _CPU, "no").model.named_parameters()) in rewards
            ):
                found |= dict.fromkeys(metrics, _WHY)
    return found
