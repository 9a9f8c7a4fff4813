"""`visp prepare` cleans, filters and splits a table, and accounts for each dropped row."""

import json

import pytest
import torch
from files import picture, read_lines, write_lines
from smoke_runs import SMOKE

from visp_trl import load_posts, runtime
from visp_trl.data.spelling import natural_spelling, paper_spelling
from visp_trl.data.text import text_key
from visp_trl.preparation import prepare as preparing

NO_CONTEXT = ["--prompt_parts"]


@pytest.fixture
def sources(tmp_path):
    """Made-up posts in the published layouts. Posts 0 to 19 are in both sources."""
    for name in ("more_plus", "msti", "images"):
        (tmp_path / name).mkdir()
    ids = [str(931874353976938400 + index) for index in range(30)]
    lines = [
        f"{index}\t{pid}\t'it 's day {index} , yay ! # mondays'\twhy\tday {index} " for index, pid in enumerate(ids)
    ]
    lines.append(f"30\tlong\t'{'word ' * 41}'\twhy\twords")
    for name, part in (("train", lines[:20]), ("val", lines[20:25]), ("test", lines[25:])):
        (tmp_path / f"more_plus/{name}_df.tsv").write_text(
            "\n".join(["\tpid\ttext\texplanation\ttarget_of_sarcasm", *part])
        )
    for index, pid in enumerate(ids):
        picture(tmp_path / f"images/{pid}.jpg", index)
    posts = [f"it\tO\n's\tO\nday\tB-S\n{index}\tI-S\n,\tO\nyay\tO\nemoji_7\tO" for index in range(20)]
    posts += ["no\tO\ntarget\tO", "cold\tI-S\ntea\tI-S\nand\tO\nrain\tB-S\nwind\tB-S", "no\tO\nimage\tB-S"]
    blocks = [f"IMGID:{index}\n{post}\n\n" for index, post in enumerate(posts)]
    for name, part in (("train", blocks[:10]), ("val", blocks[10:20]), ("test", blocks[20:])):
        (tmp_path / "msti" / name).write_text("".join(part))
    (tmp_path / "msti/image_ids.csv").write_text("msti_id,post_id\n" + "\n".join(f"{n},{ids[n]}" for n in range(20)))
    picture(tmp_path / "images/21.jpg", 99)
    flags = [part for name in ("more_plus", "msti", "images") for part in (f"--{name}", tmp_path / name)]
    return ["prepare", *flags, *NO_CONTEXT, "--output_dir", tmp_path / "out"]


@pytest.fixture
def table(tmp_path):
    """Posts 0 to 9 have one picture, at several sizes; posts 10 to 14 one text."""
    rows = []
    for index in range(60):
        image = picture(tmp_path / f"{index}.jpg", max(index, 9), size=96 + 8 * index, quality=70)
        rows.append(
            {
                "id": f"p{index}",
                "image": image,
                "target": "it",
                "text": f"this is post {14 if 10 <= index < 15 else index}",
            }
        )
    return [
        "prepare",
        "--data",
        write_lines(tmp_path / "posts.jsonl", rows),
        *NO_CONTEXT,
        "--output_dir",
        tmp_path / "out",
    ]


def outputs(tmp_path):
    return read_lines(tmp_path / "out/data.jsonl"), json.loads((tmp_path / "out/prepare.json").read_text())


@pytest.mark.parametrize(
    ("published", "natural"),
    [
        ("'it 's fine , i didn 't mind ! ! !  # mondays emoji_12'", "it's fine, i didn't mind!!! #mondays"),
        ("ca n't wait ( really ) <user> 's 50 % off $ 5", "can't wait (really) @user's 50% off $5"),
        ("b / c the u . s . 'rush ' hour", "b/c the u.s. 'rush' hour"),
        ("a \" great \" and ' quiet ' day &amp; night : ) #", "a \"great\" and 'quiet' day & night :)"),
        ("Already fine: the dogs' dinner, isn't it?", "Already fine: the dogs' dinner, isn't it?"),
    ],
)
def test_tokenisation_is_undone(published, natural):
    assert natural_spelling(published) == natural
    assert text_key(natural.replace("&", "&amp;")) == text_key(paper_spelling(published))


