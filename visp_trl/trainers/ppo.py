"""PPO against a reward, with auxiliary losses beside it."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from visp_trl.errors import UserError
from visp_trl.evaluation.samples import single_sample_metrics
from visp_trl.generation.sampler import sample
from visp_trl.losses.advantages import gae, leave_one_out, moments, whiten
from visp_trl.losses.ppo import clipped_policy_loss, clipped_value_loss, ppo_weight, token_kl, token_rewards
from visp_trl.models.collation import to_device
from visp_trl.models.lora import base_policy
from visp_trl.models.policy import IGNORED
from visp_trl.runtime import autocast, derive_seed
from visp_trl.scoring.mix import RewardMix
from visp_trl.trainers.aux_losses import AuxLoss, configured_losses
from visp_trl.trainers.callbacks import StepLog
from visp_trl.trainers.policy_trainer import PolicyTrainer
from visp_trl.trainers.ppo_config import PPOConfig
from visp_trl.trainers.reference import MovingAverageReference
from visp_trl.trainers.rollout import Rollout
from visp_trl.trainers.rollout_log import RolloutLog


class PPOTrainer(PolicyTrainer):
    """`reward` is a function in TRL's convention, or what `load_rewards` returns. `aux_losses` join the config's own.

    The model's dropout is turned off for good, and it gains or loses a value head as the estimator needs.
    """

    def __init__(
        self,
        model: Any,
        args: PPOConfig,
        *,
        reward: Any,
        aux_losses: Sequence[AuxLoss] = (),
        samples_file: str | Path | None = None,
        **options: Any,
    ) -> None:
        _fit_value_head(model, args.estimator == "gae")
        super().__init__(model, args, **options)
        _disable_dropout(self.model)
        self.steps_per_batch = args.num_passes
        self.reward = RewardMix.of(reward)
        self.aux_losses = [*configured_losses(args), *aux_losses]
        names = ["ppo", "value", *(loss.name for loss in self.aux_losses)]
        if len(set(names)) < len(names):
            raise UserError(f"Each loss needs a name of its own, and these are {', '.join(names)}.")
        self.rules = self.processing_class.sampling_rules(args.temperature, args.top_k, args.min_new_tokens)
        self.reference = MovingAverageReference(self.policy, args.reference_momentum)
        self.rollout_log = RolloutLog(StepLog(Path(samples_file or Path(args.output_dir, "samples.jsonl")), "ppo"))
        self.add_callback(self.reference)
        self.add_callback(self.rollout_log.samples)
        self._rollouts: list[Rollout] = []
        self._rollout_figures: dict[str, float] = {}

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        """The loader repeats a step's rows once for each pass; only the first pass draws a rollout."""
        batches = list(islice(epoch_iterator, num_batches))
        step = self.state.global_step
        if step % self.args.num_passes == 0 or not self._rollouts:
            size = self.args.per_device_train_batch_size
            first = self.args.process_index * num_batches * size
            self._rollouts = [self.collect_rollout(batch, first + index * size) for index, batch in enumerate(batches)]
            self.normalise(self._rollouts)
            self._rollout_figures = self.rollout_log.record(self._rollouts, step + 1, self.is_world_process_zero())
        self.track(self._rollout_figures)
        return [{"rollout": rollout} for rollout in self._rollouts], None

    @torch.no_grad()
    def collect_rollout(self, batch: dict[str, Any], first_row: int = 0) -> Rollout:
        """Seeds follow a row's place among all the step's rows, so the number of processes does not change them."""
        args, rows = self.args, batch["rows"]
        prompt = to_device(batch["prompt"], args.device)
        seeds = [derive_seed(args.seed, self.state.global_step, first_row + index) for index in range(len(rows))]
        with autocast(args.device, args.precision):
            samples = sample(self.policy, self.policy.encode(**prompt), args.k, self.rules, seeds)
        with autocast(args.device, args.precision):
            reference = self.reference(candidates=samples.candidates, **prompt)
        ids = samples.token_lists()
        texts = self.processing_class.decode(ids)
        scores = self.reward.score(rows, [self.processing_class.prompt(row) for row in rows], texts, ids)

        def by_prompt(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=args.device).view(len(rows), args.k)

        mask, rewards = samples.candidates.mask, by_prompt(scores.total)
        kl = token_kl(samples.logprobs, reference.logprobs, mask)
        shaped = token_rewards(rewards, kl, mask, args.kl_coef)
        if samples.values is None:
            advantages, returns = leave_one_out(shaped, mask), None
        else:
            advantages = gae(shaped, samples.values, mask, args.gamma, args.gae_lambda)
            returns = advantages + samples.values
        is_best = torch.arange(args.k, device=args.device) == rewards.argmax(1, keepdim=True)
        return Rollout(
            rows=rows,
            prompt=prompt,
            labels=batch["labels"].to(args.device),
            candidates=samples.candidates,
            texts=[texts[start : start + args.k] for start in range(0, len(texts), args.k)],
            rewards=rewards,
            reward_parts={name: by_prompt(values) for name, values in scores.parts.items()},
            logprobs=samples.logprobs,
            kl=kl,
            values=samples.values,
            advantages=advantages,
            returns=returns,
            ppo_mask=mask & is_best[..., None] if args.best_only else mask,
        )

    def normalise(self, rollouts: Sequence[Rollout]) -> None:
        """Whiten advantages and count tokens over the whole step: every micro-batch of every process."""
        totals = self.total(torch.stack([moments(one.advantages, one.candidates.mask) for one in rollouts]).sum(0))
        ppo_tokens = self.mean_count([one.ppo_mask for one in rollouts])
        label_tokens = self.mean_count([one.labels != IGNORED for one in rollouts])
        for rollout in rollouts:
            rollout.ppo_tokens, rollout.label_tokens = ppo_tokens, label_tokens
            if self.args.whiten_advantages:
                rollout.advantages = whiten(rollout.advantages, rollout.candidates.mask, totals)

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Tensor:
        rollout: Rollout = inputs["rollout"]
        outputs = model(**rollout.model_inputs)
        weight = ppo_weight(self.state.global_step, self.args.ramp * (self.state.max_steps - 1), self.args.weight)
        terms = {loss.name: loss(rollout, outputs) for loss in self.aux_losses}
        self.track({"ppo_weight": weight} | {f"loss/{name}": value for name, value in terms.items()})
        return weight * self.ppo_loss(rollout, outputs) + sum(
            loss.weight * terms[loss.name] for loss in self.aux_losses
        )

    def ppo_loss(self, rollout: Rollout, outputs: Any) -> Tensor:
        args = self.args

        def mean(per_token: Tensor) -> Tensor:
            return (per_token * rollout.ppo_mask).sum() / rollout.ppo_tokens

        loss = mean(clipped_policy_loss(outputs.logprobs, rollout.logprobs, rollout.advantages, args.clip_range))
        log_ratio = outputs.logprobs.detach() - rollout.logprobs
        is_first_pass = self.state.global_step % args.num_passes == 0
        self.track(
            {
                "loss/ppo": loss,
                "ratio": mean(log_ratio.exp()),
                "clip_fraction": mean(log_ratio.expm1().abs() > args.clip_range),
                # Before any update, all that separates the trainer from the sampler is rounding.
                "logprob_gap": mean(log_ratio.abs()) if is_first_pass else torch.nan,
            }
        )
        if rollout.values is None or rollout.returns is None:
            return loss
        value_loss = mean(clipped_value_loss(outputs.values, rollout.values, rollout.returns, args.value_clip_range))
        self.track({"loss/value": value_loss})
        return loss + args.value_coef * value_loss

    def validation_metrics(self, dataset: Any) -> dict[str, float]:
        """Adds the mean `reward` and the diversity of one sample for each post."""
        losses = super().validation_metrics(dataset)
        figures, _ = single_sample_metrics(
            self.prompts, self.reward, list(dataset), self.args.seed, self.args.precision
        )
        return losses | figures

    def save_training_state(self, checkpoint: Path) -> None:
        self.reference.save(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint)
        self.reference.load(Path(resume_from_checkpoint))


def _fit_value_head(model: Any, needed: bool) -> None:
    policy = base_policy(model)
    if isinstance(model, PeftModel) and policy.config.value_head != needed:
        raise UserError(
            "This adapter's value head does not suit the estimator. Pass the plain policy and `peft_config`."
        )
    if needed:
        policy.add_value_head()
    else:
        policy.remove_value_head()


def _disable_dropout(model: torch.nn.Module) -> None:
    """Zero the rates, including those that BART keeps as plain numbers. `eval()` would turn checkpointing off too."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("dropout" in name or name == "layerdrop"):
                setattr(module, name, 0.0)
