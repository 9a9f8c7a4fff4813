"""Whatever Transformers loads gives through us what it gives by itself, or is refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from pytest import approx
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from visp_trl import SarcasmGenerator, UserError, load_rewards
from visp_trl.models.embedders import ImageTextEmbedder, SentenceEmbedder
from visp_trl.models.pixels import PixelSpec
from visp_trl.models.pretrained import locate
from visp_trl.sarcasm.dip.model import DIPModel
from visp_trl.sarcasm.dip.processor import DIPProcessor
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.scoring.builtin.classifier import TextClassifier, ToxicityClassifier, named_class

CPU = torch.device("cpu")
TEXTS = ["rain", "oh good", "late again", "what a lovely day for it", "rain " * 140 + "is lovely"]
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
HALVES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
ARCHITECTURES = {
    "bert": SIZES,
    "roberta": SIZES,
    "distilbert": {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 32},
    "deberta-v2": SIZES | {"pooler_hidden_size": 32},
    "modernbert": SIZES | {"cls_token_id": 0, "sep_token_id": 2},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2},
    "llama": SIZES,
    "qwen3": SIZES | {"num_key_value_heads": 2, "head_dim": 16},
    "convbert": SIZES | {"embedding_size": 32},
    "fnet": {"hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 32},
    "xlnet": {"d_model": 32, "n_layer": 1, "n_head": 2, "d_inner": 32, "d_head": 16},
    "bart": {"d_model": 32, **HALVES},
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1},
}


def saved(folder, auto_class, kind, tokenizer_options=None, **options):
    tokenizer = AutoTokenizer.from_pretrained(locate("tiny:bert"), **tokenizer_options or {})
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, **ARCHITECTURES[kind] | ids | {"initializer_range": 0.2} | options)
    model = auto_class.from_config(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model, tokenizer


def alone(model, tokenizer, text):
    return model(**tokenizer(text, return_tensors="pt"))[0][0].detach()


def rewards(spec, texts, row=None):
    return load_rewards([str(spec)], device=CPU).score([row or {}], [""], texts, None).total


def picture(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_reward_model_gives_its_own_logits_in_a_batch(tmp_path, kind):
    model, tokenizer = saved(tmp_path, AutoModelForSequenceClassification, kind, num_labels=1)
    assert rewards(tmp_path, TEXTS) == approx([alone(model, tokenizer, text).item() for text in TEXTS], abs=1e-4)


@pytest.mark.parametrize(
    ("tokenizer_options", "pad_id"), [({"pad_token": None}, None), ({}, None), ({"padding_side": "left"}, 1), ({}, 3)]
)
def test_however_a_decoder_pads(tmp_path, tokenizer_options, pad_id):
    model, tokenizer = saved(
        tmp_path, AutoModelForSequenceClassification, "gpt2", tokenizer_options, num_labels=1, pad_token_id=pad_id
    )
    assert rewards(tmp_path, TEXTS) == approx([alone(model, tokenizer, text).item() for text in TEXTS], abs=1e-4)


def test_a_text_of_no_tokens_and_one_of_too_many(tmp_path):
    model, tokenizer = saved(
        tmp_path, AutoModelForSequenceClassification, "roberta", num_labels=1, max_position_embeddings=12
    )
    tokenizer.backend_tokenizer.post_processor = None
    tokenizer.save_pretrained(tmp_path)
    expected = [alone(model, tokenizer, text).item() for text in ("<pad>", "rain " * 10)]
    assert rewards(tmp_path, ["", "rain " * 30]) == approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["bert", "modernbert", "gpt2", "convbert", "fnet"])
def test_a_sentence_model_gives_the_mean_of_its_own_states(tmp_path, kind):
    model, tokenizer = saved(tmp_path, AutoModel, kind, {"padding_side": "left"})
    expected = torch.stack([alone(model, tokenizer, text).mean(0) for text in TEXTS])
    got = SentenceEmbedder(str(tmp_path), CPU, "no").texts(TEXTS)
    assert torch.allclose(got, expected / expected.norm(dim=1, keepdim=True), atol=1e-5)


@pytest.mark.parametrize("kind", ["roberta", "distilbert", "deberta-v2", "modernbert", "gpt2", "llama"])
def test_dips_text_tower_gives_its_own_states_after_saving(tmp_path, kind):
    model, tokenizer = saved(tmp_path / "text", AutoModel, kind, {"pad_token": None} if kind == "gpt2" else None)
    towers = str(tmp_path / "text"), "tiny:vit"
    DIPReward(DIPModel.from_parts(*towers), DIPProcessor.from_parts(*towers)).save_pretrained(tmp_path / "dip")
    reward = DIPReward.from_pretrained(tmp_path / "dip", CPU, "no")
    states = reward.model.text_tower(**reward.processor.encode_texts(TEXTS[:4])).last_hidden_state
    for text, ours in zip(TEXTS, states, strict=False):
        stock_outputs = alone(model, tokenizer, text)
        assert torch.allclose(ours[: len(stock_outputs)], stock_outputs, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "load", "reason"),
    [
        ("convbert", lambda name: DIPModel.from_parts(name, "tiny:vit"), "padding changes its states"),
        ("fnet", lambda name: DIPModel.from_parts(name, "tiny:vit"), "padding changes its states"),
        ("t5", lambda name: SentenceEmbedder(name, CPU, "no"), "cannot be a sentence model"),
    ],
)
def test_a_model_that_we_cannot_run_rightly_is_refused_by_name(tmp_path, kind, load, reason):
    saved(tmp_path, AutoModel, kind)
    with pytest.raises(UserError, match=f"{tmp_path}.*{reason}"):
        load(str(tmp_path))


@pytest.mark.parametrize(
    ("labels", "chosen"),
    [
        (["sarcastic", "not_sarcastic"], 0),
        (["LABEL_0", "not_sarcastic"], 0),
        (["NotSarcastic", "IsSarcastic"], 1),
        (["sarcastic comment", "non-sarcastic comment"], 0),
        (["satire", "literal"], 0),
        (["yes", "no"], 0),
        (["1", "0"], 0),
        (["LABEL_0", "LABEL_1"], 1),
        (["joy", "no irony", "verbal irony"], 2),
        (["sarcasm", "irony"], None),
        (["joy", "not_sarcastic", "fear"], None),
    ],
)
def test_a_class_is_chosen_by_its_name(labels, chosen):
    assert named_class(dict(enumerate(labels)), TextClassifier.label_pattern) == chosen


def test_the_toxic_class_is_chosen_by_its_name():
    for labels in (["hate", "nothate"], ["toxic", "severe_toxic", "insult"], ["offensive", "neutral"]):
        assert named_class(dict(enumerate(labels)), ToxicityClassifier.label_pattern) == 0


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_models_published_in_half_precision_run_in_any(tmp_path, posts, stored):
    for name in ("bert", "vit"):
        shutil.copytree(locate(f"tiny:{name}"), tmp_path / name)
        AutoModel.from_pretrained(tmp_path / name, dtype=stored).save_pretrained(tmp_path / name)
    towers = str(tmp_path / "bert"), str(tmp_path / "vit")
    trained = DIPReward(DIPModel.from_parts(*towers).eval(), DIPProcessor.from_parts(*towers))
    trained.model.text_tower.embeddings.LayerNorm.weight.data += 1e-4  # a step that half precision would lose
    trained.save_pretrained(tmp_path / "dip")
    images = [posts[0]["image"]] * 2
    expected = trained.logits(TEXTS[:2], images)
    assert DIPReward.from_pretrained(tmp_path / "dip", CPU, "no").logits(TEXTS[:2], images) == approx(
        expected, abs=1e-6
    )
    assert DIPReward.from_pretrained(tmp_path / "dip", CPU, "bf16").logits(TEXTS[:2], images) == approx(
        expected, abs=0.1
    )

    model, tokenizer = saved(tmp_path / "judge", AutoModelForSequenceClassification, "bert", num_labels=1)
    model.to(stored).save_pretrained(tmp_path / "judge")
    assert rewards(tmp_path / "judge", ["rain"]) == approx([alone(model.float(), tokenizer, "rain").item()], abs=1e-5)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_weights_that_are_only_in_bin_load_and_run_no_code(tmp_path):
    model, tokenizer = saved(tmp_path, AutoModelForSequenceClassification, "bert", num_labels=1)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert rewards(tmp_path, ["rain"]) == approx([alone(model, tokenizer, "rain").item()], abs=1e-5)
    assert rewards(f"relevance:{tmp_path}", ["rain"], {"target": "rain"}) == approx([1])

    torch.save(model.state_dict() | {"extra": Touches(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match=str(tmp_path)):
        rewards(tmp_path, ["rain"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "published"),
    [
        ("clip", {"feature_extractor_type": "CLIPFeatureExtractor", "size": 64, "crop_size": 64}),
        ("vit", {"image_processor_type": "ViTImageProcessor", "size": 64}),
        ("vit", {"image_processor_type": "ViTImageProcessor", "size": 64, "do_normalize": False}),
        ("deit", {"image_processor_type": "DeiTImageProcessor", "size": 73, "crop_size": 64}),
        ("dinov2", {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 73}, "crop_size": 64}),
        ("siglip", {"image_processor_type": "SiglipImageProcessor", "size": {"height": 64, "width": 64}}),
        ("vilt", {"feature_extractor_type": "ViltFeatureExtractor", "size": 384, "size_divisor": 32}),
    ],
)
def test_pixels_are_those_of_the_models_own_processor(tmp_path, kind, published):
    config = AutoConfig.for_model(kind)
    config.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(published))
    stock_processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    spec = PixelSpec.for_model(str(tmp_path), config)
    for image in (picture(201, 77), picture(50, 333), picture(31, 30)):
        assert torch.allclose(spec(image), stock_processor(image, return_tensors="pt")["pixel_values"][0], atol=1e-5)
    spec.save_for_model(tmp_path)
    assert PixelSpec.for_model(str(tmp_path), config) == spec


@pytest.mark.parametrize(
    ("kind", "processor"), [("clip", "CLIPImageProcessorPil"), ("siglip", "SiglipImageProcessorPil")]
)
def test_a_ranker_stored_in_format_1_gets_its_own_processors_pixels(tmp_path, kind, processor):
    stock_processor = getattr(transformers, processor)()
    stored = {
        "image_mean": stock_processor.image_mean,
        "image_std": stock_processor.image_std,
        "resample": int(stock_processor.resample),
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stored))
    spec, wide = PixelSpec.for_model(str(tmp_path), AutoConfig.for_model(kind)), picture(201, 77)
    assert torch.allclose(spec(wide), stock_processor(wide, return_tensors="pt")["pixel_values"][0], atol=1e-5)


def test_a_processor_that_we_cannot_repeat_is_refused(tmp_path):
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 64}).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"{tmp_path}.*ConvNext"):
        PixelSpec.for_model(str(tmp_path), AutoConfig.for_model("vit"))


def test_clips_cosine_is_its_own_on_a_wide_picture(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(locate("tiny:bert"))
    text = SIZES | {"vocab_size": len(tokenizer), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = transformers.CLIPConfig(text_config=text, vision_config=SIZES | {"image_size": 64})
    model, stock_processor = transformers.CLIPModel(config), transformers.CLIPImageProcessorPil(size=64, crop_size=64)
    for part in (model, stock_processor, tokenizer):
        part.save_pretrained(tmp_path / "clip")
    ImageTextEmbedder(str(tmp_path / "clip"), CPU, "no").save_pretrained(tmp_path / "ranker")
    wide = picture(300, 80)
    outputs = model(**tokenizer("oh good", return_tensors="pt"), **stock_processor(wide, return_tensors="pt"))
    got = rewards(f"image_relevance:{tmp_path / 'ranker'}", ["oh good", TEXTS[-1]], {"image": wide})
    assert got[0] == approx((outputs.text_embeds @ outputs.image_embeds.T).item(), abs=1e-5)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("ranker.json", None),
        ("ranker.json", "[]"),
        ("ranker.json", '{"format_version": 1, "rewards": [{"name": "dip"}]}'),
        ("ranker.json", '{"format_version": 1, "rewards": [{"name": "x", "kind": "x", "weight": 1}]}'),
        ("ranker/0/model.safetensors", None),
        ("ranker/0/config.json", '{"model_type": "visp_dip"}'),
        ("ranker/0/dip_processor.json", "{}"),
        ("ranker/0/tokenizer.json", None),
        ("tokenizer.json", "{}"),
        ("model.safetensors", None),
    ],
)
def test_a_damaged_model_is_named(run, tmp_path, file, content):
    folder = shutil.copytree(run / "model", tmp_path / "model")
    (folder / file).write_bytes(content.encode() if content else (folder / file).read_bytes()[:50])
    with pytest.raises(UserError, match=str((folder / file).parent)):
        SarcasmGenerator.from_pretrained(folder)
