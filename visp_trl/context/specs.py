"""Choose and check extractors, which are named `TOOL[:WEIGHTS][?prompt=TEXT]`. Nothing here imports the tools."""

import shlex
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Self

from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.settings.baselines import BaselineSettings
from visp_trl.settings.schema import DEFAULT_EXTRACTORS, Settings

OWN_WEIGHTS = "<own weights>"
"""Stands for private weights in a saved model or table."""
_BEFORE_PROMPT = "?prompt="


class Tool(NamedTuple):
    """An extractor: the part that it gives, the modules that it needs, and the pip extra that installs them."""

    part: str
    modules: tuple[str, ...] = ()
    extra: str = ""
    unpickles: bool = False
    """Whether loading its weights can run code."""
    takes_prompt: bool = False


TOOLS = {
    "easyocr": Tool("ocr", ("easyocr",), "easyocr", unpickles=True),
    "rapidocr": Tool("ocr", ("rapidocr", "onnxruntime"), "rapidocr"),
    "blip": Tool("caption"),
    "smolvlm": Tool("caption", ("num2words", "torchvision"), "vision", takes_prompt=True),
    "yolo": Tool("objects", ("ultralytics",), "yolo", unpickles=True),
    "detr": Tool("objects", ("timm",), "vision"),
}


class ExtractorSpec(NamedTuple):
    """The parts of `TOOL[:WEIGHTS][?prompt=TEXT]`. It is one text, so that whatever names the tool names them all."""

    name: str
    weights: str
    prompt: str | None

    @classmethod
    def parse(cls, spec: str) -> Self:
        tool, has_prompt, prompt = spec.partition(_BEFORE_PROMPT)
        name, _, weights = tool.partition(":")
        return cls(name, weights, prompt if has_prompt else None)

    def with_weights(self, weights: str) -> str:
        """The spec's text, with other weights."""
        return f"{self.name}:{weights}" + (_BEFORE_PROMPT + self.prompt if self.prompt else "")


def check_name(part: str, spec: str) -> None:
    """Refuse a spec that names no tool for this part."""
    choices = [name for name, tool in TOOLS.items() if tool.part == part]
    name, weights, prompt = ExtractorSpec.parse(spec)
    if name not in choices:
        raise UserError(f"--{part}_extractor is {spec!r}. Choose {' or '.join(choices)}.")
    if name == "rapidocr" and weights:
        raise UserError("rapidocr uses the weights in its own package, and takes no others.")
    if prompt is not None and not TOOLS[name].takes_prompt:
        raise UserError(f"{name} takes no prompt. Drop `{_BEFORE_PROMPT}` and what follows from --{part}_extractor.")
    if prompt is not None and not prompt.strip():
        raise UserError(f"--{part}_extractor has an empty prompt. Write it after `{_BEFORE_PROMPT}`, all in quotes.")


def check_usable(part: str, spec: str) -> None:
    """Refuse a spec that cannot run here: an unknown tool, unnamed weights or a missing package."""
    check_name(part, spec)
    name, weights, _ = parsed = ExtractorSpec.parse(spec)
    if weights == OWN_WEIGHTS:
        example = shlex.quote(parsed.with_weights("WEIGHTS"))
        raise UserError(
            f"The prompt's `{part}` was read by {name} with its trainer's own weights. "
            f"Name them with --{part}_extractor {example}, or give the `{part}` yourself."
        )
    if not all(find_spec(module) for module in TOOLS[name].modules):
        raise UserError(
            f"The prompt needs the image's `{part}`, and {name} is not installed. In the visp-trl checkout, run: "
            f'pip install ".[{TOOLS[name].extra}]". Or give the `{part}` yourself.'
        )


def shareable(spec: str) -> str:
    """The spec as a saved model or table may hold it: no local path, and no weights that would be unpickled."""
    name, weights, _ = parsed = ExtractorSpec.parse(spec)
    is_private = weights and (name not in TOOLS or TOOLS[name].unpickles or Path(weights).exists())
    return parsed.with_weights(OWN_WEIGHTS) if is_private else spec


def run_extractors(settings: Settings | BaselineSettings, parts: Sequence[str], rows: Sequence[Row]) -> dict[str, str]:
    """Choose the extractor of each part of the prompt: the flag's, else the table's, else the preset's."""
    asked = {part: getattr(settings, f"{part}_extractor") for part in parts}
    return choose_extractors(parts, asked, rows, default_ocr=settings.default_ocr_extractor)


def choose_extractors(
    parts: Sequence[str],
    asked: Mapping[str, str | None],
    rows: Sequence[Row],
    default_ocr: str = DEFAULT_EXTRACTORS["ocr"],
) -> dict[str, str]:
    """Choose each part's tool: the one asked for, else the one that `visp prepare` noted, else the default."""
    chosen, defaults = {}, DEFAULT_EXTRACTORS | {"ocr": default_ocr}
    for part in parts:
        noted = next((row[f"{part}_extractor"] for row in rows if row.get(f"{part}_extractor")), None)
        chosen[part] = asked.get(part) or (shareable(str(noted)) if noted else defaults[part])
        check_name(part, chosen[part])
    return chosen
