"""No held-out post is learnt from, and none that was learnt is scored."""

import json
import shutil
from itertools import combinations

import pytest
from helpers import ROOT, SMOKE, inputs_of, picture, read_lines, stopped_in_format_1, write_lines
from imagehash import phash
from PIL import Image

from visp_trl import UserError, load_posts, load_settings
from visp_trl.data.demo import demo_folder
from visp_trl.data.examples import read_posts
from visp_trl.data.leaks import image_copies
from visp_trl.data.leaks.answers import without_giveaways
from visp_trl.data.leaks.left_out import without_learnt
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.splits import why_empty
from visp_trl.migrations import rows_0_1
from visp_trl.pipeline.records import record_detector, record_policy
from visp_trl.pipeline.run_data import run_extractors
from visp_trl.pipeline.run_folder import fingerprint
from visp_trl.sarcasm.dip.data import load_labelled, without_posts
from visp_trl.sarcasm.extra_text import extra_posts

FAST = ["--skip_metrics", "meteor", "sent_bert", "incongruity", "toxicity"]


def table(folder, pictures, comments=1):
    rows = [
        {
            "id": f"{n}-{m}",
            "image": picture(folder / f"{n}.png", n),
            "target": "it",
            "text": f"so post {n} {m}",
            "ocr": "",
        }
        for n in range(pictures)
        for m in range(comments)
    ]
    return write_lines(folder / "posts.jsonl", rows)


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def test_comments_on_one_picture_share_a_split(tmp_path):
    splits = load_posts(table(tmp_path, 20, comments=3))
    pictures = [set(split["image"]) for split in splits.values()]
    assert [len(own) for own in pictures] == [16, 2, 2] and len(set.union(*pictures)) == 20


def test_a_table_with_no_leak_keeps_the_rows_that_it_had_in_format_1(tmp_path):
    path = table(tmp_path, 30)
    assert fingerprint(load_posts(path, seed=7)) == fingerprint(rows_0_1.split_posts(read_posts(path), 7))


def test_a_tables_own_split_loses_its_training_copies(tmp_path, caplog):
    rows = [row | {"split": "train"} for row in read_lines(table(tmp_path, 6))]
    rows[0]["split"], rows[1]["split"] = "test", "validation"
    rows[2]["text"] = "So POST 0 0! #again"
    rows[3]["image"] = picture(tmp_path / "larger.jpg", 1, size=300)
    splits = load_posts(write_lines(tmp_path / "own.jsonl", rows))
    assert [list(split["id"]) for split in splits.values()] == [["4-0", "5-0"], ["1-0"], ["0-0"]]
    assert "2 training posts have a held-out post's text or picture, and are left out: 2-0, 3-0" in caplog.text


@pytest.mark.parametrize(
    ("text", "ocr", "kept"),
    [
        ("What a lovely day! #rain", "12:01 WHATA lovely day", False),
        ("What a lovely day 🙄", "what a 😍 lovely day", False),
        ("真是个好天气", "今天真是个好天气啊", False),
        ("What a lovely day!", "a lovely day", True),
        ("wow #rain #again", "wow what a storm", True),
    ],
)
def test_ocr_text_that_gives_the_comment_away_is_emptied(text, ocr, kept):
    (row,) = without_giveaways([{"id": "a", "text": text, "ocr": ocr, "caption": "a sign"}])
    assert (row["ocr"], row["caption"]) == (ocr if kept else "", "a sign")


def test_no_two_demo_pictures_match():
    hashes = [phash(Image.open(row["image"])) for row in read_posts(demo_folder() / "posts.jsonl")]
    assert len(hashes) == 160 and min(first - second for first, second in combinations(hashes, 2)) > 4


def test_flat_pictures_are_alike_only_in_one_colour(tmp_path):
    for name, (colour, size) in enumerate([("blue", 8), ("green", 8), ("blue", 50)]):
        Image.new("RGB", (size, size), colour).save(tmp_path / f"{name}.png")
    blue, green, larger = image_copies.picture_groups([str(tmp_path / f"{name}.png") for name in range(3)])
    assert blue == larger != green


