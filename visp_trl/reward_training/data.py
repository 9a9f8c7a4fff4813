"""The comparisons that `visp train-reward` learns from and is measured on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import choose_extractors, shareable
from visp_trl.data.prompt_templates import template_fields
from visp_trl.data.rows import Row
from visp_trl.data.text import plain_text
from visp_trl.errors import UserError
from visp_trl.reward_training.comparisons import Comparison, compare
from visp_trl.reward_training.holding_out import split_judgements
from visp_trl.reward_training.reading import Judgement
from visp_trl.settings.reward_training import RewardTrainingSettings
from visp_trl.settings.schema import PARTS

logger = logging.getLogger(__name__)


def has_images(examples: Sequence[Row], template: str | None) -> bool:
    """Whether the reward model will read images. Refuses a mixture, and a template that the data cannot fill."""
    without = [example["id"] for example in examples if not example.get("image")]
    if 0 < len(without) < len(examples):
        raise UserError(
            f"{len(without)} of {len(examples)} rows have no `image`, such as {without[0]}. Give each one, or pass "
            "--no_pictures."
        )
    if without and template is not None:
        raise UserError("--prompt_template is for data with pictures. Without them, a reward reads the comment alone.")
    for name in template_fields(template or ""):
        if name not in PARTS and not any(name in example for example in examples):
            raise UserError(f"--prompt_template names `{name}`, and the data has no such column.")
    return not without


def prompt_extractors(examples: Sequence[Row], template: str | None, given: Mapping[str, str]) -> dict[str, str]:
    """The prompt's parts, each with the tool that reads it where an example lacks it."""
    if template is not None:
        parts = [name for name in template_fields(template) if name in PARTS]
    else:
        parts = [
            part
            for part in PARTS
            if part in given or (part == "ocr" and any(example.get(part) for example in examples))
        ]
    return choose_extractors(parts, given, examples)


def saved_extractors(extractors: Mapping[str, str]) -> dict[str, str]:
    return {part: shareable(spec) for part, spec in extractors.items()}


def with_context(
    judgements: Sequence[Judgement], extractors: Mapping[str, str], device: torch.device
) -> list[Judgement]:
    """Fill in the OCR text, captions or objects that the examples lack."""
    examples = fill_context([judgement.example for judgement in judgements], extractors, device, task=None)
    return [replace(judgement, example=example) for judgement, example in zip(judgements, examples, strict=True)]


def training_and_held_out(
    judgements: Sequence[Judgement], settings: RewardTrainingSettings
) -> tuple[list[Comparison], list[Comparison]]:
    return by_side(compare(split_judgements(judgements, settings.seed), settings.seed), settings)


def by_side(
    comparisons: Sequence[Comparison], settings: RewardTrainingSettings
) -> tuple[list[Comparison], list[Comparison]]:
    """Part the comparisons into those to train on and those that are held out."""
    training = [comparison for comparison in comparisons if comparison.split == "train"]
    held_out = [comparison for comparison in comparisons if comparison.split != "train"]
    if not (training and held_out):
        raise UserError(
            f"No pair of a better and a worse comment is left to {'hold out' if training else 'train on'}. Rows that "
            "share a picture, or without pictures a text, stay on one side. Add rows that differ in those, and in "
            "their ratings."
        )
    return training if settings.keep_spelling else _differing_in_words(training), held_out


def _differing_in_words(training: list[Comparison]) -> list[Comparison]:
    kept = []
    for comparison in training:
        plain = [plain_text(row["text"]) for row in comparison.rows]
        if pairs := [(better, worse) for better, worse in comparison.pairs if plain[better] != plain[worse]]:
            kept.append(replace(comparison, pairs=pairs))
    before, after = (sum(len(comparison.pairs) for comparison in side) for side in (training, kept))
    problem = f"{before - after} of {before} training pairs differ only in case, punctuation or hashtags"
    if 2 * after < before:
        raise UserError(f"{problem}, which the reward would not see. Pass --keep_spelling.")
    if after < before:
        logger.warning("%s, and are left out. --keep_spelling learns from them.", problem)
    return kept
