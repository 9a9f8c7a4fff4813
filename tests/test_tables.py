import io
import json

import datasets
import numpy as np
import pandas as pd
import pytest
from helpers import write_lines
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from visp_trl import UserError, load_posts
from visp_trl.data.images import image_problem, load_image
from visp_trl.data.posts import read_posts
from visp_trl.data.splits import assign_splits
from visp_trl.data.tables import read_table

CLEAN = 'id,image,target,text\n859708103670980612,pics/a.png,NA,"Oh, {great} ""café"""\n007,pics/a.png,null,1.50\n'
EXPECTED = [("859708103670980612", "NA", 'Oh, {great} "café"'), ("007", "null", "1.50")]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pics").mkdir()
    Image.new("RGB", (8, 8), "red").save(tmp_path / "pics/a.png")
    return tmp_path


def read(folder, text, name="posts.csv", **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_posts(folder / name, **options)


def separated(separator):
    return pd.read_csv(io.StringIO(CLEAN), dtype=str, na_filter=False).to_csv(sep=separator, index=False)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        separated(";"),
        "sep=;\n" + separated(";"),
        separated("\t"),
        separated("|"),
        CLEAN.replace("id,image,target,text", " ID , Image,TARGET ,Text"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        "My posts, with text and more,,\n\n" + CLEAN,
        CLEAN.replace("pics/", ".\\pics\\"),
        CLEAN.replace("\n", ",,\n"),
    ],
    ids=[
        "clean",
        "excel",
        "semicolons",
        "sep line",
        "tabs",
        "bars",
        "header",
        "empty rows",
        "title",
        "windows",
        "empty columns",
    ],
)
def test_files_as_people_save_them(folder, text):
    image = str(folder / "pics/a.png")
    assert read(folder, text) == [{"id": a, "image": image, "target": b, "text": c} for a, b, c in EXPECTED]


def test_a_workbook(folder):
    frame, path = pd.read_csv(io.StringIO(CLEAN), dtype=str, na_filter=False), folder / "posts.xlsx"
    frame.to_excel(path, index=False, startrow=2, startcol=1)
    assert read_posts(path) == read(folder, CLEAN)
    with pd.ExcelWriter(path, mode="a") as book:
        frame.to_excel(book, sheet_name="Old")
    with pytest.raises(UserError, match="several sheets"):
        read_posts(path)
    with pytest.raises(UserError, match="not a readable workbook"):
        read(folder, CLEAN, "posts.xlsx")


