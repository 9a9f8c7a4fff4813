"""The comparisons that `visp train-reward` learns from and is measured on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import choose_extractors
from visp_trl.data.messages import OWN_PROMPT, has_prompts
from visp_trl.data.prompt_templates import template_fields
from visp_trl.data.rows import Row, images_of
from visp_trl.data.tables.sources import table_files
from visp_trl.data.text import plain_text
from visp_trl.errors import UserError
from visp_trl.jobs.fingerprints import with_image_hashes
from visp_trl.jobs.outputs import check_outputs
from visp_trl.reward_training.comparisons import Comparison, rows_of
from visp_trl.reward_training.reading import Judgement, read_judgements
from visp_trl.settings.reward_training import RewardTrainingSettings
from visp_trl.settings.schema import PARTS
from visp_trl.storage import digest

logger = logging.getLogger(__name__)

_PROMPTS_UNREAD = (
    "Without images, the reward reads each completion alone, and not its prompt. For one that reads both, train it "
    "with TRL's RewardTrainer, and give its folder as --reward."
)

Sides = tuple[list[Comparison], list[Comparison]]
"""The comparisons to train on, and those that are held out."""


class RewardData:
    """The judgements of `--data`, read and checked.

    Args:
        settings: The command's.
        extractors: The tool for each part of the prompt that the user named one for.
        device: Where those tools run.
        **table_options: `columns`, `skip_bad_rows` and `fetch_images`.
    """

    def __init__(
        self, settings: RewardTrainingSettings, extractors: dict[str, str], device: torch.device, **table_options: Any
    ) -> None:
        self.settings, self.device, self.table_options = settings, device, table_options
        tables = [file for source in (*settings.data, settings.posts) if source for file in table_files(source)]
        check_outputs(folders=[settings.output_dir], inputs=[*tables, settings.model])
        judgements = read_judgements(settings, **table_options)
        examples = [judgement.example for judgement in judgements]
        check_outputs(folders=[settings.output_dir], inputs=[path for row in examples for path in images_of(row)])
        self.has_images = _has_images(examples, settings.prompt_template)
        if has_prompts(examples) and not self.has_images:
            logger.warning(_PROMPTS_UNREAD)
        elif has_prompts(examples) and settings.prompt_template is None:
            self.settings = settings = settings.model_copy(update={"prompt_template": OWN_PROMPT})
        self.extractors = _prompt_extractors(examples, settings.prompt_template, extractors) if self.has_images else {}
        self.judgements = self.with_context(judgements)

    def with_context(self, judgements: Sequence[Judgement]) -> list[Judgement]:
        """Fill in the OCR text, captions or objects that the examples lack."""
        rows = fill_context([judgement.example for judgement in judgements], self.extractors, self.device, task=None)
        return [replace(judgement, example=row) for judgement, row in zip(judgements, rows, strict=True)]

    def by_side(self, comparisons: Sequence[Comparison]) -> Sides:
        """Part the comparisons by their split, and refuse data that leaves a side empty."""
        training = [comparison for comparison in comparisons if comparison.split == "train"]
        held_out = [comparison for comparison in comparisons if comparison.split != "train"]
        if not (training and held_out):
            raise UserError(
                f"No pair of a better and a worse completion is left to {'hold out' if training else 'train on'}. Rows "
                "that share an image, or without images a text, stay on one side. Add rows that differ in those, "
                "and in their ratings."
            )
        return training if self.settings.keep_spelling else _differing_in_words(training), held_out

    def fingerprint(self, comparisons: Sequence[Comparison]) -> str:
        """A hash of what a job learns from, by which it knows its data again."""
        pairs = [comparison.pairs for comparison in comparisons]
        return digest(with_image_hashes(rows_of(comparisons)), pairs, list(self.extractors))


def _has_images(examples: Sequence[Row], template: str | None) -> bool:
    """Whether the reward model will read images. Refuses a mixture, and a template that the data cannot fill."""
    without = [example["id"] for example in examples if not images_of(example)]
    if 0 < len(without) < len(examples):
        raise UserError(
            f"{len(without)} of {len(examples)} rows have no `image`, such as {without[0]}. Give each one, or pass "
            "--no_pictures."
        )
    if without and template is not None:
        raise UserError("--prompt_template is for data with images. Without them, a reward reads the completion alone.")
    for name in template_fields(template or ""):
        if name not in PARTS and not any(name in example for example in examples):
            raise UserError(f"--prompt_template names `{name}`, and the data has no such column.")
    return not without


def _prompt_extractors(examples: Sequence[Row], template: str | None, given: Mapping[str, str]) -> dict[str, str]:
    """The prompt's parts, each with the tool that reads it where an example lacks it."""
    if template is not None:
        return choose_extractors([name for name in template_fields(template) if name in PARTS], given, examples)
    has_ocr = any(example.get("ocr") for example in examples)
    return choose_extractors([part for part in PARTS if part in given or (part == "ocr" and has_ocr)], given, examples)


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
