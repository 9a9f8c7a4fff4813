"""Presets, config files and flags combine into one set of settings."""

from pathlib import Path

import pytest
import yaml
from files import ROOT

import visp_trl
from visp_trl import PPOConfig, UserError, load_settings
from visp_trl.settings.loading import flatten, presets, to_yaml, with_changes
from visp_trl.settings.schema import RLSettings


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


def test_the_presets_configs_and_public_names_load():
    assert {"best", "cpu", "demo", "paper", "smoke"} <= set(presets())
    assert all(load_settings(name).output_dir == str(Path("runs", name)) for name in presets())
    assert RLSettings.model_fields.keys() <= PPOConfig.__dataclass_fields__.keys()
    assert all(callable(getattr(visp_trl, name)) for name in visp_trl.__all__)
    from accelerate.commands.config.config_args import load_config_from_file

    for path in (ROOT / "accelerate_configs").iterdir():
        assert load_config_from_file(str(path)).num_processes == yaml.safe_load(path.read_text())["num_processes"]
