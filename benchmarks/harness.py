"""Run each side of a comparison in its own process, in alternation, on the same job."""

import argparse
import json
import os
import platform
import resource
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import torch
import transformers

from visp_trl.runtime import DTYPES, default_device, resolve_precision, set_threads, tune_allocator

Figures = dict[str, float]
# One of the implementations that a benchmark compares: it does the job and returns its figures.
Side = Callable[[argparse.Namespace], Figures]


def parse_arguments(
    description: str | None, sides: Mapping[str, Side], steps: int, add_flags: Callable[[argparse.ArgumentParser], None]
) -> argparse.Namespace:
    """Read a benchmark's flags, and give every side the same threads, precision and allocator.

    With `--side`, as `run_side` passes it, this runs that side, prints its figures and exits.

    Args:
        description: The text of `--help`.
        sides: The implementations to compare, by name.
        steps: The default number of timed steps.
        add_flags: Adds the benchmark's further flags to the parser.

    Returns:
        The flags, with the `device`, `precision` and `threads` that were chosen.
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="One short round.")
    parser.add_argument("--rounds", type=int, default=2, help="Turns for each side.")
    parser.add_argument("--steps", type=int, default=steps, help="Timed steps in a turn, after one to warm up.")
    parser.add_argument("--mixed_precision", default="auto", choices=("auto", "no", "bf16"))
    parser.add_argument("--threads", type=int)
    add_flags(parser)
    parser.add_argument("--side", choices=list(sides), help="Run this side alone, in this process.")
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.rounds, arguments.steps = 1, max(1, steps // 2)
    arguments.device = default_device()
    arguments.precision = resolve_precision(arguments.mixed_precision, arguments.device)
    arguments.threads = set_threads(arguments.threads)
    tune_allocator()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.side:
        print("\n" + json.dumps(sides[arguments.side](arguments) | {"peak_memory_gb": _peak_memory(arguments.device)}))
        sys.exit()
    return arguments


def run_side(side: str, *flags: str) -> Figures:
    """Run one side in a fresh process, which gets this one's flags and then `flags`, and return its figures."""
    command = [sys.executable, *sys.argv, *flags, "--side", side]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{side} failed with status {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def alternate(sides: Sequence[str], rounds: int) -> dict[str, Figures]:
    """Run the sides in turn, `rounds` times. Returns each side's mean figures, and its highest memory."""
    turns: dict[str, list[Figures]] = defaultdict(list)
    for side in [*sides] * rounds:
        turns[side].append(run_side(side))
        print(f"{side}: {turns[side][-1]['seconds']:.2f} s a step", file=sys.stderr)
    return {side: _summary(turns[side]) for side in turns}


def _summary(turns: Sequence[Figures]) -> Figures:
    return {name: round((max if "memory" in name else fmean)([turn[name] for turn in turns]), 3) for name in turns[0]}


def report(arguments: argparse.Namespace, sides: Mapping[str, Figures], ratios: Mapping[str, float]) -> None:
    """Print a table of the sides, and then one line of JSON that opens with the ratios."""
    names = list(dict.fromkeys(name for figures in sides.values() for name in figures))
    print(f"{'':24}" + "".join(f"{side:>12}" for side in sides))
    for name in names:
        print(f"{name:24}" + "".join(f"{figures.get(name, '-'):>12}" for figures in sides.values()))
    rounded = {name: round(value, 2) for name, value in ratios.items()}
    print(json.dumps(rounded | {"sides": sides, "setup": setup(arguments)}))


def setup(arguments: argparse.Namespace) -> dict[str, Any]:
    """Describe the machine and the options, for the record of a measurement."""
    return {
        "hardware": hardware(arguments.device),
        "threads": arguments.threads,
        "precision": arguments.precision,
        "weights": "trained" if arguments.model and not getattr(arguments, "random_weights", False) else "random",
        "rounds": arguments.rounds,
        "steps": arguments.steps,
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


class Clock(transformers.TrainerCallback):
    """Times steps and phases, leaving out the first step. It is a callback, so a `Trainer` can drive it."""

    def __init__(self, device: torch.device, warm_up: bool = True) -> None:
        self.device, self.warm = device, not warm_up
        self.totals: dict[str, float] = defaultdict(float)
        self.steps, self.started = 0, self.now()

    def now(self) -> float:
        """The time, once the device has finished its queued work."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Add the time inside this context to `NAME_seconds`."""
        started = self.now()
        yield
        self.totals[f"{name}_seconds"] += self.now() - started

    def timing(self, owner: object, method: str, phase: str) -> AbstractContextManager:
        """A context in which calls of that method count towards a phase."""
        original = getattr(owner, method)
        return mock.patch.object(owner, method, lambda *args, **kwargs: self.phase(phase)(original)(*args, **kwargs))

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.totals.clear()
        self.steps, self.started = 0, self.now()

    def on_step_end(self, *_: object, **__: object) -> None:
        if self.warm:
            self.steps += 1
            self.totals["seconds"] = self.now() - self.started
        else:
            self.totals.clear()
            self.warm, self.started = True, self.now()

    def means(self) -> Figures:
        """Each total, divided by the number of timed steps."""
        return {name: total / self.steps for name, total in self.totals.items()}


def matmul_peak(device: torch.device, precision: str) -> float:
    """The best rate, in GFLOP/s, of a few large matrix products."""
    best, clock = 0.0, Clock(device)
    for size in (1024, 2048) if device.type == "cpu" else (4096, 8192):
        matrix = torch.randn(size, size, device=device).to(DTYPES[precision])
        for _ in range(12):
            started = clock.now()
            matrix @ matrix
            best = max(best, 2 * size**3 / (clock.now() - started) / 1e9)
    return best


def training_options(arguments: argparse.Namespace, folder: str) -> dict[str, Any]:
    """The options that every side's `Trainer` gets. The learning rate is too low to change completions' lengths."""
    return {
        "output_dir": folder,
        "max_steps": arguments.steps + 1,
        "per_device_train_batch_size": 16,
        "learning_rate": 1e-8,
        "bf16": arguments.precision == "bf16",
        "use_cpu": arguments.device.type == "cpu",
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_num_workers": 0 if arguments.device.type == "cpu" else 2,
    }


def _peak_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the parent's peak too
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    name = info.read_text().partition("model name")[2].split("\n")[0].strip(":\t ") if info.exists() else ""
    return f"{name or platform.processor()}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
