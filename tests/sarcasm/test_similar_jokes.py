"""A model of the set `witty` is shown the bundled jokes that are nearest to a photo's caption."""

import pytest
import torch
from files import read_lines
from torch.nn import functional as F

from visp_trl import SarcasmGenerator
from visp_trl.policies.loading import load_processor, new_policy
from visp_trl.sarcasm import similar_jokes
from visp_trl.sarcasm.similar_jokes import JokeBook
from visp_trl.scoring.ranker import inspect_run_rewards
from visp_trl.scoring.specs import parse_spec
from visp_trl.settings.schema import PolicySettings

WORDS = ("cat", "bus", "sofa", "rain")
SCENES = "S: A cat.\n- Lazy cat.\n- Nice sofa.\n\nS: A bus.\n- Late bus.\n\nS: Some rain.\n- Dry rain.\n"


class WordCounter:
    model = torch.nn.Identity()

    def __init__(self, *_):
        pass

    def texts(self, texts):
        return F.normalize(torch.tensor([[float(word in text) for word in WORDS] for text in texts]))


@pytest.fixture
def book(tmp_path, monkeypatch):
    monkeypatch.setattr(similar_jokes, "SentenceEmbedder", WordCounter)
    (tmp_path / "jokes.txt").write_text(SCENES)
    return JokeBook(tmp_path / "jokes.txt", "words")


def test_the_opening_sentence_and_the_target_lead_the_search(book):
    # The query has 1.71 of cat and 0.71 of bus, so the jokes score 3.41, 1.71, 1.41 and 0.
    assert book.find("A cat. A bus is behind it.", "") == ["Lazy cat.", "Nice sofa.", "Late bus.", "Dry rain."]
    assert book.find("A bus. A cat is behind it.", "")[0] == "Late bus."
    assert book.find("A cat in the rain.", "the rain")[0] == "Dry rain."


def test_a_joke_that_needs_a_detail_which_the_photo_lacks_comes_later(book, tmp_path):
    (tmp_path / "jokes.txt").write_text("S: A cat in boots.\n- Nice boot, cat.\n- Hard work, cat.\n")
    book = JokeBook(tmp_path / "jokes.txt", "words")
    assert book.find("A cat.", "") == ["Hard work, cat.", "Nice boot, cat."]
    assert book.find("A cat with Boots.", "")[0] == book.find("A cat.", "its boot")[0] == "Nice boot, cat."


def writer(**settings):
    given = {"policy_model": "tiny:llama", "prompt_parts": ["caption"], "written_set": "witty", **settings}
    return new_policy(PolicySettings(**given), "no", False)


def test_a_saved_model_shows_them_whole_after_a_caption_that_is_cut(book, tmp_path, monkeypatch):
    monkeypatch.setattr(similar_jokes, "similar_jokes", book.find)
    for part in writer(max_prompt_length=200):
        part.save_pretrained(tmp_path / "model")
    processor = load_processor(tmp_path / "model")
    row = {"caption": "A bus. " + "It is long. " * 100}
    prompt = processor.fitted_prompt(row)
    assert "caption: A bus." in prompt and processor.count_tokens(prompt) <= 200
    assert prompt.endswith(":\n- Late bus.\n- Nice sofa.\n- Lazy cat.\n- Dry rain.")


@pytest.mark.parametrize("other", [{"written_set": "scenes"}, {"own_comments": True}, {"prompt_template": "{caption}"}])
def test_no_other_prompt_shows_them(other):
    assert "\n- " in writer()[1].prompt({"caption": "A bus."})
    assert "\n- " not in writer(**other)[1].prompt({"caption": "A bus."})


@pytest.mark.slow
def test_the_preset_trains_every_stage_and_its_ranker_sees_the_same_jokes(visp, tmp_path):
    flags = ["--config", "witty", "--policy_model", "tiny:llama", "--lora_top_layers", 1, "--withhold_toxic", "false"]
    flags += ["--sft_max_steps", 1, "--ppo_max_steps", 1, "--ppo_k", 2, "--k", 2, "--max_new_tokens", 4]
    visp("train", *flags, "--use_cpu", "--threads", 1, "--mixed_precision", "no", "--output_dir", tmp_path)
    assert any("loss/grpo" in line for line in read_lines(tmp_path / "metrics.jsonl"))
    assert "# Replace the listed examples" in (tmp_path / "model/README.md").read_text()
    generator = SarcasmGenerator.from_pretrained(tmp_path / "model", device="cpu", precision="no")
    ranker = generator.ranker.rewards[0].function.scorer
    prompt = generator.processor.prompt({"caption": "A bus."})
    assert "\n- Late bus." in prompt and prompt == ranker.processor.prompt({"caption": "A bus."})
    assert all(candidate.score is not None for candidate in generator.candidates(caption="A bus."))
    inspected = inspect_run_rewards([parse_spec("reader")], tmp_path)
    assert inspected.rewards[0].function.scorer.policy.lm_head.weight.dtype == torch.bfloat16
    assert inspected.provenance().reward_models == generator.ranker.provenance().reward_models
