"""A cell reaches the prompt and the reward as the user wrote it."""

import json
import re
from datetime import date, datetime, time, timedelta
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from files import write_lines
from openpyxl import Workbook
from openpyxl.styles.numbers import BUILTIN_FORMATS
from PIL import Image

from visp_trl import UserError, load_posts
from visp_trl.data.examples import read_examples
from visp_trl.data.tables.arrow import read_hub
from visp_trl.data.tables.numbers import NumberColumn
from visp_trl.data.tables.reading import read_table
from visp_trl.data.text import letters_key, text_key
from visp_trl.migrations.tables import released_records
from visp_trl.policies.prompts import build_prompt
from visp_trl.preparation.loading import to_dataset

SHOWN = [
    (2.5, "0.00", "2.50"),
    (2.675, "0.00", "2.68"),
    (0.15, "0%", "15%"),
    (0.1234, "0.00%", "12.34%"),
    (501, "00000", "00501"),
    (1234567.5, "#,##0", "1,234,568"),
    (12345678, r"[>=10000000]##\,##\,##\,##0;[>=100000]##\,##\,##0;##,##0", "1,23,45,678"),
    (1200, '"$"#,##0.00', "$1,200.00"),
    (-5, '"$"#,##0.00', "-$5.00"),
    (-1200, BUILTIN_FORMATS[8], "($1,200.00)"),
    (1200, BUILTIN_FORMATS[44], "$1,200.00"),
    (0, BUILTIN_FORMATS[43], "-"),
    (9.9, r"#,##0.00\ [$€-407]", "9.90 €"),
    (-0.001, "0.00", "0.00"),
    (0.5, "#.##", ".5"),
    (2500000, '0.0,,"M"', "2.5M"),
    (3, '0 "kg"', "3 kg"),
    (3, 'General" kg"', "3 kg"),
    (1, '"yes";;"no"', "yes"),
    (7, ";;;", "7"),
    (7, "@", "7"),
    (12345678, "000-00-0000", "012-34-5678"),
    (2125551234, r"[<=9999999]###\-####;\(###\)\ ###\-####", "(212) 555-1234"),
    (12345, "0.00E+00", "1.23E+04"),
    (0.0009999, "0.00E+00", "1.00E-03"),
    (12345, "##0.0E+0", "12.3E+3"),
    (1.75, "# ?/?", "1 3/4"),
    (0.5, r"#\ ?/8", "4/8"),
    (0.1 + 0.2, "General", "0.3"),
    (0.00001, "General", "0.00001"),
    (101.0, "General", "101"),
    (True, "General", "TRUE"),
    (date(2024, 1, 2), "dd/mm/yyyy", "02/01/2024"),
    (date(2024, 1, 2), BUILTIN_FORMATS[14], "2024-01-02"),
    (date(2024, 1, 2), r"[$-409]dddd\,\ mmmm\ d\,\ yyyy;@", "Tuesday, January 2, 2024"),
    (datetime(2024, 1, 2, 15, 4), "d-mmm-yy h:mm AM/PM", "2-Jan-24 3:04 PM"),
    (time(9, 5), "hh:mm", "09:05"),
    (time(0, 1, 2, 340000), "mm:ss.0", "01:02.3"),
    (timedelta(hours=26, minutes=3), "[h]:mm:ss", "26:03:00"),
]
COLUMNS = {
    "own keys": [{"cat": 1}, {"dog": {"a": 0.3}}, {}],
    "key order": [{"a": 1, "b": 2}, {"b": 2, "a": 1}, None],
    "same keys": [{"a": 1}, {"a": 2}, {"a": None}],
    "numbers": [1, 2.5, 0.3],
    "switches": [True, 1, 0],
    "long": [2**70, 1, 2],
    "mixed": ["12", 12, [1, "a"]],
    "json text": ['{"a": 1}', "null", {"a": 1}],
    "boxes": [[[0, 0, 48, 48]], [[0.5, 1]], []],
    "caption": [["a cat", "a cat"], ["a dog"], []],
    "objects": [{"bbox": [[0, 1]], "label": ["cat"]}, [{"label": "dog"}], ["dog", "dog"]],
    "mask": [[0] * 40_000, [], []],
}


@pytest.fixture
def folder(tmp_path):
    for name, colour in (("a", "red"), ("b", "green"), ("c", "blue")):
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{name}.png")
    return tmp_path


