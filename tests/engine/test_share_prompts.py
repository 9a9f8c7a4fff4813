"""A model that shares prompts gives the stock model's outputs, gradients and generations, with less work."""

import copy
import gc
import logging
import pickle
import weakref

import numpy as np
import pytest
import torch
import transformers
from accelerate import cpu_offload
from architectures import (
    assert_same_tensors,
    chat,
    count_rows,
    gradients,
    image,
    image_batch,
    language_model,
    text_batch,
    vision_language_model,
)
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.testing import assert_close
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from visp_trl import share_prompts
from visp_trl.engine.attention import Branches
from visp_trl.engine.families import DECODERS, IMAGE_LAYOUTS
from visp_trl.engine.images import SharedImageProcessor
from visp_trl.engine.prefixes import pack
from visp_trl.engine.sharing import shared_decoder

CLOSE = {"atol": 2e-4, "rtol": 2e-4}
# Counted by hand for `text_batch`: the system prompt, two prompts, their trees of completions, and one of padding.
DISTINCT_TOKENS = 4 + 7 + 3 + (4 + 5) + (2 + 9) + 1


def with_and_without(stock, **options):
    return stock, share_prompts(copy.deepcopy(stock), **options)


def token_counts(model):
    return count_rows(model.get_decoder().layers[0].self_attn.o_proj)


def assert_same_training(stock, shared, batch, **options):
    is_real = batch["attention_mask"].bool()
    labels = batch["input_ids"].masked_fill(~is_real, -100)
    outputs = [model(**batch, labels=labels, **options) for model in (stock, shared)]
    assert_close(*(output.logits[is_real] for output in outputs), **CLOSE)
    for output in outputs:
        output.logits[is_real].log_softmax(-1)[:, 5].sum().backward()
    assert_same_tensors(gradients(shared), gradients(stock))
    assert not shared_decoder(shared).has_failed
    return outputs


def assert_same_generation(stock, shared, batch, **options):
    outputs = []
    for model in (stock, shared):
        torch.manual_seed(0)
        lengths = {"max_new_tokens": 16, "min_new_tokens": 16, "pad_token_id": 0}
        outputs.append(model.generate(**batch, **lengths | options, return_dict_in_generate=True, output_logits=True))
    assert_close(outputs[1].logits, outputs[0].logits, **CLOSE)
    assert torch.equal(outputs[1].sequences, outputs[0].sequences)
    assert not shared_decoder(shared).has_failed
    return outputs


def prompts():
    return {name: value[:, :11] for name, value in text_batch().items()}


@given(
    st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(1, 2), min_size=1, max_size=6)), min_size=1, max_size=6)
)
def test_each_distinct_start_is_packed_once(rows):
    ids = np.array([[0] * padding + row + [0] * (8 - padding - len(row)) for padding, row in rows])
    packing = pack(ids[..., None], ids > 0, np.zeros_like(ids, dtype=bool))
    starts = {tuple(row[:end]) for _, row in rows for end in range(1, len(row) + 1)}
    assert packing.real_tokens == len(starts)
    place_of = {}
    for places, (padding, row) in zip(packing.places, rows, strict=True):
        for end in range(1, len(row) + 1):
            assert place_of.setdefault(tuple(row[:end]), places[padding + end - 1]) == places[padding + end - 1]
    assert (ids.flatten()[packing.sources][packing.places] == ids)[ids > 0].all()


