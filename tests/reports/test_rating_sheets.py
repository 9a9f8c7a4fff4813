"""Blind sheets for human raters are written, and their ratings are read back."""

import json

import pytest
from files import write_lines
from openpyxl import load_workbook

from visp_trl import UserError
from visp_trl.reports.rating_sheets import write_sheet
from visp_trl.reports.ratings import import_ratings, ratings_summary

FORMULA = '=hyperlink("x")'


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
        for cell in row[4:9]:
            cell.value = low if row[3].value == FORMULA else high
    book.save(path)
    return path


def test_a_rating_may_be_in_any_digits_but_must_be_whole(tmp_path):
    items = {f"x_{number}": {"id": str(number), "systems": ["model"]} for number in range(2)}
    (tmp_path / "key.json").write_text(json.dumps({"format_version": 1, "systems": ["model"], "items": items}))
    sheet, header = tmp_path / "sheet.csv", "item;fluent;on_target;sarcastic\n"
    sheet.write_text(header + "x_0;\uff11;2,00;3E+00\nx_1;\u0664;5.0;3\n", encoding="utf-8")
    criteria = import_ratings(tmp_path, [sheet])["criteria"]
    assert [criterion["systems"]["model"]["mean"] for criterion in criteria.values()] == [2.5, 3.5, 3]
    sheet.write_text(header + "x_0;2,5;nan;6\n")
    with pytest.raises(UserError, match=r"(?s)'2,5'.*'nan'.*'6'"):
        import_ratings(tmp_path, [sheet])


def test_the_sheet_is_blind_shuffled_and_text(visp, refused, command, tmp_path):
    visp(*command)
    sheet = load_workbook(tmp_path / "out/sheet.xlsx").active
    rows = list(sheet.iter_rows(min_row=3))
    assert len(rows) == len(sheet._images) == 12  # a copy shares its row with the reference
    assert {row[3].data_type for row in rows} == {"s"}
    order = [row[3].value == FORMULA for row in rows]
    assert sum(order) == 6 and order not in ([True, False] * 6, sorted(order), sorted(order, reverse=True))
    assert [row[1].value for row in rows] == sorted([*range(1, 7)] * 2)  # a picture's comments stand together
    assert not {"formula", "copy", "references"} & {cell.value for row in sheet for cell in row}
    assert "may hold" in refused(*command)


