"""`generate` and `score` never write over an input, and lose no finished work."""

import io
import json
import os
import resource
import shutil
import signal
import sys

import pytest
import torch
from filelock import FileLock
from files import picture, read_lines, write_lines
from peft import LoraConfig
from safetensors.torch import save_file
from tiny_models import save_tiny_policy
from tiny_trainers import sft_trainer
from tokenizers import Tokenizer
from tokenizers.models import BPE

from visp_trl import SarcasmGenerator, UserError, VispModel, VispProcessor, load_posts
from visp_trl.cli import generate, main
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.jobs import partial_output
from visp_trl.jobs.outputs import check_outputs
from visp_trl.models.tiny import tiny_model
from visp_trl.storage import atomic

# It notes each row that it meets, and sends its own process the signal in `signal` at the sixth.
REWARD = """
import os, pathlib
def reward(target, completions, **_):
    with open("met", "a") as file:
        print(*dict.fromkeys(target), file=file)
    if "5" in target and os.path.exists("signal"):
        os.kill(os.getpid(), int(pathlib.Path("signal").read_text()))
    return [len(text) / len(target) for text in completions]
"""
GENERATE = ["generate", "--model", "model", "--reward", "own.py", "--data", "data", "--json", "--use_cpu"]
SCORE = ["score", "--model", "model", "--reward", "own.py", "--data", "data", "--use_cpu"]
both = pytest.mark.parametrize("command", [GENERATE, SCORE], ids=["generate", "score"])


@pytest.fixture(scope="module")
def saved_policy(tmp_path_factory):
    return save_tiny_policy(tmp_path_factory.mktemp("policy"))


