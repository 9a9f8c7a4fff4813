"""GRPO, DPO and best-of-n beside PPO."""

import math
from statistics import fmean

import pytest
import torch
import trl
from datasets import Dataset
from PIL import Image
from pytest import approx
from tiny_models import tiny_policy, tiny_vlm
from tiny_trainers import QUIET, length_reward, logged, one_rollout, ppo_trainer
from torch.testing import assert_close

from visp_trl import PPOConfig, SarcasmGenerator, Settings, UserError, load_settings
from visp_trl.data.leaks.answers import leaking_parts
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.generation.sampler import Samples
from visp_trl.losses.grpo import group_advantages
from visp_trl.policies.distribution import Targets
from visp_trl.preparation.loading import to_dataset
from visp_trl.settings.loading import flatten, to_yaml, with_changes

ALGORITHMS = ["ppo", "grpo", "dpo", "best_of_n"]
ALONE = {"ce_weight": 0, "contrastive_weight": 0}


def moved(trainer):
    """Take the policy away from its reference."""
    for weight in trainer.policy.parameters():
        weight.data += 0.02 * torch.randn_like(weight) * weight.requires_grad
    return trainer


def test_each_has_its_own_papers_defaults():
    def defaults(algorithm, **given):
        config = PPOConfig(algorithm=algorithm, use_cpu=True, **given)
        return config.kl_coef, config.ramp, config.reference_momentum, config.ce_weight

    assert defaults("ppo") == (0.05, 1, 0.999, 1)
    assert [defaults(name) for name in ALGORITHMS[1:]] == [(0.04, 0, 1, 0), (0.1, 0, 1, 0), (0, 0, 1, 0)]
    assert defaults("grpo", ramp=0.5, reference_momentum=0.9) == (0.04, 0.5, 0.9, 0)


def test_group_advantages_by_hand():
    rewards = torch.tensor([[1.0, 2, 3, math.nan], [5, 5, 5, 5], [math.nan] * 4, [math.nan, 7, math.nan, math.nan]])
    assert_close(group_advantages(rewards), torch.tensor([[-1, 0, 1, 0], *[[0] * 4] * 3]) / 1.0001)


def test_grpo_equals_trls_loss_and_gradients(tmp_path, posts):
    """TRL samples and scores; then both trainers take that rollout, on the same weights."""
    policy, processor = tiny_vlm(frozen=False, extractors={})
    stock, reference = (type(policy.stock).from_pretrained(policy.stock.name_or_path) for _ in range(2))
    for weight in stock.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    rows = posts[:2]
    chats = [
        {
            "prompt": [{"role": "user", "content": processor.prompt(row)}],
            "image": Image.open(row["image"]).convert("RGB"),
        }
        for row in rows
    ]
    shared = {"per_device_train_batch_size": 6, "num_generations": 3, "max_completion_length": 6, "bf16": False}
    rules = processor.sampling_rules()
    shared["generation_kwargs"] = {"suppress_tokens": list(rules.banned_token_ids)}
    config = trl.GRPOConfig(tmp_path, **QUIET, **shared, beta=0.3, loss_type="grpo", use_bias_correction_kl=False)
    rewards = [1.0, 0.0, 5.0, 2.0, 2.5, -1.0]
    theirs = trl.GRPOTrainer(
        stock, lambda **_: rewards, config, Dataset.from_list(chats), processing_class=processor.chat.processor
    )
    theirs.current_gradient_accumulation_steps = 1
    stock.train()
    batch = theirs._generate_and_score_completions([chat for chat in chats for _ in range(3)])
    expected = theirs.compute_loss(stock, batch)
    expected.backward()

    policy.load_state_dict(reference.state_dict())
    ours = ppo_trainer(tmp_path, rows, lambda **_: rewards, (policy, processor), algorithm="grpo", kl_coef=0.3)
    policy.load_state_dict(stock.state_dict())
    ids, mask = (batch[name].unflatten(0, (2, 3)) for name in ("completion_ids", "completion_mask"))
    candidates = Targets(ids, mask.bool())
    ours.draw = lambda _: [Samples(candidates, policy(candidates=candidates, **processor(rows)).logprobs, None)]
    rollout = one_rollout(ours, rows)
    loss = ours.compute_loss(policy, {"rollout": rollout})
    loss.backward()
    assert loss.item() == approx(expected.item(), abs=1e-5) and loss.item() > 1e-3
    assert_close(
        *({name: weight.grad for name, weight in model.named_parameters()} for model in (policy, stock)),
        atol=1e-4,
        rtol=1e-3,
    )


