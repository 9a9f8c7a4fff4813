"""Fine-tune on each prompt's best completion. A prompt whose completions all tie has none."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from visp_trl.losses.best_of_n import winners_loss
from visp_trl.policies.interface import PolicyOutput
from visp_trl.settings.algorithms import Algorithm
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout

ALGORITHM = Algorithm(
    title="best-of-n",
    plain=True,
    defaults={"kl_coef": 0.0},
    ignores=("clip_range", "kl_coef", "reference_momentum"),
    needs_group=True,
    order=4,
)


def prepare(rollouts: Sequence[Rollout], args: PPOConfig, total: Callable[[Tensor], Tensor]) -> list[Rollout]:
    return [
        replace(rollout, loss_mask=rollout.tokens_of(rollout.best) & rollout.has_winner[:, None, None])
        for rollout in rollouts
    ]


def update(rollout: Rollout, outputs: PolicyOutput, args: PPOConfig) -> tuple[Tensor, dict[str, Tensor]]:
    loss = winners_loss(outputs.logprobs, rollout.loss_mask, rollout.num_tokens)
    return loss, {"loss/best_of_n": loss}
