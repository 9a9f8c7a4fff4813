"""What must hold for every policy family. A new family joins `FAMILIES`."""

import math
import pickle
from functools import partial

import pytest
import torch
from files import coloured_posts
from peft import LoraConfig
from PIL import Image
from pytest import approx
from tiny_models import tiny_policy, tiny_vlm
from tiny_trainers import length_reward, logged, one_rollout, ppo_trainer, sft_trainer
from torch.testing import assert_close

from visp_trl import SarcasmGenerator
from visp_trl.generation.sampler import sample
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.loading import export_policy, load_adapted, load_policy, load_processor

FAMILIES = {
    "visp": partial(tiny_policy, encoder="vilt", lively=True),
    "smolvlm": partial(tiny_vlm, "smolvlm"),
    "qwen-vl": partial(tiny_vlm, "qwen-vl"),
    "gemma3": partial(tiny_vlm, "gemma3"),
}
PLAIN = FAMILIES | {"visp": partial(tiny_policy, encoder="vit")}
"""With weights that can be loaded again by name, as an adapter's base must."""
SMALL = {"per_device_train_batch_size": 2, "k": 2}

pytestmark = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def rows(posts, tmp_path_factory):
    """Pictures and prompts of unequal size, one with 500 words of OCR text."""
    folder, made = tmp_path_factory.mktemp("images"), []
    for index, (size, words) in enumerate([((64, 64), 0), ((200, 70), 3), ((40, 100), 500), ((90, 90), 1)]):
        Image.open(posts[index]["image"]).resize(size).save(folder / f"{index}.png")
        made.append(posts[index] | {"image": str(folder / f"{index}.png"), "ocr": "late " * words})
    return made


def scored(policy, processor, rows):
    return policy(labels=processor.completion_labels([row["text"] for row in rows]), **processor(rows)).label_logprobs


def tower_of(policy):
    policy.config.freeze_image_encoder, before = True, policy.config.freeze_image_encoder
    module, policy.config.freeze_image_encoder = policy.frozen_encoder().module, before
    return module


def test_a_row_scores_the_same_alone_and_sees_its_own_picture(family, rows):
    policy, processor = FAMILIES[family](frozen=False)
    before, together = torch.get_rng_state(), scored(policy, processor, rows)
    assert torch.equal(torch.get_rng_state(), before)
    for index, row in enumerate(rows):
        alone = scored(policy, processor, [row])[0]
        assert_close(together[index, : len(alone)], alone, atol=1e-4, rtol=0)
    Image.new("RGB", (64, 64), "blue").save(other := rows[0]["image"] + ".blue.png")
    assert (
        scored(policy, processor, [rows[0] | {"image": other}]) - scored(policy, processor, rows[:1])
    ).abs().max() > 1e-4


@pytest.mark.slow
def test_sampled_and_rescored_logprobs_agree_and_no_control_token_is_drawn(family, rows):
    policy, processor = FAMILIES[family](frozen=True, max_new_tokens=40)
    policy.set_value_head(True)
    policy.value_head.weight.data.normal_()
    controls = processor.control_token_ids() - set(processor.end_token_ids())
    policy.vocabulary_head().weight.data[list(controls)] *= 10
    prompt = processor(rows[:3])
    for options in ({"temperature": 0.7}, {"top_k": 5, "min_new_tokens": 3}):
        drawn = sample(policy, prompt, 4, processor.sampling_rules(**options), range(3))
        outputs = policy(candidates=drawn.candidates, **prompt)
        assert_close(outputs.logprobs, drawn.logprobs, atol=1e-4, rtol=0)
        assert_close(outputs.values, drawn.values, atol=1e-3, rtol=0)
        assert not controls & {token for comment in drawn.token_lists() for token in comment}
        assert drawn.candidates.mask.sum(-1).min() > options.get("min_new_tokens", 0)
    alone = sample(policy, processor(rows[1:2]), 4, drawn.candidates.rules, [1])
    assert alone.token_lists() == drawn.token_lists()[4:8]


def test_with_dropout_and_no_learning_the_ratio_is_1_and_the_kl_0(family, rows, tmp_path):
    lora = {"peft_config": LoraConfig(lora_dropout=0.5, init_lora_weights=False)}
    trainer = ppo_trainer(tmp_path, rows, length_reward, FAMILIES[family](frozen=True), lora, learning_rate=0, **SMALL)
    trainer.train()
    assert logged(trainer, "ratio") == approx([1, 1], abs=1e-4)
    assert logged(trainer, "kl") == approx([0, 0], abs=1e-3)
    assert logged(trainer, "logprob_gap") == approx([0], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"k": 1}, {"top_k": 1, "estimator": "gae"}], ids=["k = 1", "identical"])
def test_degenerate_rollouts_stay_finite(family, rows, tmp_path, options):
    trainer = ppo_trainer(tmp_path, rows, length_reward, FAMILIES[family](frozen=True), max_steps=1, **SMALL | options)
    trainer.train()
    assert all(map(math.isfinite, logged(trainer, "loss") + logged(trainer, "grad_norm")))


