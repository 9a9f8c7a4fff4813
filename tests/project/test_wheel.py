"""The built package holds all that a run needs."""

import shutil
import subprocess
import sys

import pytest
from files import ROOT
from forks import run_python
from smoke_runs import SMOKE


@pytest.mark.slow
def test_a_built_wheel_trains_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "visp_trl", source / "visp_trl")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    install += ["--target", tmp_path / "site"]
    subprocess.run([*install, source], check=True, capture_output=True)
    shutil.rmtree(source)
    code = f"""
import sys
sys.path.insert(0, {str(tmp_path / "site")!r})
import visp_trl.cli as cli
assert cli.__file__.startswith({str(tmp_path)!r})
cli.main({SMOKE!r})
"""
    run_python(code, tmp_path)
    assert (tmp_path / "runs/smoke/report.html").exists()