def workbook(path, **sheets):
    book = Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    book = Workbook()
    book.active.append(["answer"])
    for number, (value, code, _) in enumerate(SHOWN, 2):
        book.active.cell(number, 1, value).number_format = code
    book.save(tmp_path / "t.xlsx")
    records = read_table(tmp_path / "t.xlsx", ["answer"])
    assert [record.cells["answer"] for record in records] == [shown for *_, shown in SHOWN]
    assert [NumberColumn("answer").read(records[at].cells["answer"]) for at in (1, 2, 7)] == [2.675, 0.15, 1200]
    released = released_records(lambda: records)
    assert [record.cells["answer"] for record in released[:5]] == ["2.5", "2.675", "0.15", "0.1234", "501"]


def test_a_sheet_that_lacks_an_optional_column_is_never_dropped(folder):
    full, lacking = [["image", "target", "text"], ["a.png", "t", "x"]], [["image", "text"], ["b.png", "y"]]
    with pytest.raises(UserError, match=r"several sheets with a table \(May, June\)"):
        read_examples(workbook(folder / "t.xlsx", May=full, June=lacking))
    rows = read_examples(workbook(folder / "t.xlsx", Train=full, Test=lacking), optional_target=True)
    assert [(row["text"], row["split"]) for row in rows] == [("x", "train"), ("y", "test")]


@pytest.mark.parametrize("required", [(), ("image",)])
@pytest.mark.parametrize(
    "notes",
    [
        [["Notes"]],
        [["Source", "a survey"], ["Year", 2024]],
        [["Column", "Type"], ["image", "text"], ["chosen", "text"], ["rejected", "text"]],
        [["image", "chosen", "rejected"]],
    ],
)
def test_a_sheet_of_notes_is_passed_over(tmp_path, required, notes):
    path = workbook(tmp_path / "t.xlsx", Notes=notes, Pairs=[["image", "chosen", "rejected"], ["a.png", "x", "y"]])
    (record,) = read_table(path, required, ("image", "chosen", "rejected", "source", "text"))
    assert record.cells == {"image": "a.png", "chosen": "x", "rejected": "y"}


def test_each_cell_keeps_its_type_and_keys_whatever_the_other_rows_hold(folder):
    written = [{name: cells[at] for name, cells in COLUMNS.items()} for at in range(3)]
    rows = [row | {"image": f"{name}.png", "split": "train"} for row, name in zip(written, "abc", strict=True)]
    train = load_posts(write_lines(folder / "t.jsonl", rows))["train"]
    train.save_to_disk(folder / "saved")
    train.to_parquet(folder / "t.parquet")
    batch = train[:]
    for name, cells in COLUMNS.items():
        assert json.dumps(batch[name]) == json.dumps(list(train[name])) == json.dumps(cells)
    for found in (train, train.select([2, 1, 0]).select([2, 1, 0]), *map(read_examples, folder.glob("[st]*"))):
        assert json.dumps([{name: row[name] for name in COLUMNS} for row in found]) == json.dumps(written)


@pytest.mark.parametrize(("name", "split"), [("train", None), ("full", None), ("test", "test")])
def test_a_lone_held_out_split_keeps_its_name(folder, name, split):
    rows = datasets.Dataset.from_dict({"image": [str(folder / "a.png")]})
    datasets.DatasetDict({name: rows}).save_to_disk(folder / "saved")
    assert [row.get("split") for row in read_examples(folder / "saved")] == [split]


def test_a_json_feature_is_decoded_at_any_depth(tmp_path):
    features = {"text": datasets.Json(), "more": {"items": datasets.List(datasets.Json())}}
    rows = [{"text": "some rain", "more": {"items": [{"a": 1}, "b"]}}, {"text": 3, "more": {"items": []}}]
    datasets.Dataset.from_list(rows, features=datasets.Features(features)).to_parquet(tmp_path / "t.parquet")
    assert [record.cells for record in read_table(tmp_path / "t.parquet", ["text"])] == rows


def test_a_hub_data_set_of_json_files_is_not_retyped(tmp_path):
    rows = [{"day": "2024-01-02", "answer": 1}, {"day": "2024-01-03", "answer": 2.5}]
    write_lines(tmp_path / "train.jsonl", rows)
    assert json.dumps([row for _, row in read_hub(str(tmp_path))["train"]]) == json.dumps(rows)