@given(
    st.lists(st.text("ab1 ,;\t\"'{}é\n", min_size=1).filter(lambda cell: cell == cell.strip()), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_any_cell_survives_a_spreadsheet(tmp_path_factory, cells, separator):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    pd.DataFrame({"target": "x", "text": cells}).to_csv(path, sep=separator, index=False)
    assert [record.cells["text"] for record in read_table(path, ("target", "text"))] == cells


def test_json_keeps_long_ids_and_tells_null_from_empty(folder):
    row = {"image": "pics/a.png", "target": 7, "text": "x"}
    rows = [
        row | {"id": 859708103670980612, "ocr": None, "objects": []},
        row | {"id": None, "ocr": "", "objects": "a, b, a"},
    ]
    for text, name in ((json.dumps(rows, indent=1), "p.json"), ("\n\n".join(map(json.dumps, rows)), "p.jsonl")):
        found = [(one["id"], one["target"], one["ocr"], one["objects"]) for one in read(folder, text, name)]
        assert found == [("859708103670980612", "7", None, []), ("row-2", "7", "", ["a", "b"])]


def test_parquet_with_an_image_column_and_a_folder_of_splits(folder):
    for name, colour in (("train-00000", "blue"), ("dev", "lime")):
        table = {"image": [Image.new("RGB", (4, 4), colour)], "target": ["t"], "text": [name]}
        datasets.Dataset.from_dict(table).to_parquet(folder / f"{name}.parquet")
    splits = load_posts(folder)
    assert load_image(splits["train"][0]["image"]).getpixel((0, 0)) == (0, 0, 255)
    assert (splits["validation"][0]["text"], len(splits["test"])) == ("dev", 0)


def test_columns_can_be_mapped(folder):
    rows = read(
        folder, "Photo,target,text,My Comment\npics/a.png,t,old,new\n", columns={"image": "photo", "text": "My Comment"}
    )
    assert (rows[0]["text"], rows[0]["original_text"]) == ("new", "old")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,targt,text\na,b,c\n", "no `target` column.*Did you mean targt.*--columns target=NAME"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN + "1,pics/a.png,t,one, two\n", "Expected 4 fields in row 4"),
        (CLEAN + '1,pics/a.png,t,"great" day\n', "not a well-formed table"),
        (CLEAN.replace("id,", "Text,"), "two columns"),
        ("image,target,text\n", "has no rows"),
        (CLEAN + "1,pics/a.png,t," + "x" * 100_001, "row 4: `text` is over the limit"),
        (CLEAN + "1,pics/a.png,t," + "x" * 200_000, "cell over 100,000"),
        ("image,target,text,split\npics/a.png,t,x,holdout\n", "row 2: split 'holdout'"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_bad_table_names_the_cause(folder, text, message):
    with pytest.raises(UserError, match=message):
        read(folder, text)


def test_all_bad_rows_are_listed_and_dropped_only_on_request(folder, caplog):
    Image.effect_noise((99, 99), 50).save(folder / "cut.jpg")
    (folder / "cut.jpg").write_bytes((folder / "cut.jpg").read_bytes()[:-900])
    text = "Title\n" + CLEAN + "\n1,gone.png,t,x\n2,cut.jpg,t,x\n3,pics/a.png,,x\n007,pics/a.png,t,x\n"
    with pytest.raises(UserError) as error:
        read(folder, text)
    for expected in (
        f"row 6: image {folder / 'gone.png'} does not",
        "row 7: image",
        "row 8: `target` is empty",
        "row 9: id 007",
    ):
        assert expected in str(error.value)
    assert len(read(folder, text, skip_bad_rows=True)) == 2
    assert "4 of 6 rows" in caplog.text


def test_the_default_split_is_seeded_and_keeps_equal_texts_together(folder):
    rows = [
        {"image": "pics/a.png", "target": "t", "text": f"Post {index // 2}" + "!" * (index % 2)} for index in range(100)
    ]
    path = write_lines(folder / "p.jsonl", rows)
    splits = load_posts(path)
    assert [len(split) for split in splits.values()] == [80, 10, 10]
    assert len({text.rstrip("!") for text in splits["test"]["text"]}) == 5
    assert list(load_posts(path)["test"]) == list(splits["test"]) != list(load_posts(path, seed=1)["test"])


@given(st.lists(st.integers(0, 30), min_size=1), st.integers(0, 9))
def test_a_group_never_spans_splits_and_training_is_never_empty(groups, seed):
    splits = assign_splits(groups, seed)
    assert len(set(zip(groups, splits, strict=True))) == len(set(groups))
    assert "train" in splits


def test_odd_images_are_read_as_a_viewer_shows_them(tmp_path):
    def shown(image, name, **options):
        image.save(tmp_path / name, **options)
        assert image_problem(str(tmp_path / name)) is None
        return load_image(tmp_path / name)

    assert shown(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "cmyk.jpg").getpixel((0, 0)) == pytest.approx(
        (255, 0, 0), abs=2
    )
    assert shown(Image.fromarray(np.full((8, 8), 0x8000, np.uint16)), "deep.png").getpixel((0, 0)) == (128, 128, 128)
    assert shown(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "clear.png").getpixel((0, 0)) == (255, 255, 255)
    frames = {"save_all": True, "append_images": [Image.new("RGB", (8, 8), "blue")]}
    assert shown(Image.new("RGB", (8, 8), "red"), "moving.gif", **frames).getpixel((0, 0)) == (255, 0, 0)
    sideways, exif = Image.new("RGB", (4, 2)), Image.Exif()
    sideways.putpixel((0, 0), (255, 255, 255))
    exif[0x0112] = 6  # a viewer turns it clockwise
    upright = shown(sideways, "turned.png", exif=exif)
    assert (upright.size, upright.getpixel((1, 0))) == ((2, 4), (255, 255, 255))


def test_an_oversized_image_is_refused_before_it_is_decoded(tmp_path):
    (tmp_path / "huge.pbm").write_bytes(b"P4 12000 12000 ")
    assert "over the limit of 120 megapixels" in image_problem(str(tmp_path / "huge.pbm"))
