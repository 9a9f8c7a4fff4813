"""A run's folder keeps the user's work, and mends what it can."""

import json
import shutil
from types import SimpleNamespace

import pytest
from files import read_lines, same_weights, write_lines
from smoke_runs import SMOKE

from visp_trl import (
    SFTConfig,
    load_settings,
)
from visp_trl.data.demo import demo_folder
from visp_trl.jobs import disk_space
from visp_trl.jobs.damage import model_damage
from visp_trl.pipeline.stage_runner import trainer_config
from visp_trl.settings.loading import presets

STAGES = ("reward", "sft", "ppo")


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copy")


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_finished_stage_keeps_no_optimizer_state(run):
    assert not list(run.rglob("optimizer.pt"))
    assert all(load_settings(name).ppo.save_total_limit >= 2 for name in presets())


@pytest.mark.slow
def test_a_model_outlives_its_stage_folders(visp, refused, run, copy):
    for name in STAGES:
        shutil.rmtree(copy / name)
    written = (copy / "model/model.safetensors").stat().st_mtime_ns
    assert "--ppo_kl_coef: was" in refused(*SMOKE, "--output_dir", copy, "--ppo_kl_coef", 0.5)
    assert visp(*SMOKE, "--output_dir", copy, "--report_split", "validation").err.count("not trained again") == 3
    assert (copy / "model/model.safetensors").stat().st_mtime_ns == written
    assert json.loads((copy / "report.json").read_text())["split"] == "validation"
    truncate(copy / "model/model.safetensors")
    assert "model/model.safetensors is damaged" in refused(*SMOKE, "--output_dir", copy)


@pytest.mark.slow
def test_damaged_files_are_named_and_made_again(visp, run, copy):
    damaged = ["run.json", "sft/result.json", "ppo/model.safetensors", "model/model.safetensors"]
    for name in damaged:
        truncate(copy / name)
    (copy / "metrics.jsonl").write_bytes(b"\xff{\n[]\n" + (run / "metrics.jsonl").read_bytes())
    (copy / "model/notes.txt").write_text("mine")
    truncate(copy / "model/ranker.json")
    log = visp(*SMOKE, "--output_dir", copy).err
    assert [name for name in (*damaged, "metrics.jsonl") if f"{name} is damaged" not in log] == []
    for name in ("sft", "ppo", "model"):
        assert same_weights(copy / name / "model.safetensors", run / name / "model.safetensors")
    assert read_lines(copy / "samples.jsonl") == read_lines(run / "samples.jsonl")
    assert json.loads((copy / "run.json").read_text())["facts"] == json.loads((run / "run.json").read_text())["facts"]
    assert (copy / "model/ranker.json").read_text() == (run / "model/ranker.json").read_text()
    assert (copy / "model/notes.txt").exists()


@pytest.mark.parametrize("name", ["ranker.json", "config.json", "model.safetensors", "ranker/0/model.safetensors"])
def test_a_models_damage_is_found_by_file_type(run, tmp_path, name):
    model = shutil.copytree(run / "model", tmp_path / "model")
    assert model_damage(model, "ranker.json") is None
    truncate(model / name)
    assert model_damage(model, "ranker.json") == f"{model / name} is damaged"
    (model / name).unlink()
    assert model_damage(model, "ranker.json")


def test_an_edit_of_the_runs_own_config_is_a_change(refused, copy):
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace("ppo_kl_coef: 0.05", "ppo_kl_coef: 0.5"))
    assert "was 0.05, now 0.5" in refused("train", "--config", config, "--output_dir", copy)


@pytest.mark.slow
def test_training_commands_write_over_no_input(refused, copy, posts, tmp_path):
    rows = [row | {"split": "test" if index < 2 else "train"} for index, row in enumerate(posts[:8])]
    table = write_lines(copy / "predictions.jsonl", rows)
    flags = ["--reward", "variety", "--data", table, "--output_dir", copy, "--overwrite_output_dir"]
    assert "is an input" in refused(*SMOKE, *flags)
    assert read_lines(table) == rows
    (tmp_path / "study").mkdir()
    table = write_lines(tmp_path / "study/split.jsonl", rows)
    flags = ["--reward", "variety", "--data", table, "--output_dir", table.parent, "--cases", "f"]
    assert "is an input" in refused("ablations", *SMOKE[1:], *flags)
    start = copy.rename(tmp_path / "round-1")
    assert "is an input" in refused("adversarial", "--start", start, "--output_dir", tmp_path, "--overwrite_output_dir")


@pytest.mark.slow
def test_too_little_space_is_found_before_training(refused, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_space.shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    assert "0.0001 GB is free" in refused(*SMOKE, "--output_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_space_that_a_stage_needs():
    size = disk_space.Size(stored=10, trained=4)
    # A checkpoint has 10 of weights, 4 of reference and 8 of moments. Two stay while a third is written.
    assert disk_space.stage_need(size, saves=9, kept=2, has_reference=True, keeps_optimizer=False) == (66, 10 + 14)
    assert disk_space.stage_need(size, saves=1, kept=2, has_reference=False, keeps_optimizer=True) == (28, 28)


def test_nothing_is_borrowed_or_synthetic_unasked(refused):
    assert not any(load_settings(name).dip.borrow_missing_images for name in presets())
    assert all(load_settings(name).ocr_extractor is None for name in presets())
    assert "needs --reward_data" in refused("train-dip")
    assert "needs --reward_data" in refused("train-dip", "--config", "paper")


def test_a_setting_that_a_trainer_lacks_is_not_dropped(tmp_path):
    settings = load_settings("smoke")
    with pytest.raises(TypeError, match="kl_coef"):
        trainer_config(SFTConfig, settings.ppo, settings, tmp_path)


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_folder_of_other_files_is_left_alone(refused, tmp_path):
    (tmp_path / "model").mkdir()
    assert "is not a run's folder" in refused(*SMOKE, "--output_dir", tmp_path, "--overwrite_output_dir")
