"""A folder of tables, or a saved data set, is read whole and with its splits."""

from pathlib import Path

import datasets
import pandas as pd
import pytest
from PIL import Image

from visp_trl import UserError
from visp_trl.data.examples import read_examples
from visp_trl.data.images import load_image
from visp_trl.data.tables.reading import read_table
from visp_trl.data.tables.sources import table_files


def write(folder, *names):
    """A table of one row under each name, whose text is that name."""
    for name in names:
        path, frame = folder / name, pd.DataFrame({"text": [name]})
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".xlsx":
            frame.to_excel(path, index=False)
        elif path.suffix == ".jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            frame.to_csv(path, index=False)


def splits(source):
    return {record.cells["text"]: record.cells.get("split") for record in read_table(source, ("text",), ("split",))}


@pytest.mark.parametrize(
    "expected",
    [
        {"train.csv": "train", "Testing.xlsx": "test", "eval.jsonl": "validation"},
        {"data/train-00000-of-00002.csv": "train", "data/test-00001-of-00002-9f3a.csv": "test"},
        {"train/a.csv": "train", "train/b.csv": "train", "val/a.csv": "validation", "test.txt": "test"},
        {"posts_train.csv": "train", "postsTest.csv": "test", "posts-val-2.csv": "validation"},
        {"train2017/a.csv": "train", "val2017/a.csv": "validation", "Held-out set.csv": "test"},
        {"train_delays.csv": None, "contest.csv": None, "train-2024.csv": None},
        {"data.jsonl": None, "more.jsonl": None},
    ],
    ids=["names", "shards", "subfolders", "one stem", "other spellings", "topics", "not prepared"],
)
def test_every_table_is_read_with_the_split_that_its_name_gives(tmp_path, expected):
    write(tmp_path, *expected, "README.txt", "~$Testing.xlsx", ".hidden.csv")
    assert splits(tmp_path) == expected
    assert sorted(table_files(tmp_path)) == sorted(tmp_path / name for name in expected)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("data.jsonl", "test.jsonl"), "test.jsonl has a split, and .*data.jsonl has none"),
        (("posts.csv", "posts_test.csv"), "posts_test.csv may mean that its rows are held out"),
        (("train_delays.csv", "driving_test_fails.csv"), "driving_test_fails.csv may mean"),
        (("train.csv", "test.xls"), "test.xls is not a table that can be read"),
        (("train.csv", "test.csv.gz"), "test.csv.gz is not a table that can be read"),
        (("train.csv", "test.parquet"), "test.parquet is not a readable Parquet file"),
    ],
)
def test_no_table_of_a_folder_is_passed_over(tmp_path, names, message):
    write(tmp_path, *names)
    with pytest.raises(UserError, match=message):
        splits(tmp_path)


def test_prepared_data_is_its_one_table(tmp_path, caplog):
    write(tmp_path, "data.jsonl", "dropped.jsonl", "posts.csv")
    assert splits(tmp_path) == {"data.jsonl": None} and "and not posts.csv" in caplog.text
    assert table_files(tmp_path) == table_files(tmp_path / "data.jsonl") == [tmp_path / "data.jsonl"]
    assert table_files("owner/name") == []


def test_an_imagefolder_with_a_table_in_each_split_or_one_for_all(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / split / "0.png")
        (tmp_path / split / "metadata.csv").write_text("file_name,target,text\n0.png,t,x\n")
    expected = [(str(tmp_path / split / "0.png"), split) for split in ("test", "train")]
    assert [(row["image"], row["split"]) for row in read_examples(tmp_path)] == expected
    for path in table_files(tmp_path):
        path.unlink()
    (tmp_path / "metadata.csv").write_text("file_name,target,text\ntest/0.png,t,x\ntrain/0.png,t,y\n")
    assert [(row["image"], row["split"]) for row in read_examples(tmp_path)] == expected


def test_a_saved_data_set_is_read_and_its_damage_is_mended_or_named(tmp_path):
    posts = datasets.Dataset.from_dict({"image": [Image.new("RGB", (4, 4), "teal")], "target": ["t"], "text": ["x"]})
    posts.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=posts, testing=posts).save_to_disk(tmp_path / "two")
    (row,) = read_examples(tmp_path / "one")
    assert "split" not in row
    Path(row["image"]).write_bytes(b"cut")
    rows = read_examples(tmp_path / "two")
    assert [row["split"] for row in rows] == ["train", "test"]
    assert load_image(rows[0]["image"]).getpixel((0, 0)) == (0, 128, 128)

    files = table_files(tmp_path / "two")
    assert files == sorted(path for path in (tmp_path / "two").rglob("*") if path.is_file())
    shard = next(path for path in files if path.suffix == ".arrow")
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(UserError, match="two is a damaged `save_to_disk` folder"):
        read_examples(tmp_path / "two")