@pytest.fixture
def rows(tmp_path, monkeypatch, saved_policy):
    """Seven posts in `data/`, written two at a time, beside `model/` and the reward."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(partial_output, "PART_SIZE", 2)
    shutil.copytree(saved_policy, "model")
    (tmp_path / "data/images").mkdir(parents=True)
    (tmp_path / "own.py").write_text(REWARD)
    posts = []
    for place, thing in enumerate(("rain", "queue", "bus", "printer", "meeting", "bill", "wifi")):
        image = f"images/{picture(tmp_path / f'data/images/{thing}.png', place, size=32)}"
        cells = {"image": image, "text": f"i just love the {thing}", "ocr": "out of order" if place % 2 else "closed"}
        posts.append({"id": str(place), "split": "train", "target": str(place), **cells})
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
    assert [line["prediction"] for line in read_lines("model/out.jsonl")] == [
        candidates[0].text for candidates in ranked
    ]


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
    base = shutil.copytree(tiny_model("bart"), tmp_path / "base")
    policy = VispModel.from_parts(str(base), "tiny:vit", vilt_tokenizer="tiny:bert")
    lora = {"peft_config": LoraConfig(r=2)}
    examples = list(load_posts("data")["train"])
    sft_trainer(tmp_path / "adapter", examples, (policy, VispProcessor.for_model(policy)), lora).save_model()
    command = ["generate", "--model", "adapter", "--data", "data", "--overwrite"]
    assert "which is an input" in refused(*command, "--output", "base/model.safetensors")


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
    assert "\n  5: " in message and "--skip_bad_rows" in message and not (tmp_path / "met").exists()
    assert "\n  5: its text, of 2049 tokens, does not fit" in visp(*command, "--skip_bad_rows").err
    assert [line["id"] for line in read_lines("out.jsonl")] == ["0", "1", "2", "3", "4", "6"]


def test_ocr_that_holds_the_reference_stays_out_of_the_prompt(rows, visp, tmp_path):
    write_lines("data/posts.jsonl", [rows[0] | {"ocr": rows[0]["text"]}, rows[1]])
    (tmp_path / "own.py").write_text(
        "def reward(prompts, **_):\n    return [sum(word in one for word in ('love', 'order')) for one in prompts]"
    )
    visp(*GENERATE, "--output", "out.jsonl")
    assert [line["candidates"][0]["score"] for line in read_lines("out.jsonl")] == [0, 1]


@pytest.mark.parametrize(
    ("command", "saved"), [([*GENERATE, "--k", "5", "--seed", "1"], 12), (SCORE, 8)], ids=["generate", "score"]
)
def test_a_cpu_saves_every_few_rows(rows, visp, tmp_path, monkeypatch, command, saved):
    monkeypatch.setattr(partial_output, "PART_SIZE", 64)
    write_lines(
        "data/posts.jsonl",
        [rows[place % 7] | dict.fromkeys(("id", "target"), str((place + 8) % 16)) for place in range(16)],
    )
    visp(*command, "--output", "unbroken.jsonl")
    stop_at_the_sixth_row([*command, "--output", "out.jsonl"], tmp_path)  # post 5 is now the fourteenth
    assert len(read_lines("out.jsonl.partial")) == saved
    visp(*command, "--output", "out.jsonl")
    assert len((tmp_path / "met").read_text().split()) == 16 - saved
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "unbroken.jsonl").read_text()


@both
def test_a_resume_notices_a_change_in_what_a_plugin_imports(rows, refused, tmp_path, monkeypatch, command):
    monkeypatch.delitem(sys.modules, "own_weight", raising=False)
    (tmp_path / "own_weight.py").write_text("WEIGHT = 1")
    (tmp_path / "own.py").write_text(f"import own_weight\n{REWARD}")
    stop_at_the_sixth_row([*command, "--output", "out.jsonl"], tmp_path)
    (tmp_path / "own_weight.py").write_text("WEIGHT = -100")
    assert "a difference in the rewards' files" in refused(*command, "--output", "out.jsonl")


@pytest.mark.parametrize(
    "save",
    [
        lambda path: path.write_bytes(bytes(100)),
        lambda path: save_file({"weight": torch.zeros(100)}, path),
        lambda path: torch.save(torch.zeros(100), path),
        lambda path: Tokenizer(BPE()).save(str(path)),
    ],
    ids=["python", "safetensors", "torch", "tokenizers"],
)
def test_a_full_disk_gives_a_message_whichever_library_writes(refused, tmp_path, monkeypatch, save):
    def with_no_room(path):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
        try:
            save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    def atomically(_):
        with atomic(tmp_path / "weights") as scratch:
            with_no_room(scratch)

    for job, file in ((atomically, tmp_path / "weights"), (lambda _: with_no_room(tmp_path / "plain"), "a file")):
        monkeypatch.setattr(generate, "_generate_for_request", job)
        assert f"cannot write {file}: " in refused("generate", "--model", "model", "--image", "photo.jpg")
    assert not list(tmp_path.glob("*weights*"))


def test_any_text_is_printed_where_stdout_is_cp1252(rows, monkeypatch):
    write_lines("data/posts.jsonl", [{"id": "雨🙃", "target": "it", "text": "rain"}])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    main(["score", "--reward", "own.py", "--data", "data"])
    assert json.loads(printed.getvalue()) == {"id": "雨🙃", "score": 4}


ONE = ["generate", "--model", "model", "--image", "data/images/rain.png", "--target", "rain", "--ocr", ""]
TABLE = [*GENERATE, "--output", "out.jsonl"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ([*ONE, "--split", "test"], "--split goes with --data"),
        ([*ONE, "--overwrite"], "--overwrite goes with --data"),
        ([*ONE, "--columns", "image=file"], "--columns goes with --data"),
        ([*ONE, "--skip_bad_rows"], "--skip_bad_rows goes with --data"),
        ([*ONE, "--ocr_extractor", "rapidocr"], "since --ocr is given"),
        ([*ONE, "--field", "tone=dry"], "has no `tone`"),
        ([*ONE, "--caption", "a street"], "has no `caption`"),
        ([*ONE, "--decoding", "greedy", "--k", 4], "--k has no effect on greedy"),
        ([*ONE, "--decoding", "beam", "--temperature", 0.5], "--temperature has no effect on beam"),
        ([*TABLE, "--ocr", ""], "--ocr is for one answer"),
        ([*TABLE, "--objects", "cup"], "--objects is for one answer"),
        ([*TABLE, "--caption_extractor", "blip"], "nothing would use --caption_extractor"),
        ([*SCORE, "--overwrite"], "--overwrite goes with --output"),
        ([*SCORE, "--reward_options", "{}", "--reward_options", "{}"], "--reward_options is given twice"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(rows, refused, command, cause):
    assert cause in refused(*command)


def test_a_table_with_no_split_is_split_as_it_was_for_the_model(rows, visp, tmp_path):
    posts = [{name: cell for name, cell in row.items() if name != "split"} for row in rows]
    write_lines("data/posts.jsonl", posts)
    splits = load_posts("data", seed=7)
    assert list(splits["test"]["id"]) != list(load_posts("data")["test"]["id"])
    Provenance(trained=ExampleHashes.of(splits["train"]), seed=7).save(tmp_path / "model")
    for name in ("train", "test"):
        visp(*GENERATE, "--split", name, "--seed", 1, "--output", f"{name}.jsonl")
        assert [line["id"] for line in read_lines(f"{name}.jsonl")] == list(splits[name]["id"])


def test_a_ranker_gets_no_column_that_a_user_would_lack(rows, visp, refused, tmp_path):
    write_lines("data/posts.jsonl", [rows[0] | {"answer": "rain"}])
    (tmp_path / "own.py").write_text(
        "def reward(completions, **columns):\n"
        "    open('seen', 'w').write(' '.join(columns))\n"
        "    return [0] * len(completions)"
    )
    visp(*GENERATE, "--output", "out.jsonl")
    assert set((tmp_path / "seen").read_text().split()) & {*rows[0], "answer"} == {"image", "target", "ocr"}
    (tmp_path / "own.py").write_text("def reward(completions, answer, **_):\n    return [0] * len(completions)")
    assert "it reads `answer`" in refused(*GENERATE, "--output", "other.jsonl")


def test_a_model_with_no_ranker_writes_one_comment_with_no_further_flag(rows, visp, refused):
    (written,) = json.loads(visp(*ONE, "--json", "--seed", 0).out)["candidates"]
    assert written["score"] is None
    assert SarcasmGenerator.from_pretrained("model")("data/images/rain.png", "rain", ocr="", seed=0) == written["text"]
    visp("generate", "--model", "model", "--data", "data", "--output", "out.jsonl", "--json")
    assert [len(line["candidates"]) for line in read_lines("out.jsonl")] == [1] * 7
    assert "no reward to rank" in refused(*ONE, "--k", 3)
