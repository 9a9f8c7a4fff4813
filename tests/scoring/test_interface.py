"""A new kind of reward is one class and one line of the registry, and a run trains its reward in the recipe's order."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification

from visp_trl import UserError, load_rewards, load_settings, open_run, train_reward, train_sft
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.models.pretrained import load_tokenizer, load_weights, local_folder
from visp_trl.reports.independence import check_judge
from visp_trl.scoring import registry
from visp_trl.scoring.calling import also_for_trl
from visp_trl.scoring.ranker import load_ranker, save_ranker
from visp_trl.scoring.reward import ModelReward, Reward
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.schema import Section, setting

CPU = torch.device("cpu")


class MarginOptions(Section):
    scale: float = setting(1.0, "It multiplies the margin.")


class Margin(ModelReward):
    kind = "margin"
    options_class = MarginOptions

    def __init__(self, name, device, precision, scale):
        self.model = load_weights(AutoModelForSequenceClassification, name).to(device).eval()
        self.tokenizer, self.scale = load_tokenizer(name), scale

    @also_for_trl
    def __call__(self, completions, **_):
        inputs = self.tokenizer(completions, padding=True, return_tensors="pt").to(self.model.device)
        logits = self.model(**inputs).logits
        return (self.scale * (logits[:, 1] - logits[:, 0])).tolist()


@pytest.fixture
def margin_model(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "Margin", Margin, raising=False)
    monkeypatch.setitem(registry.REWARDS, "margin", "scoring.registry:Margin")
    monkeypatch.setattr(registry, "NAMES", [*registry.NAMES, "margin"])
    AutoModelForSequenceClassification.from_pretrained(local_folder("tiny:bert")).save_pretrained(tmp_path / "margin")
    load_tokenizer("tiny:bert").save_pretrained(tmp_path / "margin")
    Provenance(trained=ExampleHashes.of([{"id": "a", "text": "a text that the model was trained on"}])).save(
        tmp_path / "margin"
    )
    return tmp_path / "margin"


def test_a_new_kind_gets_options_export_its_size_and_the_leak_and_judge_checks(margin_model, tmp_path):
    rewards = load_rewards([f"margin:{margin_model}=2"], options={"margin": {"scale": 3}}, device=CPU)
    with pytest.raises(UserError, match="`margin` has no option `scal`"):
        load_rewards([f"margin:{margin_model}"], options={"margin": {"scal": 3}}, device=CPU)
    save_ranker(rewards, tmp_path / "model")
    ranker = load_ranker(tmp_path / "model", [], CPU, "no")
    assert ranker(completions=["so fun"]) == rewards(completions=["so fun"])
    assert ranker.rewards[0].function.saved_size() > 0
    assert ranker.provenance().through_rewards == Provenance.read(margin_model).trained
    with pytest.raises(UserError, match="is also the reward `margin`"):
        check_judge(str(margin_model), [ranker])


def test_a_new_kind_is_told_to_name_its_model_and_is_no_judge(margin_model):
    with pytest.raises(UserError, match="as in margin:MODEL"):
        load_rewards(["margin"], device=CPU)
    with pytest.raises(UserError, match=r"is a reward\. A judge is"):
        check_judge(f"margin:{margin_model}", [])


def test_a_new_kinds_language_model_is_refused_as_the_judge():
    class Fluency(Margin):
        def __init__(self):
            self.model = load_weights(AutoModelForImageTextToText, "tiny:smolvlm")

    with pytest.raises(UserError, match="is also the reward `Fluency`"):
        check_judge("llm_judge:tiny:smolvlm", [WeightedSum.of(Fluency())])


def test_a_reward_must_say_what_it_learnt_from():
    assert "provenance" in Reward.__abstractmethods__


@pytest.mark.parametrize("key", registry.REWARDS)
def test_a_saved_kind_leads_back_to_a_class_that_can_load_it(key):
    reward_class = registry.reward_class(key)
    assert issubclass(reward_class, registry.reward_class(reward_class.kind))


@pytest.mark.slow
def test_a_reward_that_trains_after_sft_waits_for_it_and_never_starts_it(tmp_path):
    with open_run(load_settings("smoke", output_dir=tmp_path, reward=["variety"], sft_max_steps=1)) as run:
        sft_was_finished = []

        class AfterSFT:
            time = "after_sft"

            def train(self, processor, uploader):
                sft_was_finished.append((tmp_path / "sft/result.json").exists())

        run.inputs.reward_stage = AfterSFT()
        train_reward(run, "before_sft")
        with pytest.raises(UserError, match="Call `train_sft` first"):
            train_reward(run, "after_sft")
        train_reward(run)
        assert sft_was_finished == []
        train_sft(run)
        assert sft_was_finished == [True]
