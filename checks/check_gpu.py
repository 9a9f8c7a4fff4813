"""Try every preset and family, a resume and the benchmarks on this GPU, with random weights and no download."""

import argparse
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from worker import Failed, Worker, call_by_name

from visp_trl import __version__
from visp_trl.cli.flags import positive_number
from visp_trl.settings.loading import presets

ROOT = Path(__file__).parent.parent
BENCHMARKS: dict[str, tuple[str, ...]] = {
    "ppo_step": (),
    "sft_step": (),
    "inference": (),
    "vlm_step": ("--random_weights",),
}
BENCHMARKS |= {"drop_in": ("--random_weights", "--cases", "grpo_text")}
FAMILIES = {"qwen2.5-vl": "Qwen2.5-VL", "qwen-vl": "Qwen3-VL", "gemma3": "Gemma 3"}
_OK, _FAILED, _LEFT_OUT, _NO_TIME = "ok", "FAILED", "left out", "NOT RUN"
_attempt = partial(call_by_name, "cases", "attempt")


class Case(NamedTuple):
    """One thing to try, in one precision."""

    name: str
    precision: str
    run: Callable[[], Any]  # returns what `cases.attempt` does


class Row(NamedTuple):
    """One line of the table of results."""

    check: str
    precision: str
    result: str
    seconds: str = ""
    peak_gb: str = ""
    note: str = ""


def plan(has_bf16: bool) -> list[Case]:
    """List the cases for a card, the most important first in case the time runs out."""
    usual, *others = ("bf16", "no", "fp16") if has_bf16 else ("no", "fp16")
    names = sorted(presets(), key=lambda name: name != "paper")

    def runs(precision: str) -> list[Case]:
        return [Case(name, precision, partial(_attempt, "run_preset", name, precision)) for name in names]

    def family(name: str, precision: str, in_4_bits: bool = False) -> Case:
        label = FAMILIES[name] + (", 4 bits" if in_4_bits else "")
        return Case(label, precision, partial(_attempt, "run_family", name, precision, in_4_bits))

    families = [family(name, usual, in_4_bits) for in_4_bits in (False, True) for name in FAMILIES]
    # Gemma 3 is refused in fp16.
    families += [family("qwen-vl", "fp16"), family("qwen2.5-vl", "fp16", in_4_bits=True)]
    resume = Case("paper, resumed", usual, partial(_attempt, "resume_preset", "paper", usual))
    benchmarks = [
        Case(f"{name}.py", usual, partial(_attempt, "run_benchmark", ROOT / f"benchmarks/{name}.py", "--quick", *flags))
        for name, flags in BENCHMARKS.items()
    ]
    ways = ("SDPA", "vLLM", "DDP", "FSDP", *["FlashAttention"] * has_bf16)
    drop_ins = [Case(f"GRPOTrainer, {way}", usual, partial(_attempt, "run_drop_in", way, usual)) for way in ways]
    later_runs = [case for precision in others for case in runs(precision)]
    return [*runs(usual), *drop_ins, resume, *families, *later_runs, *benchmarks]


def run_cases(cases: Sequence[Case], worker: Worker, deadline: float) -> Iterator[Row]:
    """Run the cases in the worker until the deadline, and yield a row for each."""
    for name, precision, run in cases:
        started = time.monotonic()
        if started >= deadline:
            yield Row(name, precision, _NO_TIME, note="out of time: raise --minutes")
            continue
        print(f"Trying {name} ({precision}).", file=sys.stderr, flush=True)
        try:
            outcome = worker.call(run, deadline - started)
        except Failed as error:
            yield Row(name, precision, _FAILED, f"{time.monotonic() - started:.0f}", note=str(error))
            continue
        if isinstance(outcome, str):
            yield Row(name, precision, _LEFT_OUT, note=outcome)
        else:
            note, memory = outcome
            yield Row(
                name, precision, _OK, f"{time.monotonic() - started:.0f}", f"{memory:.1f}" if memory else "", note
            )


def table(rows: Sequence[Row]) -> str:
    """Format the results as a Markdown table."""
    header = ["check", "precision", "result", "seconds", "peak GB", "note"]
    cells = [[" ".join(cell.replace("|", "/").split())[:200] for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *cells])


def passed(rows: Sequence[Row]) -> bool:
    """Whether something passed, and nothing failed or ran out of time."""
    results = {row.result for row in rows}
    return _OK in results and results <= {_OK, _LEFT_OUT}


def describe_gpu() -> tuple[str, bool]:
    """Describe the machine in a line, and say whether its card has bf16. Exits if there is no GPU to use."""
    import torch

    from visp_trl.gpu_support import gpu_problem

    if (problem := gpu_problem()) or not torch.cuda.is_available():
        sys.exit(f"error: {problem or 'there is no CUDA GPU here, or CUDA_VISIBLE_DEVICES hides it.'}")
    card = torch.cuda.get_device_properties(0)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("transformers", "accelerate", "peft", "trl"))
    return (
        f"{card.name} ({card.total_memory / 1e9:.0f} GB, sm_{card.major}{card.minor}); visp-trl {__version__}, "
        f"Python {platform.python_version()}, torch {torch.__version__}, {libraries}",
        torch.cuda.is_bf16_supported(including_emulation=False),
    )


def visible_gpus() -> list[str]:
    import torch

    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))).split(",")


def main(argv: Sequence[str] | None = None) -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=positive_number, default=9.5, help="Stop after this long. (default: 9.5)")
    deadline = started + 60 * parser.parse_args(argv).minutes
    machine, has_bf16 = describe_gpu()
    log = Path("runs/check-gpu.log").absolute()
    log.parent.mkdir(exist_ok=True)
    log.write_text("")
    worker = Worker(log)
    with TemporaryDirectory(dir=log.parent, prefix="check-gpu-") as scratch:
        # With several in sight, the benchmarks' stock trainers would spread over them.
        gpus = visible_gpus()
        os.environ.update(VISP_CACHE=scratch, HF_HUB_OFFLINE="1")
        os.environ.update(CUDA_VISIBLE_DEVICES=gpus[0], VISP_TWO_GPUS=",".join(gpus[:2]))
        try:
            rows = list(run_cases(plan(has_bf16), worker, deadline))
        finally:
            worker.stop()
    print(f"\n{machine}\n\n{table(rows)}\n")
    if not passed(rows):
        sys.exit(f"The check did not pass. Tracebacks are in {log}.")


if __name__ == "__main__":
    main()
