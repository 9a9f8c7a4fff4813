"""`visp train-reward`, and its result as a reward."""

import json
import random
import shutil
from statistics import fmean

import pytest
import torch
from datasets import Dataset
from files import read_lines, same_weights, write_lines
from PIL import Image
from pytest import approx
from tiny_models import tiny_vlm
from tiny_trainers import QUIET
from transformers import AutoModelForImageTextToText, AutoProcessor

from visp_trl import UserError, load_rewards, load_settings
from visp_trl.cli import main
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.evaluation.provenance import rewards_provenance
from visp_trl.hub.files import contents
from visp_trl.models.pretrained import locate
from visp_trl.models.text_reward_model import TextRewardModel
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.reward_training.comparisons import Comparison
from visp_trl.reward_training.trainer import RewardModelTrainer
from visp_trl.scoring.ranker import load_ranker, save_ranker
from visp_trl.trainers.base import BaseConfig

COMMENTS = ["great rain", "lovely traffic"]
TEXT = ["--model", "tiny:bert", "--learning_rate", "3e-3"]
PICTURES = ["--model", "tiny:smolvlm", "--learning_rate", "1e-2", "--num_train_epochs", "6"]
CPU = torch.device("cpu")


def command(table, folder, *flags):
    return [str(word) for word in ("train-reward", "--data", table, "--output_dir", folder, "--use_cpu", *flags)]


def trained(table, folder, *flags):
    main(command(table, folder, *flags))
    return json.loads((folder / "report.json").read_text())["held_out"]["validation"]


def scores(mix, rows, texts):
    return mix.score(rows, [""] * len(rows), texts, None).total


def text_pairs(better="great", worse="early"):
    return [{"chosen": f"{better} day {n}", "rejected": f"{worse} day {n}", "source": "ab"[n % 2]} for n in range(120)]


@pytest.fixture(scope="module")
def text_reward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    trained(write_lines(folder / "pairs.jsonl", text_pairs()), folder / "words", *TEXT)
    return folder / "words"


@pytest.fixture(scope="module")
def picture_reward(tmp_path_factory):
    """From a page's feedback file, in which only the colour says which comment is better."""
    folder, chance, rows = tmp_path_factory.mktemp("pictures"), random.Random(0), []
    for n in range(100):
        picture = Image.new("RGB", (8, 8))
        picture.putdata([tuple(chance.randint(0, 60) + 190 * (c == n % 2) for c in range(3)) for _ in range(64)])
        picture.resize((64, 64)).save(folder / f"{n}.png")
        rows.append({"image": f"{n}.png", "ocr": "sale", "chosen": COMMENTS[n % 2], "rejected": COMMENTS[1 - n % 2]})
    trained(write_lines(folder / "feedback.jsonl", rows), folder / "colours", *PICTURES)
    return folder / "colours"


@pytest.fixture
def shown(picture_reward):
    return [{"image": str(picture_reward.parent / f"{n}.png"), "target": "it " * n, "ocr": "sale"} for n in range(3)]


def test_a_text_reward_learns_what_the_baseline_cannot(text_reward):
    report = json.loads((text_reward / "report.json").read_text())["held_out"]["validation"]
    assert (report["pairs"], report["reward"]["accuracy"], report["baseline"]["accuracy"]) == (24, 1, 0.5)
    assert sum(report["sources"][name]["pairs"] for name in "ab") == 24
    good, typed, bad = load_rewards([str(text_reward)])(completions=["great day", "Great, day! #early", "early day"])
    assert good == typed > bad
    known = Provenance.read(text_reward).trained.match([{"text": row["chosen"]} for row in text_pairs()])
    assert sum(known) == 96


@pytest.mark.slow
def test_punctuation_is_learnt_only_when_asked(refused, tmp_path):
    table = write_lines(tmp_path / "pairs.jsonl", text_pairs("great !", "great ."))
    assert "--keep_spelling" in refused(*command(table, tmp_path / "out", *TEXT))
    report = trained(table, tmp_path / "out", *TEXT, "--keep_spelling", "--num_train_epochs", 10)
    assert report["reward"]["accuracy"] == report["baseline"]["accuracy"] == 1
    better, worse = load_rewards([str(tmp_path / "out")])(completions=["great ! day 7", "great . day 7"])
    assert better > worse


def test_the_loss_is_that_of_trls_reward_trainer(tmp_path):
    from trl import RewardConfig, RewardTrainer

    scorer = TextRewardModel("tiny:bert", "no", max_length=128, plain_text=False)
    for weight in scorer.model.parameters():
        weight.data.normal_(std=0.5)
    pairs = [[{"text": "great day"}, {"text": "what a day " * 20}], [{"text": "oh good rain again"}, {"text": "rain"}]]
    comparisons = [Comparison(rows, [(0, 1)]) for rows in pairs]
    ours = RewardModelTrainer(scorer, BaseConfig(str(tmp_path), **QUIET), comparisons)
    rows = [dict(zip(("chosen_ids", "rejected_ids"), scorer.encode(rows), strict=True)) for rows in pairs]
    config = RewardConfig(str(tmp_path), center_rewards_coefficient=0.01, bf16=False, **QUIET)
    theirs = RewardTrainer(
        scorer.model, config, train_dataset=Dataset.from_list(rows), processing_class=scorer.tokenizer
    )
    expected = theirs.compute_loss(scorer.model, theirs.data_collator(rows)).item()
    assert ours.compute_loss(scorer.model, {"comparisons": comparisons}).item() == approx(expected, abs=1e-5)


