"""The config of the RL stage."""

from dataclasses import dataclass
from typing import Any, Literal

from visp_trl.errors import UserError
from visp_trl.settings.algorithms import ALGORITHMS, DEFAULT_ALGORITHM
from visp_trl.settings.loading import validated
from visp_trl.settings.schema import RLSettings
from visp_trl.trainers.policy_trainer import PolicyConfig

_ALGORITHMS_DEFAULT: Any = None  # filled in by `__post_init__`, once the algorithm is known


@dataclass
class PPOConfig(PolicyConfig):
    """The config of `PPOTrainer`, for every algorithm: `TrainingArguments`, and the `--ppo_` settings of `visp train`.

    A step is one optimizer step, so a rollout lasts `num_passes` steps. The defaults below are ViSP's. An algorithm's
    file in `trainers/algorithms/` gives its own paper's where they differ, and a value that you pass beats both.

    Args:
        learning_rate: AdamW's peak learning rate.
        ce_reduction: The references' cross-entropy is the `mean` over tokens, or the paper's `sum`.
        early_stopping_patience: Stop once so many validations in a row have not improved `metric_for_best_model`.
        algorithm: The name of a file in `trainers/algorithms/`.
        k: Completions sampled for each prompt. Default: 5.
        temperature: Temperature of the rollouts. Default: 1.0.
        top_k: Sample rollouts from this many likeliest tokens; 0 is all. Default: 0.
        min_new_tokens: Tokens before a completion may end. Default: 1.
        num_passes: Optimizer steps on each rollout. Default: 2.
        estimator: The advantage estimator. Default: leave_one_out.
        best_only: Apply the RL loss to each prompt's best completion alone. Default: False.
        whiten_advantages: Give a step's advantages mean 0 and variance 1. Default: True.
        clip_range: ε: how far a token's ratio may move from 1. Default: 0.2.
        kl_coef: β: weight of the KL from the reference policy. Default: 0.05.
        reference_momentum: Momentum of the moving-average reference policy; 1 freezes it. Default: 0.999.
        gamma: GAE's discount. Default: 1.0.
        gae_lambda: GAE's λ. Default: 0.95.
        value_coef: Weight of the value head's loss. Default: 0.1.
        value_clip_range: How far a value may move from the rollout's. Default: 0.2.
        weight: λ_ppo at the end of its ramp. Default: 1.0.
        ramp: The share of the stage over which λ_ppo rises from 0; 0 is no ramp. Default: 1.0.
        ce_weight: Weight of the references' cross-entropy. Default: 1.0.
        contrastive_weight: λ_cl: weight of the contrastive term. Default: 0.5.
        ranking_weight: Weight of the loss that makes better completions likelier. Default: 0.0.
        contrastive_temperature: τ of the contrastive term. Default: 0.07.
        tie_patience: Stop if no reward has told two completions apart in this many rollouts. Default: 20.
    """

    learning_rate: float = 1e-5
    algorithm: str = DEFAULT_ALGORITHM
    k: int = _ALGORITHMS_DEFAULT
    temperature: float = _ALGORITHMS_DEFAULT
    top_k: int = _ALGORITHMS_DEFAULT
    min_new_tokens: int = _ALGORITHMS_DEFAULT
    num_passes: int = _ALGORITHMS_DEFAULT
    estimator: Literal["leave_one_out", "gae"] = _ALGORITHMS_DEFAULT
    best_only: bool = _ALGORITHMS_DEFAULT
    whiten_advantages: bool = _ALGORITHMS_DEFAULT
    clip_range: float = _ALGORITHMS_DEFAULT
    kl_coef: float = _ALGORITHMS_DEFAULT
    reference_momentum: float = _ALGORITHMS_DEFAULT
    gamma: float = _ALGORITHMS_DEFAULT
    gae_lambda: float = _ALGORITHMS_DEFAULT
    value_coef: float = _ALGORITHMS_DEFAULT
    value_clip_range: float = _ALGORITHMS_DEFAULT
    weight: float = _ALGORITHMS_DEFAULT
    ramp: float = _ALGORITHMS_DEFAULT
    ce_weight: float = _ALGORITHMS_DEFAULT
    contrastive_weight: float = _ALGORITHMS_DEFAULT
    ranking_weight: float = _ALGORITHMS_DEFAULT
    contrastive_temperature: float = _ALGORITHMS_DEFAULT
    tie_patience: int = _ALGORITHMS_DEFAULT

    def __post_init__(self) -> None:
        if self.algorithm not in ALGORITHMS:
            raise UserError(f"algorithm must be one of {', '.join(ALGORITHMS)}, not {self.algorithm!r}.")
        given = {name: value for name in RLSettings.model_fields if (value := getattr(self, name)) is not None}
        for name, value in validated(RLSettings, ALGORITHMS[self.algorithm].all_defaults | given, prefix=""):
            setattr(self, name, value)
        super().__post_init__()

    @property
    def needs_value_head(self) -> bool:
        return ALGORITHMS[self.algorithm].needs_value_head(self.estimator)
