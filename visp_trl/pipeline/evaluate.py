"""From a model or prediction files to `report.json` and `report.html`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from visp_trl.context.extraction import fill_context
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.evaluation.page import render_page
from visp_trl.evaluation.predictions import read_systems, write_predictions
from visp_trl.evaluation.report import evaluate_systems
from visp_trl.evaluation.scorers import Scorers
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.generation.selection import Candidate
from visp_trl.scoring.classifier import TextClassifier
from visp_trl.scoring.dip import DIPReward
from visp_trl.scoring.mix import RewardMix
from visp_trl.settings.schema import ReportSettings
from visp_trl.storage import write_json, write_text


@dataclass
class Subject:
    """What a report is about. `ranked` holds the first system's candidates, and `facts` join the report's JSON."""

    systems: dict[str, list[str]]
    ranked: list[list[Candidate]]
    detector: DIPReward | None = None
    facts: dict[str, Any] = field(default_factory=dict)


def model_subject(generator: SarcasmGenerator, rows: Sequence[Row], seed: int, **decoding: Any) -> Subject:
    """The model's best comments; and those that it writes, with the same seeds, on another post's picture."""
    posts = fill_context(rows, generator.processor.extractors)
    ranked = generator.batch(posts, seed=seed, **decoding)
    systems = {"model": [candidates[0].text for candidates in ranked]}
    if len(posts) > 1:
        order = np.random.default_rng(seed).permutation(len(posts))
        donors = dict(zip(order, np.roll(order, 1), strict=True))
        shuffled = [post | {"image": posts[donors[index]]["image"]} for index, post in enumerate(posts)]
        systems["shuffled images"] = [
            candidates[0].text for candidates in generator.batch(shuffled, seed=seed, **decoding)
        ]
    used = asdict(generator.processor.decoding) | {
        "method" if name == "decoding" else name: value for name, value in decoding.items()
    }
    facts = {"policy": generator.model.config.describe(), "decoding": used | {"k": len(ranked[0])}}
    return Subject(systems, ranked, detector_in(generator.ranker), facts)


def files_subject(paths: Sequence[Path], rows: Sequence[Row]) -> Subject:
    systems = read_systems(paths, rows)
    return Subject(systems, [[Candidate(text) for text in texts] for texts in zip(*systems.values(), strict=True)])


def detector_in(mix: RewardMix | None) -> DIPReward | None:
    return next(
        (reward.function for reward in (mix.rewards if mix else ()) if isinstance(reward.function, DIPReward)), None
    )


def load_detector(name: str, device: torch.device, precision: str) -> DIPReward:
    detector = DIPReward.from_pretrained(name, device, precision)
    detector.cache_images()
    return detector


def check_judge(name: str | None, mixes: Sequence[RewardMix | None]) -> None:
    """A judge must load, and must not be a classifier that the model was trained against or ranks with."""
    if name is None:
        return
    own = TextClassifier(name, torch.device("cpu")).model.state_dict()
    for reward in (reward for mix in mixes if mix for reward in mix.rewards):
        theirs = reward.function.model.state_dict() if isinstance(reward.function, TextClassifier) else {}
        if own.keys() == theirs.keys() and all(torch.equal(own[key], theirs[key].cpu()) for key in own):
            raise UserError(f"The judge `{name}` is also the reward `{reward.name}`, so it would not be independent.")


def write_report(
    subject: Subject,
    posts: Mapping[str, Sequence[Row]],
    split: str,
    settings: ReportSettings,
    folder: Path,
    *,
    seed: int,
    device: torch.device,
    precision: str,
    metrics_file: Path | None = None,
) -> dict[str, Any]:
    rows, training = list(posts[split]), [] if split in ("train", "all") else list(posts["train"])
    scorers = Scorers(rows, training, settings, subject.detector, device, precision)
    evaluation = evaluate_systems(subject.systems, rows, training, scorers, seed)
    evaluation.report.update(subject.facts, split=split, seed=seed)
    if "model" in subject.systems and "policy" in subject.facts:
        write_predictions(folder / "predictions.jsonl", rows, subject.systems["model"])
    write_text(folder / "report.html", render_page(evaluation, rows, subject.ranked, metrics_file))
    write_json(folder / "report.json", evaluation.report)
    return evaluation.report
