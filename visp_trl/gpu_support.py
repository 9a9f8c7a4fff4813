"""Find out why the installed PyTorch cannot use this machine's NVIDIA GPU, and which build can."""

import os
import re
import subprocess
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

import torch


class Build(NamedTuple):
    """A published build of PyTorch, and the drivers and cards that it supports."""

    cuda: str
    oldest_driver: int
    capabilities: range
    """Compute capabilities, with 7.5 as 75."""


# PyTorch's published builds, the preferred one first.
_BUILDS = (Build("13.0", 580, range(75, 130)), Build("12.6", 525, range(50, 100)))


def gpu_problem() -> str | None:
    """Return the cause and the fix, if there is a visible NVIDIA GPU that PyTorch cannot use."""
    if torch.cuda.is_available():
        return _card_problem() if torch.version.cuda else None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
    if visible in ("", "NoDevFiles") or visible.startswith("-") or not (name := _ask_driver("name")):
        return None
    driver, digits = _driver(), _ask_driver("compute_cap").replace(".", "")
    capability = int(digits) if digits.isdecimal() else None
    if not torch.version.cuda:
        return f"This PyTorch is built without CUDA, so it cannot use the {name}. {_fix(driver, capability)}"
    major = torch.version.cuda.split(".")[0]
    installed = next((build for build in _BUILDS if build.cuda.split(".")[0] == major), None)
    if installed and driver and driver < installed.oldest_driver:
        return (
            f"PyTorch {torch.__version__} cannot use the {name}: CUDA {torch.version.cuda} needs NVIDIA's driver "
            f"{installed.oldest_driver} or later, and this one is {driver}. {_fix(driver, capability)}"
        )
    return (
        f"The driver lists a {name}, but CUDA did not start. Check CUDA_VISIBLE_DEVICES; for the cause, run: "
        'python -c "import torch; torch.cuda.init()"'
    )


def _card_problem() -> str | None:
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    # Machine code runs on later cards of its generation, and PTX on any later card.
    if any(int(code) <= capability and (kind == "compute" or int(code) // 10 == major) for kind, code in built):
        return None
    return (
        f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(compute capability {major}.{minor}). {_fix(_driver(), capability)}"
    )


def _fix(driver: int | None, capability: int | None) -> str:
    builds = [build for build in _BUILDS if capability is None or capability in build.capabilities]
    if not builds:
        return "See https://pytorch.org/get-started/locally/ for the cards that it supports."
    build = next((build for build in builds if driver is None or driver >= build.oldest_driver), None)
    update = "" if build else f"Update NVIDIA's driver to {builds[-1].oldest_driver} or later. "
    tag = "cu" + (build or builds[-1]).cuda.replace(".", "")
    packages = [
        f"{name}=={version(name).partition('+')[0]}+{tag}" for name in ("torch", "torchvision") if find_spec(name)
    ]
    command = f"pip install {' '.join(packages)} --index-url https://download.pytorch.org/whl/{tag}"
    return f"{update}Install the build that fits:\n  {command}"


def _driver() -> int | None:
    major = _ask_driver("driver_version").partition(".")[0]
    return int(major) if major.isdecimal() else None


def _ask_driver(field: str) -> str:
    """Ask `nvidia-smi` about the first card. Empty if there is none, or if the driver does not know the field."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=30).split("\n")[0].strip()
    except (OSError, subprocess.SubprocessError):
        return ""