def test_m2sag_is_rebuilt_with_its_funnel(visp, refused, sources, tmp_path):
    assert "1 of 52 rows have no image" in refused(*sources)
    printed = visp(*sources, "--skip_bad_rows").out
    rows, report = outputs(tmp_path)
    assert [step["total"] for step in report["funnel"].values()] == [54, 53, 52, 51, 51, 31]
    assert "3419" in printed and "16.39" in printed
    assert (rows[0]["text"], rows[0]["target"]) == ("it's day 0, yay! #mondays", "day 0")
    assert "msti-0" in rows[0]["source_ids"]
    assert rows[-1]["target"] == "cold tea, rain, wind"
    assert report["statistics"]["train"]["posts"] == 25
    assert report["overlap"]["test"] == {"posts": 3, "text_in_train": 0, "image_in_train": 0}
    assert len(read_lines(tmp_path / "out/dropped.jsonl")) == 23

    assert "--overwrite" in refused(*sources, "--skip_bad_rows", "--published_spelling")
    visp(*sources, "--skip_bad_rows", "--published_spelling", "--overwrite")
    published, _ = outputs(tmp_path)
    assert published[0]["text"] == "it 's day 0, yay! # mondays"
    assert [row["split"] for row in published] == [row["split"] for row in rows]


def test_the_papers_split_leaks_and_says_so(visp, sources, tmp_path):
    printed = visp(*sources, "--skip_bad_rows", "--random_split").out
    rows, _ = outputs(tmp_path)
    trained = {row["image"] for row in rows if row["split"] == "train"}
    leaked = sum(row["image"] in trained for row in rows if row["split"] == "test")
    assert leaked > 0
    assert f"Of 5 test rows, {leaked} have a training row's text" in printed


@pytest.mark.slow
def test_the_dip_filter_moves_no_post_and_the_recipe_trains_on_the_result(visp, sources, run, tmp_path):
    visp(*sources, "--skip_bad_rows", "--published_spelling")
    before = {row["id"]: row["split"] for row in outputs(tmp_path)[0]}
    scores = [
        json.loads(line)
        for line in visp("score", "--reward", run / "reward", "--data", tmp_path / "out").out.splitlines()
    ]
    ranked = sorted(line["score"] for line in scores)
    threshold = (ranked[9] + ranked[10]) / 2
    visp(*sources, "--skip_bad_rows", "--overwrite", "--dip", run / "reward", "--dip_threshold", threshold)
    after = {row["id"]: row["split"] for row in outputs(tmp_path)[0]}
    assert after == {line["id"]: before[line["id"]] for line in scores if line["score"] >= threshold}
    flags = ["--data", tmp_path / "out", *NO_CONTEXT, "--reward", run / "reward", "--output_dir", tmp_path / "run"]
    assert f"Examples: {list(after.values()).count('train')} train" in visp(*SMOKE, *flags).err


def test_near_identical_images_and_equal_texts_share_a_split(visp, table, tmp_path):
    for seed in range(6):
        visp(*table, "--seed", seed, "--overwrite")
        rows, report = outputs(tmp_path)
        assert len({row["split"] for row in rows[:10]}) == len({row["split"] for row in rows[10:15]}) == 1
    assert report["split"]["largest_group"] == 10
    visp(*table, "--no_image_grouping", "--overwrite")
    assert outputs(tmp_path)[1]["split"]["largest_group"] == 5


def test_id_lists_set_the_split_and_the_training_copies_go(visp, refused, table, tmp_path):
    (ids := tmp_path / "test.txt").write_text("p0\r\n\r\n p10 \np40\n")
    printed = visp(*table, "--test_ids", ids).out
    assert "Of 3 test rows, 0 have a training row's text and 0 its image" in printed
    assert "13 training rows had a held-out row's text or image" in printed
    gone = {f"p{index}" for index in range(60)} - {row["id"] for row in outputs(tmp_path)[0]}
    assert gone == {f"p{index}" for index in (*range(1, 10), *range(11, 15))}
    assert len(read_lines(tmp_path / "out/dropped.jsonl")) == 13
    assert "in both" in refused(*table, "--test_ids", ids, "--train_ids", ids)
    ids.write_text("p999")
    assert "p999" in refused(*table, "--test_ids", ids)


