"""`visp train` from start to end: its stages, what it stores, and the flags that reach them."""

import json
from pathlib import Path

import pytest
from files import ROOT, read_lines, same_weights
from smoke_runs import SMOKE
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from visp_trl import SarcasmGenerator, UserError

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
    assert all(
        {"bleu4", "cider", "dip"} <= metrics.keys() for metrics in (report["metrics"], *report["floors"].values())
    )
    assert {path.suffix for path in (run / "model").rglob("*.*")} == {".json", ".safetensors", ".md"}
    assert "a ViLT started from a ViT" in (run / "model/README.md").read_text()


@pytest.mark.slow
def test_rerunning_the_saved_config_repeats_the_run(visp, run, tmp_path):
    printed = visp("train", "--config", run / "config.yaml", "--output_dir", tmp_path, "--report_to", "tensorboard")
    assert same_weights(run / "model/model.safetensors", tmp_path / "model/model.safetensors")
    assert read_lines(tmp_path / "predictions.jsonl") == read_lines(run / "predictions.jsonl")
    assert "before PPO:" in printed.out and "after PPO:" in printed.out
    assert not list(run.rglob("events.out.*"))
    events = EventAccumulator(str(next((tmp_path / "ppo").rglob("events.out.*")).parent)).Reload()
    rewards = [line["reward"] for line in read_lines(tmp_path / "metrics.jsonl") if "reward" in line]
    assert [event.value for event in events.Scalars("train/reward")] == pytest.approx(rewards)


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_papers_single_stage_on_a_vilt_checkpoint(visp, tmp_path):
    tiny = {"text_model": "bart", "image_encoder": "vilt", "dip_text_model": "bert", "dip_image_model": "vit"}
    flags = [part for name, family in tiny.items() for part in (f"--{name}", f"tiny:{family}")]
    flags += ["--dip_max_steps", 2, "--ppo_max_steps", 2, "--ppo_per_device_train_batch_size", 2, "--max_new_tokens", 8]
    flags += ["--skip_metrics", "meteor", "sent_bert", "incongruity", "--gradient_checkpointing", "--threads", 1]
    assert "pretrained ViLT" in visp("train", "--config", "paper", *flags, "--output_dir", tmp_path).err
    assert not (tmp_path / "sft").exists()
    assert next(line for line in read_lines(tmp_path / "metrics.jsonl") if line["stage"] == "ppo")["loss/value"] > 0


@pytest.mark.slow
def test_a_validation_metric_picks_the_checkpoint(visp, tmp_path):
    flags = ["--sft_learning_rate", 3, "--sft_warmup_steps", 60, "--sft_save_steps", 1, "--ppo_max_steps", 0]
    command = [*SMOKE, *flags, "--sft_metric_for_best_model", "loss", "--reward", ROOT / "rewards/no_hashtags.py"]
    visp(*command, "--output_dir", tmp_path)
    *losses, final = [line["eval_loss"] for line in read_lines(tmp_path / "metrics.jsonl") if "eval_loss" in line]
    assert final == min(losses) < losses[-1]


@pytest.mark.slow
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
