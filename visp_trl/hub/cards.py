"""Model cards. They hold settings and figures, and no post, path or token."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from visp_trl.evaluation.report import HEADLINE, all_values
from visp_trl.settings.loading import flatten
from visp_trl.settings.schema import HubSettings, Settings

MODEL_PLACEHOLDER = "path/to/model"

_PRIVATE = {"output_dir", "overwrite_output_dir", "report_to", *HubSettings.model_fields}
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_SYNTHETIC = "It was trained on the synthetic demo set: model-written comments on pictures drawn by code."


def policy_card(
    config: Any, settings: Settings, ranker: Sequence[Mapping[str, Any]], report: Mapping[str, Any] | None
) -> str:
    plugins = [f"rewards/{entry['name']}.py" for entry in ranker if entry["kind"] == "plugin"]
    loading = f"{MODEL_PLACEHOLDER!r}, reward={plugins!r}" if plugins else repr(MODEL_PLACEHOLDER)
    usage = (
        "from visp_trl import SarcasmGenerator\n\n"
        f"generator = SarcasmGenerator.from_pretrained({loading})\n"
        "print(generator('photo.jpg', target='the weather'))"
    )
    models = {"policy": config.describe(), "ranked by": [f"{entry['name']} x {entry['weight']}" for entry in ranker]}
    is_papers = config.sources == {"text_model": "facebook/bart-base", "image_encoder": "dandelin/vilt-b32-mlm"}
    return _join(
        _metadata(
            config.sources, "image-text-to-text", ["sarcasm-generation", "sft" if settings.ppo.skipped else "ppo"]
        ),
        "# Sarcastic comments on images",
        "Given an image and a target, this model writes a sarcastic comment. It was trained with visp-trl, which "
        'implements "ViSP: A PPO-Driven Framework for Sarcasm Generation with Contrastive Learning".',
        "" if settings.data else _SYNTHETIC,
        "## Use",
        _block(usage, "python"),
        "The ranking plug-in's code is not part of this model: supply the file." if plugins else "",
        "## Models that ran",
        _block(_dump(models), "yaml"),
        ""
        if is_papers
        else "These stand in for the paper's pretrained ViLT and BART-base, where they differ from them.",
        "## Results",
        _results(report) if report else "This model has not been scored.",
        "## Limits",
        "Models like this learn from tweets, and can write offensive, false or biased text about people. Nothing "
        "filters the output. The reward is a model too: a high reward does not show that a comment is good.",
        "## Settings",
        _block(_dump(public_settings(settings)), "yaml"),
    )


def detector_card(config: Any, settings: Settings, figures: Mapping[str, float]) -> str:
    own = {
        name: value for name, value in public_settings(settings).items() if name.startswith(("dip_", "reward_", "seed"))
    }
    return _join(
        _metadata(config.sources, None, ["sarcasm-detection", "reward-model"]),
        "# DIP sarcasm detector",
        "The probability that an image and a text together are sarcastic, by the Dual Incongruity Perceiving network "
        "(Wen, Jia and Yang, CVPR 2023), trained with visp-trl.",
        "" if settings.reward_data else _SYNTHETIC,
        "## Use",
        _block(f"visp score --reward {MODEL_PLACEHOLDER} --data posts.csv", "sh"),
        f"## Results on the {settings.report_split} split",
        _block(_dump({name: round(value, 4) for name, value in figures.items()}), "yaml")
        if figures
        else "There are none.",
        "Posts with `borrowed_images` had a random picture, so for them these are text-side figures."
        if figures.get("borrowed_images")
        else "",
        "## Limits",
        "Detectors like this learn from tweets, and share their biases. A policy can learn to fool one.",
        "## Settings",
        _block(_dump(own), "yaml"),
    )


def _results(report: Mapping[str, Any]) -> str:
    names = [name for name in HEADLINE if name in report["metrics"]]
    rows = [["system", *names], ["---"] * (len(names) + 1)]
    rows += [
        [system, *(f"{own[name]:.2f}" if name in own else "" for name in names)]
        for system, own in all_values(report).items()
    ]
    decoding = report["decoding"]
    return _join(
        f"On {report['posts']} {report['split']} posts, with {decoding['method']} decoding "
        f"and the best of {decoding['k']}. Echo, template and nearest are floors that learn nothing.",
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        "" if "judge" in names else "No independent judge was run.",
    ).rstrip()


def _metadata(sources: Mapping[str, str], task: str | None, tags: list[str]) -> str:
    bases = [name for name in sources.values() if _HUB_ID.fullmatch(name)]
    data = ModelCardData(base_model=bases or None, language="en", library_name="visp-trl", pipeline_tag=task, tags=tags)
    return f"---\n{data.to_yaml()}\n---"


def public_settings(settings: Settings) -> dict[str, Any]:
    return {name: _without_path(value) for name, value in flatten(settings).items() if name not in _PRIVATE}


def _without_path(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_path(item) for item in value]
    if not isinstance(value, str):
        return value
    is_hub_id = _HUB_ID.fullmatch(value) and not Path(value).exists()
    return value if is_hub_id else re.split(r"[/\\]", value.rstrip("/\\"))[-1]


def _dump(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True, width=200).rstrip()


def _block(text: str, language: str) -> str:
    """Users' text appears only inside a fence longer than any run of backticks in it, so it stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _join(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs)) + "\n"
