"""Rewards that tell no comments apart teach nothing, and do not pass for training."""

import json
import math
import signal
from itertools import count, cycle

import pytest
import torch
from tiny_models import tiny_policy
from tiny_trainers import length_reward, logged, one_rollout, ppo_trainer
from torch.testing import assert_close

from visp_trl import UserError
from visp_trl.errors import Interrupted
from visp_trl.losses.grpo import group_advantages
from visp_trl.scoring.builtin.wording import Consensus
from visp_trl.scoring.llm.judge import LLMJudge
from visp_trl.scoring.plugins import FunctionReward
from visp_trl.scoring.weighted_sum import Scores, WeightedReward, WeightedSum
from visp_trl.trainers.checkpoints import SEAL, last_checkpoint
from visp_trl.trainers.ties import settled, totals_of

PPO_KINDS = [{}, {"estimator": "gae"}, {"k": 1}, {"k": 1, "estimator": "gae"}, {"k": 1, "whiten_advantages": False}]
LAST_PLACE = torch.tensor(0.9).nextafter(torch.tensor(1.0)).item()


def weighted(name, function, weight=1.0, **traits):
    reward = FunctionReward(function)
    vars(reward).update(traits)
    return WeightedReward(name, reward, weight)


def cycling(*values):
    return lambda completions, **_: [value for value, _ in zip(cycle(values), completions, strict=False)]


def trainer_of(folder, posts, reward, **config):
    policy = tiny_policy(fusion="none", lively=True, max_new_tokens=3)
    options = {"per_device_train_batch_size": 2, "num_passes": 1, "ce_weight": 0} | config
    return ppo_trainer(folder, posts[:4], reward, policy, **options)


@pytest.mark.parametrize("value", [0.9, 0.1, -7.3, 1234.567, 1e-9, 3e38])
def test_equal_rewards_have_no_advantage(value):
    for k in (3, 7, 8):
        assert not group_advantages(torch.tensor([[value] * k + [math.nan]])).any()


def test_only_what_rounding_separates_is_made_equal():
    def settle(*parts):
        rewards = [weighted(str(place), length_reward, weight) for place, (weight, _) in enumerate(parts)]
        columns = [[weight * score for score in scores] for weight, scores in parts]
        named = {str(place): scores for place, (_, scores) in enumerate(parts)}
        return settled(totals_of(Scores([sum(terms) for terms in zip(*columns, strict=True)], named), rewards))

    assert settle((1, [0.1 + 0.2, 0.3, LAST_PLACE, 0.9])) == [0.3, 0.3, 0.9, 0.9]
    assert settle((1, [0.1 + 0.2 - 0.3, 0])) == [0, 0]
    assert settle((2, [0.9, LAST_PLACE]), (-2, [0.9, 0.9])) == [0, 0]
    for distinct in ([1e-9, 2e-9], [1e6, 1e6 + 1], [0.9, 0.90001]):
        assert settle((1, distinct), (0, [1e9, 1e9])) == distinct


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [*PPO_KINDS, *({"algorithm": name} for name in ("grpo", "dpo", "best_of_n"))], ids=str
)
def test_tied_rewards_move_no_weight(tmp_path, posts, caplog, options):
    mix = WeightedSum([weighted("near", cycling(0.9, LAST_PLACE), 0.7), weighted("flat", cycling(0.3), 0.1)])
    trainer = trainer_of(tmp_path, posts, mix, ranking_weight=1, **options)
    before = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
    trainer.train()
    assert_close(trainer.model.state_dict(), before, atol=0, rtol=0)
    assert logged(trainer, "tied_prompts") == [1, 1]
    assert "No reward told two completions apart" in caplog.text


