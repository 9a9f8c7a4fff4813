"""Each page's opening example runs as it is written, on tiny models and for one step a stage."""

import csv
import json
import re
import runpy
import shlex
import shutil
import socket
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import pytest
from fake_judge import comment, fake_judge
from files import read_lines, write_lines
from manual import PAGES, blocks, command_lines, opening_blocks, text_of
from PIL import Image
from transformers import AutoModelForSequenceClassification

from visp_trl import Settings
from visp_trl.cli import main
from visp_trl.data.demo import demo_folder
from visp_trl.models.pretrained import load_tokenizer, locate
from visp_trl.serving import server

CANNOT_RUN = {
    "docs/teacher.md": "it needs an endpoint, and has a test of its own below",
    "docs/trl.md": "its example is one import, which tests/engine runs",
    "docs/serving.md": "its client needs a server that is running, so it has a test of its own below",
    "docs/engines.md": "its servers are other projects' programs",
    "docs/gpu.md": "`make check-gpu` needs a GPU; test_check_gpu.py runs its logic",
    "docs/performance.md": "its benchmarks time full-size models",
    "docs/results.md": "it has no example: its commands train for hours on the public sets",
    "docs/method.md": "it has no example; test_docs.py checks the functions that it names",
    "docs/families.md": "it has no example: its steps add code, and end in test_vlm.py or test_contract.py",
}
# The files that each example leaves, and something that it prints or that they hold. `#` names a section.
OUTCOMES = {
    "docs/comparing.md": (["runs/study/ablations.tex", "runs/study/ablations.html"], "none − usual"),
    "docs/data.md": (["data/data.jsonl", "data/prepare.json"], "a gorgeous weekend"),
    "docs/evaluation.md": (["report/report.html", "report/report.json"], "Variety"),
    "docs/generate.md": ([], r"(Candidate\(.*){10}"),
    "docs/leaks.md": (["checked/data.jsonl"], "Of 2 test rows, 0 have a training row's text"),
    "docs/learnt_rewards.md": (["my_reward/report.json"], r'"score": -?\d'),
    "docs/llm_judge.md": ([], '"score": '),
    "docs/new_method.md": (["runs/smoke/metrics.jsonl"], "loss/unlikely"),
    "docs/own_task.md": (["runs/questions/report.json"], r'(?s)"answers": .*"reward/exact"'),
    "docs/page.md": ([], "Open http://127.0.0.1"),
    "docs/python.md": (["runs/smoke/metrics.jsonl", "runs/smoke/report.html"], "reward/brevity"),
    "docs/reproduce.md": (["runs/paper/report.html"], "Next: +visp generate"),
    "docs/sarcasm.md": (["runs/photos/reward/result.json", "runs/photos/report.html"], "The reader learnt from"),
    "docs/sharing.md": ([], r"\w"),
    "docs/training.md": (["runs/vlm/report.html"], "Next: +visp generate"),
    "docs/tuning.md": (["runs/longer/metrics.jsonl", "runs/longer/report.html"], "loss/grpo"),
    "docs/vlm.md": (["runs/vlm/model/generation_config.json", "runs/vlm/report.html"], "Next: +visp generate"),
    "rewards/README.md": (["runs/brief/metrics.jsonl", "runs/brief/report.html"], "reward/brief"),
    "docs/own_task.md#JSON to extract": (["runs/receipts/report.json"], r'(?s)"answers": .*"reward/fields"'),
    "docs/own_task.md#Photos alone": (["runs/describe/metrics.jsonl", "described.jsonl"], "loss/grpo"),
    "docs/training.md#Presets": (["runs/best/report.html"], "Next: +visp generate"),
}
# A name that starts in a local folder is a path, so the pages' and the presets' own names find these.
TINY = {
    "facebook/bart-base": "bart",
    "dandelin/vilt-b32-mlm": "vilt",
    "google/vit-base-patch32-224-in21k": "vit",
    "google/siglip-base-patch16-224": "siglip",
    "google-bert/bert-base-uncased": "bert",
    "distilbert/distilbert-base-uncased": "bert",
    "FacebookAI/roberta-base": "bert",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "smolvlm",
    "HuggingFaceTB/SmolVLM-500M-Instruct": "smolvlm",
}
MACHINE = "--use_cpu --threads 1 --mixed_precision no"
REPORT = "--skip_metrics meteor sent_bert incongruity toxicity --report_posts 2"
STEPS = " ".join(
    f"--{stage}_max_steps 1 --{stage}_per_device_train_batch_size 2 --{stage}_gradient_accumulation_steps 1"
    for stage in ("dip", "sft", "ppo")
)
IN_PLACE_OF_THE_DEMO_SET = "--data posts.csv --reward_data mmsd2 --reward_images images"
SHORTENED = {
    "train": f"{MACHINE} {REPORT} {STEPS} --ppo_k 2 --k 2 --max_new_tokens 6",
    "train-reward": f"{MACHINE} --num_train_epochs 1",
    "evaluate": f"{MACHINE} {REPORT}",
    "generate": MACHINE,
    "score": MACHINE,
}
SHORTENED["ablations"] = f"{SHORTENED['train']} --seeds 1"


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture(scope="module")
def belongings(tmp_path_factory):
    """What the pages take a reader to have, under the names that they use."""
    folder, demo = tmp_path_factory.mktemp("belongings"), demo_folder()
    for name, family in TINY.items():
        shutil.copytree(locate(f"tiny:{family}"), folder / name)
    toxicity = AutoModelForSequenceClassification.from_pretrained(locate("tiny:bert"), id2label={0: "ok", 1: "toxic"})
    for part in (toxicity, load_tokenizer("tiny:bert")):
        part.save_pretrained(folder / "unitary/toxic-bert")
    for name in ("photos", "images", "mmsd2", "m2sag"):
        (folder / name).mkdir()

    # The splits are the demo set's, so that the finished run has not learnt the held-out posts.
    columns = ("split", "image", "target", "text", "ocr")
    posts = [{name: row[name] for name in columns} for row in read_lines(demo / "posts.jsonl")[:16]]
    for post in posts:
        post["image"] = shutil.copy(demo / post["image"], folder / "photos")
    write_table(folder / "posts.csv", posts)
    write_lines(folder / "m2sag/data.jsonl", posts)
    Image.open(posts[0]["image"]).save(folder / "photo.jpg")
    images = [{name: post[name] for name in ("split", "image")} for post in posts]
    write_table(folder / "questions.csv", [row | {"prompt": "What is it?", "completion": "a notice"} for row in images])
    write_table(folder / "receipts.csv", [row | {"date": "2024-01-02", "total": "2.50"} for row in images])

    labelled = read_lines(demo / "labelled.jsonl")[-32:]
    for row in labelled:
        Image.open(demo / row["image"]).save(folder / f"images/{row['id']}.jpg")
    for split, name in (("train", "train"), ("validation", "valid"), ("test", "test")):
        rows = [{"image_id": row["id"], "text": row["text"], "label": row["label"]} for row in labelled]
        in_split = [row for row, source in zip(rows, labelled, strict=True) if source["split"] == split]
        (folder / f"mmsd2/{name}.json").write_text(json.dumps(in_split))
    pairs = zip(labelled[::2], labelled[1::2], strict=True)
    write_table(folder / "pairs.csv", [{"chosen": good["text"], "rejected": bad["text"]} for good, bad in pairs])
    return folder


