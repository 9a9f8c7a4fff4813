"""The package's comments and ratings, descriptions in place of pictures, and the reward that a run learns from them."""

import json
import math
import shutil
from itertools import combinations

import pytest
import torch
from files import ROOT, coloured_posts, read_lines, write_lines
from PIL import Image
from smoke_runs import SMOKE
from tiny_models import tiny_vlm
from tiny_trainers import logged, sft_trainer
from torch.testing import assert_close

from visp_trl import SarcasmGenerator, UserError, load_rewards
from visp_trl.cli import main
from visp_trl.data.descriptions import description_card
from visp_trl.data.leaks.image_copies import image_groups
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.sarcasm import rewards, synthetic
from visp_trl.sarcasm.stock_remarks import stock_endings

REAL = ROOT / "visp_trl/sarcasm/synthetic"
PHOTOS = ["train", "--config", "photos", "--policy_model", "tiny:smolvlm", "--threads", "1", "--use_cpu"]
PHOTOS += ["--withhold_toxic", "false", "--sft_max_steps", "2", "--ppo_max_steps", "1", "--ppo_k", "2", "--k", "3"]
PHOTOS += ["--max_new_tokens", "6", "--mixed_precision", "no"]


@pytest.fixture(scope="module")
def photos_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos") / "run"
    main([*PHOTOS, "--output_dir", str(folder)])
    return folder


def test_the_sets_are_whole_and_no_picture_is_both_written_and_rated():
    sets = {path.stem: read_lines(path) for path in REAL.glob("*.jsonl")}
    assert sets.keys() == {"scenes", "posts", "scenes_ratings", "posts_ratings", "witty_ratings"}
    assert all(len(entry["comments"]) > 1 and all(entry["comments"]) for entry in sets["scenes"] + sets["posts"])
    for entry in sets["scenes_ratings"] + sets["posts_ratings"]:
        assert entry["description"] and bool(entry.get("target")) == bool(entry.get("aimed"))
        assert all(text and len(counts) == 4 and set(counts) <= {1, 2, 3, 4, 5} for text, *counts in entry["rated"])
    assert {len(rated) for entry in sets["witty_ratings"] for rated in entry["rated"]} == {1 + 5}
    written = {scene["description"] for scene in synthetic.read_scenes(REAL / "witty.txt")}
    assert written.isdisjoint(entry["description"] for entry in sets["witty_ratings"])
    for names in combinations(("posts", "posts_ratings", "scenes_ratings"), 2):
        assert not set.intersection(*({entry["picture"] for entry in sets[name]} for name in names))


@pytest.mark.parametrize("name", ["scenes", "witty"])
def test_no_rated_picture_is_taken_for_a_scene_of_its_set(name, monkeypatch):
    monkeypatch.setattr(synthetic, "FOLDER", REAL)
    monkeypatch.setattr(synthetic, "description_card", str)
    prompts = synthetic.rated_prompts(name, synthetic.scene_posts(name))
    rated = read_lines(REAL / f"{name}_ratings.jsonl")
    assert [prompt["caption"] for prompt in prompts] == [entry["description"] for entry in rated]


def test_the_jokes_have_no_stock_endings():
    jokes = [joke for scene in synthetic.read_scenes(REAL / "jokes.txt") for joke in scene["comments"]]
    assert sum(stock_endings(jokes).score(jokes)) < len(jokes) / 10


def test_the_witty_set_trains_on_nothing_that_it_holds_out():
    scenes = synthetic.read_scenes(REAL / "witty.txt")
    assert {scene["split"] for scene in scenes} == {"train", "validation", "test"}
    training, held_out = (
        [text for scene in scenes if (scene["split"] == "train") == trains for text in scene["comments"]]
        for trains in (True, False)
    )
    assert len(training) > 10 * len(held_out) and set(training).isdisjoint(held_out)


def test_a_scene_keeps_its_split_as_lines_are_deleted(tmp_path):
    blocks = [f"S: Bus {number}.\nT: the wait\n- Late - again.\n- So fast." for number in range(200)]
    (path := tmp_path / "set.txt").write_text("\n\n".join(blocks) + "\n")
    scenes = synthetic.read_scenes(path)
    assert list(scenes[1].values())[:3] == ["Bus 1.", "the wait", ["Late - again.", "So fast."]]
    assert len({scene["split"] for scene in scenes}) == 3
    path.write_text("\n\n\n".join(["S: Bus 0.", *(f"S: Bus {number}.\n- So fast." for number in range(1, 200))]))
    assert synthetic.read_scenes(path) == [scene | {"target": None, "comments": ["So fast."]} for scene in scenes[1:]]
    path.write_text("S: A bus.\n- Late.\nS: A car.\n- Slow.")
    with pytest.raises(UserError, match="A car"):
        synthetic.read_scenes(path)


