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
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import torch
import transformers

from visp_trl.runtime import DTYPES, default_device, resolve_precision, set_threads, tune_allocator

Side = Callable[[argparse.Namespace], dict[str, Any]]


def parse_arguments(
    description: str | None, sides: Mapping[str, Side], steps: int, add_flags: Callable[[argparse.ArgumentParser], None]
) -> argparse.Namespace:
    """Every side gets its threads, precision and allocator settings here, so all get the same."""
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


def run_side(side: str, *flags: str) -> dict[str, Any]:
    """One side's figures, from a fresh process that has this one's flags and then `flags`."""
    command = [sys.executable, *sys.argv, *flags, "--side", side]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{side} failed with status {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def alternate(sides: Sequence[str], rounds: int) -> dict[str, dict[str, Any]]:
    """Each side's figures, averaged over its turns; memory is the highest."""
    turns = defaultdict(list)
    for side in [*sides] * rounds:
        turns[side].append(run_side(side))
        print(f"{side}: {turns[side][-1]['seconds']:.2f} s a step", file=sys.stderr)
    return {
        side: {name: round((max if "memory" in name else fmean)([turn[name] for turn in own]), 3) for name in own[0]}
        for side, own in turns.items()
    }


def report(arguments: argparse.Namespace, sides: Mapping[str, Mapping[str, Any]], ratios: Mapping[str, float]) -> None:
    """A table, then one line of JSON."""
    names = list(dict.fromkeys(name for own in sides.values() for name in own))
    print(f"{'':24}" + "".join(f"{side:>12}" for side in sides))
    for name in names:
        print(f"{name:24}" + "".join(f"{own.get(name, '-'):>12}" for own in sides.values()))
    rounded = {name: round(value, 2) for name, value in ratios.items()}
    print(json.dumps(rounded | {"sides": sides, "setup": setup(arguments)}))


def setup(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "hardware": _hardware(arguments.device),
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
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = self.now()
        yield
        self.totals[f"{name}_seconds"] += self.now() - started

    def timing(self, owner: Any, method: str, phase: str) -> Any:
        """A context in which calls of that method count towards a phase."""
        original = getattr(owner, method)
        return mock.patch.object(owner, method, lambda *args, **kwargs: self.phase(phase)(original)(*args, **kwargs))

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.totals.clear()
        self.steps, self.started = 0, self.now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.warm:
            self.steps += 1
            self.totals["seconds"] = self.now() - self.started
        else:
            self.totals.clear()
            self.warm, self.started = True, self.now()

    def means(self) -> dict[str, float]:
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
    """The same for every `Trainer`. The rate is too low to change how long the comments are."""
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


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    name = info.read_text().partition("model name")[2].split("\n")[0].strip(":\t ") if info.exists() else ""
    return f"{name or platform.processor()}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