def test_dpo_on_a_tables_pairs_equals_trls_loss(tmp_path, posts):
    policy, processor = tiny_vlm(frozen=False, extractors={}, max_new_tokens=60)
    stock, reference = (type(policy.stock).from_pretrained(policy.stock.name_or_path) for _ in range(2))
    for weight in stock.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    rows = [row | {"chosen": row["text"], "rejected": "It rains."} for row in posts[:2]]
    # TRL would also score the line break that the template puts after the end token.
    template = processor.chat.processor.chat_template
    ending = "<end_of_utterance>{{ '\\n' }}"
    processor.chat.processor.chat_template = template.replace(
        ending, "<end_of_utterance>{{ '\\n' * (turn.role == 'user') }}"
    )
    pairs = [
        {
            "prompt": [{"role": "user", "content": processor.prompt(row)}],
            "images": [Image.open(row["image"]).convert("RGB")],
        }
        | {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
        for row in rows
    ]
    config = trl.DPOConfig(tmp_path, **QUIET, beta=0.1, bf16=False)
    theirs = trl.DPOTrainer(
        stock, reference, config, train_dataset=Dataset.from_list(pairs), processing_class=processor.chat.processor
    )
    expected = theirs.compute_loss(stock, theirs.data_collator(pairs)).item()

    policy.load_state_dict(reference.state_dict())
    ours = ppo_trainer(tmp_path, rows, None, (policy, processor), algorithm="dpo")
    policy.load_state_dict(stock.state_dict())
    loss = ours.compute_loss(policy, {"rollout": one_rollout(ours, rows)}).item()
    assert loss == approx(expected, abs=1e-4) and abs(loss - math.log(2)) > 0.005


@pytest.mark.parametrize("algorithm", ["dpo", "best_of_n"])
def test_losses_on_a_rollout_by_hand(tmp_path, posts, algorithm):
    rewards = [0.0, 2.0, 1.0, 3.0, 3.0, 3.0, None, -1.0, -4.0]  # the second prompt ties, and teaches nothing
    trainer = moved(ppo_trainer(tmp_path, posts, lambda **_: rewards, algorithm=algorithm))
    rollout = one_rollout(trainer, posts[:3])
    current, reference = rollout.logprobs.sum(-1).tolist(), rollout.reference_logprobs.sum(-1).tolist()
    if algorithm == "dpo":
        pairs = [(0, 1, 0), (2, 1, 2)]
        margins = [
            current[row][won] - reference[row][won] - current[row][lost] + reference[row][lost]
            for row, won, lost in pairs
        ]
        expected = fmean(math.log(1 + math.exp(-0.1 * margin)) for margin in margins)
    else:
        expected = -(current[0][1] + current[2][1]) / rollout.candidates.mask[[0, 2], 1].sum().item()
    assert trainer.compute_loss(trainer.model, {"rollout": rollout}).item() == approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "family"),
    [("grpo", "visp"), ("dpo", "visp"), ("best_of_n", "visp"), *((algorithm, "vlm") for algorithm in ALGORITHMS)],
)
def test_each_raises_a_known_reward(tmp_path, posts, algorithm, family):
    def low_tokens(completion_ids, **_):
        return [fmean(token % 4 == 0 for token in ids) for ids in completion_ids]

    options = {"max_new_tokens": 3, "extractors": {}, "prompt_template": "Say"}
    policy = tiny_policy(fusion="none", **options) if family == "visp" else tiny_vlm(**options)
    settings = {"max_steps": 30, "k": 32, "per_device_train_batch_size": 2, "learning_rate": 2e-2, "num_passes": 1}
    trainer = ppo_trainer(tmp_path, posts[:2], low_tokens, policy, algorithm=algorithm, **ALONE, **settings)
    trainer.train()
    rewards = logged(trainer, "reward")
    assert rewards[0] < 0.35 and fmean(rewards[-3:]) > 0.55
    assert logged(trainer, f"loss/{algorithm}")


def test_dpo_learns_a_tables_pairs_with_no_reward(tmp_path, posts):
    rows = [row | {"chosen": "great rain", "rejected": "lovely traffic", "text": None} for row in posts[:4]]
    trainer = ppo_trainer(tmp_path, rows, None, algorithm="dpo", max_steps=6, learning_rate=0.01)
    trainer.train()
    assert logged(trainer, "loss")[0] == approx(math.log(2)) and logged(trainer, "loss")[-1] < 0.4
    assert logged(trainer, "pair_accuracy")[-1] == 1
    with pytest.raises(UserError, match=f"Row {posts[5]['id']} lacks `chosen`"):
        ppo_trainer(tmp_path, [*rows, posts[5]], None, algorithm="dpo")
    with pytest.raises(UserError, match="2 or more"):
        ppo_trainer(tmp_path, posts, length_reward, algorithm="grpo", k=1)


@pytest.mark.parametrize(
    "options",
    [{"estimator": "gae"}, {"best_only": True}, *({"algorithm": algorithm} for algorithm in ALGORITHMS)],
    ids=str,
)
def test_a_comment_that_no_reward_scores_teaches_nothing(tmp_path, posts, options):
    options = {"ce_weight": 0, "contrastive_weight": 0.5, "ranking_weight": 1} | options
    rewards = [None, -1.0, -2.0, None, None, None]
    trainer = moved(ppo_trainer(tmp_path, posts, lambda **_: rewards, **options))
    rollout = one_rollout(trainer, posts[:2])
    outputs = trainer.model(**rollout.model_inputs)
    loss = trainer.compute_loss(lambda **_: outputs, {"rollout": rollout})
    taught = torch.autograd.grad(loss, [tensor for tensor in outputs.to_tuple() if tensor.ndim == 3], allow_unused=True)
    sizes = sum(gradient.abs().sum(-1) for gradient in taught if gradient is not None)
    assert (sizes > 0).flatten().tolist() == [False, True, True, False, False, False]
    rewards[:] = [None] * 6
    assert trainer.compute_loss(trainer.model, {"rollout": one_rollout(trainer, posts[:2])}).item() == 0