def test_tokens_that_see_each_other_are_shared_whole_or_not_at_all():
    ids = np.array([[1, 5, 5, 6, 2], [1, 5, 5, 7, 2], [1, 5, 5, 7, 3]])
    assert [branch.borrowed for branch in pack(ids[..., None], ids > 0, ids >= 5).branches] == [0, 1, 4]


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(kind for kind in DECODERS if "_vl_" not in kind))
def test_a_language_model_is_the_stock_one(kind):
    stock, shared = with_and_without(language_model(kind))
    counts = (
        count_rows(shared.get_decoder().layers[0].input_layernorm)
        if kind not in ("olmo2", "olmo3", "exaone4")
        else token_counts(shared)
    )
    assert_same_training(stock, shared, text_batch(), use_cache=False)
    assert counts[0] == DISTINCT_TOKENS
    assert_same_generation(stock, shared, prompts(), do_sample=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", IMAGE_LAYOUTS)
def test_a_vision_language_model_is_the_stock_one(kind):
    model, processor = vision_language_model(kind)
    stock, shared = with_and_without(model)
    counts, batch = token_counts(shared), image_batch(processor)
    assert_same_training(stock, shared, batch, use_cache=False)
    assert counts[0] < 0.7 * batch["attention_mask"].sum()
    assert_same_generation(
        stock, shared, image_batch(processor, padding_side="left"), do_sample=True, num_return_sequences=2
    )


@pytest.mark.parametrize("kind", IMAGE_LAYOUTS)
def test_each_image_is_preprocessed_once_to_the_same_pixels(kind, monkeypatch):
    model, processor = vision_language_model(kind)
    expected, calls, stock = image_batch(processor), [], type(processor.image_processor).__call__
    monkeypatch.setattr(type(processor.image_processor), "__call__", lambda *a, **k: calls.append(1) or stock(*a, **k))
    processor.image_processor = SharedImageProcessor(processor.image_processor, IMAGE_LAYOUTS[model.config.model_type])
    for _ in range(2):
        assert_close(dict(image_batch(processor)), dict(expected), atol=0, rtol=0)
    assert len(calls) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 3},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
)
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_every_way_to_generate(kind, options):
    assert_same_generation(*with_and_without(language_model(kind)), prompts(), **options)


def test_generation_reads_each_prompt_once_and_returns_a_cache_that_can_be_used():
    stock, shared = with_and_without(language_model("llama"))
    counts = token_counts(shared)
    outputs = assert_same_generation(stock, shared, prompts(), do_sample=True, max_new_tokens=4, min_new_tokens=4)
    assert counts[0] == 4 + 7 + 3 + 1
    assert outputs[1].cache.layers[0].states[0].shape[0] == 2
    mask = (outputs[0].sequences != 0).long()
    assert_close(*(output.cache.layers[1].keys.transpose(1, 2)[mask[:, :-1] > 0] for output in outputs), **CLOSE)


@pytest.mark.parametrize(
    "settings",
    [
        {"attn_implementation": "eager"},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}, "max_position_embeddings": 8},
    ],
)
def test_other_attention_and_positions(settings):
    assert_same_training(*with_and_without(language_model("llama", **settings)), text_batch(), use_cache=False)


def test_the_loss_of_a_row_that_is_scored_from_its_padding():
    outputs = assert_same_training(*with_and_without(language_model("llama")), text_batch())
    assert_close(outputs[1].loss, outputs[0].loss, **CLOSE)


def test_hidden_states_and_router_logits_come_back_for_every_row():
    batch = text_batch()
    stock, shared = assert_same_training(
        *with_and_without(language_model("mixtral")), batch, output_router_logits=True, output_hidden_states=True
    )
    is_real = batch["attention_mask"].bool()
    assert_close(shared.aux_loss, stock.aux_loss, **CLOSE)
    assert_close(*([logits[is_real.flatten()] for logits in side.router_logits] for side in (shared, stock)), **CLOSE)
    assert_close(*([states[is_real] for states in side.hidden_states] for side in (shared, stock)), **CLOSE)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_finds_each_calls_own_layout(use_reentrant):
    stock, shared = with_and_without(language_model("qwen2").train())
    batches, counts = (
        [text_batch(), {name: value[:3, :14] for name, value in text_batch().items()}],
        token_counts(shared),
    )
    for model in (stock, shared):
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        sum(
            model(**batch, labels=batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)).loss
            for batch in batches
        ).backward()
    assert counts[0] == DISTINCT_TOKENS
    assert_close(gradients(shared), gradients(stock), **CLOSE)


