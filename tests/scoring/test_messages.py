"""A reward gets a conversation as TRL gives it, and the built-in rewards get text."""

import pytest
import torch
from files import picture
from PIL import Image
from trl.data_utils import prepare_multimodal_messages

from visp_trl import load_rewards
from visp_trl.data.messages import reward_messages
from visp_trl.data.rows import with_images
from visp_trl.scoring.weighted_sum import WeightedSum

TURNS = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


@pytest.fixture
def rows(tmp_path):
    """Rows with no image, one and two."""
    paths = [str(tmp_path / picture(tmp_path / f"{seed}.png", seed, size=8)) for seed in range(2)]
    return [with_images({"id": count}, paths[:count]) for count in range(3)]


def seen_by_a_function(rows, prompts):
    seen = {}
    WeightedSum.of(lambda **given: seen.update(given) or [0] * len(rows)).score(
        rows, prompts, ["So."] * len(rows), None
    )
    return seen


def test_a_function_gets_what_trl_gives_for_a_conversation(rows):
    seen = seen_by_a_function(rows, [reward_messages(row, "Why?", "Be brief.") for row in rows])
    assert seen["completions"] == [[{"role": "assistant", "content": "So."}]] * 3
    assert seen["prompts"] == [TURNS, *(prepare_multimodal_messages(TURNS, images) for images in seen["images"][1:])]
    expected = [Image.open(path).tobytes() for path in rows[2]["images"]]
    assert [[image.tobytes() for image in images] for images in seen["images"]] == [[], expected[:1], expected]


def test_beside_a_text_prompt_it_gets_texts_and_no_list_of_one_image(rows):
    seen = seen_by_a_function(rows, ["Why?"] * 3)
    none, single, several = seen["images"]
    assert (seen["completions"], none, single.size, len(several)) == (["So."] * 3, None, (8, 8), 2)


def test_built_in_rewards_and_a_plug_in_that_asks_for_text_score_messages_as_text(rows, tmp_path):
    (tmp_path / "letters.py").write_text("def reward(completions, **_):\n    return list(map(len, completions))\n")
    specs = ["consensus", "variety", str(tmp_path / "letters.py")]
    rewards = load_rewards(specs, options={"letters": {"chat": False}}, device=torch.device("cpu"))
    texts = ["a red dog", "a red cat", "so so so", "it is", "a red dog", "no"]
    as_messages = rewards.score(rows, [reward_messages(row, "Why?") for row in rows], texts, None)
    assert as_messages == rewards.score(rows, ["Why?"] * 3, texts, None)
    assert as_messages.parts["letters"] == [9, 9, 8, 5, 9, 2]