def is_to_run(language, code):
    return language in ("sh", "python") or re.match(r"# \S+\.yaml\n", code)


def blocks_of(place):
    """A page's opening blocks, or a section's, after the files that the opening makes."""
    page, _, heading = place.partition("#")
    if not heading:
        return opening_blocks(page)
    section = text_of(page).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [block for block in opening_blocks(page) if block[0] != "sh"] + blocks(section)


def run_block(language, code, monkeypatch):
    if language == "sh":
        for line in command_lines(code):
            run_command(line, monkeypatch)
    elif file := re.match(r"# (\S+\.(py|yaml))\n", code):
        Path(file[1]).parent.mkdir(exist_ok=True)
        Path(file[1]).write_text(code)
    else:
        exec(code, {})


def run_command(line, monkeypatch):
    program, *words = shlex.split(line, comments=True)
    added = set(SHORTENED["train"].split()) - set(words)  # not the page's own flags, so they may have no effect
    wishes = property(lambda settings: {name: by for name, by in settings._given.items() if f"--{name}" not in added})
    monkeypatch.setattr(Settings, "given", wishes)
    if (program == "python" or words[0] == "train") and not {"--data", "photos"} & set(words):
        words += IN_PLACE_OF_THE_DEMO_SET.split()
    if program == "python":
        monkeypatch.setattr(sys, "argv", words + SHORTENED["train"].split())
        runpy.run_path(words[0], run_name="__main__")
    else:
        assert program == "visp"
        main(words + (free_port(monkeypatch) if words[0] == "serve" else SHORTENED.get(words[0], "").split()))