@pytest.mark.parametrize("kind", ["gpt2", "opt", "bloom", "mamba", "lfm2"])
def test_an_architecture_that_is_not_verified_is_left_alone(kind, caplog):
    config = transformers.AutoConfig.for_model(
        kind, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, vocab_size=64, pad_token_id=0
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    before = [(type(module), set(vars(module))) for module in model.modules()]
    assert [(type(module), set(vars(module))) for module in share_prompts(model).modules()] == before
    assert f"not known to be exact for `{kind}`" in caplog.text


def test_one_line_says_what_is_shared(caplog):
    model = share_prompts(share_prompts(language_model("llama")))
    for _ in range(2):
        model(**text_batch(), use_cache=False)
    (line,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert f"computes {DISTINCT_TOKENS} of its 126 tokens (3.6× fewer)" in line


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_first_batch_that_differs_from_the_stock_models_turns_sharing_off(monkeypatch, caplog, use_cache):
    stock, shared = with_and_without(language_model("llama"))
    attend = Branches.attend
    monkeypatch.setattr(Branches, "attend", lambda *args, **options: attend(*args, **options) * 1.2)
    for _ in range(2):
        assert_close(shared(**text_batch(), use_cache=use_cache).logits, stock(**text_batch()).logits, **CLOSE)
    assert caplog.text.count("differs from the stock LlamaModel") == 1


def test_with_dropout_each_row_draws_its_own_mask(caplog):
    lora = LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.3, init_lora_weights=False)
    stock, shared = with_and_without(get_peft_model(language_model("llama"), lora).train())
    counts, logits = token_counts(shared), []
    for model in (stock, shared):
        torch.manual_seed(0)
        logits.append(model(**text_batch(), use_cache=False).logits)
    assert_close(*logits, atol=0, rtol=0)
    assert "dropout is on" in caplog.text
    with shared.disable_adapter():
        shared(**text_batch(), use_cache=False)
    assert counts[:2] == [126, DISTINCT_TOKENS]


def test_equal_embeddings_of_different_tokens_get_their_own_gradients():
    model = language_model("llama")
    model.get_input_embeddings().weight.data[21:24] = model.get_input_embeddings().weight.data[11:14]
    assert_same_training(*with_and_without(model), text_batch(), use_cache=False)


def test_equal_features_of_different_images_get_their_own_gradients():
    model, processor = vision_language_model("idefics3")
    model.model.connector.modality_projection.proj.weight.data.zero_()
    assert_same_training(*with_and_without(model), image_batch(processor))


@pytest.mark.parametrize(
    "case", ["noisy embeddings", "embeddings with a gradient", "a hole", "packed sequences", "prompt tuning"]
)
def test_inputs_that_only_look_alike(case):
    model, batch = language_model("llama"), text_batch()
    if case == "prompt tuning":
        model = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    elif case == "a hole":
        batch["attention_mask"][0, 5] = 0
    elif case == "packed sequences":
        batch = {"input_ids": batch["input_ids"], "position_ids": torch.arange(21).remainder(8)[None]}
    results = []
    for side in with_and_without(model):
        torch.manual_seed(0)
        inputs = dict(batch)
        if case == "noisy embeddings":  # as NEFTune's, but in one coordinate
            side.get_input_embeddings().register_forward_hook(
                lambda _, __, x: x + torch.rand_like(x) * (torch.arange(32) == 3)
            )
        elif case == "embeddings with a gradient":
            inputs["inputs_embeds"] = side.get_input_embeddings()(inputs.pop("input_ids")).detach().requires_grad_()
        logits = side(**inputs, use_cache=False).logits[:, -11]
        logits.sum().backward()
        results.append([logits, gradients(side), inputs.get("inputs_embeds", logits.detach()).grad])
    assert_close(*results, **CLOSE)


def test_flash_attention_gets_each_branch_with_its_own_keys(monkeypatch):
    def flash(module, query, key, value, mask, cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k, **options):
        """FlashAttention's rule for sequences of varied lengths: the last query meets the last key."""
        assert mask is None and module.config._attn_implementation == "flash_attention_2"
        assert (max_length_q, max_length_k) == (cu_seq_lens_q.diff().max(), cu_seq_lens_k.diff().max())
        queries, keys = (torch.arange(ends[-1]) for ends in (cu_seq_lens_q, cu_seq_lens_k))
        of_query, of_key = (
            torch.bucketize(queries, cu_seq_lens_q, right=True),
            torch.bucketize(keys, cu_seq_lens_k, right=True),
        )
        back = (queries - cu_seq_lens_q[of_query])[:, None] - (keys - cu_seq_lens_k[of_key])
        visible = (of_query[:, None] == of_key) & (back >= 0) & (back < options["sliding_window"])
        return ALL_ATTENTION_FUNCTIONS["sdpa"](
            module, query, key, value, visible[None, None], scaling=options["scaling"]
        )

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_2", flash)
    stock, shared = with_and_without(language_model("mistral"))
    shared.config._attn_implementation, shared_decoder(shared).is_checked = "flash_attention_2", True
    assert_same_training(stock, shared, text_batch(), use_cache=False)


def test_a_model_copies_pickles_saves_and_merges_as_before(tmp_path):
    model, processor = vision_language_model("qwen3_vl")
    lora = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    stock, shared = with_and_without(get_peft_model(model, lora))
    batch = image_batch(processor)
    is_real = batch["attention_mask"].bool()
    expected = stock(**batch).logits[is_real]
    assert list(shared.state_dict()) == list(stock.state_dict())
    shared(**batch)
    for twin in (copy.deepcopy(shared), pickle.loads(pickle.dumps(shared))):
        counts = token_counts(twin)
        assert_close(twin(**batch).logits[is_real], expected, **CLOSE)
        assert counts[0] < is_real.sum()
        twin.get_decoder().norm.weight.data.zero_()
        assert not twin(**batch).logits.any()  # it runs its own weights
    for name, side in (("stock", stock), ("shared", shared)):
        side.merge_and_unload().save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "shared" / file.name).read_bytes()
    assert_close(shared(**batch).logits[is_real], expected, **CLOSE)