@pytest.mark.parametrize("options", [{"k": 7}, {"k": 1}, {"k": 7, "algorithm": "grpo"}], ids=str)
def test_a_tie_after_rewards_that_differed_has_no_advantage(tmp_path, posts, options):
    scores = list(range(21))
    trainer = trainer_of(tmp_path, posts, lambda completions, **_: scores[: len(completions)], kl_coef=0, **options)
    assert one_rollout(trainer, posts[:3]).advantages.any()
    scores[:] = [1234.567] * 21
    rollout = one_rollout(trainer, posts[:3])
    assert rollout.loss_mask.any() and not rollout.advantages.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "options", "reason"),
    [
        (cycling(0.0), {"max_steps": 1}, "1 rollout.*was 0 throughout"),
        (cycling(None), {"max_steps": 1}, "gave no completion a score"),
        (cycling(0.9), {"max_steps": 5}, "5 rollout.*the same score"),
        (cycling(1, 1, 1, 2, 2, 2), {"max_steps": 99, "tie_patience": 2}, "2 rollout.*a prompt's completions"),
        (cycling(0.9), {"max_steps": 99, "tie_patience": 2, "k": 1}, "2 rollout.*a step's completions"),
        (
            WeightedSum(
                [
                    weighted("judge", cycling(None), always_applies=LLMJudge.always_applies),
                    weighted("rank", cycling(1, 2)),
                ]
            ),
            {"max_steps": 1},
            "`judge` gave no completion a score",
        ),
    ],
)
def test_a_stage_that_had_nothing_to_learn_from_fails_with_the_reason(tmp_path, posts, reward, options, reason):
    with pytest.raises(UserError, match=reason):
        trainer_of(tmp_path, posts, reward, **options).train()


def test_a_trial_of_a_built_in_reward_that_is_0_ends_with_a_warning_and_a_longer_stage_fails(tmp_path, posts, caplog):
    mix = WeightedSum([weighted("consensus", cycling(0.0), is_user_code=Consensus.is_user_code)])
    assert trainer_of(tmp_path, posts, mix).train().global_step == 2
    assert "`consensus` was 0 throughout" in caplog.text
    with pytest.raises(UserError, match="`consensus` was 0 throughout"):
        trainer_of(tmp_path, posts, mix, max_steps=5).train()


def test_a_sparse_reward_goes_on_and_its_ties_are_logged(tmp_path, posts):
    def once(completions, trainer_state, **_):
        return [float(trainer_state.global_step == 1 and place == 0) for place in range(len(completions))]

    trainer = trainer_of(tmp_path, posts, [once, cycling(None)], max_steps=5, tie_patience=2, algorithm="grpo")
    trainer.train()
    assert logged(trainer, "tied_prompts") == [1, 0.5, 1, 1, 1]


def test_a_lone_comment_is_compared_with_earlier_steps_by_a_value_head(tmp_path, posts):
    scores = count()
    options = {"k": 1, "per_device_train_batch_size": 1, "estimator": "gae", "tie_patience": 2, "max_steps": 3}
    trainer = trainer_of(tmp_path, posts, lambda **_: [next(scores)], **options)
    trainer.train()
    assert logged(trainer, "grad_norm")[-1] > 0


def test_patience_counts_across_a_resume_and_a_mended_reward_starts_again(tmp_path, posts):
    def interrupted(completions, trainer_state, **_):
        if trainer_state.global_step == 2:
            signal.raise_signal(signal.SIGINT)
        return [0.0] * len(completions)

    options = {"max_steps": 4, "tie_patience": 3}
    with pytest.raises(Interrupted):
        trainer_of(tmp_path, posts, interrupted, **options).train()
    resumed = trainer_of(tmp_path, posts, cycling(0.0), **options)
    with pytest.raises(UserError, match="3 rollout"):
        resumed.train(True)
    assert resumed.state.global_step == 3
    assert last_checkpoint(tmp_path) is None and (tmp_path / "checkpoint-2/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("format_1", [False, True])
def test_a_resume_remembers_that_rewards_differed(tmp_path, posts, format_1):
    def at_first(completions, trainer_state, **_):
        return [place * (trainer_state.global_step == 0) for place in range(len(completions))]

    options = {"max_steps": 3, "tie_patience": 1, "save_strategy": "steps", "save_steps": 1}
    whole, checkpoint = trainer_of(tmp_path, posts, at_first, **options), tmp_path / "checkpoint-1"
    whole.train()
    if format_1:
        checksums = json.loads((checkpoint / SEAL).read_text())["checksums"]
        del checksums["ties.json"]
        (checkpoint / "ties.json").unlink()
        (checkpoint / SEAL).write_text(json.dumps(checksums))
    resumed = trainer_of(tmp_path / "resumed", posts, at_first, **options)
    resumed.train(str(checkpoint))
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
