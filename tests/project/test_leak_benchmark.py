"""The measure of the leak."""

import pytest
from leak import compare, other_copies


def test_only_posts_with_another_published_target_are_scored():
    rows = [
        {"id": "other", "text": "love the rain", "target": "weather"},
        {"id": "same", "text": "great train", "target": "the train"},
        {"id": "untagged", "text": "nice queue", "target": "waiting"},
        {"id": "absent", "text": "what a view", "target": "fog"},
    ]
    published = [
        {"text": "Love the rain ! # wet", "target": "the rain"},
        {"text": "great train", "target": "The train"},
        {"text": "nice queue", "target": ""},
    ]
    assert other_copies(rows, published) == [{"id": "other", "text": "love the rain", "target": "the rain"}]


def test_a_model_that_recites_its_training_posts_shows_a_leak():
    rows = [{"text": f"what a lovely day number{index}"} for index in range(20)]
    recited = [row["text"] for row in rows[:10]] + ["what a dull grey morning"] * 10
    gain = compare(recited, rows, 10, seed=0)["differences"]["bleu1"]
    assert gain["difference"] == pytest.approx(100 - 40)
    assert gain["interval"][0] > 0
    assert compare(["what a dull grey morning"] * 20, rows, 10, seed=0)["differences"]["bleu1"]["difference"] == 0
