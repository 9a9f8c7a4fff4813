"""From the same completions, the drop-in trainers make TRL's update with less work."""

import importlib
import inspect
import sys
from unittest.mock import Mock

import pytest
import trl
from architectures import assert_same_tensors, vision_language_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl.generation.vllm_generation import VLLMGeneration
from trl_jobs import DECODER_ONLY, QUESTIONS, image_rows, pairs, text_parts, text_rows, train

import visp_trl
from visp_trl import UserError
from visp_trl.engine.sharing import shared_decoder


def assert_same_update(*job, **settings):
    theirs, ours = (train(library, *job, **settings) for library in (trl, visp_trl))
    assert_same_tensors(ours.update, theirs.update, 5e-3)
    assert not shared_decoder(ours.trainer.model).has_failed
    for our_line, their_line in zip(ours.log, theirs.log, strict=True):
        assert our_line.keys() == their_line.keys()
        for key in {
            "loss",
            "reward",
            "grad_norm",
            "completions/mean_length",
            "rewards/margins",
            "logits/chosen",
        } & our_line.keys():
            assert our_line[key] == pytest.approx(their_line[key], rel=2e-3, abs=2e-4), key
    return theirs, ours


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_type": loss} for loss in ("dapo", "grpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo", "bnpo")),
        {"top_entropy_quantile": 0.5},
        {"entropy_coef": 0.1},
        {"num_iterations": 2, "importance_sampling_level": "sequence", "max_steps": 3},
        {"steps_per_generation": 4, "mask_truncated_completions": True, "pad_to_multiple_of": 8},
        {"steps_per_generation": 3, "max_steps": 4},
        {"gradient_checkpointing": True, "temperature": 0.7, "top_k": 20, "cast_lm_head_to_fp32": True},
        {"sync_ref_model": True, "ref_model_sync_steps": 1},
    ],
    ids=str,
)
def test_grpo_makes_trls_update_under_each_option(settings, tmp_path):
    theirs, ours = assert_same_update("GRPO", text_parts(), text_rows(), tmp_path, **settings)
    assert ours.tokens < 0.7 * theirs.tokens


def test_a_prompts_rows_are_brought_together_only_where_the_loss_allows(tmp_path):
    def with_own_loss(trainer_class):
        class Squared(trainer_class):
            def _compute_loss(self, model, inputs):
                return (super()._compute_loss(model, inputs) + 1) ** 2

        return Squared

    job = "GRPO", text_parts(), [{"prompt": f"{row} {question}"} for row, question in enumerate(QUESTIONS)], tmp_path
    regrouped, in_trls_order = (train(visp_trl, *job, loss_type=loss) for loss in ("dapo", "bnpo"))
    assert regrouped.tokens < 0.9 * in_trls_order.tokens
    assert_same_update(*job, subclass=with_own_loss)


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_mixture_of_experts_keeps_its_auxiliary_loss(name, tmp_path):
    theirs, _ = assert_same_update(name, text_parts("qwen3_moe"), text_rows(), tmp_path, router_aux_loss_coef=0.5)
    assert theirs.log[0]["aux_loss"] > 0


def test_dropout_is_drawn_as_trl_draws_it(tmp_path):
    assert_same_update(
        "GRPO", text_parts(), text_rows(), tmp_path, lora={"target_modules": ["q_proj"], "lora_dropout": 0.3}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "targets"),
    [
        ("GRPO", "idefics3", DECODER_ONLY),
        ("GRPO", "qwen2_5_vl", None),
        ("GRPO", "gemma3", ["q_proj"]),
        ("RLOO", "qwen3_vl", DECODER_ONLY),
        ("RLOO", "llava", None),
        ("DPO", "idefics3", DECODER_ONLY),
        ("DPO", "qwen2_vl", None),
        ("DPO", "gemma3", DECODER_ONLY),
    ],
)
def test_images_and_tiles(name, kind, targets, tmp_path):
    model, processor = vision_language_model(kind)
    rows = pairs(image_rows()) if name == "DPO" else image_rows()
    # An untrained model would write image tokens, which TRL cannot score.
    special = {} if name == "DPO" else {"generation_kwargs": {"suppress_tokens": list(range(4, 10))}}
    lora = targets and {"target_modules": targets}
    theirs, ours = assert_same_update(
        name, (model, processor), rows, tmp_path, lora=lora, learning_rate=0.005, **special
    )
    assert ours.tokens < 0.8 * theirs.tokens


