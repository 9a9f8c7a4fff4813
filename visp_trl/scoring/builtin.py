"""The rewards that have a name, beside `dip`."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from visp_trl.scoring import wording
from visp_trl.scoring.classifier import ToxicityPenalty
from visp_trl.scoring.dip import DIPLogitReward
from visp_trl.scoring.mix import RewardFunction
from visp_trl.scoring.relevance import ImageRelevance, TargetRelevance
from visp_trl.settings.schema import SENTENCE_MODEL, TOXICITY_MODEL

DIP = "dip"
DIP_LOGIT = "dip_logit"


class ModelReward(NamedTuple):
    load: Callable[[str, torch.device, str], RewardFunction]
    default_model: str | None
    """None is the run's own detector."""


WITH_A_MODEL = {
    DIP_LOGIT: ModelReward(DIPLogitReward.from_pretrained, None),
    "relevance": ModelReward(TargetRelevance, SENTENCE_MODEL),
    "image_relevance": ModelReward(ImageRelevance, "google/siglip-base-patch16-224"),
    "toxicity": ModelReward(ToxicityPenalty, TOXICITY_MODEL),
}
WITHOUT_A_MODEL: dict[str, RewardFunction] = {
    "sentiment_incongruity": wording.sentiment_incongruity,
    "coverage": wording.coverage,
    "length_fit": wording.length_fit,
    "variety": wording.variety,
    "consensus": wording.consensus,
    "cider_consensus": wording.cider_consensus,
}
