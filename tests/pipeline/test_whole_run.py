"""The main job and its commands, as a user meets them."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import yaml
from helpers import ROOT, SMOKE, read_lines, same_weights, write_lines
from kernels import get_kernel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers.integrations.hub_kernels import _kernels_enabled

import visp_trl
from visp_trl import PPOConfig, SarcasmGenerator, UserError, load_settings
from visp_trl.data.demo import demo_folder
from visp_trl.settings.loading import flatten, presets, to_yaml, with_changes
from visp_trl.settings.schema import RLSettings

SPY = """
def reward(completions, **kwargs):
    return [len(one) / 100 for one in completions]
"""


def test_a_runs_folder(run):
    names = {
        "reward",
        "sft",
        "ppo",
        "model",
        "config.yaml",
        "metrics.jsonl",
        "samples.jsonl",
        "report.json",
        "report.html",
    }
    assert names <= {path.name for path in run.iterdir()}
    lines = read_lines(run / "metrics.jsonl")
    assert list(dict.fromkeys(line["stage"] for line in lines)) == ["reward", "sft", "ppo"]
    first = next(line for line in lines if line["stage"] == "ppo")
    assert {"loss/ppo", "loss/ce", "loss/contrastive", "reward/dip", "kl", "entropy", "distinct_2"} <= first.keys()
    report = json.loads((run / "report.json").read_text())
    assert set(report["floors"]) == {"echo", "template", "nearest"}
    assert all({"bleu4", "cider", "dip"} <= own.keys() for own in (report["metrics"], *report["floors"].values()))
    assert {path.suffix for path in (run / "model").rglob("*.*")} == {".json", ".safetensors", ".md"}
    assert "a ViLT started from a ViT" in (run / "model/README.md").read_text()


def test_rerunning_the_saved_config_repeats_the_run(visp, run, tmp_path):
    printed = visp("train", "--config", run / "config.yaml", "--output_dir", tmp_path, "--report_to", "tensorboard")
    assert same_weights(run / "model/model.safetensors", tmp_path / "model/model.safetensors")
    assert read_lines(tmp_path / "predictions.jsonl") == read_lines(run / "predictions.jsonl")
    assert "before PPO:" in printed.out and "after PPO:" in printed.out
    assert not list(run.rglob("events.out.*"))
    events = EventAccumulator(str(next((tmp_path / "ppo").rglob("events.out.*")).parent)).Reload()
    rewards = [line["reward"] for line in read_lines(tmp_path / "metrics.jsonl") if "reward" in line]
    assert [event.value for event in events.Scalars("train/reward")] == pytest.approx(rewards)


def test_accelerate_launch_gets_every_core(tmp_path):
    launch = [Path(sys.executable).with_name("accelerate"), "launch", "--config_file", "accelerate_configs/cpu.yaml"]
    flags = ["--config", "smoke", "--reward", "no_hashtags", "--ppo_max_steps", "0", "--output_dir", tmp_path]
    done = subprocess.run(
        [*launch, "recipes/sft_then_ppo.py", *flags], cwd=ROOT, capture_output=True, text=True, check=True
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    assert f"{cores} thread(s)" in done.stderr
    assert same_weights(tmp_path / "sft/model.safetensors", tmp_path / "model/model.safetensors")


@pytest.mark.parametrize(
    "call", ["visp_trl.cli.main(['train', '--help'])", "runpy.run_path('recipes/sft_then_ppo.py', run_name='__main__')"]
)
def test_help_imports_no_torch(call):
    code = f"import runpy, sys, visp_trl.cli\ntry: {call}\nfinally: assert 'torch' not in sys.modules"
    assert "--ppo_save_steps" in subprocess.check_output([sys.executable, "-c", code, "--help"], text=True, cwd=ROOT)


@pytest.mark.parametrize(("asked", "expected"), [(None, False), ("YES", True)])
def test_no_kernels_are_fetched_unless_asked_even_if_transformers_came_first(monkeypatch, asked, expected):
    monkeypatch.delenv("USE_HUB_KERNELS")
    assert _kernels_enabled()
    if asked:
        monkeypatch.setenv("USE_HUB_KERNELS", asked)
    runpy.run_path(visp_trl.__file__)
    assert _kernels_enabled() == expected


@pytest.mark.parametrize("asked", ["NO", "YES"])
def test_bitsandbytes_goes_to_the_hub_for_its_kernel_only_if_asked(monkeypatch, asked):
    monkeypatch.setattr(os, "environ", {"USE_HUB_KERNELS": asked})
    runpy.run_path(visp_trl.__file__)
    with mock.patch("kernels._internals.load._get_hub_resolver") as hub, suppress(Exception):
        hub.return_value.resolve.side_effect = OSError
        get_kernel("kernels-community/quantization-bitsandbytes", version=1, backend="cpu")
    assert hub.return_value.resolve.called == (asked == "YES")


def test_generate_returns_the_best_of_k(visp, run, posts):
    flags = ["generate", "--model", run / "model", "--image", posts[0]["image"], "--target", "the rain", "--ocr", ""]
    flags += ["--seed", 3]
    result = json.loads(visp(*flags, "--k", 4, "--json").out)
    scores = [candidate["score"] for candidate in result["candidates"]]
    assert len(set(scores)) == 4 and scores == sorted(scores, reverse=True)
    assert visp(*flags, "--k", 4).out == f"{result['candidates'][0]['text']}\n"
    generator = SarcasmGenerator.from_pretrained(run / "model")
    assert generator(posts[0]["image"], target="the rain", ocr="", k=4, seed=3) == result["prediction"]
    assert len(generator.candidates(posts[0]["image"], "the rain", ocr="", decoding="beam")) == 3
    assert generator(posts[0]["image"], "x", ocr="") != generator(posts[0]["image"], "x", ocr="")


def test_generate_a_table_then_score_it(visp, refused, run, posts, tmp_path):
    table = write_lines(
        tmp_path / "in.jsonl", [{key: row[key] for key in ("id", "image", "target", "ocr")} for row in posts[:3]]
    )
    flags = ["generate", "--model", run / "model", "--data", table, "--output", tmp_path / "out.jsonl"]
    flags += ["--mixed_precision", "no"]
    visp(*flags, "--json")
    written = read_lines(tmp_path / "out.jsonl")
    assert [line["id"] for line in written] == [row["id"] for row in posts[:3]]
    assert "--overwrite" in refused(*flags)
    write_lines(table, [row | {"text": line["prediction"]} for row, line in zip(posts, written, strict=False)])
    printed = visp("score", "--reward", "dip", "--model", run / "model", "--data", table).out
    expected = [line["candidates"][0]["score"] for line in written]
    assert [json.loads(line)["score"] for line in printed.splitlines()] == pytest.approx(expected, abs=1e-5)


def test_a_dropped_in_reward_reuses_another_runs_stages(visp, run, posts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rewards").mkdir()
    Path("rewards/spy.py").write_text(SPY)
    command = [*SMOKE, "--sft_model", run / "sft", "--reward", run / "reward", "spy=0.5", "--ppo_learning_rate", 0]
    visp(*command, "--output_dir", "new")
    assert not Path("new/sft").exists() and not Path("new/reward").exists()
    assert same_weights(run / "sft/model.safetensors", "new/model/model.safetensors")
    first = read_lines("new/metrics.jsonl")[0]
    assert first["reward/spy"] > 0
    assert first["reward"] == pytest.approx(first["reward/dip"] + 0.5 * first["reward/spy"], abs=1e-4)

    with pytest.raises(UserError, match="--reward spy"):
        SarcasmGenerator.from_pretrained("new/model").batch(posts[:1])
    assert SarcasmGenerator.from_pretrained("new/model").batch(posts[:1], k=1)[0][0].score is None
    best = SarcasmGenerator.from_pretrained("new/model", reward="spy").batch(posts[:1])[0][0]
    assert best.rewards["spy"] == len(best.text) / 100
    assert best.score == pytest.approx(best.rewards["dip"] + 0.5 * best.rewards["spy"])


def test_the_papers_single_stage_on_a_vilt_checkpoint(visp, tmp_path):
    tiny = {"text_model": "bart", "image_encoder": "vilt", "dip_text_model": "bert", "dip_image_model": "vit"}
    flags = [part for name, family in tiny.items() for part in (f"--{name}", f"tiny:{family}")]
    flags += ["--dip_max_steps", 2, "--ppo_max_steps", 2, "--ppo_per_device_train_batch_size", 2, "--max_new_tokens", 8]
    flags += ["--skip_metrics", "meteor", "sent_bert", "incongruity", "--gradient_checkpointing", "--threads", 1]
    assert "pretrained ViLT" in visp("train", "--config", "paper", *flags, "--output_dir", tmp_path).err
    assert not (tmp_path / "sft").exists()
    assert next(line for line in read_lines(tmp_path / "metrics.jsonl") if line["stage"] == "ppo")["loss/value"] > 0


def test_a_validation_metric_picks_the_checkpoint(visp, tmp_path):
    flags = ["--sft_learning_rate", 3, "--sft_warmup_steps", 60, "--sft_save_steps", 1, "--ppo_max_steps", 0]
    command = [*SMOKE, *flags, "--sft_metric_for_best_model", "loss", "--reward", ROOT / "rewards/no_hashtags.py"]
    visp(*command, "--output_dir", tmp_path)
    *losses, final = [line["eval_loss"] for line in read_lines(tmp_path / "metrics.jsonl") if "eval_loss" in line]
    assert final == min(losses) < losses[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ppo_max_step", 3], "Did you mean --ppo_max_steps?"),
        (["--ppo_k", 0], "--ppo_k is '0'"),
        (["--fusion", "early"], "'cls', 'tokens' or 'none'"),
        (["--config", "smok"], "Did you mean smoke?"),
        (["--data", "nowhere.csv"], "nowhere.csv does not exist"),
        (["--data", "POSTS"], "--reward_data"),
        (["--data", "POSTS", "--columns", "text=comment"], "no `comment` column"),
        (["--reward", "dpi"], "There is no reward `dpi`"),
        (["--ranker", "needs_text.py"], "cannot rank comments"),
        (["--text_model", "nobody/bart"], "Cannot load the model `nobody/bart`"),
        (["--text_model", "tiny:bert"], "must be an encoder-decoder"),
        (["--image_encoder", "tiny:bart"], "must be a ViLT, a ViT or a SigLIP"),
        (["--dip_image_model", "tiny:bert"], "must be a ViT"),
        (["--sft_model", "nowhere"], "nowhere is not a folder"),
        (["--judge", "nobody/judge"], "nobody/judge"),
        (["--ocr_extractor", "tesseract"], "easyocr or rapidocr"),
        (["--max_new_tokens", 999], "300 positions"),
        (["--use_peft", "--lora_target_modules", "query"], "q_proj"),
        (["--report_to", "tensorbored"], "tensorboard"),
        (["--policy_model", "tiny:smolvlm", "--fusion", "cls"], "--fusion has no meaning"),
        (["--aux_loss", "needs_text.py"], "must define `loss(rollout, outputs)`"),
        (["--algorithm", "grpo", "--ppo_k", 1], "2 or more"),
        (["--push_to_hub"], "--hub_model_id"),
        (["--push_to_hub", "--hub_model_id", "a/b"], "hf auth login"),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, list) else "",
)
def test_a_mistake_is_found_before_training(refused, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("needs_text.py").write_text("def reward(completions, text, **kwargs):\n    return [0] * len(text)")
    flags = [demo_folder() / "posts.jsonl" if flag == "POSTS" else flag for flag in flags]
    assert message in refused(*SMOKE, *flags)
    assert not Path("runs").exists()


def test_a_used_folder_is_refused_with_the_difference(visp, refused, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    assert "--ppo_kl_coef: was 0.05, now 0.5" in refused(*SMOKE, "--output_dir", copy, "--ppo_kl_coef", 0.5)
    assert "was 4, now 8" in refused(*SMOKE, "--output_dir", copy, "--sft_gradient_accumulation_steps", 2)
    data = shutil.copytree(demo_folder(), tmp_path / "data")
    moved = [*SMOKE, "--output_dir", copy, "--data", data / "posts.jsonl", "--reward_data", data / "labelled.jsonl"]
    assert visp(*moved).err.count("is finished already") == 3
    shutil.copy(data / "images/rain-1.png", data / "images/rain-0.png")
    assert "the content of --data" in refused(*moved)
    assert "is an input" in refused(*moved, "--overwrite_output_dir", "--sft_model", copy / "sft")
    assert same_weights(run / "model/model.safetensors", copy / "model/model.safetensors")
    (copy / "notes.txt").write_text("mine")
    visp(*moved, "--overwrite_output_dir", "--ppo_max_steps", 0)
    assert (copy / "notes.txt").exists() and not (copy / "ppo").exists()


def test_a_folder_of_other_files_is_left_alone(refused, tmp_path):
    (tmp_path / "model").mkdir()
    assert "is not a run's folder" in refused(*SMOKE, "--output_dir", tmp_path, "--overwrite_output_dir")


def test_a_flag_beats_the_file_and_the_file_is_type_checked(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("ppo_learning_rate: 1e-3\nppo_k: 2\nmixed_precision: no\nreward: length")
    settings = load_settings(path, ppo_k="7")
    assert (settings.ppo.learning_rate, settings.ppo.k, settings.mixed_precision, settings.reward) == (
        1e-3,
        7,
        "no",
        ["length"],
    )
    for text, message in (
        ("ppo_k: many", "ppo_k is 'many'"),
        ("env: {A: b}", "no setting `env`"),
        ("a: [", "not valid YAML"),
    ):
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            load_settings(path)


def test_a_file_extends_a_preset_and_an_algorithm_has_its_own_defaults(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("extends: cpu\nalgorithm: grpo\nppo_ramp: 0.5")
    ppo = load_settings(path, ppo_ce_weight=0.3).ppo
    assert (ppo.max_steps, ppo.kl_coef, ppo.ramp, ppo.ce_weight) == (30, 0.04, 0.5, 0.3)
    assert load_settings(path, algorithm="ppo").ppo.kl_coef == 0.02
    path.write_text("extends: cpo")
    with pytest.raises(UserError, match="Did you mean cpu"):
        load_settings(path)


def test_a_vision_language_runs_config_loads_again(tmp_path):
    settings = load_settings("smoke", policy_model="tiny:smolvlm")
    (tmp_path / "config.yaml").write_text(to_yaml(settings))
    assert load_settings(tmp_path / "config.yaml") == settings == with_changes(flatten(settings))


def test_an_algorithm_a_loss_file_and_workers_reach_the_trainer(visp, refused, run, tmp_path):
    loss = tmp_path / "three.py"
    loss.write_text("VALUE = 3\ndef loss(rollout, outputs):\n    return outputs.logprobs.sum() * 0 + VALUE\n")
    command = [*SMOKE, "--sft_model", run / "sft", "--reward", "consensus", "--output_dir", tmp_path / "run"]
    command += ["--algorithm", "grpo", "--aux_loss", f"{loss}=0.5", "--ppo_max_steps", 1]
    visp(*command, "--dataloader_num_workers", 1)
    first = read_lines(tmp_path / "run/metrics.jsonl")[0]
    assert first["loss/three"] == 3 and "loss/ce" not in first
    assert first["loss"] == pytest.approx(first["loss/grpo"] + 1.5, abs=1e-3)
    loss.write_text(loss.read_text().replace("3", "4"))
    assert "the code of three.py" in refused(*command)


def test_the_presets_configs_and_public_names_load():
    assert {"best", "cpu", "demo", "paper", "smoke"} <= set(presets())
    assert all(load_settings(name).output_dir == str(Path("runs", name)) for name in presets())
    assert RLSettings.model_fields.keys() <= PPOConfig.__dataclass_fields__.keys()
    assert all(callable(getattr(visp_trl, name)) for name in visp_trl.__all__)
    from accelerate.commands.config.config_args import load_config_from_file

    for path in (ROOT / "accelerate_configs").iterdir():
        assert load_config_from_file(str(path)).num_processes == yaml.safe_load(path.read_text())["num_processes"]


def test_a_built_wheel_trains_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "visp_trl", source / "visp_trl")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    install += ["--target", tmp_path / "site"]
    subprocess.run([*install, source], check=True, capture_output=True)
    shutil.rmtree(source)
    code = f"import visp_trl.cli as cli; assert cli.__file__.startswith({str(tmp_path)!r}); cli.main({SMOKE!r})"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"}, check=True)
    assert (tmp_path / "runs/smoke/report.html").exists()
