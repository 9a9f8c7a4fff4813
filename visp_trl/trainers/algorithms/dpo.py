"""DPO on each prompt's best and worst completions. `kl_coef` is its β."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from visp_trl.losses.dpo import dpo_loss
from visp_trl.policies.interface import PolicyOutput
from visp_trl.settings.algorithms import Algorithm
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout

ALGORITHM = Algorithm(
    title="DPO",
    plain=True,
    defaults={"kl_coef": 0.1},
    ignores=("clip_range",),
    needs_group=True,
    takes_pairs=True,
    order=3,
)


def prepare(rollouts: Sequence[Rollout], args: PPOConfig, total: Callable[[Tensor], Tensor]) -> list[Rollout]:
    prepared = []
    for rollout in rollouts:
        pair = rollout.tokens_of(rollout.best) | rollout.tokens_of(rollout.worst)
        prepared.append(replace(rollout, loss_mask=pair & rollout.has_winner[:, None, None]))
    return prepared


def update(rollout: Rollout, outputs: PolicyOutput, args: PPOConfig) -> tuple[Tensor, dict[str, Tensor]]:
    log_ratios = ((outputs.logprobs - rollout.reference_logprobs) * rollout.loss_mask).sum(-1)
    chosen, rejected = (log_ratios.gather(1, index[:, None])[:, 0] for index in (rollout.best, rollout.worst))
    share = rollout.has_winner / (rollout.num_completions / 2)
    loss = (dpo_loss(chosen, rejected, args.kl_coef) * share).sum()
    return loss, {"loss/dpo": loss, "pair_accuracy": ((chosen > rejected) * share).sum()}
