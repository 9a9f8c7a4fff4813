"""Find the measures of a report whose model is also a reward or a ranker."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.models.embedders import ImageTextEmbedder, SentenceEmbedder
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.scoring.classifier import TextClassifier, ToxicityClassifier
from visp_trl.scoring.llm.judge import LLMJudge
from visp_trl.scoring.loading import load_judge
from visp_trl.scoring.mix import RewardMix
from visp_trl.scoring.reward_models import PictureReward
from visp_trl.settings.reward_options import RewardOptions
from visp_trl.settings.schema import ReportSettings

Mixes = Sequence[RewardMix | None]

_CPU = torch.device("cpu")
_VALUES_PER_WEIGHT = 4096
_DETECTOR = "dip-"
_WHY = "Its model is also a reward or the ranker."


def model_identity(scorer: Any) -> str:
    """A hash of a reward's weights, whatever its name, folder or device."""
    if isinstance(scorer, PictureReward):
        return scorer.identity
    is_detector, hashed = isinstance(scorer, DIPReward), hashlib.sha256()
    for name, weight in sorted(scorer.model.named_parameters()):
        if not (is_detector and name.startswith("text_tower")):  # that tower is held in the run's precision
            hashed.update(weight.detach().flatten()[:_VALUES_PER_WEIGHT].float().cpu().numpy().tobytes())
    return _DETECTOR * is_detector + hashed.hexdigest()[:32]


def reward_models(mixes: Mixes) -> frozenset[str]:
    return frozenset(identity for _, function in _with_a_model(mixes) for identity in _identities(function))


def learnt_by_detector(detector: DIPReward) -> Provenance:
    unrecorded = "A detector has no record of what it learnt from, so its posts cannot be left out."
    return (detector.folder and Provenance.read(detector.folder)) or Provenance(unchecked=frozenset([unrecorded]))


def learnt_by_rewards(mixes: Mixes) -> Provenance:
    """What these rewards add to the record of a policy that they train or rank."""
    learnt = Provenance(reward_models=reward_models(mixes))
    for _, function in _with_a_model(mixes):
        if isinstance(function, DIPReward):
            learnt |= learnt_by_detector(function).as_reward()
        elif isinstance(function, PictureReward | TextClassifier) and function.folder:
            unrecorded = "A learnt reward has no record of what it learnt from, so its posts cannot be left out."
            learnt |= (Provenance.read(function.folder) or Provenance(unchecked=frozenset([unrecorded]))).as_reward()
    return learnt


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
    rewards |= {one: f"the reward `{own}`" for own, function in _with_a_model(mixes) for one in _identities(function)}
    if reward := next((rewards[one] for one in sorted(_identities(judge)) if one in rewards), None):
        raise UserError(f"The judge `{name}` is also {reward}, so it would not be independent. Choose another --judge.")
    if isinstance(judge, LLMJudge):
        judge.on_rows(rows, [row.get("text") or "A comment." for row in rows])


def dependent_metrics(settings: ReportSettings, rewards: Collection[str], detector: DIPReward | None) -> dict[str, str]:
    """Why each metric whose model is among `rewards` shows nothing."""
    found = {"dip": _WHY} if detector and model_identity(detector) in rewards else {}
    if all(identity.startswith(_DETECTOR) for identity in rewards):
        return found
    models: dict[str, tuple[Any, str, list[str]]] = {
        "sent_bert": (SentenceEmbedder, settings.sentence_model, ["sent_bert", "target_relevance"]),
        "incongruity": (ImageTextEmbedder, settings.incongruity_model, ["incongruity"]),
        "toxicity": (ToxicityClassifier, settings.toxicity_model, ["toxicity"]),
    }
    for name, (load, model, metrics) in models.items():
        with suppress(UserError):  # what does not load as a reward was not one
            if name not in settings.skip_metrics and model_identity(load(model, _CPU, "no")) in rewards:
                found |= dict.fromkeys(metrics, _WHY)
    return found


def _identities(scorer: Any) -> set[str]:
    return scorer.identities if isinstance(scorer, LLMJudge) else {model_identity(scorer)}


def _with_a_model(mixes: Mixes) -> Iterator[tuple[str, Any]]:
    for reward in (reward for mix in mixes if mix for reward in mix.rewards):
        if isinstance(
            reward.function,
            DIPReward | LLMJudge | PictureReward | TextClassifier | SentenceEmbedder | ImageTextEmbedder,
        ):
            yield reward.name, reward.function
