"""A user's function is hashed with all that it uses, so that a job notices when it changes."""

import sys
from functools import partial

import pytest
import transformers
from files import ROOT
from forks import run_python
from tiny_trainers import length_reward

from visp_trl import load_settings
from visp_trl.jobs.code_digests import used_by

RECIPE = """
import argparse, torch
WEIGHT, WORDS, FLAGS = 0.5, {"rain", "sun", "snow"}, argparse.Namespace(scale=2)
def helper(value, power=2):
    return value ** power * FLAGS.scale
class Head(torch.nn.Module):
    def __init__(self, margin):
        super().__init__()
        self.margin, self.layer = margin, torch.nn.Linear(4, 1)
    def forward(self, value):
        return value + self.margin
def make(shift, head):
    def loss(rollout, outputs):
        return WEIGHT * helper(head(outputs)) + shift + len(WORDS) + (loss is None)
    return loss
loss = make(torch.tensor(7.0), Head(0.25))
"""


def hashes(source):
    exec(source, space := {"__name__": "mine"})
    return used_by(space["loss"])


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("0.5", "0.6", "WEIGHT"),
        ("snow", "hail", "WORDS"),
        ("scale=2", "scale=3", "helper"),
        ("power=2", "power=3", "helper"),
        ("** power", "* power", "helper"),
        ("7.0", "8.0", "shift"),
        ("0.25", "0.75", "head"),
        ("value + self", "value - self", "head"),
        ("Linear(4", "Linear(8", "head"),
    ],
)
def test_what_a_function_uses_is_hashed_by_name(old, new, name):
    before, after = hashes(RECIPE), hashes(RECIPE.replace(old, new))
    assert [key for key in before if before[key] != after[key]] == [name]


@pytest.mark.slow
def test_a_function_has_the_same_hashes_in_another_process():
    code = f"from visp_trl.jobs.code_digests import used_by\nexec({RECIPE!r}, space := dict(__name__='mine'))\n"
    assert run_python(code + "print(used_by(space['loss']))", ROOT).strip() == str(hashes(RECIPE))


def test_options_of_a_partial_and_of_an_object_count():
    assert used_by(partial(length_reward, scale=1)) != used_by(partial(length_reward, scale=2))

    def reading(options):
        return lambda: options.ppo.kl_coef

    same, other = load_settings("smoke", threads=3), load_settings("smoke", ppo_kl_coef=1)
    assert used_by(reading(load_settings("smoke"))) == used_by(reading(same)) != used_by(reading(other))


def test_a_framework_that_is_installed_from_a_clone_is_not_the_users_code(monkeypatch):
    class Mine(transformers.TrainerCallback):
        def on_log(self, *_, **__):
            return 1

    monkeypatch.setattr(sys.modules["transformers.trainer_callback"], "__file__", "/clone/src/transformers/callback.py")
    assert list(used_by(Mine)) == ["Mine.on_log"]


def test_a_library_that_pip_put_beside_the_users_package_is_not_the_users_code(tmp_path, monkeypatch):
    for name in ("vendored", "my_package"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("class Scorer:\n    def score(self):\n        return 1\n")
    (tmp_path / "vendored-1.0.dist-info").mkdir()
    (tmp_path / "vendored-1.0.dist-info/RECORD").write_text("vendored/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert not used_by(__import__("vendored").Scorer)
    assert list(used_by(__import__("my_package").Scorer)) == ["Scorer.score"]
