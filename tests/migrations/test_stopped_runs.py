"""A run that an earlier release stopped goes on with the rows that it was training on."""

import json

import pytest
from files import answers, read_lines, write_lines, write_posts
from smoke_runs import inputs_of

from visp_trl import (
    UserError,
    load_posts,
    load_settings,
)
from visp_trl.data.demo import demo_folder
from visp_trl.data.examples import read_examples
from visp_trl.data.leaks.image_copies import perceptual_hashes
from visp_trl.data.leaks.left_out import without_learnt
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.task import load_task
from visp_trl.jobs.fingerprints import fingerprint_splits
from visp_trl.migrations.splits import released_splits, split_rows_0_2, splits_0_1
from visp_trl.migrations.tables import read_rows_0_1, read_rows_0_2
from visp_trl.pipeline.stage_runner import record_policy
from visp_trl.reports.scored_rows import ScoredRows
from visp_trl.sarcasm.migrations import detector_data_0_1


def stopped_in_format_1(folder, **splits):
    (folder / "sft").mkdir(parents=True)
    (folder / "sft/result.json").write_text("{}")
    facts = {f"the content of --{name}": fingerprint_splits(rows) for name, rows in splits.items()}
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "facts": facts}))
    return folder


def test_a_leaking_run_of_format_1_goes_on_with_its_rows_and_scores_none_that_leak(tmp_path):
    data = write_posts(tmp_path, 10, comments=3)
    old = splits_0_1(read_examples(data), 42)
    flags = {"data": data, "reward": ["variety"], "output_dir": stopped_in_format_1(tmp_path / "run", data=old)}
    _, inputs = inputs_of(**flags)
    assert list(inputs.splits["train"]) == list(old["train"])
    record_policy(tmp_path / "model", "model", inputs)
    assert without_learnt(list(old["test"]), Provenance.read(tmp_path / "model"), "test")[1].trained_on == 3
    again = inputs_of(**flags, overwrite_output_dir=True)[1].splits
    assert not {row["image"] for row in again.train} & {row["image"] for row in again.test}


def test_a_run_of_format_1_keeps_the_texts_that_it_read_then(tmp_path):
    rows = read_lines(write_posts(tmp_path, 2))
    rows[0]["text"], rows[1]["text"] = "\u2060 so\u00a0काम ", "so काम"
    rows += [rows[0] | {"id": "other vowel", "text": "so कीम"}]
    read = read_rows_0_1(load_settings("smoke", data=write_lines(tmp_path / "t.jsonl", rows)))
    assert [row["text"] for row in read] == ["\u2060 so\u00a0काम", "so काम", "so कीम"]
    other = [read[0] | {"id": word, "text": word} for word in ("first", "second")]
    assert [len(split) for split in splits_0_1(read + other, 0).values()] == [3, 1, 1]


@pytest.mark.slow
def test_a_demo_run_of_format_1_goes_on_with_its_own_pictures(tmp_path):
    old = demo_folder(with_wallpaper=False)
    posts = splits_0_1(read_examples(old / "posts.jsonl"), 42)
    labelled = detector_data_0_1(load_settings("smoke"), has_posts=False)
    inputs = inputs_of(output_dir=stopped_in_format_1(tmp_path, data=posts, reward_data=labelled))[1]
    assert (len(inputs.splits["train"]), len(inputs.reward_stage.data["train"])) == (120, 240)
    assert all(
        split[0]["image"].startswith(f"{old}/") for split in (inputs.splits["test"], inputs.reward_stage.data["test"])
    )


def varied_answers(folder):
    return [row | {"text": f"{at % 15}.0"} for at, row in enumerate(answers(folder, 30))]


TEST_IDS_OF_0_2 = ["8", "23"]


def test_a_run_of_0_2_goes_on_with_its_rows_and_its_model_is_scored_on_its_split(tmp_path):
    data = write_lines(tmp_path / "t.jsonl", varied_answers(tmp_path))
    old = released_splits(split_rows_0_2(read_examples(data), 42))
    assert [row["id"] for row in old.test] == TEST_IDS_OF_0_2 != list(load_posts(data)["test"]["id"])
    run = stopped_in_format_1(tmp_path / "run", data=old)
    posts = inputs_of(data=data, reward=["variety"], prompt_parts=[], output_dir=run)[1].splits
    assert list(posts["train"]) == list(old["train"])
    learnt = ExampleHashes(pictures=frozenset(perceptual_hashes([row["image"] for row in old.train])))
    assert [
        row["id"] for row in ScoredRows.of("t", read_examples(data), "test", 42, load_task(), learnt).rows
    ] == TEST_IDS_OF_0_2


def test_a_run_of_0_2_that_was_training_on_held_out_rows_stops(tmp_path):
    rows = [row | {"subset": "train" if at < 20 else "test"} for at, row in enumerate(varied_answers(tmp_path))]
    data = write_lines(tmp_path / "t.jsonl", rows)
    old = released_splits(split_rows_0_2(read_rows_0_2(load_settings("smoke", data=data)), 42))
    run = stopped_in_format_1(tmp_path / "run", data=old)
    with pytest.raises(UserError, match=r"was training on \d+ rows that you held out"):
        inputs_of(data=data, reward=["variety"], prompt_parts=[], output_dir=run)
