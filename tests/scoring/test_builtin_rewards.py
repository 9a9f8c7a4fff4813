"""Each built-in reward against values worked out by hand."""

import json
import math
import shutil

import pytest
import torch
from files import read_lines
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.cider.cider import Cider
from pytest import approx
from smoke_runs import SMOKE
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from visp_trl import SarcasmGenerator, UserError, load_rewards
from visp_trl.data.demo import demo_folder
from visp_trl.hub.files import listed_files
from visp_trl.models.pixels import PixelSpec
from visp_trl.models.pretrained import locate
from visp_trl.scoring.builtin.wording import CiderConsensus, Consensus, LengthFit, Variety


def score(spec, rows, texts, **options):
    return load_rewards([spec], **options).score(rows, ["same prompt"] * len(rows), texts, None).parts


@pytest.fixture(scope="module")
def toxic_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toxic")
    model = AutoModelForSequenceClassification.from_pretrained(
        locate("tiny:bert"),
        id2label={0: "severe_toxic", 1: "toxic", 2: "insult"},
        problem_type="multi_label_classification",
    )
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([5.0, math.log(1 / 3), 5.0])
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(locate("tiny:bert")).save_pretrained(folder)
    return folder


def test_consensus_by_hand_and_within_a_post(posts):
    texts = ["a b c", "a b d", "x", "a b c", "y", "y"]
    pair = (2 / 3 + 1 / 2 + 0 + 0) / 4
    assert score("consensus", posts[:2], texts)["consensus"] == approx([pair / 2, pair / 2, 0, 0, 1 / 8, 1 / 8])
    assert Consensus()(["one", "two"], ["a", "a"]) == [None, None]


def test_cider_consensus_is_pycocoevalcaps_cider_when_every_phrase_is_as_rare(posts):
    texts = [
        "oh good oh good more rain",
        "oh good more rain for the picnic today and all week",
        "rain rain rain",
        "a b",
    ]
    for index, value in enumerate(score("cider_consensus", posts[:1], texts)["cider_consensus"]):
        references = {0: texts[:index] + texts[index + 1 :], 1: ["unrelated"]}
        assert value == approx(Cider().compute_score(references, {0: [texts[index]], 1: ["x"]})[1][0] / 10)


def test_variety_by_hand(posts):
    texts = ["i just love rain", "i just love it", "I just love queues!", "oh good oh good oh", "fine day", "nice"]
    assert score("variety", posts[:3], texts)["variety"] == approx([-0.5, -0.5, -0.5, -0.5, 0, 0])


def test_coverage_by_hand(posts):
    row = posts[0] | {"target": "the late, late Train"}
    assert score("coverage", [row], ["THE train is late", "trains? late!", ""])["coverage"] == approx([1, 1 / 3, 0])
    with pytest.raises(UserError, match="needs a `target`"):
        score("coverage", [row | {"target": None}], ["late"])


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("short", [0, 0, -0.1, -0.9, -1, -1]),
        ("medium", [-0.8, -0.1, 0, 0, -0.1, -1]),
        ("long", [-1, -1, -0.9, -0.1, 0, 0]),
        ("any", [0] * 6),
    ],
)
def test_length_fit_by_hand(posts, asked, expected):
    texts = ["word ! " * count for count in (3, 10, 11, 19, 20, 40)]
    assert score("length_fit", [posts[0] | {"asked_length": asked}], texts)["length_fit"] == approx(expected)
    assert LengthFit()(texts) == [0] * 6


@given(st.lists(st.text("ab ", max_size=12), min_size=4, max_size=4))
def test_the_word_rewards_are_bounded_and_ignore_order(texts):
    prompts = list("ppqq")
    for reward, low, high in ((Variety(), -2, 0), (Consensus(), 0, 1), (CiderConsensus(), 0, 1 + 1e-9)):
        scores = reward(prompts, texts)
        assert all(low <= score <= high for score in scores)
        assert reward(prompts[::-1], texts[::-1]) == approx(scores[::-1])


def test_sentiment_incongruity_is_half_the_gap_of_vaders_polarities(posts):
    love, disaster = (valence / math.sqrt(valence**2 + 15) for valence in (3.2, -3.1))
    row = posts[0] | {"target": "the train", "ocr": "disaster", "caption": None}
    assert score("sentiment_incongruity", [row], ["love", "table", "disaster"])["sentiment_incongruity"] == approx(
        [(love - disaster) / 2, -disaster / 2, 0], abs=1e-3
    )


