"""Tables are read as people save them, in every format, and a bad one names the cause."""

import io
import json

import datasets
import numpy as np
import pandas as pd
import pytest
from files import write_lines
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook
from PIL import Image

from visp_trl import UserError, load_posts
from visp_trl.data.examples import read_examples
from visp_trl.data.images import load_image
from visp_trl.data.splits import assign_splits
from visp_trl.data.tables.arrow import read_hub
from visp_trl.data.tables.reading import read_table

CLEAN = 'id,image,target,text\n859708103670980612,pics/a.png,NA,"Oh, {great} ""café"""\n007,pics/a.png,null,1.50\n'
EXPECTED = [("859708103670980612", "NA", 'Oh, {great} "café"'), ("007", "null", "1.50")]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pics").mkdir()
    Image.new("RGB", (8, 8), "red").save(tmp_path / "pics/a.png")
    return tmp_path


def read(folder, text, name="posts.csv", **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_examples(folder / name, **options)


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8))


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
        "A note\n" * 40 + CLEAN,
        CLEAN.replace("Oh, ", "Oh,\u00a0").replace("target", "target\u00a0"),
        CLEAN.replace("\n007", "\n\ufeffID,image,target,text\n007"),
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
        "long title",
        "non-breaking spaces",
        "joined files",
    ],
)
def test_files_as_people_save_them(folder, text):
    image = str(folder / "pics/a.png")
    assert read(folder, text) == [{"id": a, "image": image, "target": b, "text": c} for a, b, c in EXPECTED]


def test_a_workbook(folder):
    frame, path = pd.read_csv(io.StringIO(CLEAN), dtype=str, na_filter=False), folder / "posts.xlsx"
    frame.to_excel(path, index=False, startrow=2, startcol=1)
    assert read_examples(path) == read(folder, CLEAN)
    with pd.ExcelWriter(path, mode="a") as book:
        frame.to_excel(book, sheet_name="Old")
    with pytest.raises(UserError, match="several sheets"):
        read_examples(path)
    with pytest.raises(UserError, match="not a readable workbook"):
        read(folder, CLEAN, "posts.xlsx")


