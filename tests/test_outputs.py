"""`generate` and `score` never write over an input, and lose no finished work."""

import json
import os
import shutil
import signal

import pytest
from filelock import FileLock
from helpers import ROOT, read_lines, write_lines

from visp_trl import SarcasmGenerator, UserError, partial_output
from visp_trl.cli import main
from visp_trl.outputs import check_outputs

FORMAT_1 = ROOT / "tests/fixtures/format_1"
# It notes each row that it meets, and sends its own process the signal in `signal` at the sixth.
REWARD = """
import os, pathlib
def reward(id, completions, **_):
    with open("met", "a") as file:
        print(*dict.fromkeys(id), file=file)
    if "5" in id and os.path.exists("signal"):
        os.kill(os.getpid(), int(pathlib.Path("signal").read_text()))
    return [len(text) / len(id) for text in completions]
"""
GENERATE = ["generate", "--model", "model", "--reward", "own.py", "--data", "data", "--json", "--use_cpu"]
SCORE = ["score", "--model", "model", "--reward", "own.py", "--data", "data", "--use_cpu"]
both = pytest.mark.parametrize("command", [GENERATE, SCORE], ids=["generate", "score"])


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """Seven posts in `data/`, written two at a time, beside `model/` and the reward."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(partial_output, "PART_SIZE", 2)
    shutil.copytree(FORMAT_1 / "work/stopped/sft", "model")
    shutil.copytree(FORMAT_1 / "work/images", "data/images")
    (tmp_path / "own.py").write_text(REWARD)
    posts = read_lines(FORMAT_1 / "work/posts.jsonl")[:7]
    posts = [post | {"id": str(place)} for place, post in enumerate(posts)]
    write_lines("data/posts.jsonl", posts)
    return posts


def stop_at_the_sixth_row(command, folder, number=signal.SIGINT):
    (folder / "signal").write_text(str(int(number)))
    if number == signal.SIGINT:
        with pytest.raises(SystemExit, match="130"):
            main(command)
    elif child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -number
    else:
        try:
            main(command)
        finally:
            os._exit(1)
    for name in ("signal", "met"):
        (folder / name).unlink()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("command", [[*GENERATE, "--seed", "1"], SCORE], ids=["generate", "score"])
def test_a_stopped_job_goes_on_to_the_same_result(rows, visp, refused, tmp_path, command, number):
    visp(*command, "--output", "unbroken.jsonl")
    command = [*command, "--output", "out/lines.jsonl"]
    stop_at_the_sixth_row(command, tmp_path, number)
    assert [line["id"] for line in read_lines("out/lines.jsonl.partial")] == ["0", "1", "2", "3"]
    assert not (tmp_path / "out/lines.jsonl").exists()
    with (tmp_path / "out/lines.jsonl.partial").open("a") as file:
        file.write('{"id": "4"}\n{"id": "5", "pre')
    visp(*command)
    assert (tmp_path / "met").read_text().split() == ["4", "5", "6"]
    assert (tmp_path / "out/lines.jsonl").read_text() == (tmp_path / "unbroken.jsonl").read_text()
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["lines.jsonl"]
    assert "--overwrite" in refused(*command)


def test_a_drawn_seed_is_kept_and_the_parts_are_those_of_one_call(rows, visp, tmp_path, monkeypatch):
    draws = iter([11, 12])
    monkeypatch.setattr(partial_output.secrets, "randbits", lambda _: next(draws))
    command = [*GENERATE, "--mixed_precision", "no", "--output", "model/out.jsonl", "--overwrite"]
    (tmp_path / "model/out.jsonl").write_text("finished earlier")
    stop_at_the_sixth_row(command, tmp_path)
    assert (tmp_path / "model/out.jsonl").read_text() == "finished earlier"
    visp(*command)
    generator = SarcasmGenerator.from_pretrained("model", reward="own.py", device="cpu", precision="no")
    ranked = generator.batch([row | {"image": f"data/{row['image']}"} for row in rows], seed=11)
    assert [line["prediction"] for line in read_lines("model/out.jsonl")] == [own[0].text for own in ranked]


def test_a_part_from_other_inputs_or_options_is_not_mixed_in(rows, visp, refused, tmp_path):
    command = [*GENERATE, "--output", "out.jsonl"]
    stop_at_the_sixth_row(command, tmp_path)
    for flag, value in (("--k", 2), ("--seed", 0), ("--temperature", 0.5)):
        assert f"a difference in {flag}." in refused(*command, flag, value)
    for name, cause in (("own.py", "rewards' files"), ("model/config.json", "model"), ("data/images/bus.png", "data")):
        before = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(before + b"\n")
        assert f"a difference in the {cause}." in refused(*command)
        (tmp_path / name).write_bytes(before)
    (tmp_path / ".out.jsonl.job").write_text("{")
    assert "damaged" in refused(*command)
    visp(*command, "--k", 2, "--overwrite")
    assert [len(line["candidates"]) for line in read_lines("out.jsonl")] == [2] * 7


@both
def test_no_input_is_written_over(rows, refused, tmp_path, command):
    (tmp_path / "soft.jsonl").symlink_to("data/posts.jsonl")
    (tmp_path / "hard.jsonl").hardlink_to("data/posts.jsonl")
    (tmp_path / "alias").symlink_to("data")
    names = ["data/posts.jsonl", "soft.jsonl", "hard.jsonl", "alias/posts.jsonl", "data/images/rain.png", "own.py"]
    for name in [*names, "model/model.safetensors", "model/encoder_tokenizer/tokenizer.json"]:
        before = (tmp_path / name).read_bytes()
        assert "which is an input" in refused(*command, "--output", name, "--overwrite"), name
        assert (tmp_path / name).read_bytes() == before


def test_nor_is_an_adapters_base(rows, refused, tmp_path):
    shutil.copytree(FORMAT_1 / "work", "work")
    base = tmp_path / "work/adapter/adapter_base.json"
    base.write_text(base.read_text().replace("/WORK", str(tmp_path / "work")))
    command = ["generate", "--model", "work/adapter", "--data", "data", "--overwrite"]
    assert "which is an input" in refused(*command, "--output", "work/base/bart/model.safetensors")


@both
def test_the_output_is_checked_before_the_work(rows, refused, tmp_path, command):
    for output, cause in (("own.py/out", "not a folder"), ("model", "is a folder"), ("x" * 300, "too long")):
        assert cause in refused(*command, "--output", output)
    with FileLock(".out.jsonl.lock"):
        assert "Another command is writing" in refused(*command, "--output", "out.jsonl")
    assert not (tmp_path / "met").exists()


def test_a_folder_that_would_be_replaced_may_hold_no_input(rows, tmp_path):
    (tmp_path / "link").symlink_to("data/images/rain.png")
    for source in ("data/images/rain.png", "link", "data"):
        with pytest.raises(UserError, match="which is an input"):
            check_outputs(folders=["data/images"], inputs=[source])
    check_outputs(["new/deep/file"], ["model"], inputs=["data", None, "owner/name"])
    assert not (tmp_path / "new").exists()


def test_a_score_is_null_where_no_reward_applies(rows, visp, tmp_path):
    (tmp_path / "some.py").write_text("def reward(id, **_):\n    return [None if one == '0' else -1 for one in id]")
    printed = visp("score", "--reward", "some.py=2", "--data", "data").out
    assert [json.loads(line)["score"] for line in printed.splitlines()] == [None, *[-2] * 6]


def test_a_target_too_long_for_the_prompt_is_a_bad_row(rows, visp, refused, tmp_path):
    rows[5]["target"] = "rain " * 2000
    write_lines("data/posts.jsonl", rows)
    command = [*GENERATE, "--output", "out.jsonl"]
    message = refused(*command)
    assert "post 5" in message and "--skip_bad_rows" in message and not (tmp_path / "met").exists()
    assert "post 5: its target does not fit" in visp(*command, "--skip_bad_rows").err
    assert [line["id"] for line in read_lines("out.jsonl")] == ["0", "1", "2", "3", "4", "6"]


def test_ocr_that_holds_the_reference_stays_out_of_the_prompt(rows, visp, tmp_path):
    write_lines("data/posts.jsonl", [rows[0] | {"ocr": rows[0]["text"]}, rows[1]])
    (tmp_path / "own.py").write_text(
        "def reward(prompts, **_):\n    return [sum(word in one for word in ('love', 'order')) for one in prompts]"
    )
    visp(*GENERATE, "--output", "out.jsonl")
    assert [line["candidates"][0]["score"] for line in read_lines("out.jsonl")] == [0, 1]