def test_relevance_is_the_cosine_of_mean_states(posts):
    model, tokenizer = (kind.from_pretrained(locate("tiny:bert")) for kind in (AutoModel, AutoTokenizer))
    texts = ["what a lovely day for it", posts[0]["target"]]
    vectors = [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in texts]
    expected = torch.cosine_similarity(*vectors, dim=0).item()
    assert score("relevance:tiny:bert", posts[:1], texts)["relevance"] == approx([expected, 1], abs=1e-5)
    with pytest.raises(UserError, match="needs a `target`"):
        score("relevance:tiny:bert", [{"text": "x"}], ["x"])


def test_image_relevance_is_the_models_own_cosine(posts):
    model, tokenizer = (kind.from_pretrained(locate("tiny:siglip")) for kind in (AutoModel, AutoTokenizer))
    pixels, texts = PixelSpec.for_model("tiny:siglip", model.config), ["rain", "oh good", "rain", "late again"]
    outputs = model(
        input_ids=tokenizer(texts, padding="max_length", max_length=64, return_tensors="pt")["input_ids"],
        pixel_values=torch.stack([pixels(posts[index]["image"]) for index in (0, 0, 1, 1)]),
    )
    expected = (outputs.text_embeds * outputs.image_embeds).sum(1).tolist()
    assert score("image_relevance:tiny:siglip", posts[:2], texts)["image_relevance"] == approx(expected, abs=1e-5)


def test_toxicity_is_minus_the_sigmoid_of_its_class(posts, toxic_model):
    assert score(f"toxicity:{toxic_model}", posts[:1], ["any text"])["toxicity"] == approx([-0.25])


def test_a_report_has_toxicity(visp, run, toxic_model, tmp_path):
    flags = ["--skip_metrics", "meteor", "sent_bert", "incongruity", "--toxicity_model", toxic_model]
    data = ["--data", demo_folder() / "posts.jsonl", "--mixed_precision", "no"]
    visp("evaluate", "--predictions", run / "predictions.jsonl", *data, "--output_dir", tmp_path, *flags)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["metrics"]["toxicity"], report["references"]["toxicity"]) == approx((0.25, 0.25))


def test_the_logit_is_the_log_odds_of_the_probability(posts, run):
    texts = ["great, more rain", "it rains"]
    odds = [math.log(p / (1 - p)) for p in score("dip", posts[:1], texts, dip=run / "reward")["dip"]]
    assert score("dip_logit", posts[:1], texts, dip=run / "reward")["dip_logit"] == approx(odds, abs=1e-5)
    assert score(f"dip_logit:{run}", posts[:1], texts)["dip_logit"] == approx(odds, abs=1e-5)


def test_a_plugin_keeps_a_name_that_is_also_built_in(posts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards").mkdir()
    (tmp_path / "rewards/variety.py").write_text("def reward(completions, **_):\n    return [7] * len(completions)\n")
    assert score("variety", posts[:1], ["x"]) == {"variety": [7]}


@pytest.mark.slow
def test_every_built_in_trains_and_is_saved_with_the_model(visp, posts, toxic_model, tmp_path):
    toxic = shutil.copytree(toxic_model, tmp_path / "toxic")
    specs = ["dip_logit", "relevance:tiny:bert=0.5", "image_relevance:tiny:siglip", f"toxicity:{toxic}=2"]
    specs += ["sentiment_incongruity", "variety", "consensus=3", "cider_consensus", "coverage", "length_fit"]
    visp(*SMOKE, "--reward", *specs, "--ppo_ranking_weight", 0.1, "--output_dir", tmp_path / "run")
    mix = load_rewards(specs, dip=tmp_path / "run/reward")
    logged = {key for line in read_lines(tmp_path / "run/metrics.jsonl") for key in line}
    assert {"loss/ranking", *(f"reward/{reward.name}" for reward in mix.rewards)} <= logged

    shutil.rmtree(toxic)
    for name in listed_files(tmp_path / "run/model"):  # what an upload would hold
        (tmp_path / "pushed" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "run/model" / name, tmp_path / "pushed" / name)
    (ranked,) = SarcasmGenerator.from_pretrained(tmp_path / "pushed", precision="no").batch(posts[:1], seed=0)
    expected = mix.score(posts[:1], [""], [candidate.text for candidate in ranked], None).total
    assert [candidate.score for candidate in ranked] == approx(expected, abs=1e-4)