def test_ratings_return_to_their_systems_from_a_workbook_or_a_csv(visp, refused, command, tmp_path):
    visp(*command)
    folder = tmp_path / "out"
    assert "Fill in" in refused("import-ratings", folder, folder / "sheet.xlsx")
    first = filled(folder, tmp_path / "first.xlsx", 1, 5)
    rows = list(load_workbook(filled(folder, tmp_path / "x.xlsx", 2, 3)).active.iter_rows(min_row=3, values_only=True))
    lines = ["Ratings;;;", "Item;Fluent;On Target;Sarcastic", *(f"{row[0]};{row[4]};; {row[6]}" for row in rows[::-1])]
    (tmp_path / "second.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    visp("import-ratings", folder, first, tmp_path / "second.csv")
    criteria = json.loads((folder / "ratings.json").read_text())["criteria"]
    means = {name: system["mean"] for name, system in criteria["fluent"]["systems"].items()}
    assert means == {"formula": 1.5, "copy": 4, "references": 4}
    assert criteria["on_target"]["differences"]["copy"] == {"mean": -4, "interval": [-4, -4]}

    (tmp_path / "bad.csv").write_text("\n".join([*lines[:3], lines[2], "x1;1;1;1", f"{rows[0][0]};good;;"]))
    message = refused("import-ratings", folder, tmp_path / "bad.csv")
    assert all(part in message for part in ("row 4", "repeated", "not in this key", "row 6: `fluent` is 'good'"))


def test_systems_are_shown_in_one_spelling_and_a_post_needs_no_target(posts, tmp_path):
    systems = {"natural": ["It\u2019s great, isn't it."], "tokenised": ["it 's great , is n't it"]}
    assert write_sheet(systems, [{"id": "1", "image": posts[0]["image"]}], 1, 0, tmp_path) == 1
    header, row = load_workbook(tmp_path / "sheet.xlsx").active.iter_rows(min_row=2, values_only=True)
    assert (*header[-3:], *row[2:4]) == ("fits_picture", "own_joke", "rank", "(none)", "it's great, isn't it")


def test_good_is_all_four_for_one_rater_and_agreement_allows_for_chance(tmp_path):
    items = {f"{name}{n}": {"id": str(n), "systems": [name]} for name in "ab" for n in range(4)}
    (tmp_path / "key.json").write_text(json.dumps({"format_version": 1, "systems": ["a", "b"], "items": items}))
    sheets = [tmp_path / "first.csv", tmp_path / "second.csv"]
    for sheet, fits in zip(sheets, ("44451111", "55333333"), strict=True):
        lines = [f"{item},5,4,4,{fit}" for item, fit in zip(items, fits, strict=True)]
        sheet.write_text("\n".join(["item,fluent,on_target,sarcastic,fits picture", *lines]))
    report = import_ratings(tmp_path, sheets)
    good = report["good"]
    assert [good["systems"][name]["mean"] for name in "ab"] == [0.75, 0]
    assert good["systems"]["b"]["interval"] == pytest.approx([0, 0.4899], abs=1e-4)
    assert good["differences"]["b"] == {"mean": 0.75, "interval": [0.5, 1]}
    (agreement,) = report["agreement"]
    assert agreement["on"]["good"] == {"items": 8, "share": 0.75, "kappa": 0.5}
    assert agreement["on"]["fluent"] == {"items": 8, "share": 1, "kappa": None}
    assert "+75 (+50 to +100) points  a - b" in ratings_summary(report)
    assert report["sharp"] is report["preferred"] is None  # a sheet of four marks


def test_another_task_has_marks_of_its_own(command, visp, tmp_path):
    visp(*command, "--task", "custom")
    book = load_workbook(tmp_path / "out/sheet.xlsx")
    assert [cell.value for cell in book.active[2][4:]] == ["fluent", "helpful", "fits_picture", "rank"]
    for row in book.active.iter_rows(min_row=3):
        for cell in row[4:7]:
            cell.value = 2 if row[3].value == FORMULA else 5
    book.save(tmp_path / "rater.xlsx")
    report = import_ratings(tmp_path / "out", [tmp_path / "rater.xlsx"])
    assert [report["good"]["systems"][name]["mean"] for name in ("formula", "copy")] == [0, 1]
    assert "sharp" not in ratings_summary(report)


def test_sharp_needs_all_five_and_a_ranking_gives_preferences(tmp_path):
    items = {f"{name}{n}": {"id": str(n), "systems": [name]} for n in range(3) for name in "ab"}
    items["both"] = {"id": "3", "systems": ["a", "b"]}
    (tmp_path / "key.json").write_text(json.dumps({"format_version": 1, "systems": ["a", "b"], "items": items}))

    def sheet(name, fits, jokes, ranks):
        lines = [f"{item},5,4,4,{','.join(cells)}" for item, *cells in zip(items, fits, jokes, ranks, strict=True)]
        (tmp_path / name).write_text("\n".join(["item,fluent,on_target,sarcastic,fits_picture,Own joke,Rank", *lines]))
        return tmp_path / name

    first = sheet("first.csv", "5555355", "5342551", "1212111")
    second = sheet("second.csv", "5555355", "5332551", "21 1   ")  # its one whole ranking is of the first picture
    report = import_ratings(tmp_path, [first, second])
    assert [report["good"]["systems"][name]["mean"] for name in "ab"] == [0.75, 1]
    assert [report["sharp"]["systems"][name]["mean"] for name in "ab"] == [(1 + 0.5) / 4, 1 / 4]
    shares = report["preferred"]["shares"]
    assert (shares["a"]["b"]["mean"], shares["b"]["a"]["mean"]) == ((0.5 + 1 + 0.5 + 0.5) / 4, 0.375)
    assert shares["a"]["b"]["interval"] == pytest.approx([0.2194, 0.9081], abs=1e-4)
    assert "62% (22% to 91%)  a to b" in ratings_summary(report)
    with pytest.raises(UserError, match="`rank` is '5', not a whole number from 1 to 2"):
        import_ratings(tmp_path, [sheet("marked.csv", "5" * 7, "5" * 7, "5111111")])