def encoder_calls(model):
    calls = []
    model.model.vision_model.register_forward_hook(lambda _, __, output: calls.append(len(output.last_hidden_state)))
    return calls


def test_a_frozen_encoder_reads_an_image_once_until_its_weights_change():
    model, processor = vision_language_model("idefics3")
    processor.image_processor.do_image_splitting = False
    stock, shared = with_and_without(model.requires_grad_(False))
    calls, batch = encoder_calls(shared), image_batch(processor, padding_side="left")
    shared(**batch)
    shared.generate(**batch, max_new_tokens=1)
    shared(
        **processor.apply_chat_template([chat("alone", image(1))], tokenize=True, return_dict=True, return_tensors="pt")
    )
    assert calls == [4]
    for side in (stock, shared):
        side.model.connector.modality_projection.proj.weight.data.mul_(2)
    assert_close(shared(**batch).logits[:, -1], stock(**batch).logits[:, -1], **CLOSE)
    assert shared.model.get_image_features(batch["pixel_values"]).last_hidden_state is not None


def test_remembered_images_stay_within_their_limit():
    model, processor = vision_language_model("idefics3")
    processor.image_processor.do_image_splitting = False
    calls = encoder_calls(share_prompts(model.requires_grad_(False), image_cache_bytes=2 * 4 * 32 * 4))
    for seed in (0, 1, 0, 2, 0, 1):
        model(
            **processor.apply_chat_template(
                [chat("it", image(seed))], tokenize=True, return_dict=True, return_tensors="pt"
            )
        )
    assert len(calls) == 4  # two fit, so the third displaces the one that was used longest ago


def test_an_adapter_in_the_encoder_is_never_answered_from_memory():
    model, processor = vision_language_model("idefics3")
    lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    stock, shared = with_and_without(get_peft_model(model, lora))
    batch = image_batch(processor, padding_side="left")
    with torch.no_grad(), stock.disable_adapter(), shared.disable_adapter():
        assert_close(shared(**batch).logits[:, -1], stock(**batch).logits[:, -1], **CLOSE)
    assert_same_training(stock, shared, batch)


