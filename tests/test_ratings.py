import json

import pytest
from helpers import write_lines
from openpyxl import load_workbook

FORMULA = '=HYPERLINK("x")'


@pytest.fixture
def command(posts, tmp_path):
    rows = [row | {"split": "test"} for row in posts[:8]]
    files = [
        write_lines(tmp_path / f"{name}.jsonl", [{"id": row["id"], "prediction": write(row)} for row in rows])
        for name, write in (("formula", lambda row: FORMULA), ("copy", lambda row: row["text"]))
    ]
    data = write_lines(tmp_path / "data.jsonl", rows)
    return ["rating-sheet", "--predictions", *files, "--data", data, "--posts", 6, "--output_dir", tmp_path / "out"]


def filled(folder, path, low, high):
    book = load_workbook(folder / "sheet.xlsx")
    for row in book.active.iter_rows(min_row=3):
        for cell in row[4:]:
            cell.value = low if row[3].value == FORMULA else high
    book.save(path)
    return path


def test_the_sheet_is_blind_shuffled_and_text(visp, refused, command, tmp_path):
    visp(*command)
    sheet = load_workbook(tmp_path / "out/sheet.xlsx").active
    rows = list(sheet.iter_rows(min_row=3))
    assert len(rows) == len(sheet._images) == 12  # a copy shares its row with the reference
    assert {row[3].data_type for row in rows} == {"s"}
    order = [row[3].value == FORMULA for row in rows]
    assert sum(order) == 6 and order not in ([True, False] * 6, sorted(order), sorted(order, reverse=True))
    assert not {"formula", "copy", "references"} & {cell.value for row in sheet for cell in row}
    assert "may hold" in refused(*command)


def test_ratings_return_to_their_systems_from_a_workbook_or_a_csv(visp, refused, command, tmp_path):
    visp(*command)
    folder = tmp_path / "out"
    assert "Fill in" in refused("import-ratings", folder, folder / "sheet.xlsx")
    first = filled(folder, tmp_path / "first.xlsx", 1, 5)
    rows = list(load_workbook(filled(folder, tmp_path / "x.xlsx", 2, 3)).active.iter_rows(min_row=3, values_only=True))
    lines = ["Ratings;;;", "Item;Fluent;On_target;Sarcastic", *(f"{row[0]};{row[4]};; {row[6]}" for row in rows[::-1])]
    (tmp_path / "second.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    visp("import-ratings", folder, first, tmp_path / "second.csv")
    criteria = json.loads((folder / "ratings.json").read_text())["criteria"]
    means = {name: one["mean"] for name, one in criteria["fluent"]["systems"].items()}
    assert means == {"formula": 1.5, "copy": 4, "references": 4}
    assert criteria["on_target"]["differences"]["copy"] == {"mean": -4, "interval": [-4, -4]}

    (tmp_path / "bad.csv").write_text("\n".join([*lines[:3], lines[2], "x1;1;1;1", f"{rows[0][0]};good;;"]))
    message = refused("import-ratings", folder, tmp_path / "bad.csv")
    assert all(part in message for part in ("row 4", "repeated", "not in this key", "row 6: `fluent` is 'good'"))
