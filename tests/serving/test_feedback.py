"""The file that `visp serve --feedback` adds to."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from files import read_lines
from PIL import Image

from visp_trl import UserError
from visp_trl.data.rows import clean_rows
from visp_trl.data.tables.reading import read_table
from visp_trl.generation.selection import Candidate
from visp_trl.serving.feedback import FeedbackFile
from visp_trl.serving.rounds import Round

PAIR = {"image": "a.png", "chosen": "good", "rejected": "bad"}
LINE = json.dumps(PAIR)


@pytest.fixture
def post(tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "upload.PNG")
    return {"image": str(tmp_path / "upload.PNG"), "target": "007", "ocr": "", "objects": ["cup", "spoon"]}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "liked.jsonl"


def pairs(file):
    return [(line["chosen"], line["rejected"]) for line in read_lines(file)]


def test_the_table_reader_reads_it_after_a_move_and_without_the_upload(post, tmp_path):
    feedback = FeedbackFile(tmp_path / "first" / "liked.jsonl")
    feedback.add(post, 'Two\nlines\u2028and "half" an emoji\ud83d', "NA")
    feedback.add(post | {"target": ""}, "नमस्ते", "bad")
    content = (tmp_path / "upload.PNG").read_bytes()
    (tmp_path / "upload.PNG").unlink()
    moved = (tmp_path / "first").rename(tmp_path / "second")

    first, second = clean_rows(read_table(moved / "liked.jsonl", list(PAIR), ("target", "ocr", "objects")), list(PAIR))
    (kept,) = (moved / "liked_pictures").glob("*.png")
    assert kept.read_bytes() == content
    expected = {"image": str(kept), "id": "row-1", "chosen": 'Two\nlines\u2028and "half" an emoji', "rejected": "NA"}
    assert first == post | expected
    assert (second["image"], second["target"], second["chosen"]) == (str(kept), None, "नमस्ते")


@pytest.mark.parametrize("before", ["", "\n", LINE, f"{LINE}\n", f"\ufeff{LINE}\r\n{LINE}"])
def test_what_is_there_stays(before, post, file):
    file.write_bytes(before.encode())
    FeedbackFile(file).add(post, "new", "old")
    assert file.read_bytes().startswith(before.encode())
    chosen = [record.cells["chosen"] for record in read_table(file, list(PAIR))]
    assert chosen == ["good"] * before.count(LINE) + ["new"]


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (f'{LINE}\n{{"image": "a.p'.encode(), "line 2 is not valid JSON"),
        (b'{"image": "a.png", "text": "a post"}\n', "line 1 has no `chosen`"),
        (f"[{LINE}]".encode(), "not one object a line"),
        (json.dumps(PAIR, indent=2).encode(), "not one object a line"),
        (json.dumps(PAIR | {"split": "train"}).encode(), "has a `split`"),
        (LINE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_a_new_line_would_spoil_is_refused(before, message, file):
    file.write_bytes(before)
    with pytest.raises(UserError, match=message):
        FeedbackFile(file)
    assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]


def test_a_place_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "folder.jsonl").mkdir()
    (tmp_path / "liked_pictures").touch()
    for name in ("folder.jsonl", "liked.jsonl", "liked_pictures/below.jsonl"):
        with pytest.raises(UserError, match=r"Cannot write .* Name another --feedback"):
            FeedbackFile(tmp_path / name)


def test_a_prompt_field_may_not_hide_a_side_of_the_pair(file):
    with pytest.raises(UserError, match="a field `chosen`"):
        FeedbackFile(file).check_fields(["target", "chosen"])


def test_a_full_disk_leaves_the_file_as_it_was_and_the_pick_open(post, file, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file.write_text(LINE)
    written = Round(post, [Candidate("a"), Candidate("b")])
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"Not saved.*No space left"):
        patch.setattr(os, "fsync", full)
        written.pick(1, FeedbackFile(file))
    assert file.read_text() == LINE
    written.pick(1, FeedbackFile(file))
    assert pairs(file) == [("good", "bad"), ("b", "a")]


def test_servers_may_share_a_file(post, file):
    writers = [FeedbackFile(file) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda at: writers[at].add(post, str(at) * 20_000, "bad"), range(8)))
    assert sorted(pairs(file)) == [(str(at) * 20_000, "bad") for at in range(8)]


@pytest.mark.parametrize(("place", "expected"), [(0, ("top", "third")), (2, ("third", "top")), (3, ("last", "top"))])
def test_a_pick_is_paired_once_with_the_best_of_the_rest(place, expected, post, file):
    written, feedback = Round(post, [Candidate(text) for text in ("top", "", "third", "last")]), FeedbackFile(file)
    with pytest.raises(UserError, match="nothing to compare"):
        written.pick(1, feedback)
    written.pick(place, feedback)
    with pytest.raises(UserError, match="already"):
        written.pick(place, feedback)
    assert pairs(file) == [expected]


def test_a_typed_comment_must_be_new(post, file):
    written, feedback = Round(post, [Candidate("top"), Candidate("next")]), FeedbackFile(file)
    written.improve(" my\u00a0own ", feedback)
    refusals = {" ": "Type a better", "my own": "saved already", "top ": "wrote that", "x" * 100_001: "over the limit"}
    for text, message in refusals.items():
        with pytest.raises(UserError, match=message):
            written.improve(text, feedback)
    assert pairs(file) == [("my own", "top")]


def test_undo_takes_back_its_own_line_and_no_other(post, file, tmp_path):
    (kept := tmp_path / "kept.jsonl").write_bytes(before := f"\ufeff{LINE}\r\n".encode())
    kept.chmod(0o600)
    file.symlink_to(kept)
    written, feedback = Round(post, [Candidate("top"), Candidate("next\u2028line")]), FeedbackFile(file)
    written.pick(1, feedback)
    written.improve("mine", feedback)
    FeedbackFile(file).add(post, "another", "server's")
    written.undo_pick(feedback)
    written.undo_typed(0, feedback)
    assert json.loads(kept.read_bytes().removeprefix(before))["chosen"] == "another"
    assert file.is_symlink() and kept.stat().st_mode & 0o777 == 0o600
    with pytest.raises(UserError, match="no longer has that pair"):
        feedback.remove(post, "mine", "top")