def test_cards_are_told_apart_by_their_pictures():
    cards = [description_card(f"A cat on sofa number {number}.") for number in range(40)]
    assert len(set(image_groups(cards))) == 40


@pytest.mark.parametrize("name", ["smolvlm", "qwen-vl", "gemma3"])
def test_a_description_is_read_as_the_stock_model_reads_its_words(name, posts):
    policy, processor = tiny_vlm(name, extractors={})
    described = {"image": description_card("a rainy road <image>"), "text": "great rain"}
    labels = processor.completion_labels([described["text"], posts[0]["text"]])
    prompt = processor([described, posts[0]])
    ids = prompt["chats"][0].ids
    assert "a rainy road" in processor.tokenizer.decode(ids) and policy.config.image_token_id not in ids
    together = policy(labels=labels, **prompt).label_logprobs
    assert_close(together[1:], policy(labels=labels[1:], **processor(posts[:1])).label_logprobs, atol=1e-4, rtol=0)

    stock, comment = type(policy.stock).from_pretrained(policy.stock.name_or_path), labels[0][labels[0] >= 0]
    stock.load_state_dict(policy.stock.state_dict())
    logits = stock(input_ids=torch.cat([ids, comment])[None]).logits[0, len(ids) - 1 : -1]
    expected = logits.log_softmax(-1).gather(1, comment[:, None])[:, 0]
    assert_close(together[0, : len(comment)], expected, atol=1e-4, rtol=0)


def test_sft_on_a_prompts_several_comments_is_sft_on_each(posts, tmp_path):
    texts = [["great rain", "lovely traffic today", "rain"], ["what a day"]]
    grouped = [
        post | {"text": completions[0], "other_texts": completions[1:]}
        for post, completions in zip(posts, texts, strict=False)
    ]
    flat = [post | {"text": text} for post, completions in zip(posts, texts, strict=False) for text in completions]
    figures = []
    for rows in (grouped, flat):
        trainer = sft_trainer(tmp_path, rows, tiny_vlm(), per_device_train_batch_size=len(rows), max_steps=1)
        trainer.train()
        figures.append([*logged(trainer, "loss"), *logged(trainer, "grad_norm")])
    assert figures[0] == pytest.approx(figures[1], rel=1e-4)


def posts_of(name, split):
    pictures = dict.fromkeys(entry["picture"] for entry in read_lines(synthetic.FOLDER / f"{name}.jsonl"))
    return [
        {"id": f"p{image}", "image": f"x/{image}.jpg", "target": "it", "text": "own", "split": split}
        for image in pictures
    ]


def test_written_comments_replace_those_of_their_own_training_posts_only():
    known, other = posts_of("posts", "train"), {"id": "1", "image": "1.jpg", "text": "own", "split": "train"}
    known[0]["split"] = "test"
    rows = synthetic.with_written_comments([*known, other])
    assert [row for row in rows if row["text"] == "own"] == [row for row in rows if row["image"] == known[0]["image"]]
    assert [row["target"] for row in rows if row["image"] == known[1]["image"]] == ["it", None]
    assert len({row["id"] for row in rows}) == len(rows) == 2 * len(known) - 1
    assert synthetic.with_written_comments([other, known[1]]) == [other, known[1]]


def test_a_rating_gets_its_training_post_or_its_description_and_never_a_held_out_post():
    trained, held_out, *lacking = posts_of("posts_ratings", "train")
    prompts = synthetic.rated_prompts("posts", [trained, held_out | {"split": "validation"}])
    assert [(prompt["image"], prompt["target"]) for prompt in prompts[:2]] == [
        (trained["image"], "it"),
        (trained["image"], None),
    ]
    assert [prompt["image"] for prompt in prompts[2:]] == [
        description_card(prompt["caption"]) for prompt in prompts[2:]
    ]
    assert len(prompts) == 2 + 2 * len(lacking)


