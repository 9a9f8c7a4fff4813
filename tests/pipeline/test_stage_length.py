"""A run stops a stage early, trains on, and takes Transformers' callbacks and a trainer of the user's."""

import json
import shutil

import pytest
from files import read_lines
from smoke_runs import SMOKE, report_in
from transformers import TrainerCallback

from visp_trl import PPOTrainer, SFTTrainer, UserError, load_settings, open_run, train_ppo, train_sft

WEIGHTS = "model/model.safetensors"


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


@pytest.mark.slow
def test_sft_keeps_the_step_with_the_lowest_penalty_and_rl_can_be_added_later(visp, tmp_path):
    (reward := tmp_path / "cost.py").write_text(
        "def reward(completions, trainer_state=None, **_):\n"
        "    return [abs(trainer_state.global_step - 2) if trainer_state else 0 for _ in completions]\n"
    )
    command = [*SMOKE, "--output_dir", tmp_path / "run", "--reward", f"{reward}=-1", "variety", "--report_posts", 2]
    command += ["--sft_metric_for_best_model", "eval_reward/cost", "--sft_early_stopping_patience", 1]
    command += ["--sft_save_steps", 1, "--validation_posts", 2, "--decoding", "greedy"]
    printed = visp(*command, "--ppo_max_steps", 0)
    result = result_in(tmp_path / "run/sft")
    assert result["kept"] == {"step": 2, "metric": "reward/cost", "value": 0}
    sentence = "stopped early, at step 3 of 6, and kept step 2, whose reward/cost on validation was 0."
    assert all(sentence in text for text in (printed.err, printed.out, (tmp_path / "run/report.html").read_text()))
    weights = (tmp_path / "run" / WEIGHTS).read_bytes()
    assert weights == (tmp_path / "run/sft/checkpoint-2/model.safetensors").read_bytes()

    (stale := tmp_path / "run/model/ranker/5/vocab.txt").parent.mkdir(parents=True)
    stale.touch()
    visp(*command, "--ppo_max_steps", 2, "--algorithm", "grpo")
    assert not stale.exists()
    assert report_in(tmp_path / "run")["stages"]["sft"] == result
    assert report_in(tmp_path / "run")["stages"]["ppo"]["steps"] == 2
    assert (tmp_path / "run" / WEIGHTS).read_bytes() != weights


@pytest.mark.slow
def test_a_finished_run_trains_on_and_keeps_its_model_until_then(visp, refused, run, tmp_path):
    class Crash(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 6:
                raise KeyboardInterrupt

    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "model/notes.txt").write_text("mine")
    shutil.rmtree(copy / "sft")
    command = [*SMOKE, "--output_dir", copy, "--report_posts", 2]
    assert "--ppo_max_steps: was 4, now 3" in refused(*command, "--ppo_max_steps", 3)
    settings = load_settings("smoke", output_dir=copy, ppo_max_steps=8, ppo_save_steps=2, use_cpu=True, threads=1)
    with pytest.raises(UserError, match="trainer_class: was None"), open_run(settings) as opened:
        train_ppo(opened, trainer_class=type("Other", (PPOTrainer,), {}))
    assert not (copy / ".outdated").exists()
    for name in ("run.json", "config.yaml", "ppo/result.json"):
        assert (copy / name).read_bytes() == (run / name).read_bytes()
    with pytest.raises(KeyboardInterrupt), open_run(settings) as opened:
        train_ppo(opened, callbacks=[Crash()])
    for name in (WEIGHTS, "report.json", "ppo/model.safetensors"):
        assert (copy / name).read_bytes() == (run / name).read_bytes()

    assert "trained on from step 4, and ended at step 8" in visp(*command, "--ppo_max_steps", 8).out
    assert result_in(copy / "ppo")["resumed_at_step"] == 6
    steps = [line["step"] for line in read_lines(copy / "metrics.jsonl") if "kl" in line]
    assert steps == list(range(1, 9))
    assert (
        (copy / WEIGHTS).read_bytes() == (copy / "ppo/model.safetensors").read_bytes() != (run / WEIGHTS).read_bytes()
    )
    assert (copy / "model/notes.txt").exists() and not (copy / "sft").exists()
    shutil.rmtree(copy / "ppo/checkpoint-8")
    assert "pass --sft_model" in refused(*command, "--ppo_max_steps", 9)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ppo_metric_for_best_model", "accuracy"], "loss, reward, or reward/NAME"),
        (["--sft_metric_for_best_model", "reward/fields"], "figures: loss, reward, reward/variety"),
        (["--ppo_early_stopping_patience", 2], "no figure is watched"),
        (["--sft_early_stopping_patience", 2, "--sft_metric_for_best_model", "loss"], "Lower --sft_save_steps"),
        (
            [
                *("--sft_early_stopping_patience", 1, "--sft_metric_for_best_model", "loss", "--sft_save_steps", 2),
                *("--sft_num_train_epochs", 4, "--sft_per_device_train_batch_size", 1000),
            ],
            "ends at step 4, and could stop at step 4 at the earliest",
        ),
    ],
)
def test_a_figure_that_cannot_be_watched_is_refused_before_training(refused, tmp_path, flags, message):
    assert message in refused(*SMOKE, "--output_dir", tmp_path / "run", "--reward", "variety", *flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_stages_take_callbacks_and_a_class_and_return_their_trainer(tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    class Halved(SFTTrainer):
        def compute_loss(self, *args, **options):
            self.track({"halved": 1})
            return super().compute_loss(*args, **options) / 2

    flags = {"output_dir": tmp_path, "reward": "variety", "validation_posts": 1, "use_cpu": True, "threads": 1}
    with open_run(load_settings("smoke", **flags)) as run:
        trainer = train_sft(run, callbacks=[Stop()], trainer_class=Halved)
        assert isinstance(trainer, Halved) and trainer.state.log_history[0]["halved"] == 1
        assert result_in(tmp_path / "sft")["stopped_early"] and (tmp_path / "sft/checkpoint-1").is_dir()
        assert train_sft(run, callbacks=[Stop()], trainer_class=Halved) is None
        with pytest.raises(UserError, match="trainer_class: was 'Halved"):
            train_sft(run)
        with pytest.raises(UserError, match=r"subclass of `visp_trl\.PPOTrainer`"):
            train_ppo(run, trainer_class=Halved)
        assert isinstance(train_ppo(run, callbacks=[Stop]), PPOTrainer)
