"""What `check_gpu.py` tries. Each case raises if it fails."""

import gc
import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import torch
from random_models import CannotBuild, random_model, random_table, random_vlm

from visp_trl import PPOTrainer, load_settings, train
from visp_trl.errors import Interrupted
from visp_trl.scoring.specs import parse_spec
from visp_trl.settings.loading import flatten, with_changes
from visp_trl.settings.schema import STAGES, Settings
from visp_trl.storage import cache_dir, digest, remove

_STEPS = 4
_FP16_STEPS = 16  # its first steps overflow and are skipped, until the loss's scale has come down
_REWARD = Path(__file__).parent / "checksum_reward.py"
_VISP_PARTS = ("text_model", "image_encoder", "vilt_tokenizer")
_OTHER_MODELS = ("dip_text_model", "dip_image_model", "toxicity_model")
_LAUNCH = ("-m", "accelerate.commands.launch", "--num_processes", "2")
_FSDP = ("--use_fsdp", "--fsdp_version", "2", "--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP")
# Each way's launcher, its flags, and the package that it needs.
_DROP_IN: dict[str, tuple[tuple[str, ...], tuple[str, ...], str | None]] = {
    "SDPA": ((), (), None),
    "FlashAttention": ((), ("--attention", "flash_attention_2"), "flash_attn"),
    "vLLM": ((), ("--vllm",), "vllm"),
    "DDP": ((*_LAUNCH, "--multi_gpu"), (), None),
    "FSDP": ((*_LAUNCH, *_FSDP), (), None),
}

_detectors: dict[str, Path] = {}


class Passed(NamedTuple):
    """What the table shows of a case that passed."""

    note: str
    memory_gb: float | None = None


def attempt(case: str, *arguments: Any) -> tuple | str:
    """Run the case with that name. Returns its `Passed` as a plain tuple, or the reason to leave it out."""
    try:
        return tuple(globals()[case](*arguments))
    except CannotBuild as reason:
        return str(reason)


def run_preset(preset: str, precision: str, tiny: bool = False) -> Passed:
    """Run a preset from its first stage to its report."""
    with _job(preset, precision, tiny) as settings:
        train(settings)
        return Passed(check_run(Path(str(settings.output_dir))), _peak_memory(settings))


def run_family(family: str, precision: str, in_4_bits: bool, tiny: bool = False) -> Passed:
    """Run the `vlm` preset with another architecture, and a reward that needs no training."""
    changes = {"policy_model": random_vlm(family, tiny), "load_in_4bit": in_4_bits, "gradient_checkpointing": in_4_bits}
    changes |= {"written_set": "none", "reward": [str(_REWARD)], "ranker": []}
    with _job("vlm", precision, tiny, **changes) as settings:
        train(settings)
        return Passed(check_run(Path(str(settings.output_dir))), _peak_memory(settings))


def resume_preset(preset: str, precision: str, tiny: bool = False) -> Passed:
    """Stop a preset in its RL stage, and resume it.

    A GPU does not repeat its sums exactly, so this compares the state at the stop with that at the new start.
    """
    step, starts = PPOTrainer.training_step, []
    trainers: list[PPOTrainer] = []

    def stop(trainer: PPOTrainer, *arguments: Any, **options: Any) -> torch.Tensor:
        if not trainers and trainer.state.global_step:
            trainers.append(trainer)
            signal.raise_signal(signal.SIGINT)
        return step(trainer, *arguments, **options)

    def watch(trainer: PPOTrainer, *arguments: Any, **options: Any) -> torch.Tensor:
        starts.append(_training_state(trainer))
        return step(trainer, *arguments, **options)

    with _job(preset, precision, tiny) as settings:
        with mock.patch.object(PPOTrainer, "training_step", stop), suppress(Interrupted):
            train(settings)
        stopped = _training_state(trainers.pop())
        gc.collect()
        with mock.patch.object(PPOTrainer, "training_step", watch):
            train(settings)
        if changed := [name for name in stopped if not starts or starts[0][name] != stopped[name]]:
            raise AssertionError(f"the resumed run starts with another {changed[0]}")
        check_run(Path(str(settings.output_dir)))
        return Passed(f"went on from step {stopped['step']}", _peak_memory(settings))


def run_benchmark(script: Path, *flags: str) -> Passed:
    """Run a benchmark's script, and read the ratios from its last line."""
    printed = subprocess.run([sys.executable, script, *flags], stdout=subprocess.PIPE, text=True, check=True).stdout
    figures = json.loads(printed.splitlines()[-1])
    ratios = ", ".join(f"{name} {value}" for name, value in figures.items() if name.startswith(("vs_", "grpo_")))
    return Passed(ratios, figures["sides"].get("tuned", {}).get("peak_memory_gb"))


