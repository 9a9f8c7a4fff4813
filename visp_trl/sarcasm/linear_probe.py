"""The stage that learns `reader`: a linear probe on the policy after SFT, fitted to the bundled ratings."""

import logging
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from tqdm.auto import tqdm

from visp_trl import launch
from visp_trl.context.extraction import fill_context
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import OTHER_TEXTS, Row
from visp_trl.errors import UserError
from visp_trl.evaluation.provenance import policy_provenance
from visp_trl.hub.cards import reward_card
from visp_trl.hub.upload import Uploader
from visp_trl.jobs.disk_space import Size
from visp_trl.models.feature_cache import FeatureStore
from visp_trl.pipeline.policies import policy_after_sft
from visp_trl.pipeline.rewards import RewardStage
from visp_trl.pipeline.run_folder import RESULT, is_finished
from visp_trl.pipeline.run_record import recorded_content
from visp_trl.pipeline.stage_runner import is_done
from visp_trl.pipeline.task import NAME_A_REWARD, NEEDS_A_VLM
from visp_trl.policies.lora import base_policy
from visp_trl.policies.probe import LIKELIHOODS, LinearProbeModel
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.sarcasm import synthetic
from visp_trl.sarcasm.migrations import resumed_rated_prompts
from visp_trl.sarcasm.task import Sarcasm
from visp_trl.settings.schema import Settings
from visp_trl.storage import STAMP, atomic, digest, remove, write_json, write_text
from visp_trl.trainers.checkpoints import flush

logger = logging.getLogger(__name__)

_FOLDS = 5
_GOOD = 4
_GOOD_MARKS = len(Sarcasm.rating_marks.good)  # a fifth mark says whether a good comment is sharp
_PENALTY = 2.0


class LinearProbeStage(RewardStage):
    """Fits `reader`. What it has read of the comments is cached, so a stopped stage goes on from there."""

    title = "Reader"
    data_flag = "written_set"

    @classmethod
    def load(cls, settings: Settings, table_rows: Sequence[Row], all_rows: Sequence[Row]) -> Self:
        if settings.written_set == "none":
            raise UserError(
                f"`reader` is learnt from the ratings of a --written_set, for the default prompt. {NAME_A_REWARD}"
            )
        return cls(settings, {"train": synthetic.rated_prompts(settings.written_set, table_rows)})

    def check_policy(self, processor: PolicyProcessor, rows: Sequence[Row]) -> None:
        # Otherwise a test post's comment is only compared as text, but `reader` scores it.
        processor.check_completions([row for row in rows if row["split"] == "test"], ("text", OTHER_TEXTS))
        if not processor.reads_descriptions:
            raise UserError(NEEDS_A_VLM)

    def fill_context(self, extractors: Mapping[str, str], device: torch.device) -> None:
        fill = partial(fill_context, extractors=extractors, device=device, task=None)
        recorded = recorded_content(self.settings, self.data_flag)
        self.data = {"train": resumed_rated_prompts(fill(self.data["train"]), recorded, self.settings, fill)}

    def size(self, policy: Size) -> Size:
        return policy  # it holds a copy

    def plan(self) -> str:
        return f"learns from {sum(len(row['rated']) for row in self.data['train'])} model-labelled ratings"

    def train(self, processor: PolicyProcessor, uploader: Uploader | None) -> None:
        if is_done(self.folder):
            return
        if launch.state().is_main_process:
            remove(self.folder)  # what is left of a damaged one
            with atomic(self.folder) as scratch:
                scratch.mkdir()
                self._fit(processor, scratch)
                flush(scratch)
            if uploader:
                uploader.try_push(self.folder, self.folder.name)
        launch.state().wait_for_everyone()

    def summary(self, result: Mapping[str, Any]) -> str:
        line = f"The reader learnt from {result['ratings']} model-labelled ratings."
        if figures := result["validation"]:
            line += (
                f" On pictures left out of its fit, its first choice is good for {figures['first_choice']:.0%} of the "
                f"prompts, the likeliest comment for {figures['likeliest']:.0%}, and any one for {figures['any']:.0%}."
            )
        return line

    def _fit(self, processor: PolicyProcessor, folder: Path) -> None:
        started, settings, prompts = time.monotonic(), self.settings, self.data["train"]
        provenance = _save_policy(settings, processor, folder) | Provenance(trained=ExampleHashes.of(prompts))
        model = LinearProbeModel.without_head(folder, launch.state().device, settings.mixed_precision)
        model.cache_images()
        features = _rated_features(model, prompts)
        ratings = [torch.tensor([counts for _, *counts in prompt["rated"]]).float() for prompt in prompts]
        model.head = _fit_to_ratings(features, ratings)
        result = {
            "steps": 1,
            "training_posts": len(prompts),
            "ratings": sum(map(len, ratings)),
            "seconds": round(time.monotonic() - started),
            "validation": cross_validate(features, ratings, [prompt["image"] for prompt in prompts]),
        }
        model.save_head(folder)
        provenance.save(folder)
        shown = {"written_set": settings.written_set, "keep_spelling": True}
        write_text(folder / "README.md", reward_card(model.policy.config.sources, True, shown, self.summary(result)))
        write_json(folder / RESULT, {**STAMP, **result})
        logger.info("%s", self.summary(result))


