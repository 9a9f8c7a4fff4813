"""The RL stage's loop: sample, score, and update with any algorithm and its auxiliary losses."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from peft import PeftModel
from torch import Tensor

from visp_trl.data.examples import PAIR
from visp_trl.errors import UserError
from visp_trl.generation.sampler import Samples, sample
from visp_trl.losses.ppo import ppo_weight
from visp_trl.policies.interface import IGNORED, PolicyOutput
from visp_trl.policies.lora import base_policy
from visp_trl.runtime import autocast, derive_seed
from visp_trl.scoring.weighted_sum import Scores
from visp_trl.trainers import checkpoints
from visp_trl.trainers.algorithms import load_algorithm
from visp_trl.trainers.aux_losses import AuxLoss, LossWeights, configured_losses
from visp_trl.trainers.policy_trainer import PolicyTrainer
from visp_trl.trainers.reference import MovingAverageReference
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout, table_pairs, uses_table_pairs
from visp_trl.trainers.rollout_log import RolloutLog
from visp_trl.trainers.ties import TieWatch, UninformativeReward

_SEQUENCES_DRAWN_TOGETHER = 64


class PPOTrainer(PolicyTrainer):
    """Trains a policy against a reward, with the algorithm that `args.algorithm` names.

    Rows have `image` (a path), the prompt's parts, and as `text` any reference completion.

    Args:
        model: The policy. Its dropout is turned off for good, and it gains or loses a value head as needed.
        args: The config.
        reward: A function in TRL's convention, or what `load_rewards` returns. An algorithm that takes pairs needs
            none for rows that have `chosen` and `rejected`.
        aux_losses: Further losses, beside those that the config gives a weight.
        samples_file: Where sampled completions are logged. By default samples.jsonl in `args.output_dir`.
        **options: `processing_class`, which is the policy's processor; `peft_config`, to train LoRA adapters;
            `ranker`, to pick among a validation's k completions; and
            `Trainer`'s own, such as `train_dataset`, `eval_dataset` and `callbacks`.
    """

    def __init__(
        self,
        model: Any,
        args: PPOConfig,
        *,
        reward: Any = None,
        aux_losses: Sequence[AuxLoss] = (),
        samples_file: str | Path | None = None,
        **options: Any,
    ) -> None:
        rows = list(options.get("train_dataset") or ())
        self.uses_table_pairs = uses_table_pairs(args.algorithm, args.k, rows)
        if reward is None and not self.uses_table_pairs:
            raise UserError(f"{args.algorithm} needs a `reward`.")
        _fit_value_head(model, args.needs_value_head)
        has_references = any(row.get("text") for row in rows)
        self.scores_references = has_references and bool(args.ce_weight or aux_losses)
        columns = [*(["text"] if self.scores_references else []), *(PAIR if self.uses_table_pairs else ())]
        super().__init__(model, args, completion_columns=columns, reward=reward, **options)
        self.policy.disable_dropout()
        self.steps_per_batch, self.algorithm = args.num_passes, load_algorithm(args.algorithm)
        self.aux_losses = [*configured_losses(args, has_references), *aux_losses]
        names = [args.algorithm, "value", *(loss.name for loss in self.aux_losses)]
        if len(set(names)) < len(names):
            raise UserError(f"Each loss needs a name of its own, and these are {', '.join(names)}.")
        self.needs = {name for loss in self.aux_losses for name in loss.needs}
        self.rules = self.processing_class.sampling_rules(args.temperature, args.top_k, args.min_new_tokens)
        self.reference = MovingAverageReference(self.policy, args.reference_momentum)
        self.rollout_log = RolloutLog(Path(samples_file or Path(args.output_dir, "samples.jsonl")), self)
        self.ties = TieWatch(self.reward.rewards if self.reward else (), args)
        self.loss_weights = LossWeights(aux_losses, self)
        for callback in (self.loss_weights, self.reference, self.rollout_log):
            self.add_callback(callback)
        self._rollouts: list[Rollout] = []
        self._rollout_metrics: dict[str, float] = {}
        self._had_gradient: set[str] = set()

    def train(self, *args: Any, **options: Any) -> Any:
        """Train. If the rewards taught nothing, raise a `UserError`, and unseal the stage's checkpoints."""
        self.ties.reset()
        try:
            result = super().train(*args, **options)
            self.ties.check_result()
        except UninformativeReward as error:
            if self.args.should_save:
                checkpoints.unseal(Path(self.args.output_dir))
            self.accelerator.wait_for_everyone()
            raise UserError(f"{error} The same command then starts this stage again.") from None
        had_gradient = gather_object(list(self._had_gradient))
        for loss in self.aux_losses:
            if loss.name not in had_gradient and not self.resumed_from:
                raise loss.without_gradient()
        return result

    def step_inputs(self, batches: list[Any]) -> list[Any]:
        """Give a step its rollouts. The loader repeats the rows for each pass, and only the first samples."""
        step = self.state.global_step
        if step % self.args.num_passes == 0 or not self._rollouts:
            self.ties.check_patience()
            self._rollouts = self.collect_rollouts(batches)
            if not self.uses_table_pairs:
                self._rollout_metrics = self.rollout_log.record(self._rollouts, step + 1, self.is_world_process_zero())
        self.track(self._rollout_metrics)
        return [{"rollout": rollout} for rollout in self._rollouts]

    @torch.no_grad()
    def collect_rollouts(self, batches: Sequence[dict[str, Any]]) -> list[Rollout]:
        """Sample and score one rollout for each of a step's micro-batches, ready to train on."""
        batches = [batch | {"images": self.prompts.read(batch["rows"], batch["images"])} for batch in batches]
        if self.uses_table_pairs:
            rollouts = [self._rollout(batch, None) for batch in batches]
        else:
            drawn = zip(batches, self.draw(batches), strict=True)
            rollouts = self.ties.observe([self._rollout(batch, samples) for batch, samples in drawn])
        rollouts = self.algorithm.prepare(rollouts, self.args, self.total)
        tokens = self.mean_count([rollout.loss_mask for rollout in rollouts])
        completions = self.mean_count([rollout.loss_mask.any(-1) for rollout in rollouts])
        labelled = self.mean_count([batch["labels"] != IGNORED for batch in batches])
        return [
            replace(rollout, num_tokens=tokens, num_completions=completions, label_tokens=labelled)
            for rollout in rollouts
        ]

    def draw(self, batches: Sequence[dict[str, Any]]) -> list[Samples]:
        """Sample k completions for each row. That is bound by reading the weights, so micro-batches share it.

        Seeds follow a row's index among all the step's rows, so the number of processes does not change them.
        """
        args, drawn = self.args, []
        size = len(batches[0]["rows"])
        together = max(1, _SEQUENCES_DRAWN_TOGETHER // (size * args.k))
        for start in range(0, len(batches), together):
            rows = [row for batch in batches[start : start + together] for row in batch["rows"]]
            images = [image for batch in batches[start : start + together] for image in batch["images"]]
            prompt = self.prompts(rows, images)
            first = (args.process_index * len(batches) + start) * size
            seeds = [derive_seed(args.seed, self.state.global_step, first + index) for index in range(len(rows))]
            with autocast(args.device, args.precision):
                drawn += sample(self.policy, prompt, args.k, self.rules, seeds).split(size)
        return drawn

    def _rollout(self, batch: dict[str, Any], samples: Samples | None) -> Rollout:
        """Score a micro-batch's samples. Without any, its rows' `chosen` gets 1 and their `rejected` 0."""
        args, processor, rows = self.args, self.processing_class, list(batch["rows"])
        prompt = self.prompts(rows, batch["images"])
        candidates = table_pairs(rows, processor, args.device) if samples is None else samples.candidates
        with autocast(args.device, args.precision):
            reference = self.reference(candidates=candidates, **prompt).logprobs
        sampled = samples or Samples(candidates, reference, None)
        ids, k = sampled.token_lists(), reference.shape[1]
        texts = processor.decode(ids)
        if samples and self.reward:
            scores = self.reward.score(
                rows, list(map(processor.reward_prompt, rows)), texts, ids, trainer_state=self.state
            )
        else:
            scores = Scores([1.0, 0.0] * len(rows), {})
        rewards = sampled.logprobs.new_tensor(scores.total).view(len(rows), k)
        return Rollout(
            rows=rows,
            prompt=prompt,
            labels=batch["labels"].to(args.device) if self.scores_references else None,
            candidates=candidates,
            texts=[texts[start : start + k] for start in range(0, len(texts), k)],
            rewards=rewards,
            scores=scores,
            logprobs=sampled.logprobs,
            reference_logprobs=reference,
            values=sampled.values,
            is_tied=rewards.new_zeros(len(rows), dtype=torch.bool),  # until `TieWatch` has seen the whole step
            loss_mask=candidates.mask & ~rewards.isnan()[..., None],
            advantages=torch.zeros_like(sampled.logprobs),
        )

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Tensor:
        rollout, outputs = self.rescore(model, inputs["rollout"])
        length = self.schedule.spans[0][1] if self.schedule.spans else self.state.max_steps  # as first planned
        weight = ppo_weight(self.state.global_step, self.args.ramp * (length - 1), self.args.weight)
        main, metrics = self.algorithm.update(rollout, outputs, self.args)
        terms = {loss.name: self._aux_term(loss, rollout, outputs) for loss in self.aux_losses}
        self.track({"ppo_weight": weight} | {f"loss/{name}": value for name, value in terms.items()} | metrics)
        if not self.uses_table_pairs:
            self._track_drift(rollout, outputs.logprobs.detach() - rollout.logprobs)
        return weight * main + sum(loss.weight * terms[loss.name] for loss in self.aux_losses)

    def rescore(self, model: Any, rollout: Rollout) -> tuple[Rollout, PolicyOutput]:
        """Run the policy on a rollout, with all that the losses need."""
        if "reference_logits" in self.needs:  # too large to keep from the time of sampling
            with autocast(self.args.device, self.args.precision):
                reference = self.reference(candidates=rollout.candidates, needs=["logits"], **rollout.prompt)
            rollout = replace(rollout, reference_logits=reference.logits)
        return rollout, model(**rollout.model_inputs, needs=self.needs)

    def _aux_term(self, loss: AuxLoss, rollout: Rollout, outputs: PolicyOutput) -> Tensor:
        """An auxiliary loss's value. It must have a gradient, unless it is a plain 0, which says it does not apply."""
        value, figures = loss(rollout, outputs)
        self.track(figures)
        if loss.has_gradient(value, outputs, self.policy):
            self._had_gradient.add(loss.name)
        elif torch.is_grad_enabled() and value != 0:
            raise loss.without_gradient()
        return value

    def _track_drift(self, rollout: Rollout, log_ratio: Tensor) -> None:
        change, is_first_pass = log_ratio.expm1(), self.state.global_step % self.args.num_passes == 0
        clipped = rollout.token_mean(change.abs() > self.args.clip_range)
        # Before any update, all that separates the trainer from the sampler is rounding.
        gap = rollout.token_mean(log_ratio.abs()) if is_first_pass else torch.nan
        self.track({"ratio": 1 + rollout.token_mean(change), "clip_fraction": clipped, "logprob_gap": gap})

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self.args.should_save and not _internal_call:
            self.loss_weights.save_by_name(Path(output_dir or self.args.output_dir))

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self.loss_weights.load(Path(self.state.best_model_checkpoint))

    def save_training_state(self, checkpoint: Path) -> None:
        for part in (self.reference, self.ties, self.loss_weights):
            part.save(checkpoint)

    def load_training_state(self, checkpoint: Path) -> None:
        for part in (self.reference, self.ties, self.loss_weights):
            part.load(checkpoint)


def _fit_value_head(model: Any, needed: bool) -> None:
    policy = base_policy(model)
    if isinstance(model, PeftModel) and policy.config.value_head != needed:
        raise UserError(
            "This adapter's value head does not suit the estimator. Pass the plain policy and `peft_config`."
        )
    policy.set_value_head(needed)
