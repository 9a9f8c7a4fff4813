"""The table of all kinds of reward. A class is imported only when it is needed."""

from pkgutil import resolve_name
from typing import Any

from visp_trl.scoring.reward import Reward

# A model that is given without a name is of the first kind here that `recognises` it.
REWARDS = {
    "dip": "sarcasm.dip.reward:DIPReward",
    "learnt": "scoring.builtin.vlm_reward:VLMReward",
    "classifier": "scoring.builtin.classifier:TextClassifier",
    "reader": "sarcasm.rewards:LinearProbeReward",
    "dip_logit": "sarcasm.dip.reward:DIPLogitReward",
    "relevance": "scoring.builtin.relevance:TargetRelevance",
    "image_relevance": "scoring.builtin.relevance:ImageRelevance",
    "toxicity": "scoring.builtin.classifier:ToxicityPenalty",
    "sentiment_incongruity": "sarcasm.rewards:SentimentIncongruity",
    "coverage": "scoring.builtin.wording:Coverage",
    "length_fit": "scoring.builtin.wording:LengthFit",
    "variety": "scoring.builtin.wording:Variety",
    "freshness": "sarcasm.rewards:Freshness",
    "consensus": "scoring.builtin.wording:Consensus",
    "cider_consensus": "scoring.builtin.wording:CiderConsensus",
    "llm_judge": "scoring.llm.judge:LLMJudge",
}
NAMES = [name for name in REWARDS if name not in ("learnt", "classifier")]
"""The kinds that a SPEC may name. The two others are given by their folder or Hub id."""


def reward_class(kind: str) -> type[Reward]:
    """The class under a key of `REWARDS`."""
    return import_class(REWARDS[kind])


def import_class(path: str) -> Any:
    """The class at "module:Class", where the module is relative to this package."""
    return resolve_name(f"visp_trl.{path}")