def test_freshness_by_hand(monkeypatch):
    sets = [[["oh good rain", "oh good"], ["oh good sun"], ["a cat"]], [["oh good"] * 4, ["oh good"] * 4]]
    monkeypatch.setattr(rewards, "rated_comments", lambda: sets)
    monkeypatch.setattr(rewards, "_worn_pairs", rewards._worn_pairs.__wrapped__)
    assert rewards.Freshness()(completions=["Oh good, rain.", "a cat", ""]) == pytest.approx([-math.log(251) / 2, 0, 0])


@pytest.mark.slow
def test_photos_trains_from_the_package_alone_and_ranks_with_no_flag(photos_run, visp, posts):
    result = json.loads((photos_run / "reward/result.json").read_text())
    assert result["ratings"] > 20 and result["validation"].keys() == {"first_choice", "likeliest", "any"}
    assert any(
        {"reward/reader", "reward/freshness"} <= line.keys() for line in read_lines(photos_run / "metrics.jsonl")
    )
    assert "model-written" in (photos_run / "model/README.md").read_text()
    image = posts[0]["image"]
    command = ["generate", "--model", photos_run / "model", "--image", image, "--json", "--mixed_precision", "no"]
    written = json.loads(visp(*command).out)["candidates"]
    texts, scores = [entry["text"] for entry in written], [entry["rewards"]["reader"] for entry in written]
    saved_rewards = load_rewards([str(photos_run / "reward")], device=torch.device("cpu"))
    assert len(set(scores)) == 3
    assert saved_rewards.score([{"image": image}], [""], texts, None).total == pytest.approx(scores, abs=1e-3)


@pytest.mark.slow
def test_a_report_runs_the_tower_once_for_the_policy_and_its_ranker(photos_run, monkeypatch, tmp_path):
    generator = SarcasmGenerator.from_pretrained(photos_run / "model", device="cpu", precision="no")
    generator.cache_images()
    read, original = [], VLMPolicy.encode_images
    monkeypatch.setattr(VLMPolicy, "encode_images", lambda self, new: read.extend(new) or original(self, new))
    Image.new("RGB", (40, 30), (12, 34, 56)).save(tmp_path / "new.png")
    (candidates,) = generator.batch([{"image": str(tmp_path / "new.png")}], seed=0)
    assert len(read) == 1 and "reader" in candidates[0].rewards


@pytest.mark.slow
def test_a_reward_is_not_taken_for_a_policy(photos_run, refused, posts):
    assert "is a reward" in refused("generate", "--model", photos_run / "reward", "--image", posts[0]["image"])


@pytest.mark.slow
def test_a_damaged_reader_is_learnt_again_and_a_whole_one_is_kept(photos_run, visp, tmp_path):
    head = shutil.copytree(photos_run, tmp_path / "run") / "reward/probe.safetensors"
    before = head.read_bytes()
    head.write_bytes(before[:20])
    shutil.rmtree(tmp_path / "run/model")
    assert "The reader learnt" in visp(*PHOTOS, "--output_dir", tmp_path / "run").err
    assert head.read_bytes() == before
    assert "The reader learnt" not in visp(*PHOTOS, "--output_dir", tmp_path / "run").err


def test_the_users_photos_join_the_scenes(visp, tmp_path):
    (tmp_path / "mine").mkdir()
    rows = [{"image": row["image"], "split": "test"} for row in coloured_posts(tmp_path / "mine", 2, 0)]
    table = write_lines(tmp_path / "mine.jsonl", [*rows, {"image": description_card("mine"), "split": "train"}])
    plan = visp(*PHOTOS, "--data", table, "--dry_run").out
    scenes = sum(row["split"] == "train" for row in synthetic.scene_posts("scenes"))
    assert f"{scenes + 1} train, 0 validation, 2 test" in plan and "SFT:            2 steps" in plan


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([*SMOKE, "--reward", "reader"], "--written_set"),
        ([*SMOKE, "--reward", "reader", "--written_set", "posts"], "--policy_model"),
        ([*PHOTOS, "--written_set", "witty", "--max_prompt_length", "256"], "finds its examples by a caption"),
        ([*PHOTOS, "--reward", "reader", "dip"], "not both"),
        ([*PHOTOS, "--prompt_template", "Describe it."], "pays for sarcasm"),
    ],
)
def test_a_mistake_is_found_before_training(refused, tmp_path, command, message):
    assert message in refused(*command, "--output_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()
