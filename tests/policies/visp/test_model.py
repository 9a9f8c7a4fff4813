"""The paper's policy and its processor, against Transformers' own forward passes."""

import json

import pytest
import stock
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_models import tiny_policy
from torch.testing import assert_close
from transformers import ViltForMaskedLM, ViltImageProcessor, ViTModel

from visp_trl import UserError, VispModel, VispProcessor
from visp_trl.data.prompt_templates import template_fields
from visp_trl.models import kernels
from visp_trl.models.pretrained import locate
from visp_trl.policies import packing
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.prompts import build_prompt

KINDS = [
    ("bart", "vit", "cls"),
    ("bart", "vilt", "tokens"),
    ("bart", "siglip", "cls"),
    ("bart", "siglip", "tokens"),
    ("bart", "vit", "none"),
    ("t5", "vilt", "cls"),
]


def logprobs(model, processor, rows):
    labels = processor.completion_labels([row["text"] for row in rows])
    return model(labels=labels, **processor(rows)).label_logprobs


def test_the_prompt_has_the_papers_wording_and_order():
    row = {"target": "{the} rain", "objects": ["cup", "dog", "cup"], "caption": " ", "ocr": "Sat\n4 C"}
    lead = "The target of sarcasm is {the} rain. Write a sarcastic comment based on this."
    assert build_prompt(row, ["objects", "caption", "ocr"]) == f"{lead} OCR text: Sat 4 C Objects in image: cup, dog"
    assert build_prompt(row, []) == lead


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_scores_the_same_alone_as_in_a_batch(kind, posts):
    model, processor = tiny_policy(*kind, lively=True, max_new_tokens=30)
    rows = [posts[0] | {"ocr": "", "image": Image.new("RGB", (300, 90), "red")}, *posts[1:3]]
    together = logprobs(model, processor, rows)
    for index, row in enumerate(rows):
        alone = logprobs(model, processor, [row])[0]
        assert_close(together[index, : len(alone)], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tokens_per_call", [1, 10_000], ids=["as on a CPU", "as on a GPU"])
def test_packed_bart_equals_transformers_own_forward(posts, monkeypatch, tokens_per_call):
    monkeypatch.setitem(packing._TOKENS_PER_CALL, "cpu", tokens_per_call)
    model, processor = tiny_policy(lively=True, max_new_tokens=30)
    labels = processor.completion_labels([row["text"] for row in posts[:4]])
    expected = stock.teacher_force(model, stock.encode(model, processor(posts[:4])), labels[:, None].clamp(min=0))
    assert_close(logprobs(model, processor, posts[:4]), expected.logprobs[:, 0] * (labels >= 0), atol=1e-4, rtol=0)


def test_the_image_leaves_the_prompt_at_its_own_positions(posts):
    model, processor = tiny_policy()
    inputs, encoder = processor(posts[:1]), model.text_model.get_encoder()
    fused = model.fuse(**inputs)[0][0]
    plain = encoder.embed_tokens(inputs["input_ids"][0])
    positions = encoder.embed_positions.weight[2:]
    with_image, without = fused + positions[: len(fused)], plain + positions[: len(plain)]
    assert_close(with_image[1:], without)
    assert_close(with_image[0], without[1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_saving_and_loading_keeps_every_weight_and_the_ties(kind, posts, tmp_path):
    model, processor = tiny_policy(*kind, lively=True)
    model.set_value_head(True)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    loaded = VispModel.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert loaded.text_model.lm_head.weight is loaded.get_input_embeddings().weight
    again = logprobs(loaded, VispProcessor.from_pretrained(tmp_path), posts[:2])
    assert_close(again, logprobs(model, processor, posts[:2]))


def test_a_missing_weight_or_a_newer_format_is_refused(tmp_path):
    tiny_policy()[0].save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["image_projection.bias"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks 1 weights, such as image_projection\.bias"):
        VispModel.from_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 3}))
    with pytest.raises(UserError, match="Upgrade"):
        VispModel.from_pretrained(tmp_path)


def test_pretrained_vilt_gives_what_transformers_does(posts):
    original = ViltForMaskedLM.from_pretrained(locate("tiny:vilt")).eval()
    assert (original.config.image_size, original.config.max_position_embeddings) == (384, 40)
    model, processor = tiny_policy(encoder="vilt", fusion="tokens")
    assert_close(model.image_encoder.model.encoder.state_dict(), original.vilt.encoder.state_dict())
    with torch.no_grad():  # they start at zero, which would hide a wrong interpolation
        model.image_encoder.model.embeddings.position_embeddings.copy_(
            original.vilt.embeddings.position_embeddings.normal_()
        )
    images = [Image.open(posts[0]["image"]).resize(size) for size in ((500, 375), (200, 640))]
    inputs = processor([posts[0] | {"image": image} for image in images])
    text = {"input_ids": inputs["encoder_input_ids"], "attention_mask": inputs["encoder_attention_mask"]}
    theirs = ViltImageProcessor()(images, return_tensors="pt")
    assert_close(inputs["pixel_values"][0], theirs["pixel_values"][0, :, :384, :512], atol=0.1, rtol=0)
    for index, pixels in enumerate(inputs["pixel_values"]):
        assert pixels[0].numel() == theirs["pixel_mask"][index].sum()
        theirs["pixel_values"][index, :, : pixels.shape[1], : pixels.shape[2]] = pixels
    expected = original.vilt(**text, **theirs).last_hidden_state
    states = model.image_encoder(inputs["pixel_values"], *text.values())
    assert_close(states[:, 0], expected[:, 0], atol=1e-5, rtol=0)
    assert_close(states[:, 1:], expected[:, :40], atol=1e-5, rtol=0)


def test_a_frozen_vilt_from_vit_gives_the_vits_class_token(posts):
    model, processor = tiny_policy(frozen=True)
    pixels = processor(posts[:2])["pixel_values"]
    expected = ViTModel.from_pretrained(locate("tiny:vit"))(torch.stack(pixels)).last_hidden_state[:, :1]
    assert_close(model.image_encoder(pixels, None, None), expected, atol=1e-5, rtol=0)


def test_the_same_image_gives_the_same_vector_and_draws_no_random_number(posts):
    model, processor = tiny_policy(encoder="vilt", lively=True)
    inputs, before = processor(posts[:2]), torch.get_rng_state()
    assert torch.equal(model.fuse(**inputs)[0], model.fuse(**inputs)[0])
    assert torch.equal(torch.get_rng_state(), before)


def test_long_ocr_and_a_thin_picture_leave_the_target_whole(posts):
    model, processor = tiny_policy(encoder="vilt")
    row = posts[0] | {"target": "rain", "ocr": "love " * 500, "image": Image.new("RGBA", (1000, 40))}
    inputs = processor([row])
    assert (inputs["input_ids"].shape[1], inputs["encoder_input_ids"].shape[1]) == (256, 40)
    assert "is rain" in processor.tokenizer.decode(inputs["input_ids"][0])
    assert "is rain" in processor.encoder_tokenizer.decode(inputs["encoder_input_ids"][0])
    assert logprobs(model, processor, [row]).isfinite().all()
    with pytest.raises(UserError, match="does not fit"):
        processor.check_rows([row | {"target": "love " * 300}])


def test_text_that_spells_the_end_token_stays_text():
    _, processor = tiny_policy(max_new_tokens=30)
    assert processor.completion_labels(["so </s> good"])[0].tolist().count(processor.tokenizer.eos_token_id) == 1


@pytest.mark.parametrize("fusion", ["cls", "tokens"])
def test_the_cache_is_keyed_by_image_prompt_and_weights(fusion, posts):
    model, processor = tiny_policy(encoder="vilt", fusion=fusion, frozen=True, lively=True)
    rows = [posts[0], posts[0] | {"target": "lunch", "ocr": ""}, posts[0] | {"image": posts[1]["image"]}]

    def check():
        cached, mask = model.fuse(**PromptEncoder(model, processor, "no")(rows))
        assert_close(cached[mask], model.fuse(**processor(rows))[0][mask], atol=1e-4, rtol=0)

    check()
    model.image_encoder.model.layernorm.weight.data.normal_()
    check()
    model.image_encoder.forward = None
    assert "image_states" in PromptEncoder(model, processor, "no")(rows)


def test_a_template_takes_any_column_as_text():
    row = {"product name": "a {cup}", "price": 0, "ocr": "SALE\n50%", "caption": "unused", "tags": ["a", "b", "a"]}
    template = "{{Alt}} for {product name} at {price}:\n{ocr} {caption}{target}{tags}"
    assert build_prompt(row, ["ocr"], template=template) == "{Alt} for a {cup} at 0:\nSALE\n50% a, b, a"
    assert template_fields(template) == ["product name", "price", "ocr", "caption", "target", "tags"]
    assert build_prompt({"target": None}, []) == "Write a sarcastic comment on this picture."
    for wrong in ("{target", "{}", "{price:>9}", "{target!r}"):
        with pytest.raises(UserError, match="prompt template"):
            template_fields(wrong)


def test_on_an_accelerator_attention_leaves_cudnn_out(monkeypatch):
    allowed = []
    monkeypatch.setattr(
        kernels.F,
        "scaled_dot_product_attention",
        lambda *_, **__: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()),
    )
    kernels.attention(*torch.empty(3, 1, 2, 4, 8, device="meta"), None, 0.0)
    assert allowed == [False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_private_operator_that_is_gone_is_named(monkeypatch):
    kernels.check_operators()
    monkeypatch.setattr(kernels, "_PRIVATE_OPERATORS", ("_linear_pointwise", "_removed"))
    with pytest.raises(UserError, match=r"mkldnn\._removed"):
        kernels.check_operators()
