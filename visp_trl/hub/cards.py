"""Model cards. They hold settings and figures, and no example, path or token."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from visp_trl.context.specs import ExtractorSpec
from visp_trl.data.examples import PAIR
from visp_trl.data.messages import system_message_of
from visp_trl.data.rows import OTHER_TEXTS, Row
from visp_trl.data.task import DEFAULT_TASK, load_task, reported_task
from visp_trl.evaluation.glossary import DETECTOR
from visp_trl.models.hub_ids import HubId
from visp_trl.policies.interface import PolicySummary
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.reports.report import Report
from visp_trl.reports.summary import caveats, headline_table, verdict_lines
from visp_trl.scoring.ranker import SavedReward
from visp_trl.scoring.specs import parse_specs
from visp_trl.settings.loading import flatten
from visp_trl.settings.reward_options import is_private, public_options
from visp_trl.settings.schema import HubSettings, Settings

MODEL_PLACEHOLDER = "path/to/model"
"""Stands for the model in a card's examples, until an upload puts in its Hub id."""
DEMO_SET = "the synthetic demo set: model-written completions on images drawn by code"

_PRIVATE = {"output_dir", "overwrite_output_dir", "report_to", *HubSettings.model_fields}
_WITHHOLDS = (
    "Through visp-trl, this model withholds the completions that its toxicity classifier flags, which will not be "
    "every offensive one. Use through plain Transformers withholds nothing, and any results above are of unfiltered "
    "completions."
)


def policy_card(
    policy: PolicySummary,
    processor: PolicyProcessor,
    settings: Settings,
    ranker: Sequence[SavedReward],
    report: Report | str | None,
    withholds: bool = False,
    training: Sequence[Row] = (),
) -> str:
    """The `README.md` of an exported policy.

    Args:
        policy: What the model is made of.
        processor: Gives the prompt and the task.
        settings: The run's.
        ranker: The rewards that are saved with the model.
        report: Its results, or their Markdown. None until the model is scored.
        withholds: Whether it has a toxicity filter.
        training: The rows that it was trained on.
    """
    scores = report if isinstance(report, str) else _results(report) if report else "This model has not been scored."
    report = None if isinstance(report, str) else report
    ranker = [] if processor.decoding.method == "greedy" else ranker  # one completion leaves nothing to rank
    plugins = [f"rewards/{entry.name}.py" for entry in ranker if entry.is_plugin]
    loading = f"{MODEL_PLACEHOLDER!r}, reward={plugins!r}" if plugins else repr(MODEL_PLACEHOLDER)
    usage = (
        "from visp_trl import SarcasmGenerator\n\n"
        f"generator = SarcasmGenerator.from_pretrained({loading})\n"
        f"print(generator({_example_arguments(processor)}))"
    )
    uses_detector = any(entry.reward_class and entry.reward_class.is_detector for entry in ranker)
    uses_detector |= any(spec.trains_detector for spec in parse_specs(settings.reward))
    # The report also knows of a detector that was given by its folder.
    kinds = [DETECTOR] if uses_detector or (report and report.sarcasm) else []
    task = reported_task(processor.task, kinds, is_named=bool(processor.task_name))
    models = {"policy": policy.description, "ranked by": [f"{entry.name} x {entry.weight}" for entry in ranker]}
    tags = [*task.card_tags, "sft" if settings.ppo.skipped else settings.algorithm]
    shown = public_settings(settings)
    if not uses_detector:
        shown = {name: value for name, value in shown.items() if not name.startswith(f"{DETECTOR}_")}
    results = ["## Results", scores]
    opens_with_results = bool(report and report.answers)
    return _join(
        _metadata(policy.sources, "transformers" if policy.stock_usage else "visp-trl", policy.pipeline_tag, tags),
        f"# {task.card_title}",
        task.card_summary(processor.needs_target),
        *(results if opens_with_results else ()),
        ""
        if processor.prompt_template is None
        else f"Its prompt is:\n\n{code_block(processor.prompt_template, 'text')}",
        f"Its system prompt is:\n\n{code_block(processor.system_prompt, 'text')}" if processor.system_prompt else "",
        " ".join(data_sentences(settings, training, processor.system_prompt)),
        "## Use",
        *_stock_usage(policy.stock_usage),
        code_block(usage, "python"),
        "The ranking plug-in's code is not part of this model: supply the file." if plugins else "",
        "Its ranker's address, secrets or files are not part of this model: give your own as `reward_options`."
        if any(entry.withheld for entry in ranker)
        else "",
        "## Models that ran",
        yaml_block(models),
        "" if policy.stock_usage else task.card_models_note([_repo(name) for name in policy.sources.values()]),
        *(() if opens_with_results else results),
        "## Limits",
        "Models like this can write offensive, false or biased text about people. A high reward does not show that a "
        "completion is good.",
        _WITHHOLDS if withholds else "Nothing filters the output: this model does not withhold toxic completions.",
        "## Settings",
        yaml_block(shown),
    )


