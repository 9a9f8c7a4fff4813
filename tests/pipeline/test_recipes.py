"""A recipe is `visp train` in Python, and may add rewards and losses."""

import json
import runpy

import pytest
from files import ROOT, read_lines, same_weights
from smoke_runs import SMOKE

from visp_trl import (
    AuxLoss,
    UserError,
    export_model,
    load_settings,
    open_run,
    report_model,
    train_ppo,
)


@pytest.mark.slow
def test_the_recipe_is_visp_train(run, tmp_path, monkeypatch):
    recipe = ROOT / "recipes/sft_then_ppo.py"
    assert len(recipe.read_text().splitlines()) < 60
    monkeypatch.setattr("sys.argv", ["recipe", *SMOKE[1:], "--output_dir", str(tmp_path), "--keep_optimizer_state"])
    runpy.run_path(str(recipe), run_name="__main__")
    assert same_weights(tmp_path / "model/model.safetensors", run / "model/model.safetensors")
    assert len(list(tmp_path.rglob("optimizer.pt"))) == 3


@pytest.mark.slow
def test_a_recipes_own_reward_and_loss_are_trained_on_reported_and_recognised(run, tmp_path):
    def seven(completions, **_):
        return [7.0] * len(completions)

    def constant(rollout, outputs):
        return outputs.logprobs.sum() * 0 + 3

    def job(reward, weight):
        changes = {"sft_model": run / "sft", "reward": "variety", "ppo_max_steps": 2, "threads": 1, "use_cpu": True}
        with open_run(load_settings("smoke", output_dir=tmp_path, **changes)) as opened:
            train_ppo(opened, [reward], [AuxLoss("constant", constant, weight)])
            export_model(opened)
            report_model(opened)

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
