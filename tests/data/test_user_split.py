"""Rows that a user held out are never trained on, and only true copies of them are left out of training."""

import os
from pathlib import Path

import pandas as pd
import pytest
from helpers import inputs_of, picture, read_lines, stopped_in_format_1, write_lines
from PIL import Image, ImageDraw, ImageFont

from visp_trl import UserError, load_posts
from visp_trl.data.examples import read_posts
from visp_trl.data.leaks.image_copies import copies_of, picture_groups, picture_hashes
from visp_trl.data.leaks.left_out import without_learnt
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.splits import by_split, split_rows
from visp_trl.data.tables.reading import read_table, table_files
from visp_trl.migrations import rows_0_2
from visp_trl.reports.scored_rows import ScoredPosts


def splits_of(folder, **columns):
    pd.DataFrame({"text": ["a", "b", "c"], **columns}).to_csv(folder / "table.csv", index=False)
    return [record.cells.get("split") for record in read_table(folder / "table.csv", ("text",), ("split", "image"))]


def photos(folder, *names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(folder / name, seed)
    return folder


def answers(folder, count, **cells):
    return [
        {"id": str(at), "image": str(folder / picture(folder / f"{at}.png", at)), "text": ("3", "red", "15.0")[at % 3]}
        | cells
        for at in range(count)
    ]


def receipt(folder, number):
    image = Image.new("RGB", (240, 360), "white")
    lines = [f"Line {line} of one shop" + "." * (line * 7 % 11) for line in range(9)] + [
        f"TOTAL {number * 37}.{number}0"
    ]
    ImageDraw.Draw(image).text((12, 12), "\n".join(lines), fill="black", font=ImageFont.load_default(18), spacing=12)
    image.save(folder / f"receipt {number}.png")
    return str(folder / f"receipt {number}.png")


def smaller_copy(path):
    with Image.open(path) as image:
        image.resize((image.width * 3 // 4, image.height * 3 // 4)).save(f"{path}.jpg", quality=60)
    return f"{path}.jpg"


@pytest.mark.parametrize(
    "columns",
    [
        {"split": ["Training set", "val2017", "held-out"]},
        {"subset": ["train", "dev", "TEST"]},
        {"Usage": ["Training", "validation_matched", "PrivateTest"]},
        {"belongs to": ["train", "val", "holdout"]},
        {"is_val": [0, 1, 0], "is_test": [False, False, True]},
        {"image": ["/test/all/train2017/a.jpg", "/test/all/val2017/b.jpg", "/test/all/test/train/c.jpg"]},
        {"image": ["train_1.jpg", "val_1.jpg", "test_1.jpg"]},
    ],
    ids=lambda columns: " ".join(columns),
)
def test_a_split_under_other_names_is_kept(tmp_path, columns):
    assert splits_of(tmp_path, **columns) == ["train", "validation", "test"]


@pytest.mark.parametrize(
    "columns",
    [
        {"vehicle": ["train", "bus", "train"], "subset": ["cats", "dogs", "cats"], "fold": [0, 1, 2]},
        {"topic": ["test", "exam", "quiz"], "valid": [True] * 3},
        {"image": ["train/a.jpg", "bus/b.jpg", "car/test.jpg"]},
    ],
)
def test_a_topic_is_no_split(tmp_path, columns):
    assert splits_of(tmp_path, **columns) == [None] * 3


@pytest.mark.parametrize(
    ("columns", "doubt"),
    [
        ({"subset": ["train", "restval", "test"]}, "also holds 'restval'"),
        ({"set": ["", "", "test"]}, "also holds ''"),
        ({"partition": [0, 1, 2]}, "do not say which"),
        ({"is_valid": [0, 0, 1]}, "or sound ones"),
        ({"subset": ["train", "train", "test"], "is_train": [0, 1, 1]}, "split it differently"),
        ({"image": ["a.jpg", "b.jpg", "test/c.jpg"]}, "2 others, such as a.jpg"),
    ],
)
def test_a_doubt_about_the_split_is_named(tmp_path, columns, doubt):
    with pytest.raises(UserError, match=doubt):
        splits_of(tmp_path, **columns)


def test_photos_keep_the_split_of_folders_at_any_depth(tmp_path):
    rows = read_posts(photos(tmp_path, "images/train/cats/a.png", "images/Test set/b.png"))
    assert {row["id"]: row["split"] for row in rows} == {"a.png": "train", "b.png": "test"}


def test_sidecars_and_our_own_output_leave_a_folder_of_photos_one(tmp_path):
    photos(tmp_path, "a.jpg", "b.jpg")
    for name in ("a.jpg.json", "b.json", "a.jpg.supplemental-metadata.json", "metadata.json"):
        (tmp_path / name).write_text('{"title": "a.jpg"}')
    write_lines(tmp_path / "comments.jsonl", [{"id": "a.jpg", "prediction": "nice"}])
    assert [row["id"] for row in read_posts(tmp_path)] == ["a.jpg", "b.jpg"] and table_files(tmp_path) == []
    (tmp_path / "comments.jsonl").write_text('{"photo": "a.jpg"}\n')
    with pytest.raises(UserError, match="has no `image` column"):
        read_posts(tmp_path)


def test_a_photos_name_may_start_with_a_space_or_be_latin_1(tmp_path):
    names = [" a.png", "a.png", os.fsdecode(b"caf\xe9.png")]
    rows = [row for split in load_posts(photos(tmp_path, *names)).values() for row in split]
    found = {row["id"]: Path(row["image"]).read_bytes() for row in rows}
    ids = ["./ a.png", "a.png", "caf\\xe9.png"]
    assert [found[name] for name in ids] == [(tmp_path / name).read_bytes() for name in names]


def test_a_short_answer_to_another_picture_is_no_copy(tmp_path):
    rows = [row | {"split": "train" if at < 9 else "test"} for at, row in enumerate(answers(tmp_path, 12))]
    assert split_rows(rows, 0) == rows
    Provenance(ExampleHashes.of(rows[:9])).save(tmp_path)
    assert without_learnt(rows[8:], Provenance.read(tmp_path), "test")[1]["ids"] == ["8"]
    assert [len(split) for split in by_split(answers(tmp_path, 20), 0).values()] == [16, 2, 2]


def test_where_only_texts_link_posts_a_short_answer_is_a_copy_for_its_own_question(tmp_path):
    (row,) = answers(tmp_path, 1, linked_by="text")
    asked = [("How many?", "test"), ("how many?", "train"), ("Which number?", "train")]
    rows = [row | {"id": question, "question": question, "split": split} for question, split in asked]
    assert [row["id"] for row in split_rows(rows, 0)] == ["How many?", "Which number?"]


def test_prepare_merges_only_rows_that_ask_the_same(visp, tmp_path):
    (row,) = answers(tmp_path, 1, id=None)
    table = write_lines(
        tmp_path / "t.jsonl", [row | {"question": question} for question in ("Cats?", "Dogs?", "Cats?")]
    )
    visp("prepare", "--data", table, "--prompt_parts", "--output_dir", tmp_path / "out")
    assert [row["question"] for row in read_lines(tmp_path / "out/data.jsonl")] == ["Cats?", "Dogs?"]


def test_a_table_that_would_lose_most_of_its_training_rows_is_refused(tmp_path):
    rows = answers(tmp_path, 4, split="train", text="There is no way to tell from this")
    rows[0]["split"] = "test"
    with pytest.raises(UserError, match=r"3 of the 3 training posts.* 3 have a held-out post's text"):
        split_rows(rows, 0)
    assert len(split_rows([row | {"linked_by": "nothing"} for row in rows], 0)) == 4
    with pytest.raises(UserError, match="3 have a held-out post's picture"):
        split_rows([row | {"text": row["id"], "image": rows[0]["image"]} for row in rows], 0)


def test_receipts_of_one_shop_differ_and_their_copies_are_found(tmp_path):
    receipts = [receipt(tmp_path, number) for number in range(1, 9)]
    assert len(set(rows_0_2.picture_groups(receipts))) == 1
    groups = picture_groups([*receipts, smaller_copy(receipts[2])])
    assert len(set(groups)) == 8 and groups[2] == groups[8]
    assert copies_of(receipts[:4], [smaller_copy(receipts[0]), *receipts[3:6]]) == [True, True, False, False]


def test_a_record_knows_learnt_pictures_and_no_unseen_receipt(tmp_path):
    receipts, photo = [receipt(tmp_path, number) for number in range(1, 9)], answers(tmp_path, 1)[0]["image"]
    Provenance(ExampleHashes.of({"image": path} for path in [photo, *receipts[:5]])).save(tmp_path)
    assert Provenance.read(tmp_path).trained.shows([smaller_copy(photo), *receipts]) == [True] * 6 + [False] * 3


def test_a_record_of_hashes_alone_needs_an_equal_one_for_a_document(tmp_path):
    paths = [receipt(tmp_path, 1), answers(tmp_path, 1)[0]["image"]]
    assert ExampleHashes(pictures=frozenset(picture_hashes(paths))).shows(paths) == [True, True]
    assert ExampleHashes(pictures=frozenset(value ^ 3 for value in picture_hashes(paths))).shows(paths) == [False, True]


def test_a_reading_task_keeps_the_ocr_text_that_holds_its_answer(tmp_path):
    rows = answers(tmp_path, 1, text="25 Dec 2018", ocr="Date: 25 Dec 2018", split="test")
    for template, kept in (("Which date is in {ocr}?", "Date: 25 Dec 2018"), ("Be sarcastic on {ocr}", ""), (None, "")):
        assert by_split(rows, 0, template)["test"][0]["ocr"] == kept
        assert ScoredPosts.of("table", rows, "test", 0, None, template).rows[0]["ocr"] == kept


def varied_answers(folder):
    return [row | {"text": f"{at % 15}.0"} for at, row in enumerate(answers(folder, 30))]


TEST_IDS_OF_0_2 = ["8", "23"]
"""What that release's own code held out of `varied_answers`."""


def test_a_run_of_0_2_goes_on_with_its_rows_and_its_model_is_scored_on_its_split(tmp_path):
    data = write_lines(tmp_path / "t.jsonl", varied_answers(tmp_path))
    old = rows_0_2.split_posts(read_posts(data), 42)
    assert [row["id"] for row in old.test] == TEST_IDS_OF_0_2 != list(load_posts(data)["test"]["id"])
    run = stopped_in_format_1(tmp_path / "run", data=old)
    posts = inputs_of(data=data, reward=["variety"], prompt_parts=[], output_dir=run)[1].posts
    assert list(posts["train"]) == list(old["train"])
    learnt = ExampleHashes(pictures=frozenset(picture_hashes([row["image"] for row in old.train])))
    assert [row["id"] for row in ScoredPosts.of("t", read_posts(data), "test", 42, learnt).rows] == TEST_IDS_OF_0_2


def test_a_run_of_0_2_that_was_training_on_held_out_rows_stops(tmp_path):
    rows = [row | {"subset": "train" if at < 20 else "test"} for at, row in enumerate(varied_answers(tmp_path))]
    data = write_lines(tmp_path / "t.jsonl", rows)
    old = rows_0_2.split_posts(rows_0_2.read_posts(data, (), False, {}, False), 42)
    run = stopped_in_format_1(tmp_path / "run", data=old)
    with pytest.raises(UserError, match=r"was training on \d+ rows that you held out"):
        inputs_of(data=data, reward=["variety"], prompt_parts=[], output_dir=run)
