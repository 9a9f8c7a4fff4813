"""The stage that learns `reader`: a head on the policy after SFT, fitted to the ratings of a written set."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from visp_trl import launch
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row
from visp_trl.hub.cards import reward_card
from visp_trl.models.feature_cache import FeatureStore
from visp_trl.pipeline.policies import policy_after_sft, starting_policy
from visp_trl.pipeline.provenance import learnt_by_saved_policy
from visp_trl.pipeline.run import Run
from visp_trl.pipeline.run_folder import RESULT, is_finished
from visp_trl.policies.lora import base_policy
from visp_trl.policies.probe import LIKELIHOODS, LinearProbeModel
from visp_trl.reward_training.ridge import fit_head
from visp_trl.storage import STAMP, atomic, digest, remove, write_json, write_text
from visp_trl.trainers.checkpoints import flush

logger = logging.getLogger(__name__)

_FOLDS = 5
_GOOD = 4


def reader_stage(run: Run) -> None:
    """What it has read of the comments is cached, so a stopped stage goes on from there."""
    folder = run.folder / "reward"
    if launch.state().is_main_process:
        remove(folder)  # what is left of a damaged one
        with atomic(folder) as scratch:
            scratch.mkdir()
            logger.info("%s", reader_line(_learn(run, scratch)))
            flush(scratch)
        if run.uploader:
            run.uploader.try_push(folder, folder.name)
    launch.state().wait_for_everyone()


def reader_line(result: Mapping[str, Any]) -> str:
    line = f"The reader learnt from {result['ratings']} model-labelled ratings."
    if figures := result["validation"]:
        line += (
            f" On pictures left out of its fit, its first choice is good for {figures['first_choice']:.0%} of the "
            f"prompts, the likeliest comment for {figures['likeliest']:.0%}, and any one for {figures['any']:.0%}."
        )
    return line


def _learn(run: Run, folder: Path) -> dict[str, Any]:
    settings, prompts, started = run.settings, run.inputs.rated, time.monotonic()
    learnt = _save_policy(run, folder) | Provenance(trained=ExampleHashes.of(prompts))
    scorer = LinearProbeModel.without_head(folder, launch.state().device, settings.mixed_precision)
    scorer.cache_images()
    features = read_features(scorer, prompts)
    ratings = [torch.tensor([counts for _, *counts in prompt["rated"]]).float() for prompt in prompts]
    scorer.head = fit_reader(features, ratings)
    result = {
        "steps": 1,
        "training_posts": len(prompts),
        "ratings": sum(map(len, ratings)),
        "seconds": round(time.monotonic() - started),
        "validation": cross_validate(features, ratings, [prompt["image"] for prompt in prompts]),
    }
    scorer.save_head(folder)
    learnt.save(folder)
    shown = {"written_set": settings.written_set, "keep_spelling": True}
    write_text(folder / "README.md", reward_card(scorer.policy.config.sources, True, shown, reader_line(result)))
    write_json(folder / RESULT, {**STAMP, **result})
    return result


def _save_policy(run: Run, folder: Path) -> Provenance:
    """The one that the second stage starts from, marked as a reward. Returns what it has learnt."""
    settings, sft = run.settings, run.folder / "sft"
    model = policy_after_sft(settings, sft) if is_finished(sft) else starting_policy(settings)[0]
    base_policy(model).config.update({"scores_comments": True, "probe": True, "plain_text": False})
    LinearProbeModel(model, run.inputs.processor, settings.mixed_precision, use_cache=False).export(folder)
    source = sft if is_finished(sft) else settings.sft_model
    return learnt_by_saved_policy(source) if source else Provenance(seed=settings.seed)


def read_features(scorer: LinearProbeModel, prompts: Sequence[Row]) -> list[Tensor]:
    store, found = FeatureStore(scorer.policy, scorer.precision, ("probe", scorer.processor.image_settings())), []
    for prompt in tqdm(prompts, desc="Reading rated comments", delay=2):
        texts, processor = [text for text, *_ in prompt["rated"]], scorer.processor
        key = digest(processor.image_key(prompt), processor.fitted_prompt(prompt), texts)
        if (entry := store.read(key)) is None:
            store.write(key, entry := {"features": scorer.features([prompt | {"text": text} for text in texts])})
        found.append(entry["features"])
    return found


def fit_reader(features: Sequence[Tensor], ratings: Sequence[Tensor]) -> Tensor:
    """`ratings` are (comments, counts). A comment is as good as its worst count, and the mean breaks ties."""
    merits = [(own.amin(1) + own.mean(1)) / 2 for own in ratings]
    return fit_head(features, merits, (LIKELIHOODS, features[0].shape[1] - LIKELIHOODS))


def cross_validate(features: Sequence[Tensor], ratings: Sequence[Tensor], pictures: Sequence[str]) -> dict[str, float]:
    """The share of good comments among its first choices, by heads that have not met the picture, and two floors."""
    numbers = {picture: number for number, picture in enumerate(dict.fromkeys(pictures))}
    if len(numbers) < _FOLDS:
        return {}
    folds, rows = [numbers[picture] % _FOLDS for picture in pictures], []
    for fold in range(_FOLDS):
        others = [place for place, own in enumerate(folds) if own != fold]
        head = fit_reader([features[place] for place in others], [ratings[place] for place in others])
        for place in (place for place, own in enumerate(folds) if own == fold):
            own, is_good = features[place], (ratings[place].amin(1) >= _GOOD).float()
            rows.append([is_good[(own @ head).argmax()], is_good[own[:, 0].argmax()], is_good.mean()])
    return dict(zip(("first_choice", "likeliest", "any"), torch.tensor(rows).mean(0).tolist(), strict=True))
