"""Nothing that is held out reaches training, and no answer reaches a prompt."""

from itertools import combinations

import pytest
from files import picture, read_lines, write_lines, write_posts
from imagehash import phash
from PIL import Image
from smoke_runs import SMOKE

from visp_trl import load_posts, load_settings
from visp_trl.context.specs import run_extractors
from visp_trl.data.demo import demo_folder
from visp_trl.data.examples import read_examples
from visp_trl.data.leaks import image_copies
from visp_trl.data.leaks.answers import without_answer_leakage
from visp_trl.data.splits import why_empty
from visp_trl.jobs.fingerprints import fingerprint_splits
from visp_trl.migrations.splits import splits_0_1
from visp_trl.sarcasm.dip.data import load_labelled, without_posts
from visp_trl.sarcasm.extra_text import extra_posts


def test_comments_on_one_picture_share_a_split(tmp_path):
    splits = load_posts(write_posts(tmp_path, 20, comments=3))
    pictures = [set(split["image"]) for split in splits.values()]
    assert [len(images) for images in pictures] == [16, 2, 2] and len(set.union(*pictures)) == 20


def test_a_table_with_no_leak_keeps_the_rows_that_it_had_in_format_1(tmp_path):
    path = write_posts(tmp_path, 30)
    assert fingerprint_splits(load_posts(path, seed=7)) == fingerprint_splits(splits_0_1(read_examples(path), 7))


def test_a_tables_own_split_loses_its_training_copies(tmp_path, caplog):
    rows = [row | {"split": "train"} for row in read_lines(write_posts(tmp_path, 6))]
    rows[0]["split"], rows[1]["split"] = "test", "validation"
    rows[2]["text"] = "So POST 0 0! #again"
    rows[3]["image"] = picture(tmp_path / "larger.jpg", 1, size=300)
    splits = load_posts(write_lines(tmp_path / "own.jsonl", rows))
    assert [list(split["id"]) for split in splits.values()] == [["4-0", "5-0"], ["1-0"], ["0-0"]]
    assert "2 training rows have a held-out row's text or image, and are left out: 2-0, 3-0" in caplog.text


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
    (row,) = without_answer_leakage([{"id": "a", "text": text, "ocr": ocr, "caption": "a sign"}])
    assert (row["ocr"], row["caption"]) == (ocr if kept else "", "a sign")


def test_no_two_demo_pictures_match():
    hashes = [phash(Image.open(row["image"])) for row in read_examples(demo_folder() / "posts.jsonl")]
    assert len(hashes) == 160 and min(first - second for first, second in combinations(hashes, 2)) > 4


def test_flat_pictures_are_alike_only_in_one_colour(tmp_path):
    for name, (colour, size) in enumerate([("blue", 8), ("green", 8), ("blue", 50)]):
        Image.new("RGB", (size, size), colour).save(tmp_path / f"{name}.png")
    blue, green, larger = image_copies.image_groups([str(tmp_path / f"{name}.png") for name in range(3)])
    assert blue == larger != green


def test_plain_pictures_with_one_layout_are_told_apart_by_colour(tmp_path):
    for name, (colour, size) in enumerate([("navy", 64), ("green", 64), ("navy", 128)]):
        image = Image.new("RGB", (size, size), "white")
        image.paste(colour, (0, 0, size, size // 2))
        image.save(tmp_path / f"{name}.png")
    navy, green, larger = image_copies.image_groups([str(tmp_path / f"{name}.png") for name in range(3)])
    assert navy == larger != green


def test_a_damaged_store_of_hashes_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("VISP_CACHE", str(tmp_path))
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/marks.json").write_text('{"a": 1')
    path = tmp_path / picture(tmp_path / "new.png", 12345)
    assert image_copies.perceptual_hashes([str(path)]) == [int(str(phash(Image.open(path))), 16)]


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
    labelled = load_labelled(load_settings("smoke", reward_data=other))
    assert len(without_posts(labelled["train"], posts["test"])) == len(extra_posts(other, posts, 0)) == 4


def test_the_tables_ocr_tool_beats_a_presets_but_not_a_flags():
    def tool(rows, **flags):
        return run_extractors(load_settings("cpu", **flags), ["ocr"], rows)["ocr"]

    noted = [{"ocr_extractor": "easyocr"}]
    assert [tool([{}]), tool(noted), tool(noted, ocr_extractor="rapidocr")] == ["rapidocr", "easyocr", "rapidocr"]


def test_a_run_with_nothing_to_hold_out_says_why(visp, tmp_path):
    flags = ["--reward", "variety", "--sft_max_steps", 1, "--ppo_max_steps", 0, "--output_dir", tmp_path / "run"]
    log = visp(*SMOKE, "--data", write_posts(tmp_path, 2), *flags).err
    assert "without a report and with no validation" in log and log.count("It has only 2 rows") == 2
    equal = [row | {"text": "all say the same"} for row in read_examples(write_posts(tmp_path, 12))]
    assert "its 12 rows form only 1 such group" in why_empty(equal, "test")