def reward_card(sources: Mapping[str, str], sees_images: bool, settings: Mapping[str, Any], results: str) -> str:
    """The `README.md` of a reward model that was trained on preferences. `results` is its printed summary."""
    introduction = [
        "# Learnt reward",
        f"It scores a completion {'beside its image' if sees_images else 'by its text alone'}, and was learnt from "
        "preferences with visp-trl. Only differences between scores have a meaning.",
        ""
        if settings["keep_spelling"]
        else "visp-trl gives it each completion without case, punctuation and hashtags.",
    ]
    limits = "It shares the tastes and biases of those who rated its data. A policy can learn to fool it."
    paragraphs = ["## Results", code_block(results, "text")]
    return scorer_card(sources, [], introduction, paragraphs, limits, _without_paths(settings))


def scorer_card(
    sources: Mapping[str, str],
    tags: Sequence[str],
    introduction: Sequence[str],
    results: Sequence[str],
    limits: str,
    settings: Mapping[str, Any],
) -> str:
    """The `README.md` of any reward model that `visp score` can load.

    Args:
        sources: The pretrained models that it was built from.
        tags: For the Hub, beside `reward-model`.
        introduction: Its title and first paragraphs. Empty ones are dropped.
        results: The heading and paragraphs of its results.
        limits: A paragraph on what it gets wrong.
        settings: Those to publish.
    """
    return _join(
        _metadata(sources, "visp-trl", None, [*tags, "reward-model"]),
        *introduction,
        "## Use",
        code_block(f"visp score --reward {MODEL_PLACEHOLDER} --data posts.csv", "sh"),
        *results,
        "## Limits",
        limits,
        "## Settings",
        yaml_block(settings),
    )


def data_sentences(settings: Settings, training: Sequence[Row], system_prompt: str | None = None) -> Iterator[str]:
    """What a policy learnt from. It goes by the rows, as bundled data that the settings name may not fit."""
    task = load_task(settings.task or DEFAULT_TASK)
    has_sft = not (settings.sft.skipped or settings.sft_model)
    if settings.sft_model:
        yield "It started from a policy that was trained earlier, whose data this card does not describe."
    from_table = [row for row in training if row.get(OTHER_TEXTS) is None]
    if bundled := len(training) - len(from_table):
        yield f"It was trained on {bundled} examples of {task.bundled_data[settings.written_set].description}."
    if from_table and settings.data is None:
        yield f"It was trained on {len(from_table)} examples of {DEMO_SET}."
    elif from_table:
        yield f"It was trained on {len(from_table)} examples of its maker's table, which is not part of this model."
    if instructed := sum(system_message_of(row) not in ("", system_prompt) for row in from_table):
        yield f"{instructed} of them had a system message, which the code below lacks: add it to get the same answers."
    if not has_sft and (settings.ppo.skipped or not settings.ppo.ce_weight):
        yield "This run taught it no reference completion."
    elif settings.data and any(row.get("text") for row in from_table):
        yield "It learnt that table's own completions."
    if settings.rl_algorithm.takes_pairs and not settings.ppo.skipped and any(row.get(PAIR[0]) for row in from_table):
        yield "It learnt that table's pairs of a chosen and a rejected completion."
    yield from task.card_data_notes(settings)


