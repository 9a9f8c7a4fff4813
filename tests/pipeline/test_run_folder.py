"""A run's folder keeps the user's work, and mends what it can."""

import json
import runpy
import shutil
from types import SimpleNamespace

import pytest
from helpers import ROOT, SMOKE, read_lines, same_weights, write_lines

from visp_trl import AuxLoss, SFTConfig, UserError, export_model, load_settings, open_run, report_model, train_ppo
from visp_trl.jobs.damage import model_damage
from visp_trl.pipeline import space
from visp_trl.pipeline.stages import trainer_config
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


def test_too_little_space_is_found_before_training(refused, tmp_path, monkeypatch):
    monkeypatch.setattr(space.shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    assert "0.0001 GB is free" in refused(*SMOKE, "--output_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_space_that_a_stage_needs():
    size = space.Size(stored=10, trained=4)
    # A checkpoint has 10 of weights, 4 of reference and 8 of moments. Two stay while a third is written.
    assert space.stage_need(size, saves=9, kept=2, has_reference=True, keeps_optimizer=False) == (66, 10 + 14)
    assert space.stage_need(size, saves=1, kept=2, has_reference=False, keeps_optimizer=True) == (28, 28)


def test_nothing_is_borrowed_or_synthetic_unasked(refused):
    assert not any(load_settings(name).dip.borrow_missing_images for name in presets())
    assert all(load_settings(name).ocr_extractor is None for name in presets())
    assert "needs --reward_data" in refused("train-dip")
    assert "needs --reward_data" in refused("train-dip", "--config", "paper")


def test_a_setting_that_a_trainer_lacks_is_not_dropped(tmp_path):
    settings = load_settings("smoke")
    with pytest.raises(TypeError, match="kl_coef"):
        trainer_config(SFTConfig, settings.ppo, settings, tmp_path)


def test_the_recipe_is_visp_train(run, tmp_path, monkeypatch):
    recipe = ROOT / "recipes/sft_then_ppo.py"
    assert len(recipe.read_text().splitlines()) < 60
    monkeypatch.setattr("sys.argv", ["recipe", *SMOKE[1:], "--output_dir", str(tmp_path), "--keep_optimizer_state"])
    runpy.run_path(str(recipe), run_name="__main__")
    assert same_weights(tmp_path / "model/model.safetensors", run / "model/model.safetensors")
    assert len(list(tmp_path.rglob("optimizer.pt"))) == 3


def test_a_recipes_own_reward_and_loss_are_trained_on_reported_and_recognised(run, tmp_path):
    def seven(completions, **_):
        return [7.0] * len(completions)

    def constant(rollout, outputs):
        return outputs.logprobs.sum() * 0 + 3

    def job(reward, weight):
        changes = {"sft_model": run / "sft", "reward": "variety", "ppo_max_steps": 2, "threads": 1, "use_cpu": True}
        with open_run(load_settings("smoke", output_dir=tmp_path, **changes)) as own:
            train_ppo(own, [reward], [AuxLoss("constant", constant, weight)])
            export_model(own)
            report_model(own)

    job(seven, 0.5)
    first = read_lines(tmp_path / "metrics.jsonl")[0]
    assert (first["reward"], first["reward/seven"], first["loss/constant"]) == (7, 7, 3)
    assert json.loads((tmp_path / "report.json").read_text())["single_samples"]["after PPO"]["reward"] == 7
    assert "rewards or losses of its own" in (tmp_path / "model/README.md").read_text()

    def changed(completions, **_):
        return [8.0] * len(completions)

    changed.__name__ = "seven"
    with pytest.raises(UserError, match=r"(?s)constant=0\.5.*constant=2.*the code of the reward seven"):
        job(changed, 2)