@pytest.mark.slow
def test_a_picture_reward_learns_what_only_the_pixels_answer(picture_reward, tmp_path):
    report = json.loads((picture_reward / "report.json").read_text())["held_out"]["validation"]
    assert report["reward"]["accuracy"] >= 0.95 and report["baseline"]["accuracy"] < 0.7
    rows = read_lines(picture_reward.parent / "feedback.jsonl")
    images = random.Random(0).sample([str(picture_reward.parent / row["image"]) for row in rows], len(rows))
    table = write_lines(tmp_path / "t.jsonl", [row | {"image": image} for row, image in zip(rows, images, strict=True)])
    assert trained(table, tmp_path / "out", *PICTURES)["reward"]["accuracy"] < 0.75


@pytest.mark.slow
def test_a_score_does_not_depend_on_its_batch_and_a_post_is_read_once(picture_reward, shown):
    mix, texts = load_rewards([str(picture_reward)]), [*COMMENTS, "great rain again today", ""]
    read = []
    policy = mix.rewards[0].function.scorer.policy
    policy.model.vision_model.register_forward_hook(lambda _, __, output: read.append(len(output.last_hidden_state)))
    together = scores(mix, shown, texts * 3)
    assert sum(read) == 3
    assert together == approx([scores(mix, [row], [text])[0] for row in shown for text in texts], abs=1e-4)
    assert sum(read) == 3  # nor in later calls
    assert together[0] > together[1] and together[4] < together[5]
    assert scores(mix, shown[:1], ["Great rain! #not"]) == approx(together[:1], abs=1e-4)
    assert scores(mix, [shown[0] | {"ocr": "closed today"}], texts[:1]) != approx(together[:1], abs=1e-4)


@pytest.mark.slow
def test_the_tower_is_not_run_for_pictures_that_the_policy_cached(picture_reward, shown, tmp_path, monkeypatch):
    monkeypatch.setenv("VISP_CACHE", str(tmp_path))
    expected = scores(load_rewards([str(picture_reward)]), shown, COMMENTS * 3)
    PromptEncoder(*tiny_vlm(), "no")(shown[:2])
    counts, encode_images = [], VLMPolicy.encode_images
    monkeypatch.setattr(
        VLMPolicy, "encode_images", lambda self, new: counts.append(len(new)) or encode_images(self, new)
    )
    settings = load_settings(None, output_dir=tmp_path, mixed_precision="no")
    assert scores(rewards_of_run([str(picture_reward)], settings), shown, COMMENTS * 3) == approx(expected)
    assert counts == [1]