def _example_arguments(processor: PolicyProcessor) -> str:
    columns = processor.prompt_columns
    fields = {name: "..." for name in columns if name not in ("target", "prompt")}
    arguments = {
        "'photo.jpg'": processor.sees_images or processor.extractors,
        "target='the weather'": processor.needs_target or "target" in columns,
        "prompt='...'": "prompt" in columns,
        f"fields={fields!r}": fields,
    }
    return ", ".join(argument for argument, is_needed in arguments.items() if is_needed)


def _stock_usage(code: str | None) -> list[str]:
    if not code:
        return []
    return [
        "Without visp-trl, and with the prompt that it was trained on:",
        code_block(code.strip(), "python"),
        "With visp-trl, which builds the prompt, decodes as the model was saved to, and applies any ranker:",
    ]


def _results(report: Report) -> str:
    names, decoding = report.headline, report.decoding
    assert decoding, "only a report on prediction files has none"
    if report.answers:
        table = headline_table(report)
        paragraphs = [table.title, _table(table.cells()), *map(_as_text, verdict_lines(report))]
    else:
        rows = [
            [system, *(f"{values[name]:.2f}" if name in values else "-" for name in names)]
            for system, values in report.all_values.items()
        ]
        opening = f"On {report.posts} {report.split} examples, with {decoding.describe()}."
        opening += f" The trivial baselines are: {', '.join(report.floors)}." * bool(report.floors)
        paragraphs = [opening, *map(_as_text, verdict_lines(report)), _table([["system", *names], *rows])]
    is_unjudged = report.task.expects_judge and "judge" not in names
    return _join(*paragraphs, *map(_as_text, caveats(report)), "No independent judge was run." * is_unjudged).rstrip()


def _table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = ([*map(_as_text, row)] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def _as_text(line: str) -> str:
    """Escape Markdown in a line that may hold the user's names for rewards and columns."""
    return re.sub(r"[\\`*<>\[\]|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(line.split()))


def _metadata(sources: Mapping[str, str], library: str, pipeline: str | None, tags: list[str]) -> str:
    bases = list(dict.fromkeys(filter(None, map(_repo, sources.values()))))
    data = ModelCardData(base_model=bases or None, library_name=library, pipeline_tag=pipeline, tags=tags)
    return f"---\n{data.to_yaml()}\n---"


def _repo(name: str) -> str | None:
    hub_id = HubId.parse(name)
    return hub_id.repo if hub_id and "/" in hub_id.repo else None


def public_settings(settings: Settings) -> dict[str, Any]:
    """The settings by flag, without local paths, secrets and what concerns only this machine."""
    secrets = {name for name, value in settings.recipe_options.items() if is_private(name, value)}
    shown = {name: value for name, value in flatten(settings).items() if name not in _PRIVATE | secrets}
    return _without_paths(shown) | {"reward_options": public_options(settings.reward_options)}


def _without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _shown(name, value) for name, value in settings.items()}


def _shown(name: str, value: Any) -> Any:
    if name.endswith("_extractor") and value:
        spec = ExtractorSpec.parse(value)
        return spec.with_weights(_without_path(spec.weights)) if spec.weights else value
    return value if name.endswith(("_template", "_prompt")) else _without_path(value)


def _without_path(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_path(item) for item in value]
    if not isinstance(value, str):
        return value
    hub_id = HubId.parse(value)
    # A longer name may be a path that is gone, so only a stage's folder passes for a subfolder.
    is_hub_id = hub_id and (hub_id.revision or hub_id.subfolder in ("", "reward", "sft", "ppo"))
    return value if is_hub_id else re.split(r"[/\\]", value.rstrip("/\\"))[-1]


def yaml_block(values: Mapping[str, Any]) -> str:
    """The values as a fenced block of YAML."""
    return code_block(yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True, width=200).rstrip(), "yaml")


def code_block(text: str, language: str) -> str:
    """Users' text appears only inside a fence longer than any run of backticks in it, so it stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _join(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs)) + "\n"
