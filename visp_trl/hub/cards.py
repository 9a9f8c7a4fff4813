"""Model cards. They hold settings and figures, and no post, path or token."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from visp_trl.data.rows import Row
from visp_trl.data.task import is_sarcasm
from visp_trl.hub.card_data import DEMO_SET, training_data
from visp_trl.models.hub_ids import HubId
from visp_trl.policies.interface import PolicySummary
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.reports.report import Report
from visp_trl.reports.summary import caveats, verdict_lines
from visp_trl.scoring.ranker import SavedReward
from visp_trl.scoring.specs import parse_spec
from visp_trl.settings.loading import flatten
from visp_trl.settings.reward_options import public_options
from visp_trl.settings.schema import HubSettings, Settings

MODEL_PLACEHOLDER = "path/to/model"

_PRIVATE = {"output_dir", "overwrite_output_dir", "report_to", *HubSettings.model_fields}
_PAPERS_MODELS = {"facebook/bart-base", "dandelin/vilt-b32-mlm"}
_WITHHOLDS = (
    "Through visp-trl, this model withholds the comments that its toxicity classifier flags, which will not be every "
    "offensive one. Use through plain Transformers withholds nothing, and any results above are of unfiltered comments."
)


def policy_card(
    policy: PolicySummary,
    processor: PolicyProcessor,
    settings: Settings,
    ranker: Sequence[SavedReward],
    report: Report | None,
    withholds: bool = False,
    training: Sequence[Row] = (),
) -> str:
    plugins = [f"rewards/{entry.name}.py" for entry in ranker if entry.is_plugin]
    loading = f"{MODEL_PLACEHOLDER!r}, reward={plugins!r}" if plugins else repr(MODEL_PLACEHOLDER)
    usage = (
        "from visp_trl import SarcasmGenerator\n\n"
        f"generator = SarcasmGenerator.from_pretrained({loading})\n"
        f"print(generator({_example_arguments(processor)}))"
    )
    uses_dip = any(entry.reward_class and entry.reward_class.trained_as == "dip" for entry in ranker)
    uses_dip |= any(parse_spec(spec).trained_as == "dip" for spec in settings.reward)
    sarcasm = is_sarcasm(processor.prompt_template, uses_dip) or bool(report and report.sarcasm)
    models = {"policy": policy.description, "ranked by": [f"{entry.name} x {entry.weight}" for entry in ranker]}
    stands_in = sarcasm and not policy.stock_usage and set(map(_repo, policy.sources.values())) != _PAPERS_MODELS
    tags = [*(["sarcasm-generation"] if sarcasm else []), "sft" if settings.ppo.skipped else settings.algorithm]
    shown = {name: value for name, value in public_settings(settings).items() if uses_dip or name[:4] != "dip_"}
    return _join(
        _metadata(policy.sources, "transformers" if policy.stock_usage else "visp-trl", "image-text-to-text", tags),
        *_introduction(processor, sarcasm),
        training_data(settings, training),
        "## Use",
        *_stock_usage(policy.stock_usage),
        _block(usage, "python"),
        "The ranking plug-in's code is not part of this model: supply the file." if plugins else "",
        "Its ranker's address, secrets or files are not part of this model: give your own as `reward_options`."
        if any(entry.withheld for entry in ranker)
        else "",
        "## Models that ran",
        _block(_dump(models), "yaml"),
        "These stand in for the paper's pretrained ViLT and BART-base, where they differ from them."
        if stands_in
        else "",
        "## Results",
        _results(report) if report else "This model has not been scored.",
        "## Limits",
        "Models like this can write offensive, false or biased text about people. A high reward does not show that a "
        "comment is good.",
        _WITHHOLDS if withholds else "Nothing filters the output: this model does not withhold toxic comments.",
        "## Settings",
        _block(_dump(shown), "yaml"),
    )


def detector_card(config: Any, settings: Settings, figures: Mapping[str, float]) -> str:
    own = {
        name: value
        for name, value in public_settings(settings).items()
        if name.startswith(("dip_", "reward_data", "reward_images", "seed"))
    }
    return _join(
        _metadata(config.sources, "visp-trl", None, ["sarcasm-detection", "reward-model"]),
        "# DIP sarcasm detector",
        "The probability that an image and a text together are sarcastic, by the Dual Incongruity Perceiving network "
        "(Wen, Jia and Yang, CVPR 2023), trained with visp-trl.",
        "" if settings.reward_data else f"It was trained on {DEMO_SET}.",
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
        "A detector shares the biases of its data. A policy can learn to fool one.",
        "## Settings",
        _block(_dump(own), "yaml"),
    )


def reward_card(sources: Mapping[str, str], sees_pictures: bool, settings: Mapping[str, Any], results: str) -> str:
    public = _without_paths(settings)
    return _join(
        _metadata(sources, "visp-trl", None, ["reward-model"]),
        "# Learnt reward",
        f"It scores a comment {'beside its picture' if sees_pictures else 'by its text alone'}, and was learnt from "
        "preferences with visp-trl. Only differences between scores have a meaning.",
        "" if settings["keep_spelling"] else "visp-trl gives it each comment without case, punctuation and hashtags.",
        "## Use",
        _block(f"visp score --reward {MODEL_PLACEHOLDER} --data posts.csv", "sh"),
        "## Results",
        _block(results, "text"),
        "## Limits",
        "It shares the tastes and biases of those who rated its data. A policy can learn to fool it.",
        "## Settings",
        _block(_dump(public), "yaml"),
    )


def _introduction(processor: PolicyProcessor, sarcasm: bool) -> list[str]:
    template = processor.prompt_template
    prompt = [] if template is None else ["Its prompt is:", _block(template, "text")]
    if not sarcasm:
        return ["# Text for images", "This model writes a text for an image. It was trained with visp-trl.", *prompt]
    return [
        "# Sarcastic comments on images",
        f"Given an image{' and a target' if processor.needs_target else ''}, this model writes a sarcastic comment. "
        "It was trained with visp-trl, which implements "
        '"ViSP: A PPO-Driven Framework for Sarcasm Generation with Contrastive Learning".',
        *prompt,
    ]


def _example_arguments(processor: PolicyProcessor) -> str:
    has_target = processor.needs_target or "target" in processor.prompt_columns
    fields = {name: "..." for name in processor.prompt_columns if name != "target"}
    return "'photo.jpg'" + (", target='the weather'" if has_target else "") + (f", fields={fields!r}" if fields else "")


def _stock_usage(code: str | None) -> list[str]:
    if not code:
        return []
    return [
        "Without visp-trl, and with the prompt that it was trained on:",
        _block(code.strip(), "python"),
        "With visp-trl, which builds the prompt from the picture, writes several comments and returns the best:",
    ]


def _results(report: Report) -> str:
    names = report.headline
    rows = [["system", *names], ["---"] * (len(names) + 1)]
    rows += [
        [system, *(f"{own[name]:.2f}" if name in own else "-" for name in names)]
        for system, own in report.all_values.items()
    ]
    decoding, floors = report.decoding, report.floors
    assert decoding, "only a report on prediction files has none"
    return _join(
        f"On {report.posts} {report.split} posts, with {decoding.method} decoding "
        f"and the best of {decoding.k}."
        + (f" The floors, which learn nothing, are: {', '.join(floors)}." if floors else ""),
        *verdict_lines(report),
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        *caveats(report),
        "" if "judge" in names or not report.sarcasm else "No independent judge was run.",
    ).rstrip()


def _metadata(sources: Mapping[str, str], library: str, task: str | None, tags: list[str]) -> str:
    bases = list(dict.fromkeys(filter(None, map(_repo, sources.values()))))
    data = ModelCardData(base_model=bases or None, library_name=library, pipeline_tag=task, tags=tags)
    return f"---\n{data.to_yaml()}\n---"


def _repo(name: str) -> str | None:
    hub_id = HubId.parse(name)
    return hub_id.repo if hub_id and "/" in hub_id.repo else None


def public_settings(settings: Settings) -> dict[str, Any]:
    shown = {name: value for name, value in flatten(settings).items() if name not in _PRIVATE}
    return _without_paths(shown) | {"reward_options": public_options(settings.reward_options)}


def _without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if name.endswith("_template") else _without_path(value) for name, value in settings.items()}


def _without_path(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_path(item) for item in value]
    if not isinstance(value, str):
        return value
    hub_id = HubId.parse(value)
    # A longer name may be a path that is gone, so only a stage's folder passes for a subfolder.
    is_hub_id = hub_id and (hub_id.revision or hub_id.subfolder in ("", "reward", "sft", "ppo"))
    return value if is_hub_id else re.split(r"[/\\]", value.rstrip("/\\"))[-1]


def _dump(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True, width=200).rstrip()


def _block(text: str, language: str) -> str:
    """Users' text appears only inside a fence longer than any run of backticks in it, so it stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _join(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs)) + "\n"