@pytest.mark.slow
def test_both_kinds_travel_as_a_ranker_with_their_records(text_reward, picture_reward, shown, tmp_path):
    mix = load_rewards([f"{text_reward}=2", str(picture_reward)])
    save_ranker(mix, tmp_path / "model")
    for name, content in contents(tmp_path / "model", "me/model").items():
        (tmp_path / "hub" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "hub" / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
    again, texts = load_ranker(tmp_path / "hub", [], CPU, "no"), ["GREAT rain! #not"] * 3
    assert scores(again, shown, texts) == scores(mix, shown, texts)
    record = rewards_provenance([again])
    assert record.through_rewards == Provenance.read(text_reward).trained | Provenance.read(picture_reward).trained
    assert record == rewards_provenance([mix]) and len(record.reward_models) == 2
    uploaded = contents(picture_reward, "me/reward")
    assert b"--reward me/reward" in uploaded["README.md"] and "training.json" not in uploaded


@pytest.mark.slow
def test_a_reward_on_a_local_model_needs_it_no_more_and_keeps_its_template(picture_reward, shown, tmp_path):
    base = shutil.copytree(locate("tiny:smolvlm"), tmp_path / "base")
    rows = read_lines(picture_reward.parent / "feedback.jsonl")[:20]
    rows = [row | {"image": str(picture_reward.parent / row["image"]), "brand": "rain"} for row in rows]
    flags = ["--model", base, "--prompt_template", "Describe {brand}.", "--num_train_epochs", 2]
    trained(write_lines(tmp_path / "t.jsonl", rows), tmp_path / "out", *flags)
    shutil.rmtree(base)
    mix = load_rewards([str(tmp_path / "out")])
    assert len(set(scores(mix, [shown[0] | {"brand": name} for name in ("rain", "day")], COMMENTS[:1] * 2))) == 2
    with pytest.raises(UserError, match="column `brand`"):
        scores(mix, shown[:1], COMMENTS)


@pytest.mark.slow
def test_both_kinds_train_in_trls_grpo_trainer(text_reward, picture_reward, shown, tmp_path):
    from trl import GRPOConfig, GRPOTrainer

    base, seen = locate("tiny:smolvlm"), []
    processor, mix = AutoProcessor.from_pretrained(base), load_rewards([str(text_reward), str(picture_reward)])
    asked = [{"role": "user", "content": "Comment."}]
    dataset = Dataset.from_list([row | {"prompt": asked, "image": Image.open(row["image"])} for row in shown[:2]])

    def spy(completions, **_):
        seen.extend(messages[0]["content"] for messages in completions)
        return [0.0] * len(completions)

    options = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 5, "max_steps": 1}
    options |= {"generation_kwargs": {"suppress_tokens": [processor.image_token_id]}, "shuffle_dataset": False}
    args = GRPOConfig(str(tmp_path), bf16=False, **options | QUIET)
    model = AutoModelForImageTextToText.from_pretrained(base)
    trainer = GRPOTrainer(model, [*mix.rewards, spy], args, dataset, processing_class=processor)
    trainer.train()
    for name, part_scores in mix.score(shown[:2], ["", ""], seen, None).parts.items():
        assert trainer.state.log_history[0][f"rewards/{name}/mean"] == approx(fmean(part_scores), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text_reward", "picture_reward"])
def test_a_killed_job_goes_on_to_the_same_weights(request, kind, tmp_path, monkeypatch):
    whole = request.getfixturevalue(kind)
    flags = [*(TEXT if kind == "text_reward" else PICTURES), "--save_steps", 14]
    steps, compute_loss = [], RewardModelTrainer.compute_loss

    def dying(self, *arguments, **options):
        steps.append(self.state.global_step)
        if len(steps) == 17:
            raise MemoryError
        return compute_loss(self, *arguments, **options)

    monkeypatch.setattr(RewardModelTrainer, "compute_loss", dying)
    table = next(whole.parent.glob("*.jsonl"))
    with pytest.raises(MemoryError):
        trained(table, tmp_path, *flags)
    trained(table, tmp_path, *flags)
    weights = next(whole.glob("*.safetensors"))
    assert steps[17] == 14 and same_weights(weights, tmp_path / weights.name)
    assert not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.slow
def test_no_input_and_no_other_work_is_replaced(visp, refused, text_reward, picture_reward, tmp_path):
    table, folder = text_reward.parent / "pairs.jsonl", shutil.copytree(text_reward, tmp_path / "copy")
    assert "trained already" in visp(*command(table, folder, *TEXT)).err
    assert "another --learning_rate" in refused(*command(table, folder, *TEXT, "--learning_rate", 1))
    other = write_lines(tmp_path / "other.jsonl", text_pairs("early", "great"))
    assert "another --data" in refused(*command(other, folder, *TEXT))
    assert "an input" in refused(*command(other, tmp_path, *TEXT))
    assert "an input" in refused(*command(other, folder, "--model", folder, "--overwrite_output_dir"))
    assert "not a reward's folder" in refused(*command(table, tmp_path, *TEXT, "--overwrite_output_dir"))
    assert "--no_pictures" in refused(*command(picture_reward.parent / "feedback.jsonl", tmp_path / "new", *TEXT))
    assert "data has none" in refused(*command(table, tmp_path / "new", *PICTURES))
    (folder / "notes.txt").write_text("mine")
    visp(*command(other, folder, *TEXT, "--overwrite_output_dir"))
    good, bad = load_rewards([str(folder)])(completions=["early day", "great day"])
    assert good > bad and (folder / "notes.txt").exists()


def test_a_refused_command_leaves_the_reward_that_it_would_replace(refused, text_reward, tmp_path):
    folder, table = shutil.copytree(text_reward, tmp_path / "reward"), text_reward.with_name("pairs.jsonl")
    assert "tiny:brt" in refused(*command(table, folder, "--model", "tiny:brt", "--overwrite_output_dir"))
    long = write_lines(tmp_path / "long.jsonl", [*text_pairs(), {"chosen": "rain " * 2000, "rejected": "early"}])
    assert "row-121: " in refused(*command(long, folder, *TEXT, "--overwrite_output_dir"))
    assert all((folder / file.name).read_bytes() == file.read_bytes() for file in text_reward.iterdir())


def test_pairs_are_learnt_whole_and_the_upload_names_no_source(tmp_path):
    opening = "rain " * 130
    rows = [
        {"chosen": f"{n} {opening} great", "rejected": f"{n} {opening} early", "source": "ann@corp.example"}
        for n in range(10)
    ]
    folder = tmp_path / "reward"
    held_out = trained(write_lines(tmp_path / "t.jsonl", rows), folder, *TEXT, "--num_train_epochs", 1)
    better, worse = scores(load_rewards([str(folder)]), [{}, {}], [rows[0]["chosen"], rows[0]["rejected"]])
    assert better != worse and list(held_out["sources"]) == ["ann@corp.example"]
    assert not [name for name, sent in contents(folder, "me/r").items() if isinstance(sent, bytes) and b"ann@" in sent]