def _save_policy(settings: Settings, processor: PolicyProcessor, folder: Path) -> Provenance:
    """Save the policy that the RL stage starts from, marked as a reward model. Returns its provenance."""
    sft = settings.folder / "sft"
    model = policy_after_sft(settings)
    base_policy(model).config.update({"scores_comments": True, "probe": True, "plain_text": False})
    LinearProbeModel(model, processor, settings.mixed_precision, use_cache=False).export(folder)
    source = sft if is_finished(sft) else settings.sft_model
    return policy_provenance(source) if source else Provenance(seed=settings.seed)


def _rated_features(scorer: LinearProbeModel, prompts: Sequence[Row]) -> list[Tensor]:
    """For each prompt, the features of its rated comments, (comments, features). They are cached on disk."""
    store, found = FeatureStore(scorer.policy, scorer.precision, ("probe", scorer.processor.image_settings())), []
    for prompt in tqdm(prompts, desc="Reading rated comments", delay=2):
        texts, processor = [text for text, *_ in prompt["rated"]], scorer.processor
        key = digest(processor.image_key(prompt), processor.fitted_prompt(prompt), texts)
        if (entry := store.read(key)) is None:
            store.write(key, entry := {"features": scorer.features([prompt | {"text": text} for text in texts])})
        found.append(entry["features"])
    return found


def _fit_to_ratings(features: Sequence[Tensor], ratings: Sequence[Tensor]) -> Tensor:
    """Fit the head to `ratings` of (comments, counts). A comment is as good as its worst count, then its mean."""
    merits = [(counts.amin(1) + counts.mean(1)) / 2 for counts in ratings]
    return fit_head(features, merits, (LIKELIHOODS, features[0].shape[1] - LIKELIHOODS))


def cross_validate(features: Sequence[Tensor], ratings: Sequence[Tensor], pictures: Sequence[str]) -> dict[str, float]:
    """The share of good comments among its first choices, by heads that have not met the image, and two baselines."""
    numbers = {picture: number for number, picture in enumerate(dict.fromkeys(pictures))}
    if len(numbers) < _FOLDS:
        return {}
    folds, rows = [numbers[picture] % _FOLDS for picture in pictures], []
    for fold in range(_FOLDS):
        others = [place for place, its_fold in enumerate(folds) if its_fold != fold]
        head = _fit_to_ratings([features[place] for place in others], [ratings[place] for place in others])
        for place in (place for place, its_fold in enumerate(folds) if its_fold == fold):
            comments, is_good = features[place], (ratings[place][:, :_GOOD_MARKS].amin(1) >= _GOOD).float()
            rows.append([is_good[(comments @ head).argmax()], is_good[comments[:, 0].argmax()], is_good.mean()])
    return dict(zip(("first_choice", "likeliest", "any"), torch.tensor(rows).mean(0).tolist(), strict=True))


def fit_head(features: Sequence[Tensor], ratings: Sequence[Tensor], blocks: Sequence[int]) -> Tensor:
    """Ridge regression. Each prompt has (comments, features) and (comments,).

    The features come in `blocks` of so many. Each block gets the same variance, so that a wide one drowns no other.
    """
    inputs = torch.cat([group - group.mean(0) for group in features]).double()
    outputs = torch.cat([group - group.mean() for group in ratings]).double()
    widths = torch.tensor(blocks).repeat_interleave(torch.tensor(blocks))
    spread = inputs.std(0, correction=0)
    scale = torch.where(spread > 0, 1 / (spread * widths.sqrt()), 0)
    inputs *= scale
    weights = torch.linalg.solve(inputs.T @ inputs + _PENALTY * torch.eye(len(scale)), inputs.T @ outputs)
    return (weights * scale).float()