def test_another_target_is_kept_and_a_comment_inside_its_ocr_is_only_noted(visp, tmp_path):
    row = {
        "image": picture(tmp_path / "a.png", 0),
        "target": "it",
        "text": "What a lovely day!",
        "ocr": "12:01 WHATA lovely day",
    }
    path = write_lines(tmp_path / "posts.jsonl", [row, row, row | {"target": "rain", "ocr": "12:01"}])
    visp("prepare", "--data", path, "--output_dir", tmp_path / "out")
    assert [(kept["id"], kept["ocr"]) for kept in outputs(tmp_path)[0]] == [
        ("row-1", row["ocr"]),
        ("row-3", "12:01"),
    ]
    assert outputs(tmp_path)[1]["comment_in_ocr"] == ["row-1"]


def test_another_emoji_is_another_comment(visp, tmp_path):
    rows = [{"image": picture(tmp_path / "a.png", 0), "target": "it", "text": f"Great {face}"} for face in "🙄😍🙄"]
    visp("prepare", "--data", write_lines(tmp_path / "t.jsonl", rows), *NO_CONTEXT, "--output_dir", tmp_path / "out")
    assert [row["text"] for row in outputs(tmp_path)[0]] == ["Great 🙄", "Great 😍"]


def test_a_table_is_split_alike_with_and_without_prepare(visp, table, tmp_path):
    rows = read_lines(tmp_path / "posts.jsonl")
    write_lines(tmp_path / "posts.jsonl", rows + [row | {"id": f"copy-{row['id']}"} for row in rows[20:40]])
    visp(*table, "--seed", 7)
    direct = {row["id"]: name for name, part in load_posts(tmp_path / "posts.jsonl", seed=7).items() for row in part}
    assert {row["id"]: row["split"] for row in outputs(tmp_path)[0]} == {row["id"]: direct[row["id"]] for row in rows}
    assert all(direct[f"copy-p{index}"] == direct[f"p{index}"] for index in range(20, 40))


@pytest.mark.parametrize("flag", ["--no_image_grouping", "--random_split"])
def test_a_laxer_split_that_was_asked_for_is_trained_on_whole(visp, table, tmp_path, flag):
    visp(*table, flag)
    rows, report = outputs(tmp_path)
    assert sum(split["image_in_train"] for split in report["overlap"].values()) > 0
    assert sum(map(len, load_posts(tmp_path / "out").values())) == len(rows) == 60


@pytest.mark.parametrize("name", ["data.jsonl", "dropped.jsonl", "prepare.json"])
def test_no_input_is_written_over(refused, table, tmp_path, name):
    content = (tmp_path / "posts.jsonl").read_bytes()
    (tmp_path / name).write_bytes(content)
    common = [*NO_CONTEXT, "--output_dir", tmp_path, "--overwrite"]
    assert "is an input" in refused("prepare", "--data", tmp_path / name, *common)
    assert "is an input" in refused(
        "prepare", "--data", tmp_path / "posts.jsonl", "--test_ids", tmp_path / name, *common
    )
    assert (tmp_path / name).read_bytes() == content


def test_outputs_are_checked_before_any_extraction(visp, refused, table, tmp_path, monkeypatch):
    visp(*table)
    (tmp_path / "out/data.jsonl").unlink()
    visp(*table)
    visp(*table)
    monkeypatch.setattr(preparing, "fill_context", lambda *_, **__: pytest.fail("it extracted first"))
    assert "--overwrite" in refused(*table, "--seed", 1)
    assert "is not a folder" in refused(*table, "--output_dir", tmp_path / "0.jpg/out")


def test_use_cpu_and_threads_reach_the_extractors_and_the_filter(visp, table, monkeypatch):
    seen = []
    monkeypatch.setattr(runtime, "default_device", lambda: torch.device("meta"))
    monkeypatch.setattr(preparing, "_filter_by_dip", lambda rows, *options: seen.append(options[-1].type) or rows)
    monkeypatch.setattr(preparing, "fill_context", lambda rows, _, device, task: seen.append(device.type) or rows)
    visp(*table, "--use_cpu", "--threads", 2, "--dip", "any")
    assert (seen, torch.get_num_threads()) == (["cpu", "cpu"], 2)
