"""The rewards that have a name, beside those that a run trains."""

from collections.abc import Callable
from typing import NamedTuple

from visp_trl.sarcasm.dip.reward import DIPLogitReward
from visp_trl.scoring import wording
from visp_trl.scoring.classifier import ToxicityPenalty
from visp_trl.scoring.mix import RewardFunction
from visp_trl.scoring.relevance import ImageRelevance, TargetRelevance
from visp_trl.settings.reward_options import ClassOptions, ColumnOptions, LengthOptions
from visp_trl.settings.schema import SENTENCE_MODEL, TOXICITY_MODEL, Section

DIP = "dip"
DIP_LOGIT = "dip_logit"
READER = "reader"


class ModelReward(NamedTuple):
    load: Callable[..., RewardFunction]
    """From a model's name, a device, a precision and the reward's options."""
    default_model: str | None
    """None is the run's own detector."""


WITH_A_MODEL = {
    DIP_LOGIT: ModelReward(DIPLogitReward.from_pretrained, None),
    "relevance": ModelReward(TargetRelevance, SENTENCE_MODEL),
    "image_relevance": ModelReward(ImageRelevance, "google/siglip-base-patch16-224"),
    "toxicity": ModelReward(ToxicityPenalty, TOXICITY_MODEL),
}
# Each makes the reward from its options.
WITHOUT_A_MODEL: dict[str, Callable[..., RewardFunction]] = {
    "sentiment_incongruity": lambda: wording.sentiment_incongruity,
    "coverage": wording.coverage_of,
    "length_fit": wording.length_between,
    "variety": lambda: wording.variety,
    "freshness": lambda: wording.freshness,
    "consensus": lambda: wording.consensus,
    "cider_consensus": lambda: wording.cider_consensus,
}
OPTIONS: dict[str, type[Section]] = {
    "relevance": ColumnOptions,
    "toxicity": ClassOptions,
    "coverage": ColumnOptions,
    "length_fit": LengthOptions,
}
