"""The SFT trainer learns from images, and weighs every row and token alike."""

import pytest
from files import coloured_posts
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import tiny_policy
from tiny_trainers import logged, sft_trainer
from torch.testing import assert_close

from visp_trl import SarcasmGenerator
from visp_trl.trainers.batching import WindowSampler


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "fusion", "frozen", "accuracy"),
    [
        ("bart", "cls", False, 1),
        ("bart", "cls", True, 1),
        ("bart", "tokens", False, 1),
        ("t5", "cls", True, 1),
        ("bart", "none", False, 0.5),
    ],
)
def test_a_task_that_only_the_pixels_answer(tmp_path, text, fusion, frozen, accuracy):
    policy = tiny_policy(text, fusion=fusion, frozen=frozen)
    sft_trainer(
        tmp_path,
        coloured_posts(tmp_path, 16, 0),
        policy,
        max_steps=300 if (fusion, frozen) == ("cls", False) else 200,
        learning_rate=2e-3,
        lr_scheduler_type="constant",
    ).train()
    unseen = coloured_posts(tmp_path, 10, 1)
    for decoding in ("greedy", "beam"):
        written = SarcasmGenerator(*policy, precision="no").batch(unseen, decoding=decoding, k=1)
        assert (
            sum(candidates[0].text == row["text"] for candidates, row in zip(written, unseen, strict=True)) / 10
            == accuracy
        )


@pytest.mark.slow
def test_every_token_weighs_the_same_under_accumulation(tmp_path, posts):
    def trained(batch_size, accumulation):
        policy = tiny_policy(lively=True, max_new_tokens=40)
        for module in policy[0].text_model.modules():
            module.dropout = 0.0
        sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
        trainer = sft_trainer(tmp_path, posts, policy, max_steps=2, optim="sgd", learning_rate=0.1, **sizes)
        trainer.train()
        return trainer.model.state_dict(), logged(trainer, "loss")

    assert_close(trained(1, 6), trained(6, 1), atol=1e-5, rtol=1e-5)


def test_a_frozen_encoder_stays_as_it_was(tmp_path, posts):
    policy = tiny_policy(encoder="vilt", frozen=True)
    before = {name: weight.clone() for name, weight in policy[0].image_encoder.state_dict().items()}
    sft_trainer(tmp_path, posts[:8], policy, max_steps=3, weight_decay=0.1).train()
    assert_close(dict(policy[0].image_encoder.state_dict()), before, atol=0, rtol=0)
    assert policy[0].image_projection.weight.abs().sum() > 0
    # Cached outputs hide the encoder from the optimizer, so the weights alone cannot tell.
    policy[0](labels=policy[1].completion_labels(["so good"]), **policy[1](posts[:1])).loss.backward()
    assert all(weight.grad is None for weight in policy[0].image_encoder.parameters())
    assert not policy[0].train().image_encoder.training


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_an_epoch_covers_every_row_however_it_is_divided(rows, batch_size, accumulation, processes, by_length):
    def epoch(size, steps, rank, world, step=0):
        lengths = [index % 7 for index in range(rows)] if by_length else None
        sampler = WindowSampler(rows, size, steps, rank, world, 1, lambda: step, lengths=lengths)
        batches = list(sampler)
        assert len(batches) == len(sampler)
        return batches

    ranks = [epoch(batch_size, accumulation, rank, processes) for rank in range(processes)]
    whole = epoch(batch_size * accumulation * processes, 1, 0, 1)
    assert {index for batch in whole for index in batch} == set(range(rows))
    for step, window in enumerate(whole):
        assert [
            index for rank in ranks for batch in rank[step * accumulation :][:accumulation] for index in batch
        ] == window
    if rows > 10:
        assert epoch(1, 1, 0, 1, step=rows) != epoch(1, 1, 0, 1)


def test_a_training_of_one_step_learns_despite_its_warm_up(tmp_path, posts):
    trainer = sft_trainer(tmp_path, posts[:2], tiny_policy(), max_steps=1, warmup_steps=0.1)
    before = trainer.evaluate(posts[:2])["eval_loss"]
    trainer.train()
    assert trainer.evaluate(posts[:2])["eval_loss"] < before - 0.05