@pytest.mark.slow
def test_a_resumed_run_with_a_trained_tower_equals_an_unbroken_one(family, rows, tmp_path):
    def trained(folder, resume):
        options = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "estimator": "gae", "ramp": 1}
        trainer = ppo_trainer(
            folder, rows[:2] + rows[3:], length_reward, FAMILIES[family](frozen=False), **SMALL | options
        )
        trainer.train(resume)
        return trainer.model.state_dict(), trainer.reference.weights, logged(trainer, "ppo_weight")

    whole = trained(tmp_path / "whole", None)
    assert_close(trained(tmp_path / "resumed", str(tmp_path / "whole/checkpoint-2")), whole, atol=0, rtol=0)
    assert_close(load_policy(tmp_path / "whole/checkpoint-4").state_dict(), whole[0], atol=0, rtol=0)


@pytest.mark.slow
def test_an_adapter_goes_from_sft_through_ppo_to_its_export(family, rows, tmp_path):
    policy, processor = PLAIN[family](frozen=False)
    lora, short = {"peft_config": LoraConfig(r=2)}, rows[:2]
    sft = sft_trainer(tmp_path / "sft", short, (policy, processor), lora, max_steps=3, learning_rate=0.02)
    sft.train()
    sft.save_model()
    sft.model(labels=processor.completion_labels(["so good"]), **sft.prompts(short[:1])).loss.backward()
    trained = [weight for weight in tower_of(policy).parameters() if weight.requires_grad]
    assert trained and all(weight.grad is not None for weight in sft.model.parameters() if weight.requires_grad)
    assert sft.prompts.collator.store is None

    model = load_adapted(tmp_path / "sft", value_head=True)
    ppo = ppo_trainer(tmp_path / "ppo", short, length_reward, (model, processor), estimator="gae", **SMALL)
    ppo.train()
    ppo.save_model()
    assert logged(ppo, "kl")[0] == approx(0, abs=1e-4)
    inputs = one_rollout(ppo, short).model_inputs
    expected = ppo.model(**inputs)
    assert expected.values.abs().max() > 0
    assert_close(dict(load_policy(tmp_path / "ppo")(**inputs)), dict(expected), atol=1e-3, rtol=0)
    export_policy(tmp_path / "ppo", tmp_path / "model", processor, as_adapter=False)
    exported = scored(load_policy(tmp_path / "model"), load_processor(tmp_path / "model"), short)
    assert_close(exported, expected.label_logprobs, atol=1e-3, rtol=0)
    assert (exported - scored(*PLAIN[family](frozen=False), short)).abs().max() > 0.01


@pytest.mark.slow
def test_checkpointing_runs_layers_again_and_changes_nothing(family, rows, tmp_path):
    def step(recompute):
        policy, calls = FAMILIES[family](frozen=True), []
        options = {"activation_checkpointing": recompute, "optim": "sgd", "learning_rate": 0.1, "max_steps": 1}
        trainer = ppo_trainer(tmp_path, rows, length_reward, policy, **SMALL | options)
        for name, module in policy[0].named_modules():
            if name.endswith("self_attn.q_proj"):
                module.register_forward_hook(lambda *_: calls.append(1))
        trainer.train()
        return len(calls), (trainer.model.state_dict(), logged(trainer, "loss"), logged(trainer, "grad_norm"))

    (fewer, plain), (more, recomputed) = step(False), step(True)
    assert more > fewer
    assert_close(recomputed, plain, atol=1e-5, rtol=1e-5)


def test_a_frozen_tower_reads_a_picture_once_and_a_damaged_entry_again(family, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("VISP_CACHE", str(tmp_path))
    policy, processor = FAMILIES[family](frozen=True)
    expected, read, original = scored(policy, processor, rows), [], policy.encode_images
    monkeypatch.setattr(policy, "encode_images", lambda pictures: read.extend(pictures) or original(pictures))
    reader, labels = PromptEncoder(policy, processor, "no"), processor.completion_labels([row["text"] for row in rows])
    reader(rows + rows)
    assert len(read) == len(rows)
    entry = next(reader.collator.store.folder.iterdir())
    entry.write_bytes(entry.read_bytes()[:-9])
    for _ in range(2):
        assert_close(policy(labels=labels, **reader(rows)).label_logprobs, expected, atol=1e-4, rtol=0)
        assert len(read) == len(rows) + 1
    assert b"torch.nn" not in pickle.dumps(reader.collator)  # a loader's workers get no model


@pytest.mark.slow
def test_a_task_that_only_the_pixels_answer(family, tmp_path):
    policy, processor = PLAIN[family](frozen=True, extractors={}, prompt_template="Say")
    settings = {"max_steps": 120, "learning_rate": 3e-3, "lr_scheduler_type": "constant", "logging_steps": 50}
    sft_trainer(
        tmp_path, coloured_posts(tmp_path, 8, 0), (policy, processor), per_device_train_batch_size=4, **settings
    ).train()
    unseen = coloured_posts(tmp_path, 6, 1)
    written = SarcasmGenerator(policy, processor, precision="no").batch(unseen, decoding="greedy")
    assert [candidates[0].text for candidates in written] == [row["text"] for row in unseen]
