"""The PPO trainer's config."""

from dataclasses import dataclass

from visp_trl.settings.loading import validated
from visp_trl.settings.schema import PPOAlgorithm
from visp_trl.trainers.policy_trainer import PolicyConfig

_DEFAULT = PPOAlgorithm()


@dataclass
class PPOConfig(PolicyConfig):
    """`TrainingArguments` and the algorithm's settings, which `visp train --help` describes under `--ppo_`.

    A step is one optimizer step, so a rollout lasts `num_passes` steps.
    """

    learning_rate: float = 1e-5
    k: int = _DEFAULT.k
    temperature: float = _DEFAULT.temperature
    top_k: int = _DEFAULT.top_k
    min_new_tokens: int = _DEFAULT.min_new_tokens
    num_passes: int = _DEFAULT.num_passes
    estimator: str = _DEFAULT.estimator
    best_only: bool = _DEFAULT.best_only
    whiten_advantages: bool = _DEFAULT.whiten_advantages
    clip_range: float = _DEFAULT.clip_range
    kl_coef: float = _DEFAULT.kl_coef
    reference_momentum: float = _DEFAULT.reference_momentum
    gamma: float = _DEFAULT.gamma
    gae_lambda: float = _DEFAULT.gae_lambda
    value_coef: float = _DEFAULT.value_coef
    value_clip_range: float = _DEFAULT.value_clip_range
    weight: float = _DEFAULT.weight
    ramp: float = _DEFAULT.ramp
    ce_weight: float = _DEFAULT.ce_weight
    contrastive_weight: float = _DEFAULT.contrastive_weight
    contrastive_temperature: float = _DEFAULT.contrastive_temperature
    ranking_weight: float = _DEFAULT.ranking_weight

    def __post_init__(self) -> None:
        validated(PPOAlgorithm, {name: getattr(self, name) for name in PPOAlgorithm.model_fields}, prefix="")
        super().__post_init__()
