"""Mistakes that would otherwise show only once a run has trained."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from transformers.integrations import get_available_reporting_integrations

from visp_trl.data.leaks.left_out import without_learnt
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row
from visp_trl.data.splits import why_empty
from visp_trl.data.tables.sources import SPLITS
from visp_trl.errors import UserError
from visp_trl.models.embedders import ImageTextEmbedder, SentenceEmbedder
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.scoring.classifier import ToxicityClassifier
from visp_trl.scoring.inference import trial_posts, try_on
from visp_trl.scoring.mix import RewardMix
from visp_trl.settings.schema import Settings, Source

logger = logging.getLogger(__name__)


def check_reporting(report_to: Sequence[str]) -> None:
    available = ["none", *get_available_reporting_integrations()]
    if unknown := [name for name in report_to if name not in available]:
        raise UserError(f"--report_to {unknown[0]} is unknown or not installed. Available now: {', '.join(available)}.")


def check_report_models(settings: Settings) -> None:
    """A report goes without a default model that does not load, but not without one that the user named."""
    loaders: dict[str, tuple[str, Any]] = {
        "sentence_model": ("sent_bert", SentenceEmbedder),
        "incongruity_model": ("incongruity", ImageTextEmbedder),
        "toxicity_model": ("toxicity", ToxicityClassifier),
    }
    for name, (metric, load) in loaders.items():
        if settings.given.get(name, 0) > Source.STORED and metric not in settings.skip_metrics:
            try:
                load(getattr(settings, name), torch.device("cpu"), "no")
            except UserError as error:
                raise UserError(f"{error}\nChoose another --{name}, or add {metric} to --skip_metrics.") from None


def empty_splits(source: str | None, read: Sequence[Row], split: Sequence[Row]) -> dict[str, str]:
    """For each split that got none of the rows that were `read`, why."""
    names = [name for name in SPLITS if not any(row["split"] == name for row in split)]
    return {
        name: f"{source} has no {name.replace('train', 'training')} post. {why_empty(read, name)}" for name in names
    }


def check_splits(empty: dict[str, str], validates: bool, report_split: str) -> None:
    if "train" in empty:
        raise UserError(empty["train"])
    if validates and "validation" in empty:
        raise UserError(f"Validating during training needs a validation split, and {empty['validation']}")
    if report_split in empty:
        unvalidated = " and with no validation" if "validation" in empty else ""
        logger.warning("The run will end without a report%s: %s", unvalidated, empty[report_split])
    elif "validation" in empty:
        logger.warning("No stage will be validated: %s", empty["validation"])


def warn_of_learnt(rows: Sequence[Row], learnt: Provenance, split: str) -> None:
    """`learnt` is what the saved models that the run starts from know already."""
    kept, left_out = without_learnt(rows, learnt, split)
    if left_out.posts:
        logger.warning(
            "The models that this run starts from know %d of its %d %s posts (%s), so it will %s. To keep them out of "
            "a detector, train it with `visp train-dip --data`, and use one --seed throughout.",
            *(left_out.posts, len(rows), split, left_out.reasons),
            "leave them out of its report" if kept else "end without a report",
        )


def try_mix(mix: RewardMix, processor: PolicyProcessor, rows: Sequence[Row]) -> None:
    posts = trial_posts(rows, processor)
    try_on(mix, processor, posts, posts)
