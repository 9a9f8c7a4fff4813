"""What 0.2.0 stored opens with the same outputs, and programs that follow its manual keep working.

That release wrote all of the fixture, and `expected.json` from a run that it did not stop. Never write them again.
"""

import json
import runpy
import shutil
import zlib

import pytest
import yaml
from files import ROOT, read_lines
from pytest import approx
from transformers.utils import is_torchvision_greater_or_equal

import visp_trl
from visp_trl import SarcasmGenerator, load_posts, load_rewards
from visp_trl.cli import main
from visp_trl.sarcasm import synthetic
from visp_trl.serving.feedback import FeedbackFile

STORED = ROOT / "tests/fixtures/release_0_2"
EXPECTED = json.loads((STORED / "expected.json").read_text())
MACHINE = ["--use_cpu", "--threads", "1", "--mixed_precision", "no"]
resizes_as_then = pytest.mark.skipif(
    not is_torchvision_greater_or_equal("0.27"), reason="Transformers then resizes with Pillow, a little differently"
)


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A copy of a user's folder. Its absolute paths are committed as `/WORK`, and a checkpoint's seal covers them."""
    folder = shutil.copytree(STORED, tmp_path / "work")
    for file in [*folder.rglob("*.json"), *folder.rglob("*.yaml"), folder / "study/split.jsonl"]:
        file.write_text(file.read_text().replace("/WORK", str(folder)))
    for seal in folder.rglob("sealed"):
        checksum = zlib.crc32(seal.with_name("adapter_base.json").read_bytes())
        seal.write_text(json.dumps(json.loads(seal.read_text()) | {"adapter_base.json": checksum}))
    monkeypatch.setattr(synthetic, "FOLDER", ROOT / "visp_trl/sarcasm/synthetic")
    monkeypatch.chdir(folder)
    return folder


def assert_close(found, wanted):
    assert found.keys() == wanted.keys()
    for name, values in found.items():
        assert values == approx(wanted[name], abs=1e-4), name


def policy_outputs(work, model):
    posts = list(load_posts(work / "posts.jsonl")["test"])
    generator = SarcasmGenerator.from_pretrained(model, precision="no", device="cpu")
    candidates = [candidate for ranked in generator.batch(posts, seed=0) for candidate in ranked]
    return {"comments": [each.text for each in candidates], "scores": [each.score for each in candidates]}


def reward_outputs(work, reward):
    source = ["--reward", str(work / reward), "--data", str(work / "posts.jsonl")]
    main(["score", *source, "--use_cpu", "--overwrite", "--output", str(work / "scores.jsonl")])
    return {row["id"]: row["score"] for row in read_lines(work / "scores.jsonl")}


def run_outputs(work, run):
    steps = [line for line in read_lines(run / "metrics.jsonl") if line["stage"] == "ppo" and "kl" in line]
    return policy_outputs(work, run / "model") | {
        **{name: [line[name] for line in steps] for name in ("step", "loss", "reward", "kl")},
        "rollouts": [each["text"] for line in read_lines(run / "samples.jsonl") for each in line["candidates"]],
        "predictions": [line["prediction"] for line in read_lines(run / "predictions.jsonl")],
    }


@pytest.mark.parametrize("name", ["model", pytest.param("adapter", marks=resizes_as_then)])
def test_a_vision_language_model_writes_and_ranks_as_it_did(work, name):
    assert_close(policy_outputs(work, work / name), EXPECTED[name])


@pytest.mark.parametrize(
    "name",
    ["text_reward", *(pytest.param(name, marks=resizes_as_then) for name in ("picture_reward", "stopped/reward"))],
)
def test_a_learnt_reward_gives_the_same_scores(work, name):
    assert reward_outputs(work, name) == approx(EXPECTED[name], abs=1e-4)


@pytest.mark.slow
def test_a_run_that_stopped_in_grpo_ends_as_it_would_have(work, visp):
    visp("train", "--config", "stopped/config.yaml")
    assert json.loads((work / "stopped/ppo/result.json").read_text())["resumed_at_step"] == 2
    assert_close(run_outputs(work, work / "stopped"), EXPECTED["stopped"])


def test_a_finished_reward_is_not_trained_again(work, visp):
    job = ["--data", "feedback.jsonl", "--model", work / "base", "--learning_rate", 0.01]
    assert "trained already" in visp("train-reward", *job, "--output_dir", "picture_reward", *MACHINE).err


def test_feedback_takes_more_pairs_and_trains_a_model_on(work, visp):
    before = read_lines("feedback.jsonl")
    FeedbackFile("feedback.jsonl").add({"image": "images/ice.png", "target": "the ice", "ocr": ""}, "so warm", "cold")
    assert read_lines("feedback.jsonl")[:-1] == before
    dpo = ["--sft_model", "model", "--algorithm", "dpo", "--data", "feedback.jsonl", "--ppo_max_steps", 1]
    visp("train", "--config", "smoke", *dpo, "--output_dir", "preferred", *MACHINE)
    assert read_lines("preferred/metrics.jsonl")[0]["loss/dpo"] == approx(0.6931, abs=1e-3)  # ln 2, at the reference


def test_the_public_names_are_there():
    names = "Settings export_model open_run report_model run_recipe train_ppo train_reward train_sft"
    assert [name for name in names.split() if name not in visp_trl.__all__ or not getattr(visp_trl, name)] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "logged"), [("sft_then_ppo.py", "reward/reader"), ("my_recipe.py", "reward/brevity")]
)
def test_a_copied_recipe_trains_a_reader_and_then_the_policy(work, monkeypatch, tmp_path, recipe, logged):
    ratings = tmp_path / "written"
    ratings.mkdir()
    for path in synthetic.FOLDER.glob("posts*.jsonl"):
        (ratings / path.name).write_text("".join(path.read_text().splitlines(keepends=True)[:10]))
    for name in ("scenes_ratings.jsonl", "witty.txt"):
        shutil.copy(synthetic.FOLDER / name, ratings)
    monkeypatch.setattr(synthetic, "FOLDER", ratings)
    flags = "--config vlm --policy_model base --data posts.jsonl --withhold_toxic false --max_new_tokens 6 --k 2"
    flags += " --sft_max_steps 1 --ppo_max_steps 1 --ppo_k 2 --aux_loss programs/imitate.py=0.1 --output_dir run"
    monkeypatch.setattr("sys.argv", [recipe, *flags.split(), *MACHINE])
    runpy.run_path(str(work / "programs" / recipe), run_name="__main__")
    step = next(line for line in read_lines("run/metrics.jsonl") if line["stage"] == "ppo")
    assert {logged, "reward/reader", "loss/grpo", "loss/imitate"} <= step.keys()
    assert (work / "run/report.html").exists()

    # Whatever the run stored says which release wrote it.
    names = "run report result learnt ranker toxicity_filter visp_processor adapter_base"
    records = [path for name in names.split() for path in (work / "run").rglob(f"{name}.json")]
    assert {path.stem for path in records} == set(names.split())
    for path in [*records, work / "run/config.yaml"]:
        record = (yaml.safe_load if path.suffix == ".yaml" else json.loads)(path.read_text())
        assert (record.get("format_version"), record.get("visp_trl_version")) == (2, visp_trl.__version__), path


def test_rewards_and_fields_from_python(work):
    mix = load_rewards(["length_fit", "coverage=0.3"], options={"length_fit": {"max_words": 2}})
    columns = {"prompts": ["p"], "completions": ["so much rain today"], "target": ["the rain"]}
    assert [reward.weight for reward in mix.rewards] == [1, 0.3]
    length, coverage = (reward(**columns)[0] for reward in mix.rewards)
    assert length == approx(-0.2)
    assert mix(**columns) == approx([length + 0.3 * coverage])

    generator = SarcasmGenerator.from_pretrained("model", show_toxic=True, reward_options={})
    candidates = generator.candidates("images/rain.png", "the rain", k=2, seed=0, ocr="", fields={})
    assert (len(candidates), candidates.withheld) == (2, 0)


def experiment_flags(work):
    skipped = ["--skip_metrics", "meteor", "sent_bert", "incongruity", "toxicity"]
    return [*MACHINE, "--data", work / "posts.jsonl", "--max_new_tokens", 6, *skipped]


def test_a_baseline_that_stopped_before_its_report_keeps_what_it_generated(visp, refused, work):
    folder = work / "baseline"
    command = ["baselines", "--config", "llava-1.5-7b", "--model", work / "base", "--output_dir", folder]
    command += experiment_flags(work)
    kept = {name: f"kept for {name}" for name in json.loads((folder / "comments-test.json").read_text())}
    (folder / "comments-test.json").write_text(json.dumps(kept))
    assert "--top_k: was " in refused(*command, "--top_k", 3)
    visp(*command)
    assert {line["id"]: line["prediction"] for line in read_lines(folder / "predictions.jsonl")} == kept


@pytest.mark.slow
def test_a_study_trains_its_next_case_on_the_sft_that_it_has(visp, work):
    folder = work / "study"
    command = ["ablations", "--config", "vlm", "--policy_model", work / "base", "--output_dir", folder]
    command += ["--reward", "variety", "--ranker", "--withhold_toxic", "false", "--written_set", "none", "--controls"]
    command += ["--lora_r", 2, "--k", 2, "--sft_max_steps", 2, "--ppo_max_steps", 1, *experiment_flags(work)]
    kept = [folder / "split.jsonl", folder / "seed-42/sft/sft/adapter_model.safetensors"]
    before = [file.read_bytes() for file in kept]
    log = visp(*command, "--cases_file", work / "cases.yaml", "--cases", "stages:grpo").err
    assert "GRPO against" in log and "Supervised fine-tuning" not in log
    assert [file.read_bytes() for file in kept] == before
    assert list(json.loads((folder / "ablations.json").read_text())["parts"]["stages"]) == ["sft", "grpo"]


@pytest.mark.slow
@pytest.mark.parametrize(("command", "run"), [("train", "."), ("ablations", "seed-42/ppo")])
def test_what_began_with_the_shorter_vlm_preset_is_not_trained_on_unasked(visp, work, command, run):
    flags = [command, "--config", "vlm", "--policy_model", work / "base", "--output_dir", work / "run"]
    flags += ["--reward", "variety", "--ranker", "--withhold_toxic", "false", "--written_set", "none", "--k", 2]
    flags += ["--sft_max_steps", 1, "--ppo_k", 2, *experiment_flags(work)]
    flags += ["--cases_file", work / "cases.yaml", "--cases", "stages:grpo"] if command == "ablations" else []
    visp(*flags, "--ppo_max_steps", 14)  # which stores what the preset did
    weights = work / "run" / run / "ppo/adapter_model.safetensors"
    before = weights.read_bytes()
    assert "began here with 14 steps" in visp(*flags).err
    assert weights.read_bytes() == before
    if command == "train":
        assert "56 steps of" in visp(*flags, "--dry_run", "--ppo_max_steps", 56).out
        assert "56 steps of" in visp(*flags, "--dry_run", "--overwrite_output_dir").out