def test_a_comment_that_no_reward_scores_ranks_last(posts):
    generator = SarcasmGenerator(*tiny_policy(lively=True), lambda **_: [None, -2.0, -1.0], precision="no")
    assert [candidate.score for candidate in generator.batch(posts[:1], k=3)[0]] == [-1, -2, None]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS[1:])
def test_accumulating_gradients_equals_one_large_batch(tmp_path, posts, algorithm):
    def weights(batch_size, accumulation):
        sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
        trainer = ppo_trainer(
            tmp_path, posts, length_reward, optim="sgd", learning_rate=0.1, algorithm=algorithm, **sizes
        )
        trainer.train()
        return trainer.model.state_dict(), logged(trainer, "loss")

    assert_close(weights(2, 2), weights(4, 1), atol=1e-4, rtol=1e-4)


def test_another_algorithm_does_not_inherit_a_runs_ppo_settings(tmp_path):
    (tmp_path / "config.yaml").write_text(to_yaml(load_settings("demo")))
    changed = [
        load_settings(tmp_path / "config.yaml", algorithm="grpo"),
        with_changes(flatten(load_settings("demo")), algorithm="grpo"),
        Settings(algorithm="grpo"),
    ]
    assert {(settings.ppo.ramp, settings.ppo.reference_momentum, settings.ppo.ce_weight) for settings in changed} == {
        (0, 1, 0)
    }
    assert load_settings(tmp_path / "config.yaml", algorithm="grpo", ppo_ramp=0.3).ppo.ramp == 0.3
    assert with_changes(flatten(changed[0]), algorithm="ppo").ppo.reference_momentum == 0.999


@pytest.mark.parametrize("algorithm", ["ppo", "dpo"])
def test_references_and_pairs_are_learnt_whole_or_refused_by_row(tmp_path, posts, algorithm):
    def trainer_of(words):
        texts = {"text": "rain " * words, "chosen": "rain " * words + "great", "rejected": "rain " * words + "lovely"}
        rows = [row | texts for row in posts[:2]]
        return ppo_trainer(tmp_path, rows, length_reward, algorithm=algorithm, ce_weight=1), rows

    rollout = one_rollout(*trainer_of(30))
    assert rollout.labels.shape == (2, 31)
    assert rollout.candidates.mask.sum(-1).max() == {"ppo": 10, "dpo": 32}[algorithm]
    with pytest.raises(UserError, match=posts[1]["id"]):
        trainer_of(400)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_reward_gets_each_cell_as_it_is_and_cannot_change_it(tmp_path, posts, workers):
    cells, seen = [{"a": [1, 2]}, {"b": None}, 7, "7", [1.5, "x"], True], []
    rows = [row | {"cell": cell, "place": place} for place, (row, cell) in enumerate(zip(posts, cells, strict=False))]
    written = list(map(repr, cells))

    def reward(completions, cell, place, **_):
        seen.extend(zip(place, map(repr, cell), strict=True))
        for value in cell:
            if isinstance(value, dict | list):
                value.clear()
        return length_reward(completions)

    options = {"algorithm": "grpo", "per_device_train_batch_size": 6, "dataloader_num_workers": workers}
    ppo_trainer(tmp_path, rows if workers else to_dataset(rows, list(rows[0])), reward, **options).train()
    assert len(seen) == 36 and set(seen) == set(enumerate(written))


def test_a_chosen_comment_counts_as_learnt(posts):
    pair = posts[0] | {"text": None, "chosen": posts[1]["text"], "rejected": posts[2]["text"]}
    assert ExampleHashes.of([pair]).match(posts[1:3]) == [True, False]
    assert leaking_parts(pair | {"ocr": posts[1]["text"]}) == ["ocr"]


def test_the_only_scored_comment_of_a_prompt_has_no_advantage(tmp_path, posts):
    trainer = ppo_trainer(tmp_path, posts, lambda **_: [0.1, None, None, 1.0, 2.0, 3.0])
    assert one_rollout(trainer, posts[:2]).loss_mask.any(-1).tolist() == [[False] * 3, [True] * 3]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS[1:])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, posts, algorithm):
    def trained(folder, resume):
        options = {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2, "algorithm": algorithm}
        trainer = ppo_trainer(folder, posts, length_reward, tiny_vlm(), **options)
        trainer.train(resume)
        return trainer.model.state_dict()

    whole = trained(tmp_path / "whole", None)
    assert_close(trained(tmp_path / "resumed", str(tmp_path / "whole/checkpoint-1")), whole, atol=0, rtol=0)