def test_an_image_is_preprocessed_and_encoded_once_over_two_epochs(tmp_path, monkeypatch):
    model, processor = vision_language_model("idefics3")
    calls = []
    for owner, method in ((processor.image_processor, "__call__"), (model.model.vision_model, "forward")):
        stock = getattr(type(owner), method)
        monkeypatch.setattr(
            type(owner), method, lambda *a, stock=stock, method=method, **k: calls.append(method) or stock(*a, **k)
        )
    job = "GRPO", (model, processor), image_rows((1, 1)), tmp_path, {"target_modules": DECODER_ONLY}
    ours = train(visp_trl, *job, generation_kwargs={"suppress_tokens": list(range(4, 10))}, save_strategy="steps")
    assert calls == ["__call__", "__call__", "forward"]
    assert type(ours.trainer.processing_class.image_processor) is type(processor.image_processor)


def test_rows_with_no_image_beside_rows_with_some(tmp_path):
    job = (
        "GRPO",
        vision_language_model("idefics3"),
        image_rows((1, 0, 0, 2)),
        tmp_path,
        {"target_modules": DECODER_ONLY},
    )
    assert_same_update(*job, generation_kwargs={"suppress_tokens": list(range(4, 10))}, shuffle_dataset=False)


def test_turns_of_tools_from_a_rollout_function(tmp_path):
    def rollout(prompts, trainer):
        ids = trainer.processing_class(prompts)["input_ids"]
        completions = [[20 + row % 3, 30, 31, 40 + row][: 3 + row % 2] for row in range(len(ids))]
        from_model = [[1, 0, 0, 1][: len(completion)] for completion in completions]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None, "env_mask": from_model}

    assert_same_update("GRPO", text_parts(), text_rows(), tmp_path, arguments={"rollout_func": rollout})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RLOO", {"num_iterations": 2}),
        ("DPO", {"precompute_ref_log_probs": True}),
        ("DPO", {"loss_type": ["sigmoid", "sft"], "use_weighting": True, "ld_alpha": 0.5}),
    ],
)
def test_rloo_and_dpo_on_text(name, settings, tmp_path):
    theirs, ours = assert_same_update(
        name, text_parts(), pairs(text_rows()) if name == "DPO" else text_rows(), tmp_path, **settings
    )
    assert ours.tokens < 0.8 * theirs.tokens


def test_four_bits(tmp_path):
    model, tokenizer = text_parts()
    model.save_pretrained(tmp_path / "base")
    quantised = AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu"
    )
    job = "DPO", (quantised, tokenizer), pairs(text_rows()), tmp_path, {"target_modules": ["q_proj", "v_proj"]}
    theirs, ours = (train(library, *job, learning_rate=1.0, max_steps=1) for library in (trl, visp_trl))
    assert_same_tensors(ours.update, theirs.update, 0.1)  # TRL holds such adapters in bf16
    assert ours.tokens < 0.8 * theirs.tokens


@pytest.mark.parametrize("lora", [None, {"target_modules": ["q_proj"]}])
def test_weights_reach_vllm_under_their_stock_names(lora, tmp_path, monkeypatch):
    monkeypatch.setattr(VLLMGeneration, "_init_vllm", lambda self: None)
    received = []
    for library in (trl, visp_trl):
        trainer = train(library, "GRPO", text_parts(), text_rows(), tmp_path, lora, max_steps=1).trainer
        generation = VLLMGeneration(trainer.model, trainer.accelerator, trainer.processing_class, mode="server")
        generation.vllm_client = Mock(update_named_params=lambda _, weights: received.append(dict(weights)))
        generation.sync_weights()
    assert received[0].keys() == text_parts()[0].state_dict().keys()
    assert_same_tensors(received[1], received[0])


@pytest.mark.parametrize("name", ["GRPOTrainer", "RLOOTrainer", "DPOTrainer"])
def test_the_constructors_are_trls(name):
    assert issubclass(getattr(visp_trl, name), getattr(trl, name))
    assert inspect.signature(getattr(visp_trl, name)) == inspect.signature(getattr(trl, name))


def test_another_version_of_trl_is_refused_at_the_import(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.99.0")
    monkeypatch.delitem(sys.modules, "visp_trl.engine.trl_trainers", raising=False)
    with pytest.raises(UserError, match=r"TRL 1\.99\.0 is installed"):
        importlib.import_module("visp_trl.engine.trl_trainers")