@given(
    st.lists(st.text("ab1 ,;\t\"'{}é\n", min_size=1).filter(lambda cell: cell == cell.strip()), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_any_cell_survives_a_spreadsheet(tmp_path_factory, cells, separator):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    pd.DataFrame({"target": "x", "text": cells}).to_csv(path, sep=separator, index=False)
    try:
        assert [record.cells["text"] for record in read_table(path, ("target", "text"))] == cells
    except UserError as error:
        assert "two ways" in str(error)
        assert any(separator in cell.partition("\n")[2] for cell in cells), (
            "only a line that could be a row is in doubt"
        )


def test_json_keeps_long_ids_and_tells_null_from_empty(folder):
    row = {"image": "pics/a.png", "target": 7, "text": "x"}
    rows = [
        row | {"id": 859708103670980612, "ocr": None, "objects": []},
        row | {"id": None, "ocr": "", "objects": "a, b, a"},
    ]
    for text, name in ((json.dumps(rows, indent=1), "p.json"), ("\n\n".join(map(json.dumps, rows)), "p.jsonl")):
        found = [
            (record["id"], record["target"], record["ocr"], record["objects"]) for record in read(folder, text, name)
        ]
        assert found == [("859708103670980612", "7", None, []), ("row-2", "7", "", ["a", "b", "a"])]


def test_parquet_with_an_image_column_and_a_folder_of_splits(folder):
    for seed, name in enumerate(("train-00000", "dev")):
        table = {"image": [noise(seed)], "target": ["t"], "text": [name]}
        datasets.Dataset.from_dict(table).to_parquet(folder / f"{name}.parquet")
    splits = load_posts(folder)
    assert load_image(splits["train"][0]["image"]).tobytes() == noise(0).tobytes()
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
        ("image,target,text,split\npics/a.png,t,x,spare\n", "row 2: split 'spare'"),
        ("text,target\na,t\n", "it has 'text', 'target'. Rename"),
        (CLEAN + "1,https://example.org/a.png,t,x\n", "row 4: image https://example.org/a.png is a URL"),
        (CLEAN + "1,pics/a.png,t,#NAME?\n", "row 4: `text` holds the spreadsheet error #NAME"),
        (CLEAN + '1,pics/a.png,t,"Best ever\n2,pics/a.png,t,Wow, a whole 5"\n', "row 4 can be read two ways"),
        ('image\ttarget\ttext\na\tt\t"Best\nb\tt\tfine\nc\tt\t5"\n', "row 2 can be read two ways"),
        ('image\ttarget\ttext\na\tt\t"say ""hi"""\nb\tt\t"cut sh', "row 3 has a quote that does not close"),
        ("1,pics/a.png,t,sorted up\n" + CLEAN, "row 1 looks like data, but is above the header in row 2"),
        ("image,target,text,ocr\npics/a.png,t,Oh, great,\n", "Expected 4 fields in row 2"),
        (CLEAN + "\0" * 9, "line 4 has a zero byte"),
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
    for index in range(100):
        noise(index).save(folder / f"{index}.png")
    rows = [
        {
            "image": f"{index}.png",
            "target": "t",
            "text": f"What a lovely way to start day {index // 2}" + "!" * (index % 2),
        }
        for index in range(100)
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


def test_a_tsv_without_quoting_keeps_its_quotes(folder):
    text = 'image\ttarget\ttext\npics/a.png\tt\t"Quick" service\npics/a.png\tt\t"Best ride\n'
    assert [row["text"] for row in read(folder, text, "p.tsv")] == ['"Quick" service', '"Best ride']


def test_a_comment_of_several_lines_with_commas_is_one_cell(folder):
    text = "Lovely.\nOnly 1,000,000 more, and, yes, we are done"
    assert [row["text"] for row in read(folder, f'image,target,text\npics/a.png,t,"{text}"\n')] == [text]


def test_other_sheets_are_named_and_an_error_cell_is_a_bad_row(folder, caplog):
    book = Workbook()
    for row in (["id", "image", "target", "text"], [101.0, "pics/a.png", "t", "fine"], [2, "pics/a.png", "t", "#REF!"]):
        book.active.append(row)
    lists = book.create_sheet("Lists", 0)
    lists["A1"], lists.sheet_state, book.active = "train", "hidden", 1
    book.create_sheet("Notes")["A1"] = "Collected in May"
    book.save(folder / "posts.xlsx")
    rows = read_examples(folder / "posts.xlsx", skip_bad_rows=True)
    assert [(row["id"], row["text"]) for row in rows] == [("101", "fine")]
    assert "not read: Lists, Notes" in caplog.text and "row 3: `text` holds the spreadsheet error #REF!" in caplog.text


def test_json_loses_only_the_half_of_a_cut_emoji_and_the_fraction_of_a_whole_id(folder):
    row = {"id": 101.0, "image": "pics/a.png", "target": "t", "text": "Fun 😂\ud83d", "tags": [{"a": "\ude02b"}]}
    (found,) = read(folder, json.dumps(row), "p.jsonl")
    assert (found["id"], found["text"], found["tags"]) == ("101", "Fun 😂", [{"a": "b"}])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"data": [{"text": "x"}]}', "rows inside the key `data`"),
        ('{\n "version": "1",\n "data": [\n  {"text": "x"}\n ]\n}', "rows inside the key `data`"),
        ('{"text": {"0": "x"}, "target": {"0": "t"}}', "a key for each column"),
        ('{"text": "a"}\n{"text": "b", "text": "c"}', "line 2 cannot be read: an object has the key `text` twice"),
        ('{"text": "a"}\n{"text": "b', "line 2 is not valid JSON"),
        ("[" * 100_000, "cannot be read"),
        ("", "has no rows"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_names_the_cause(folder, text, message):
    with pytest.raises(UserError, match=message):
        read(folder, text, "p.json")


def test_a_class_is_read_by_its_name(folder):
    features = {"text": datasets.Value("binary"), "label": datasets.ClassLabel(names=["sarcastic", "plain"])}
    features |= {"objects": datasets.List(datasets.ClassLabel(names=["dog", "ball"])), "ocr": datasets.Value("float32")}
    table = {"text": [b"a", b"b", b"c"], "label": [0, 1, -1], "objects": [[1], [], [0, 1]], "ocr": [float("nan")] * 3}
    dataset = datasets.Dataset.from_dict(table, features=datasets.Features(features))
    dataset.to_parquet(folder / "p.parquet")
    dataset.save_to_disk(folder / "saved")
    for source in ("p.parquet", "saved"):
        assert [list(record.cells.values()) for record in read_table(folder / source, ("text", "label"))] == [
            ["a", "sarcastic", ["ball"], None],
            ["b", "plain", [], None],
            ["c", None, ["dog", "ball"], None],
        ]


def test_a_hub_data_set_of_csv_files_is_not_retyped(tmp_path):
    (tmp_path / "train.csv").write_text(CLEAN + ",,,\n", encoding="utf-8")
    rows = read_hub(str(tmp_path))["train"]  # the library takes a folder as it takes a repository
    assert [(row["id"], row["target"], row["text"]) for _, row in rows] == [*EXPECTED, ("", "", "")]


def test_the_common_spellings_of_splits(folder):
    lines = "".join(f"pics/a.png,t,x,{name}\n" for name in ("Training", "testing", "eval", "DEV"))
    rows = read(folder, "image,target,text,split\n" + lines)
    assert [row["split"] for row in rows] == ["train", "test", "validation", "validation"]
