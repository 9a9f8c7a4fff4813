"""Run `examples/trl_script.py` for real with either import, over several seeds, and plot its reward against the clock.

Each run has a fresh process and the script's own settings. The last line is JSON.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

SCRIPT = Path(__file__).parent.parent / "examples/trl_script.py"
LIBRARIES = ("visp_trl", "trl")
_ENDS = 3  # steps, over which a curve's start and end are averaged


def run(library: str, seed: int, folder: Path, flags: list[str]) -> np.ndarray:
    """Returns (2, steps): the seconds at each step's end, and its mean reward. A finished run is reused."""
    output = folder / f"{library}-{seed}"
    if not (output / "trainer_state.json").exists():
        output.mkdir(parents=True, exist_ok=True)
        script = output / SCRIPT.name
        script.write_text(SCRIPT.read_text().replace("from visp_trl import", f"from {library} import"))
        settings = ["--seed", str(seed), "--output_dir", str(output), "--save_strategy", "no", *flags]
        subprocess.run([sys.executable, script, *settings], check=True, stdout=sys.stderr)
    steps = [
        line for line in json.loads((output / "trainer_state.json").read_text())["log_history"] if "reward" in line
    ]
    return np.array([np.cumsum([line["step_time"] for line in steps]), [line["reward"] for line in steps]])


def plot(curves: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    by_clock, by_step = figure.subplots(1, 2, sharey=True)
    for (library, runs), style in zip(curves.items(), ("-", "--"), strict=True):
        seconds, rewards = runs[:, 0].mean(0), runs[:, 1]
        for axes, along in ((by_clock, seconds), (by_step, np.arange(1, len(seconds) + 1))):
            axes.plot(along, rewards.mean(0), style, label=f"from {library} import GRPOTrainer")
            axes.fill_between(along, rewards.min(0), rewards.max(0), alpha=0.15)
    by_clock.set(xlabel="seconds", ylabel="reward (seeds' mean and range)")
    by_step.set(xlabel="step")
    by_clock.legend(loc="lower right", fontsize=8)
    figure.savefig(path, dpi=90)


def summary(runs: np.ndarray) -> dict[str, object]:
    return {
        "seconds": runs[:, 0, -1].mean(),
        "first": runs[:, 1, :_ENDS].mean(),
        "last": runs[:, 1, -_ENDS:].mean(1).tolist(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the script.")
    parser.add_argument("--folder", type=Path, default=Path("runs/curves"), help="Gets the runs, and curves.png.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    given, further = parser.parse_known_args()
    curves = {name: np.stack([run(name, seed, given.folder, further) for seed in given.seeds]) for name in LIBRARIES}
    plot(curves, given.folder / "curves.png")
    ours, theirs = (curves[name][:, 1] for name in LIBRARIES)
    spread = {
        "between_imports": np.abs(ours.mean(0) - theirs.mean(0)).mean(),
        "between_seeds": theirs.std(0, ddof=1).mean(),
    }
    print(json.dumps({name: summary(runs) for name, runs in curves.items()} | spread | {"steps": ours.shape[1]}))