def test_plain_pictures_with_one_layout_are_told_apart_by_colour(tmp_path):
    for name, (colour, size) in enumerate([("navy", 64), ("green", 64), ("navy", 128)]):
        image = Image.new("RGB", (size, size), "white")
        image.paste(colour, (0, 0, size, size // 2))
        image.save(tmp_path / f"{name}.png")
    navy, green, larger = image_copies.picture_groups([str(tmp_path / f"{name}.png") for name in range(3)])
    assert navy == larger != green


def test_a_damaged_store_of_hashes_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("VISP_CACHE", str(tmp_path))
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/marks.json").write_text('{"a": 1')
    path = tmp_path / picture(tmp_path / "new.png", 12345)
    assert image_copies.picture_hashes([str(path)]) == [int(str(phash(Image.open(path))), 16)]


def test_two_tables_that_are_both_numbered_from_1_lose_no_row(tmp_path):
    def numbered(first, word):
        return [
            {"id": n, "image": picture(tmp_path / word / f"{n}.png", first + n), "text": f"lovely {word} number {n}"}
            | {"target": "it", "label": 1, "split": "test" if word == "posts" and n > 1 else "train"}
            for n in range(1, 5)
        ]

    for name, first in (("posts", 0), ("other", 10)):
        (tmp_path / name).mkdir()
        write_lines(tmp_path / name / "table.jsonl", numbered(first, name))
    posts, other = load_posts(tmp_path / "posts"), str(tmp_path / "other")
    assert len(without_posts(load_labelled(other)["train"], posts["test"])) == len(extra_posts(other, posts, 0)) == 4


def test_every_stage_records_what_it_learnt_and_no_text(run):
    posts = load_posts(demo_folder() / "posts.jsonl")
    for stage in ("reward", "sft", "ppo", "model", "model/ranker/0"):
        learnt = Provenance.read(run / stage)
        for marks in (ExampleHashes(texts=learnt.trained.texts), ExampleHashes(pictures=learnt.trained.pictures)):
            assert [sum(marks.match(list(split))) for split in posts.values()] == [120, 0, 0], stage
        assert "weather" not in (run / stage / "learnt.json").read_text()
    assert Provenance.read(run / "model").through_rewards == Provenance.read(run / "reward").trained
    assert not Provenance.read(run / "sft").reward_models


def test_a_record_includes_what_the_starting_models_had_learnt(run, posts, tmp_path):
    data = table(tmp_path, 10)
    labelled = write_lines(tmp_path / "l.jsonl", [row | {"label": n % 2} for n, row in enumerate(read_lines(data))])
    flags = {"sft_model": run / "sft", "dip_model": run, "output_dir": tmp_path / "run"}
    settings, inputs = inputs_of(data=data, reward_data=labelled, **flags)
    record_detector(tmp_path / "dip", settings, inputs.labelled)
    record_policy(tmp_path / "policy", "ppo", settings, inputs, rewards=["variety"])
    for name in ("dip", "policy"):
        trained = Provenance.read(tmp_path / name).trained
        assert all(trained.match([*posts, inputs.posts["train"][0]])) and trained.match(inputs.posts["test"]) == [False]


def test_a_damaged_record_is_named(tmp_path):
    (tmp_path / "learnt.json").write_text('{"format_version": 1}')
    with pytest.raises(UserError, match=r"learnt\.json is damaged"):
        Provenance.read(tmp_path)


def test_posts_that_tuned_a_model_are_scored_only_as_validation(posts):
    learnt = Provenance(tuned=ExampleHashes.of(posts[:1]))
    assert [len(without_learnt(posts[:3], learnt, split)[0]) for split in ("validation", "test")] == [3, 2]


def test_evaluate_splits_by_the_models_seed_and_leaves_out_what_its_reward_learnt(visp, refused, run, tmp_path):
    data, detector = table(tmp_path, 40), shutil.copytree(run / "reward", tmp_path / "dip")
    test = list(load_posts(data, seed=7)["test"])
    Provenance(ExampleHashes.of(test[:1])).save(detector)
    flags = ["--data", data, "--reward", detector, "--ranker", "variety", "--seed", 7, "--sft_max_steps", 1]
    log = visp(*SMOKE, *flags, "--ppo_max_steps", 1, "--output_dir", tmp_path / "run")
    assert "know 1 of its 4 test posts" in log.err and "1 more posts are left out" in log.out
    model = shutil.copytree(tmp_path / "run/model", tmp_path / "elsewhere/model")
    visp("evaluate", "--model", model, "--data", data, *FAST, "--output_dir", tmp_path / "model")
    files = ["--predictions", tmp_path / "run/predictions.jsonl", "--data", data, "--split", "test", "--seed", 7]
    visp("evaluate", *files, *FAST, "--output_dir", tmp_path / "files")
    for folder in ("run", "model", "files"):
        report = report_in(tmp_path / folder)
        assert (report["posts"], report["left_out"]["ids"]) == (3, [test[0]["id"]])
    assert [row["id"] for row in read_lines(tmp_path / "model/predictions.jsonl")] == [row["id"] for row in test[1:]]
    assert "1 posts are left out" in visp("rating-sheet", *files, "--output_dir", tmp_path / "sheet").out


def test_a_model_is_scored_on_its_training_posts_only_if_asked(visp, refused, run, posts, tmp_path):
    data = write_lines(tmp_path / "d.jsonl", [row | {"split": "test"} for row in posts[:3]])
    command = ["evaluate", "--model", run / "model", "--data", data, *FAST, "--output_dir", tmp_path / "out"]
    assert "has learnt all 3 of these posts" in refused(*command)
    assert "3 of the references are also training posts" in visp(*command, "--score_learnt").out


def test_a_detector_that_only_measures_is_not_asked_about_posts_it_learnt(visp, run, posts, tmp_path):
    new = next(iter(load_posts(demo_folder() / "posts.jsonl")["test"]))
    rows = [row | {"split": "test", "prediction": row["text"]} for row in (posts[0], new)]
    data = write_lines(tmp_path / "d.jsonl", rows)
    flags = ["--detector", run / "reward", "--mixed_precision", "no", *FAST, "--output_dir", tmp_path / "out"]
    assert "dip leaves out the 1 posts" in visp("evaluate", "--predictions", data, "--data", data, *flags).out
    scores = visp("score", "--reward", run / "reward", "--data", data, "--mixed_precision", "no").out.splitlines()
    assert report_in(tmp_path / "out")["metrics"]["dip"] == pytest.approx(json.loads(scores[1])["score"], abs=1e-6)


def test_a_model_of_format_1_is_scored_by_its_runs_seed_and_says_what_is_unchecked(visp, tmp_path):
    data, run = table(tmp_path, 30), tmp_path / "run"
    rows = read_lines(data)
    test = [row["id"] for row in rows_0_1.split_posts(read_posts(data), 7).test]
    next(row for row in rows if row["id"] not in test)["image"] = f"{test[0].split('-')[0]}.png"
    write_lines(data, rows)
    shutil.copytree(ROOT / "tests/fixtures/release_0_1/model", run / "model")
    command = [
        "evaluate",
        "--model",
        run / "model",
        "--data",
        data,
        *FAST,
        "--overwrite",
        "--output_dir",
        tmp_path / "out",
    ]
    assert "its posts cannot be left out" in visp(*command).out

    (run / "run.json").write_text("{}")
    (run / "config.yaml").write_text(f"seed: 7\ndata: {data}\nreward: [variety]\n")
    assert "config.yaml" in visp(*command).out
    assert [row["id"] for row in read_lines(tmp_path / "out/predictions.jsonl")] == test[1:]
    assert report_in(tmp_path / "out")["left_out"]["trained_on"] == 1


def test_a_leaking_run_of_format_1_goes_on_with_its_rows_and_scores_none_that_leak(tmp_path):
    data = table(tmp_path, 10, comments=3)
    old = rows_0_1.split_posts(read_posts(data), 42)
    flags = {"data": data, "reward": ["variety"], "output_dir": stopped_in_format_1(tmp_path / "run", data=old)}
    settings, inputs = inputs_of(**flags)
    assert list(inputs.posts["train"]) == list(old["train"])
    record_policy(tmp_path / "model", "model", settings, inputs)
    assert without_learnt(list(old["test"]), Provenance.read(tmp_path / "model"), "test")[1]["trained_on"] == 3
    again = inputs_of(**flags, overwrite_output_dir=True)[1].posts
    assert not set(again["train"]["image"]) & set(again["test"]["image"])


def test_a_run_of_format_1_keeps_the_texts_that_it_read_then(tmp_path):
    rows = read_lines(table(tmp_path, 2))
    rows[0]["text"], rows[1]["text"] = "\u2060 so\u00a0काम ", "so काम"
    rows += [rows[0] | {"id": "other vowel", "text": "so कीम"}]
    read = rows_0_1.read_posts(write_lines(tmp_path / "t.jsonl", rows), {}, False)
    assert [row["text"] for row in read] == ["\u2060 so\u00a0काम", "so काम", "so कीम"]
    other = [read[0] | {"id": word, "text": word} for word in ("first", "second")]
    assert [len(split) for split in rows_0_1.split_posts(read + other, 0).values()] == [3, 1, 1]


def test_a_demo_run_of_format_1_goes_on_with_its_own_pictures(tmp_path):
    old = demo_folder(format_1=True)
    posts = rows_0_1.split_posts(read_posts(old / "posts.jsonl"), 42)
    labelled = rows_0_1.detector_data(old / "labelled.jsonl", None, [], seed=42, borrow=False, skip_bad_rows=False)
    inputs = inputs_of(output_dir=stopped_in_format_1(tmp_path, data=posts, reward_data=labelled))[1]
    assert (len(inputs.posts["train"]), len(inputs.labelled["train"])) == (120, 240)
    assert all(split[0]["image"].startswith(f"{old}/") for split in (inputs.posts["test"], inputs.labelled["test"]))


def test_the_tables_ocr_tool_beats_a_presets_but_not_a_flags():
    def tool(rows, **flags):
        return run_extractors(load_settings("cpu", **flags), ["ocr"], rows)["ocr"]

    noted = [{"ocr_extractor": "easyocr"}]
    assert [tool([{}]), tool(noted), tool(noted, ocr_extractor="rapidocr")] == ["rapidocr", "easyocr", "rapidocr"]


def test_a_run_with_nothing_to_hold_out_says_why(visp, tmp_path):
    flags = ["--reward", "variety", "--sft_max_steps", 1, "--ppo_max_steps", 0, "--output_dir", tmp_path / "run"]
    log = visp(*SMOKE, "--data", table(tmp_path, 2), *flags).err
    assert "without a report and with no validation" in log and log.count("It has only 2 posts") == 2
    equal = [row | {"text": "all say the same"} for row in read_posts(table(tmp_path, 12))]
    assert "its 12 posts form only 1 such group" in why_empty(equal, "test")