def test_parquet_with_pictures_of_bytes_alone_and_a_map(folder):
    picture = (folder / "a.png").read_bytes()
    counts = pa.array([[("cat", 2)]], pa.map_(pa.string(), pa.int64()))
    pq.write_table(
        pa.table({"image": [{"bytes": picture}], "counts": counts, "size": [{"bytes": 9}]}), folder / "t.parquet"
    )
    (row,) = read_examples(folder / "t.parquet")
    assert (Path(row["image"]).read_bytes(), row["counts"], row["size"]) == (picture, {"cat": 2}, {"bytes": 9})


def test_text_must_be_text_only_where_it_is_read(folder):
    path = write_lines(
        folder / "t.jsonl", [{"image": "a.png", "text": ["one", "two"], "objects": '[{"a": 1, "b": 2}]'}]
    )
    (row,) = read_examples(path, ("image",))
    assert (row["text"], row["objects"]) == (["one", "two"], '[{"a": 1, "b": 2}]')
    with pytest.raises(UserError, match="`text` must be text"):
        read_examples(path)


def test_a_template_shows_lines_items_and_objects():
    row = {"question": "Which?\nA.  a cat", "box": [0, 0, 48, 48], "boxes": [[1, 1]], "more": {"é": None}, "count": 0}
    prompt = build_prompt(row, (), template="{question}|{box}|{boxes}|{more}|{count}")
    assert prompt == 'Which?\nA.  a cat|0, 0, 48, 48|[[1, 1]]|{"é": null}|0'


def test_nesting_has_a_limit(folder):
    rows = read_examples(write_lines(folder / "t.jsonl", [{"image": "a.png", "deep": nested(50)}]))
    assert to_dataset(rows, ["deep"])[0]["deep"] == nested(50)
    for depth in (51, 70, 100_000):
        (folder / "t.jsonl").write_text('{"image": "a.png", "deep": ' + "[" * depth + "]" * depth + "}")
        with pytest.raises(UserError, match=r"line 1.* is nested over the limit of 50"):
            read_examples(folder / "t.jsonl")


def test_a_wrong_image_folder_is_a_short_message(tmp_path):
    (tmp_path / "t.csv").write_text("image\n" + "".join(f"{number}.png\n" for number in range(500)))
    with pytest.raises(UserError, match=r"(?s)500 of 500 rows.*and 480 more.*the folder may be wrong") as error:
        read_examples(tmp_path / "t.csv")
    assert len(str(error.value).splitlines()) == 23
    assert len(Path(re.search(r"all are in (.*)\)", str(error.value))[1]).read_text().splitlines()) == 500


def test_a_picture_whose_name_starts_with_a_space(folder):
    (folder / "a.png").rename(folder / " a.png")
    (folder / "t.csv").write_text("image\n a.png\n b.png\n")
    write_lines(folder / "t.jsonl", [{"image": " a.png"}, {"image": " b.png"}])
    for table in ("t.csv", "t.jsonl"):
        assert [Path(row["image"]).name for row in read_examples(folder / table)] == [" a.png", "b.png"]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,200", "3.5"], [1200, 3.5]),
        (["1,200", "3,5"], [1.2, 3.5]),
        (["1.200", "1.200.000"], [1200, 1_200_000]),
        (["4.333", "5", "(2.25)"], [4.333, 5, -2.25]),
        (
            ["0,125", "15%", "$1,200.50", "1\u202f200", "\u22123", "TRUE", 1.234],
            [0.125, 0.15, 1200.5, 1200, -3, 1, 1.234],
        ),
    ],
)
def test_a_column_says_which_mark_is_its_decimal_point(cells, numbers):
    assert list(map(NumberColumn("score", cells).read, cells)) == numbers


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("1,200", "may be 1200 or 1.2"),
        ("1.200", "may be 1200 or 1.2"),
        ("1,2,3", "not a number"),
        ("nan", "not a number"),
    ],
)
def test_a_number_in_doubt_is_refused(cell, message):
    with pytest.raises(UserError, match=message):
        NumberColumn("score", [cell, "950"]).read(cell)


def test_other_numbers_make_another_text():
    texts = ["15.0", "1.50", "-150", "150", "1/50", "1:50", ".150", "150%", "$150", "1, 50", "15, 0"]
    assert len({text_key(f"It is {text}") for text in texts}) == len(set(map(text_key, texts))) == len(texts)
    assert text_key("Only $1,200 for 2-3 days, covid-19!") == text_key("only $ 1 , 200 for 2 - 3 days covid 19 #fun2")


def test_the_key_of_earlier_releases_matches_no_new_key_of_another_number():
    assert letters_key("Only -15.0! #fun") == "only150" != text_key("Only 150")
    assert letters_key("Great day! #fun") == text_key("great day") == "greatday"
