"""A run notices what has changed in place, and checks what it can before it trains or deletes."""

import json
import shutil

import pytest
import torch
from files import read_lines
from smoke_runs import SMOKE
from tiny_trainers import length_reward

from visp_trl import AuxLoss, UserError, export_model, launch, load_settings, open_run, train_ppo
from visp_trl.jobs import versions
from visp_trl.jobs.folder import differences
from visp_trl.pipeline.recipe import describe, refuse_unused
from visp_trl.pipeline.run_record import _fingerprints, check_recipe
from visp_trl.scoring.fingerprints import files_of_rewards
from visp_trl.scoring.specs import parse_specs

QUICK = ["--sft_max_steps", 1, "--ppo_max_steps", 1, "--algorithm", "grpo", "--report_posts", 2]


def test_a_recipe_that_an_earlier_release_recorded_goes_on(tmp_path):
    recipe = describe([length_reward], [], load_settings("smoke"))
    earlier = {name: value for name, value in recipe.items() if "`" not in name}
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "facts": {}, "recipe": earlier}))
    check_recipe(tmp_path, recipe, may_mend=False)
    with pytest.raises(UserError, match="the recipe's rewards"):
        check_recipe(tmp_path, {}, may_mend=False)


@pytest.mark.slow
def test_a_recipes_loss_is_not_changed_or_left_out_in_silence(run, refused, tmp_path):
    def job(scale, config="smoke"):
        def pull(rollout, outputs):
            return -scale * outputs.logprobs.mean()

        flags = {"sft_model": run / "sft", "reward": "variety", "ppo_max_steps": 1, "threads": 1, "use_cpu": True}
        settings = load_settings(config, output_dir=tmp_path / "run", **flags)
        with open_run(settings, [length_reward], [AuxLoss("pull", pull)]) as opened:
            train_ppo(opened)
            export_model(opened)

    job(1)
    assert {"reward/variety", "reward/length_reward", "loss/pull"} <= read_lines(tmp_path / "run/metrics.jsonl")[
        0
    ].keys()
    config = shutil.copy(tmp_path / "run/config.yaml", tmp_path / "copied.yaml")
    job(1, config)
    with pytest.raises(UserError, match="the loss pull, in `scale`"):
        job(2)
    assert "gave length_reward, pull" in refused("train", "--config", config, "--output_dir", tmp_path / "new")
    # As 0.2.0 stored it.
    stored = tmp_path / "run/config.yaml"
    stored.write_text(stored.read_text().replace("from_recipe:\n- length_reward\n- pull\n", ""))
    assert "pull" not in stored.read_text()
    assert "gave length_reward, pull" in refused("train", "--config", stored, "--output_dir", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_preset_with_no_second_stage_does_not_drop_a_recipes_reward():
    with pytest.raises(UserError, match="would have no effect"):
        refuse_unused([length_reward], [], load_settings("photos"))
    refuse_unused([length_reward], [], load_settings("photos", ppo_max_steps=0))
    refuse_unused(["reader"], [], load_settings("photos"))


@pytest.mark.slow
def test_faulty_rewards_and_losses_are_found_before_anything_is_deleted(run, refused, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    settings = load_settings("smoke", output_dir=copy, overwrite_output_dir=True, reward="variety", use_cpu=True)
    for given in ({"extra_rewards": lambda **_: 1 / 0}, {"aux_losses": [AuxLoss("faulty", lambda *_: 1 / 0)]}):
        with pytest.raises(UserError, match="ZeroDivisionError"), open_run(settings, **given):
            pass
    with pytest.raises(UserError, match="takes a list of the form"), open_run(settings, aux_losses=[print]):
        pass
    (tmp_path / "faulty.py").write_text("def loss(rollout, outputs):\n    return outputs.logits")
    again = [*SMOKE, "--reward", "variety", "--output_dir", copy, "--overwrite_output_dir"]
    assert "`faulty`" in refused(*again, "--aux_loss", tmp_path / "faulty.py")
    assert "another --sentence_model" in refused(*again, "--skip_metrics", "meteor", "--sentence_model", "no/such")
    assert (copy / "model/model.safetensors").exists() and (copy / "sft/result.json").exists()


@pytest.mark.slow
def test_a_reward_that_ties_is_mended_without_losing_sft_and_is_then_fixed(visp, refused, tmp_path):
    (tmp_path / "scale_of_mine.py").write_text("SCALE = 0\n")
    code = "def reward(completions, **_):\n    return [SCALE * sum(text.encode()) for text in completions]\n"
    (tmp_path / "mine.py").write_text(f"from .scale_of_mine import SCALE\n{code}")
    (ranker := tmp_path / "ranker.py").write_text(f"SCALE = 1\n{code}")
    folder = tmp_path / "run"
    command = [*SMOKE, *QUICK, "--ranker", ranker, "--output_dir", folder]
    assert "apart" in refused(*command, "--reward", tmp_path / "mine.py")
    assert not (folder / "model").exists()

    (tmp_path / "other_scale.py").write_text("SCALE = 1\n")
    (tmp_path / "mended.py").write_text(f"from .other_scale import SCALE\n{code}")
    command += ["--reward", tmp_path / "mended.py", "--ppo_temperature", 1.2]
    assert "sft is finished already" in visp(*command).err
    first = read_lines(folder / "predictions.jsonl")

    ranker.write_text(f"SCALE = -1\n{code}")
    visp(*command)
    assert read_lines(folder / "predictions.jsonl") != first
    (tmp_path / "other_scale.py").write_text("SCALE = -1\n")
    assert "the code of other_scale.py, which mended.py imports" in refused(*command)


def test_a_reward_models_weights_are_a_fact_of_the_run(run, tmp_path):
    reward = shutil.copytree(run / "reward", tmp_path / "reward")
    before = files_of_rewards(parse_specs([f"{reward}=2"]))
    (reward / "README.md").write_text("Notes change no score.")
    assert files_of_rewards(parse_specs([str(reward)])) == before
    shutil.copy(run / "sft/model.safetensors", reward)
    assert files_of_rewards(parse_specs([str(reward)])) != before


def test_a_file_that_a_plugin_reads_is_a_fact_of_the_run_unless_it_may_write_it(tmp_path):
    (tmp_path / "lists").mkdir()
    for name in ("lists/words.txt", "api_key.txt"):
        (tmp_path / name).write_text("rain")
    code = "HERE = Path(__file__).parent\nopen(HERE / 'lists' / 'words.txt')\nopen(HERE / 'api_key.txt')\n"
    (plugin := tmp_path / "mine.py").write_text(code)
    assert list(files_of_rewards(parse_specs([str(plugin)])))[1:] == ["the code of mine.py, in words.txt"]
    plugin.write_text(code.replace("'words.txt')", "'words.txt', 'a')"))
    assert list(files_of_rewards(parse_specs([str(plugin)]))) == ["the code of mine.py"]


def test_the_weights_of_a_local_text_model_are_a_fact_of_the_run(run, tmp_path):
    model = shutil.copytree(run / "sft", tmp_path / "model")
    settings = launch.start(load_settings("smoke", text_model=model, use_cpu=True, threads=1))
    before = _fingerprints(settings, {})
    shutil.copy(run / "reward/model.safetensors", model)
    assert list(differences(before, _fingerprints(settings, {}))) == ["the weights of --text_model"]


def test_a_run_keeps_each_set_of_versions(run, caplog):
    (recorded,) = json.loads((run / "run.json").read_text())["versions"]
    assert torch.__version__.startswith(recorded["torch"].partition("+")[0])
    assert versions.with_current_versions([recorded]) == [recorded] and not caplog.text
    older = recorded | {"trl": "0.1"}
    assert versions.with_current_versions([older]) == [older, recorded] and "trl 0.1 is now" in caplog.text
