"""An algorithm is one file, and `PPOConfig` says what the settings say."""

import dataclasses
import shutil
from pathlib import Path

import pytest
from forks import run_python
from tiny_trainers import length_reward, one_rollout, ppo_trainer

import visp_trl
from visp_trl import PPOConfig
from visp_trl.settings.algorithms import ALGORITHMS, _declared_in
from visp_trl.settings.schema import RLSettings
from visp_trl.trainers.algorithms import load_algorithm

REINFORCE = """
from dataclasses import replace

from visp_trl.settings.algorithms import Algorithm

ALGORITHM = Algorithm(title="REINFORCE", defaults={"kl_coef": 0.5, "num_passes": 1}, ignores=("clip_range",))


def prepare(rollouts, args, total):
    return [replace(rollout, advantages=rollout.rewards[..., None] * rollout.loss_mask) for rollout in rollouts]


def update(rollout, outputs, args):
    loss = -rollout.token_mean(outputs.logprobs * rollout.advantages)
    return loss, {"loss/reinforce": loss}
"""


@pytest.mark.slow
def test_one_new_file_shows_in_the_help_gives_its_defaults_and_trains(tmp_path):
    package = shutil.copytree(Path(visp_trl.__file__).parent, tmp_path / "visp_trl")
    (package / "trainers/algorithms/reinforce.py").write_text(REINFORCE)

    def train(flags):
        return run_python(f"from visp_trl.cli import main; main({['train', *flags.split()]})", tmp_path)

    assert "reinforce" in train("--help")
    train("--config smoke --algorithm reinforce --ppo_max_steps 2 --ppo_logging_steps 1 --output_dir run --use_cpu")
    assert "ppo_kl_coef: 0.5\n" in (tmp_path / "run/config.yaml").read_text()
    assert "loss/reinforce" in (tmp_path / "run/metrics.jsonl").read_text()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_declaration_reads_as_it_runs_and_names_real_settings(name):
    declared = ALGORITHMS[name]
    assert declared == load_algorithm(name).ALGORITHM
    assert {*declared.all_defaults, *declared.all_ignored} <= RLSettings.model_fields.keys()


@pytest.mark.parametrize("source", ["", "ALGORITHM = Algorithm(title=NAME)", "ALGORITHM = Algorithm(titel='A')"])
def test_a_wrong_declaration_is_refused_by_its_file(source, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(ImportError, match=r"mine\.py"):
        _declared_in(tmp_path / "mine.py")


def test_the_configs_fields_have_the_types_meanings_and_defaults_of_the_settings():
    types, text = dict(PPOConfig.__annotations__), " ".join(PPOConfig.__doc__.split())
    del types["learning_rate"], types["algorithm"]
    assert types == {name: field.annotation for name, field in RLSettings.model_fields.items()}
    for name, field in RLSettings.model_fields.items():
        assert f"{name}: {field.description} Default: {field.default}." in text


def test_a_rollout_cannot_be_changed(tmp_path, posts):
    rollout = one_rollout(ppo_trainer(tmp_path, posts, length_reward), posts[:2])
    with pytest.raises(dataclasses.FrozenInstanceError):
        rollout.rewards = None
