"""The example of a new method is short, and trains its loss."""

import runpy

import pytest
from files import ROOT, read_lines
from safetensors.torch import load_file
from smoke_runs import SMOKE

from visp_trl.settings.recipe_options import load_with_options

EXAMPLE = ROOT / "examples/new_method"


def test_the_example_is_under_sixty_lines_and_its_config_loads():
    assert sum(len(path.read_text().splitlines()) for path in EXAMPLE.iterdir() if path.suffix in (".py", ".yaml")) < 60
    options = runpy.run_path(str(EXAMPLE / "recipe.py"))["Options"]
    assert load_with_options(EXAMPLE / "config.yaml", options)[1].alignment_weight == 0.5


@pytest.mark.slow
def test_the_example_trains_saves_and_logs_its_loss(run, tmp_path, monkeypatch):
    flags = ["--sft_model", run / "sft", "--reward", "variety", "--ppo_max_steps", 2, "--report_posts", 2]
    flags += ["--validation_posts", 1, "--output_dir", tmp_path, "--alignment_weight", 2]
    monkeypatch.setattr("sys.argv", ["recipe.py", *SMOKE[1:], *map(str, flags)])
    runpy.run_path(str(EXAMPLE / "recipe.py"), run_name="__main__")
    first = read_lines(tmp_path / "metrics.jsonl")[0]
    others = first["loss/ce"] + 0.5 * first["loss/contrastive"] + first["ppo_weight"] * first["loss/ppo"]
    assert first["loss"] == pytest.approx(others + 2 * first["loss/alignment"], abs=1e-3)
    assert 0 <= first["alignment/accuracy"] <= 1
    assert len(load_file(tmp_path / "ppo/losses/alignment.safetensors")) == 4
    assert "\nalignment_weight: 2.0\n" in (tmp_path / "config.yaml").read_text()