def test_a_window_that_only_the_stock_mask_knows():
    stock, shared = with_and_without(language_model("qwen2_moe", use_sliding_window=True, sliding_window=5))
    assert_same_training(stock, shared, text_batch(), use_cache=False)
    assert_same_generation(stock, shared, prompts())


def test_dropout_on_the_embeddings_is_drawn_for_each_row(caplog):
    share_prompts(language_model("starcoder2", embedding_dropout=0.01).train())(**text_batch())
    assert "dropout is on" in caplog.text


def test_a_first_batch_that_is_not_a_number_turns_sharing_off(monkeypatch):
    attend = Branches.attend
    monkeypatch.setattr(Branches, "attend", lambda *args, **options: attend(*args, **options) * torch.nan)
    assert share_prompts(language_model("llama"))(**text_batch()).logits.isfinite().all()


def test_each_row_can_have_its_own_adapter():
    lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    sides = with_and_without(get_peft_model(language_model("llama"), lora).eval())
    assert_same_generation(*sides, prompts(), adapter_names=["default"] * 3 + ["__base__"] * 3)


def test_a_shared_cache_is_freed_without_the_garbage_collector():
    model = share_prompts(language_model("llama"))
    gc.disable()
    try:
        cache = model.generate(**prompts(), max_new_tokens=3, return_dict_in_generate=True).cache
        keys = weakref.ref(cache.layers[0].states[0])
        del cache
        assert keys() is None
    finally:
        gc.enable()


def test_a_cache_is_not_shared_where_that_takes_more_memory():
    ids = torch.tensor([[1, *[3 + max(row, 7)] * 11] for row in range(16)])  # one prompt has half of the rows
    outputs = assert_same_generation(
        *with_and_without(language_model("llama")), {"input_ids": ids}, max_new_tokens=8, min_new_tokens=8
    )
    assert type(outputs[1].cache.layers[0]) is type(outputs[0].cache.layers[0])


@pytest.mark.parametrize("use", ["next step", "read and reordered"])
def test_a_cache_from_inference_mode_goes_on(use):
    logits = []
    for model in with_and_without(language_model("llama")):
        with torch.inference_mode():
            output = model.generate(**prompts(), max_new_tokens=3, min_new_tokens=3, return_dict_in_generate=True)
        ids = output.sequences
        if use == "read and reordered":
            assert len(output.cache.layers[0].keys) == 6
            output.cache.reorder_cache(torch.tensor([1, 0, 0]))
            ids = ids[[1, 0, 0]]
        with torch.no_grad():
            logits.append(model(ids[:, -1:], attention_mask=ids != 0, cache=output.cache).logits)
    assert_close(*logits, **CLOSE)


@pytest.mark.parametrize("kind", ["idefics3", "smolvlm"])
def test_a_row_with_no_image_beside_a_remembered_one(kind):
    model, processor = vision_language_model(kind)
    stock, shared = with_and_without(model.requires_grad_(False))
    options = {"padding": True, "padding_side": "left"}
    for chats in ([chat("it", image(0))], [chat("what is it"), chat("it", image(0))]):
        batch = processor.apply_chat_template(
            chats, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
        )
        assert_close(shared(**batch).logits[:, -1], stock(**batch).logits[:, -1], **CLOSE)


def test_equal_pixels_get_their_own_gradients():
    model, processor = vision_language_model("llava")
    found = []
    for side in with_and_without(model.requires_grad_(False)):
        batch = image_batch(processor, padding_side="left")
        pixels = batch["pixel_values"].requires_grad_()
        side(**batch).logits[:, -1, 5].sum().backward()
        found.append(pixels.grad)
    assert_close(*found, **CLOSE)


def test_an_encoder_whose_weights_are_offloaded():
    model, processor = vision_language_model("llava")
    stock, shared = with_and_without(model.requires_grad_(False))
    cpu_offload(shared.model.vision_tower, torch.device("cpu"))
    batch = image_batch(processor, padding_side="left")
    assert_close(shared(**batch).logits[:, -1], stock(**batch).logits[:, -1], **CLOSE)