def free_port(monkeypatch):
    """Flags for a server that stops once its page has been fetched."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def fetch(_):
        with urlopen(f"http://127.0.0.1:{port}") as page:
            assert b"Write" in page.read()
        return True

    monkeypatch.setattr(server, "Event", lambda: SimpleNamespace(wait=fetch))
    return ["--port", str(port)]


@pytest.mark.slow
def test_a_judge_ranks_and_teaches_as_its_page_says(belongings, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(belongings, tmp_path / "work"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    run_command("visp train --config photos --withhold_toxic false --output_dir runs/photos", monkeypatch)
    section = text_of("docs/llm_judge.md").partition("## Rank by it")[2].partition("\n## ")[0]
    options, *commands = command_lines("".join(code for _, code in blocks(section)))
    with fake_judge(lambda body: str(len(comment(body)) % 5 + 1)) as judge:
        options = options.removeprefix("JUDGE=").replace("http://localhost:8000/v1", judge.url)
        for command in commands[:-1]:
            run_command(command.replace('"$JUDGE"', options).replace("--k 16", "--k 4"), monkeypatch)
    run_command(commands[-1], monkeypatch)
    candidates = [candidate for line in read_lines("judged.jsonl") for candidate in line["candidates"]]
    assert len({candidate["score"] for candidate in candidates}) > 2
    assert json.loads(Path("my_reward/report.json").read_text())["training_pairs"] > 10


@pytest.mark.slow
def test_openais_client_calls_the_server_as_its_page_says(belongings, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    shutil.copy(belongings / "photo.jpg", tmp_path)
    shutil.copytree(run / "model", "runs/demo/model")
    (_, command), (_, client) = opening_blocks("docs/serving.md")
    flags, names = free_port(monkeypatch), {}

    def call(_):
        exec(client.replace("7860", flags[1]), names)
        return True

    monkeypatch.setattr(server, "Event", lambda: SimpleNamespace(wait=call))
    main(shlex.split(command)[1:] + flags)
    (choice,) = names["reply"].choices
    assert choice.message.content and choice.score == choice.rewards["dip"]


@pytest.mark.slow
def test_a_large_model_teaches_a_small_one_as_its_page_says(belongings, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(belongings, tmp_path / "work"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for post in csv.DictReader(Path("posts.csv").read_text(encoding="utf-8").splitlines()):
        (folder := Path("photos", post["split"])).mkdir(exist_ok=True)
        shutil.move(Path("photos", Path(post["image"]).name), folder)

    def answer(body):
        is_teacher = body["messages"][0]["role"] == "system"
        return f"great day {len(endpoint.requests)}" if is_teacher else str(len(comment(body)) % 5 + 1)

    with fake_judge(answer) as endpoint:
        script = opening_blocks("docs/teacher.md")[0][1].replace("http://localhost:8000/v1", endpoint.url)
        for name, value in re.findall(r'^([A-Z]+)="(.*)"', script, re.MULTILINE):
            script = script.replace(f"${name}", value)
        teaching, *others = (line for line in command_lines(script) if line.startswith("visp "))
        main(shlex.split(teaching)[1:])
        shortened = SHORTENED["train"]
        for command in others:
            rl_steps = f" --ppo_max_steps {int('--sft_model' in command)}"
            monkeypatch.setitem(SHORTENED, "train", shortened + rl_steps)
            run_command(command.replace("--k 8", "--k 3"), monkeypatch)
    assert len(read_lines("taught.jsonl")) == 4 * 16
    assert "examples of its maker's table" in Path("runs/student/model/README.md").read_text()
    assert any("reward/my_reward" in line for line in read_lines("runs/tuned/metrics.jsonl"))
    assert Path("runs/tuned/model/ranker/0").is_dir()


def test_every_page_is_run_or_has_a_reason():
    assert sorted([*(page for page in OUTCOMES if "#" not in page), *CANNOT_RUN]) == sorted(PAGES)


@pytest.mark.slow
@pytest.mark.parametrize("page", OUTCOMES)
def test_the_opening_example_runs(page, belongings, run, tmp_path, monkeypatch, request):
    monkeypatch.chdir(shutil.copytree(belongings, tmp_path / "work"))
    example = [(language, code) for language, code in blocks_of(page) if is_to_run(language, code)]
    assert example
    for name in ("demo", "best"):
        if any(f"runs/{name}" in code for _, code in example):
            shutil.copytree(run, f"runs/{name}")
    if page == "docs/sharing.md":  # the local Hub's user is `lab`
        request.getfixturevalue("hub")

    # Under `capsys`, the server's logging setup would have absl close pytest's own stderr.
    with redirect_stdout(StringIO()) as printed:
        for language, code in example:
            run_block(language, code.replace(" me/", " lab/"), monkeypatch)

    files, expected = OUTCOMES[page]
    written = [Path(file).read_text(encoding="utf-8") for file in files]
    assert re.search(expected, "".join([printed.getvalue(), *written]))
