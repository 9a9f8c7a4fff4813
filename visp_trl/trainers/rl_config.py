"""The second stage's config."""

from dataclasses import dataclass, make_dataclass
from typing import Any

from visp_trl.errors import UserError
from visp_trl.settings.loading import validated
from visp_trl.settings.schema import ALGORITHM_DEFAULTS, RLSettings
from visp_trl.trainers.policy_trainer import PolicyConfig

# The schema declares these. None stands for the algorithm's own default.
_WithAlgorithm: Any = make_dataclass(
    "_WithAlgorithm",
    [(name, Any, None) for name in RLSettings.model_fields],
    bases=(PolicyConfig,),
)


@dataclass
class PPOConfig(_WithAlgorithm):
    """`TrainingArguments`, `algorithm`, and the settings that `visp train` has under `--ppo_`.

    A step is one optimizer step, so a rollout lasts `num_passes` steps.
    """

    learning_rate: float = 1e-5
    algorithm: str = "ppo"

    def __post_init__(self) -> None:
        if self.algorithm not in ALGORITHM_DEFAULTS:
            raise UserError(f"algorithm must be one of {', '.join(ALGORITHM_DEFAULTS)}, not {self.algorithm!r}.")
        given = {name: value for name in RLSettings.model_fields if (value := getattr(self, name)) is not None}
        for name, value in validated(RLSettings, ALGORITHM_DEFAULTS[self.algorithm] | given, prefix=""):
            setattr(self, name, value)
        super().__post_init__()

    @property
    def needs_value_head(self) -> bool:
        return self.algorithm == "ppo" and self.estimator == "gae"
