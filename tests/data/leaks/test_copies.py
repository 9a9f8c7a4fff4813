"""Only true copies of held-out rows are left out of training."""

import pytest
from files import answers, read_lines, write_lines
from PIL import Image, ImageDraw, ImageFont

from visp_trl import UserError
from visp_trl.context.extraction import fill_context
from visp_trl.data.leaks.image_copies import copies_of, image_groups, perceptual_hashes
from visp_trl.data.leaks.left_out import without_learnt
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.splits import by_split, split_rows
from visp_trl.data.task import choose_task
from visp_trl.migrations.splits import image_groups_0_2
from visp_trl.reports.scored_rows import ScoredRows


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


def test_a_short_answer_to_another_picture_is_no_copy(tmp_path):
    rows = [row | {"split": "train" if at < 9 else "test"} for at, row in enumerate(answers(tmp_path, 12))]
    assert split_rows(rows, 0) == rows
    Provenance(ExampleHashes.of(rows[:9])).save(tmp_path)
    assert without_learnt(rows[8:], Provenance.read(tmp_path), "test")[1].ids == ["8"]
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
    with pytest.raises(UserError, match=r"3 of the 3 training rows.* 3 have a held-out row's text"):
        split_rows(rows, 0)
    assert len(split_rows([row | {"linked_by": "nothing"} for row in rows], 0)) == 4
    with pytest.raises(UserError, match="3 have a held-out row's image"):
        split_rows([row | {"text": row["id"], "image": rows[0]["image"]} for row in rows], 0)


def test_receipts_of_one_shop_differ_and_their_copies_are_found(tmp_path):
    receipts = [receipt(tmp_path, number) for number in range(1, 9)]
    assert len(set(image_groups_0_2(receipts))) == 1
    groups = image_groups([*receipts, smaller_copy(receipts[2])])
    assert len(set(groups)) == 8 and groups[2] == groups[8]
    assert copies_of(receipts[:4], [smaller_copy(receipts[0]), *receipts[3:6]]) == [True, True, False, False]


def test_a_record_knows_learnt_pictures_and_no_unseen_receipt(tmp_path):
    receipts, photo = [receipt(tmp_path, number) for number in range(1, 9)], answers(tmp_path, 1)[0]["image"]
    Provenance(ExampleHashes.of({"image": path} for path in [photo, *receipts[:5]])).save(tmp_path)
    assert Provenance.read(tmp_path).trained.shows([smaller_copy(photo), *receipts]) == [True] * 6 + [False] * 3


def test_a_record_of_hashes_alone_needs_an_equal_one_for_a_document(tmp_path):
    paths = [receipt(tmp_path, 1), answers(tmp_path, 1)[0]["image"]]
    assert ExampleHashes(pictures=frozenset(perceptual_hashes(paths))).shows(paths) == [True, True]
    assert ExampleHashes(pictures=frozenset(value ^ 3 for value in perceptual_hashes(paths))).shows(paths) == [
        False,
        True,
    ]


def test_a_reading_task_keeps_the_ocr_text_that_holds_its_answer(tmp_path):
    rows = answers(tmp_path, 1, text="25 Dec 2018", ocr="Date: 25 Dec 2018", split="test")
    for template, kept in (("Which date is in {ocr}?", "Date: 25 Dec 2018"), ("Be sarcastic on {ocr}", ""), (None, "")):
        assert fill_context(rows, {}, task=choose_task(None, template))[0]["ocr"] == kept
        assert ScoredRows.of("table", rows, "test", 0, choose_task(None, template)).rows[0]["ocr"] == kept