def run_drop_in(way: str, precision: str) -> Passed:
    """Compare our GRPOTrainer with TRL's: alone, with FlashAttention or vLLM, or on two GPUs with DDP or FSDP."""
    launcher, flags, package = _DROP_IN[way]
    if package and not find_spec(package):
        raise CannotBuild(f"{package} is not installed")
    gpus = os.environ.get("VISP_TWO_GPUS", "") if launcher else os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if launcher and "," not in gpus:
        raise CannotBuild("it needs two GPUs")
    with TemporaryDirectory(dir=cache_dir("check")) as folder:
        script = [
            str(Path(__file__).with_name("drop_in_update.py")),
            folder,
            *flags,
            *["--bf16"] * (precision == "bf16"),
        ]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpus}
        done = subprocess.run([sys.executable, *launcher, *script], env=environment, stdout=subprocess.PIPE, check=True)
    return Passed(done.stdout.decode().splitlines()[-1])


def check_run(folder: Path) -> str:
    """Raise unless a run has finite losses and a report. Returns a note on its stages."""
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
    steps = [line for line in lines if "loss" in line]
    for line in steps:
        if line["loss"] is None or not math.isfinite(line["loss"]):
            raise AssertionError(f"the loss is {line['loss']} at step {line['step']} of {line['stage']}")
    if not steps or not (folder / "report.json").exists():
        raise AssertionError("the run left no losses or no report")
    gaps = [line["logprob_gap"] for line in lines if "logprob_gap" in line]
    stages = " + ".join(dict.fromkeys(line["stage"] for line in steps))
    return f"{stages}, logprob_gap {max(gaps):.1g}" if gaps else stages


@contextmanager
def _job(preset: str, precision: str, tiny: bool, **overrides: Any) -> Iterator[Settings]:
    """Yield a preset's settings, cut to a few steps. Presets with the same detector train it once a precision."""
    settings = with_changes(flatten(load_settings(preset)), **overrides)
    changes = _few_steps(settings, precision, tiny) | _stand_ins(settings, tiny)
    specs = [parse_spec(spec) for spec in changes["reward"] + changes["ranker"]]
    key = digest(settings.dip.model_dump(), precision, tiny)
    trains_dip = any(spec.trained_as == "dip" for spec in specs) and key not in _detectors
    if trains_dip:
        changes["reward_data"] = random_table("labelled", tiny)
    elif key in _detectors:
        for name in ("reward", "ranker"):
            changes[name] = [parse_spec(spec).with_trained(_detectors[key]) for spec in changes[name]]
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    with TemporaryDirectory(dir=cache_dir("check")) as folder:
        yield with_changes(flatten(settings), **changes, output_dir=Path(folder, "run"))
        if trains_dip:
            for checkpoint in Path(folder, "run/reward").glob("checkpoint-*"):
                remove(checkpoint)
            _detectors[key] = Path(folder, "run/reward").rename(
                cache_dir("check") / Path(folder).with_suffix(".dip").name
            )
    gc.collect()
    torch.cuda.empty_cache()


def _few_steps(settings: Settings, precision: str, tiny: bool) -> dict[str, Any]:
    changes: dict[str, Any] = {"data": random_table("posts", tiny), "mixed_precision": precision, "use_cpu": tiny}
    changes["skip_metrics"] = ["meteor", "sent_bert", "incongruity", "toxicity"]
    steps = _FP16_STEPS if precision == "fp16" else _STEPS
    for stage in STAGES:
        if not getattr(settings, stage).skipped:
            changes |= {f"{stage}_max_steps": steps, f"{stage}_save_steps": steps, f"{stage}_logging_steps": 1}
            changes |= {f"{stage}_per_device_train_batch_size": 2} if tiny else {}
    return changes | ({"max_new_tokens": 4, "threads": 1} if tiny else {})


def _stand_ins(settings: Settings, tiny: bool) -> dict[str, Any]:
    """The changes that replace each pretrained model with one of random weights."""

    def reward(text: str) -> str:
        spec = parse_spec(text)
        if not (spec.reward_class and spec.reward_class.default_model):
            return text
        return f"{spec.name}:{random_model(spec.location or spec.reward_class.default_model, tiny)}={spec.weight}"

    flat = flatten(settings)
    policy = ("policy_model",) if flat.get("policy_model") else _VISP_PARTS
    models = {name: random_model(flat[name], tiny) for name in (*policy, *_OTHER_MODELS)}
    return models | {name: [reward(spec) for spec in flat[name]] for name in ("reward", "ranker")}


def _training_state(trainer: PPOTrainer) -> dict[str, Any]:
    def sums(tensors: Iterable[torch.Tensor]) -> list[float]:
        return sorted(float(tensor.detach().cpu().double().abs().sum()) for tensor in tensors)

    return {
        "step": trainer.state.global_step,
        "policy": sums(trainer.model.parameters()),
        "optimizer": sums(moments["exp_avg"] for moments in trainer.optimizer.state.values()),
    }


def _peak_memory(settings: Settings) -> float | None:
    if settings.use_cpu:
        return None
    if not torch.cuda.max_memory_allocated():
        raise AssertionError("nothing was put on the GPU")
    return torch.cuda.max_memory_allocated() / 1e9
