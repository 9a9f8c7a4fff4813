"""The table of all kinds of reward. A class is imported only when it is needed."""

from importlib import import_module
from typing import Any

from visp_trl.scoring.reward import Reward

# A model that is given without a name is of the first kind here that `recognises` it.
REWARDS = {
    "dip": "sarcasm.dip.reward:DIPReward",
    "learnt": "scoring.reward_models:PictureReward",
    "classifier": "scoring.classifier:TextClassifier",
    "reader": "sarcasm.rewards:LinearProbeReward",
    "dip_logit": "sarcasm.dip.reward:DIPLogitReward",
    "relevance": "scoring.relevance:TargetRelevance",
    "image_relevance": "scoring.relevance:ImageRelevance",
    "toxicity": "scoring.classifier:ToxicityPenalty",
    "sentiment_incongruity": "sarcasm.rewards:SentimentIncongruity",
    "coverage": "scoring.wording:Coverage",
    "length_fit": "scoring.wording:LengthFit",
    "variety": "scoring.wording:Variety",
    "freshness": "sarcasm.rewards:Freshness",
    "consensus": "scoring.wording:Consensus",
    "cider_consensus": "scoring.wording:CiderConsensus",
    "llm_judge": "scoring.llm.judge:LLMJudge",
}
NAMES = [name for name in REWARDS if name not in ("learnt", "classifier")]
"""The kinds that a SPEC may name. The two others are given by their folder or Hub id."""


def reward_class(kind: str) -> type[Reward]:
    """The class under a key of `REWARDS`."""
    return import_class(REWARDS[kind])


def import_class(path: str) -> Any:
    """The class at "module:Class", where the module is relative to this package."""
    module, _, name = path.partition(":")
    return getattr(import_module(f"visp_trl.{module}"), name)
