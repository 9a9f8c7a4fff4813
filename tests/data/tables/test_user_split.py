"""The split that a user made is kept, whatever its names and folders."""

import os
from pathlib import Path

import pandas as pd
import pytest
from files import picture, write_lines

from visp_trl import UserError, load_posts
from visp_trl.data.examples import read_examples
from visp_trl.data.tables.reading import read_table
from visp_trl.data.tables.sources import table_files
from visp_trl.data.tables.user_split import splits_of_tables


def splits_of(folder, **columns):
    pd.DataFrame({"text": ["a", "b", "c"], **columns}).to_csv(folder / "table.csv", index=False)
    return [record.cells.get("split") for record in read_table(folder / "table.csv", ("text",), ("split", "image"))]


def photos(folder, *names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(folder / name, seed)
    return folder


@pytest.mark.parametrize(
    "columns",
    [
        {"split": ["Training set", "val2017", "held-out"]},
        {"subset": ["train", "dev", "TEST"]},
        {"Usage": ["Training", "validation_matched", "PrivateTest"]},
        {"belongs to": ["train", "val", "holdout"]},
        {"is_val": [0, 1, 0], "is_test": [False, False, True]},
        {"used_for_validation": ["F", "T", "F"], "test": ["", "", "test"]},
        {"val_flag": [0, 1, 0], "is_test_image": [0, 0, 1]},
        {"type": ["trainval", "minival", "testmini"]},
        {"source": ["coco_train", "coco_val", "coco_test"]},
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
        {"topic": ["test", "exam", "quiz"], "valid": [True] * 3, "passed_test": [0, 1, 1]},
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
        ({"train_or_test": [0, 0, 1]}, "do not say which"),
        ({"is_valid": [0, 0, 1]}, "or sound ones"),
        ({"subset": ["train", "train", "test"], "is_train": [0, 1, 1]}, "split it differently"),
        ({"image": ["a.jpg", "b.jpg", "test/c.jpg"]}, "2 others, such as a.jpg"),
    ],
)
def test_a_doubt_about_the_split_is_named(tmp_path, columns, doubt):
    with pytest.raises(UserError, match=doubt):
        splits_of(tmp_path, **columns)


def test_a_table_whose_name_has_another_word_for_train_is_a_doubt():
    topics, doubtful = ["train_station.csv", "bus_stop.csv"], ["posts_train.csv", "posts_unseen.csv"]
    assert splits_of_tables(topics, topics) == {}
    with pytest.raises(UserError, match=r"posts_unseen\.csv may mean that its rows are held out"):
        splits_of_tables(doubtful, doubtful)


def test_photos_keep_the_split_of_folders_at_any_depth(tmp_path):
    rows = read_examples(photos(tmp_path, "images/train/cats/a.png", "images/Test set/b.png"))
    assert {row["id"]: row["split"] for row in rows} == {"a.png": "train", "b.png": "test"}


def test_sidecars_and_our_own_output_leave_a_folder_of_photos_one(tmp_path):
    photos(tmp_path, "a.jpg", "b.jpg")
    for name in ("a.jpg.json", "b.json", "a.jpg.supplemental-metadata.json", "metadata.json"):
        (tmp_path / name).write_text('{"title": "a.jpg"}')
    write_lines(tmp_path / "comments.jsonl", [{"id": "a.jpg", "prediction": "nice"}])
    assert [row["id"] for row in read_examples(tmp_path)] == ["a.jpg", "b.jpg"] and table_files(tmp_path) == []
    (tmp_path / "comments.jsonl").write_text('{"photo": "a.jpg"}\n')
    with pytest.raises(UserError, match="has no `image` column"):
        read_examples(tmp_path)


def test_a_photos_name_may_start_with_a_space_or_be_latin_1(tmp_path):
    names = [" a.png", "a.png", os.fsdecode(b"caf\xe9.png")]
    rows = [row for split in load_posts(photos(tmp_path, *names)).values() for row in split]
    found = {row["id"]: Path(row["image"]).read_bytes() for row in rows}
    ids = ["./ a.png", "a.png", "caf\\xe9.png"]
    assert [found[name] for name in ids] == [(tmp_path / name).read_bytes() for name in names]


"""What that release's own code held out of `varied_answers`."""
