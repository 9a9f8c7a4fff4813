"""A model card describes the model and its data, and quotes user text safely."""

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from tiny_models import tiny_policy

from visp_trl import load_settings
from visp_trl.data.rows import OTHER_TEXTS
from visp_trl.hub.cards import data_sentences, policy_card, public_settings
from visp_trl.policies.interface import PolicySummary
from visp_trl.policies.loading import policy_summary
from visp_trl.scoring.ranker import SavedReward


@pytest.mark.parametrize(
    ("flags", "row", "said", "unsaid"),
    [
        ({"data": "t.csv"}, {"text": "mine"}, "3 examples of its maker's table, which", "model-written"),
        (
            {"data": "t.csv"},
            {"text": "theirs", OTHER_TEXTS: []},
            "comments of visp-trl's written set `posts`",
            "own comp",
        ),
        (
            {"data": "t.csv"},
            {"text": "mine", "prompt": [{"role": "system", "content": "secret"}, {"role": "user", "content": "Why?"}]},
            "3 of them had a system message",
            "secret",
        ),
        ({}, {"text": "demo"}, "3 examples of the synthetic demo set", "written set"),
        ({"data": "t.csv", "sft_model": "lab/sft"}, {"text": "mine"}, "taught it no reference completion", "own comp"),
    ],
)
def test_a_card_tells_its_data_by_the_rows_that_were_learnt(flags, row, said, unsaid):
    told = " ".join(data_sentences(load_settings("vlm", **flags), [row] * 3))
    assert said in told and unsaid not in told and "model-labelled ratings" in told


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("blip", "blip"),
        ("smolvlm:lab/captioner?prompt=Who and/or what?", "smolvlm:lab/captioner?prompt=Who and/or what?"),
        ("smolvlm:/home/me/captioner?prompt=What?", "smolvlm:captioner?prompt=What?"),
    ],
)
def test_a_card_names_an_extractor_whole_but_for_its_folder(given, shown):
    assert public_settings(load_settings(caption_extractor=given))["caption_extractor"] == shown


def test_the_card_of_a_stock_model():
    code = "pipeline('image-text-to-text', 'path/to/model')"
    summary = PolicySummary("a chat model", {"policy_model": "lab/base/sft@abc", "other": "mine (local)"}, code)
    card = ModelCard(policy_card(summary, tiny_policy()[1], load_settings(), [], None))
    assert (card.data.library_name, card.data.base_model) == ("transformers", ["lab/base"])
    assert f"```python\n{code}\n```" in card.text and "ViLT" not in card.text
    assert "ViLT" in policy_card(summary._replace(stock_usage=None), tiny_policy()[1], load_settings(), [], None)


def test_users_text_stays_text_in_the_card(run):
    hostile = "x\n```\n# Heading <img src=a> ![a](b)\n"
    ranker = [SavedReward(name=hostile, kind="plugin", weight=1)]
    card = policy_card(policy_summary(run / "model"), tiny_policy()[1], load_settings(columns=[hostile]), ranker, None)
    page = MarkdownIt().render(card)
    assert "&lt;img src=a&gt;" in page and "<img" not in page and "<h1>Heading" not in page
