"""What a report is about: a model's comments, or those in files."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from visp_trl.context.extraction import fill_context
from visp_trl.data.leaks.left_out import NOTHING_LEFT_OUT, LeftOut
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row
from visp_trl.data.tables.reading import read_table
from visp_trl.data.task import is_sarcasm
from visp_trl.errors import UserError
from visp_trl.evaluation.baselines import fixed_sentence
from visp_trl.evaluation.columns import having
from visp_trl.evaluation.statistics import reward_lead
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.generation.selection import Candidate
from visp_trl.reports.report import SHUFFLED, DecodingUsed, Metadata, RewardLeads
from visp_trl.reports.scored_rows import PREDICTIONS
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.scoring.mix import RewardMix, or_none
from visp_trl.scoring.toxicity_filter import ToxicityFilter, load_filter
from visp_trl.storage import DamagedFile, file_digest, read_json, write_json


class CompletionCache:
    """Without a `path`, nothing is kept. What was kept under another `key` is from another model or other posts."""

    def __init__(self, path: Path | None = None, key: str = "") -> None:
        self.path, self.values = path, {"key": key}
        with suppress(DamagedFile):
            if path and path.exists() and (saved := read_json(path)).get("key") == key:
                self.values = saved

    def get(self, name: str, write: Callable[[], Any]) -> Any:
        if name not in self.values:
            self.values[name] = write()
            if self.path:
                write_json(self.path, self.values)
        return self.values[name]


@dataclass
class Predictions:
    """The completions that a report scores. The first system is its subject, whose candidates are `ranked`."""

    systems: dict[str, list[str]]
    ranked: list[list[Candidate]]
    detector: DIPReward | None = None
    metadata: Metadata = field(default_factory=Metadata)
    sarcasm: bool | None = None
    left_out: LeftOut = NOTHING_LEFT_OUT
    learnt: Provenance = field(default_factory=Provenance)
    undrawn: list[str] = field(default_factory=list)
    """The ids of the split's posts that `report_posts` passed over."""
    toxicity_filter: ToxicityFilter | None = None
    """For what is quoted. The figures are of all that was written."""


def model_predictions(
    generator: SarcasmGenerator,
    rows: Sequence[Row],
    seed: int,
    written: CompletionCache | None = None,
    training_reward: RewardMix | None = None,
    **decoding: Any,
) -> Predictions:
    """The model's best comments; and those that it writes, with the same seeds, on another post's picture."""
    memory, processor, reward = written or CompletionCache(), generator.processor, training_reward or generator.ranker

    def write(name: str, posts: Sequence[Row]) -> list[list[Candidate]]:
        saved = memory.get(
            name, lambda: [list(map(asdict, own)) for own in generator.batch(posts, seed=seed, **decoding)]
        )
        return [[Candidate(**one) for one in own] for own in saved]

    posts = fill_context(rows, processor.extractors, generator.model.device, task=processor.task)
    ranked = {"model": write("model", posts)}
    used = asdict(processor.decoding) | {
        "method" if name == "decoding" else name: value for name, value in decoding.items()
    }
    detector = detector_in(generator.ranker) or detector_in(reward)
    metadata = Metadata(
        policy=generator.model.describe(),
        decoding=DecodingUsed.model_validate(used | {"k": len(ranked["model"][0])}),
        prompt_template=processor.prompt_template,
    )
    sarcasm = is_sarcasm(processor.prompt_template, uses_dip=detector is not None)
    shuffled = _with_pictures_shuffled(posts, seed)
    pairs = enumerate(zip(posts, shuffled, strict=True))
    if moved := [at for at, (own, other) in pairs if file_digest(own["image"]) != file_digest(other["image"])]:
        ranked[SHUFFLED] = write(SHUFFLED, shuffled)
        changes = [_unranked(ranked["model"][at]) != _unranked(ranked[SHUFFLED][at]) for at in moved]
        metadata.changed_by_shuffling = float(np.mean(changes))
    if reward and not having(posts, "text").all():
        texts = {name: _one_of_each(own, seed) for name, own in ranked.items()}
        texts["fixed"] = [fixed_sentence(sarcasm)] * len(posts)
        scores = memory.get(
            "rewards", lambda: {name: _rewards(generator, reward, posts, texts[name]) for name in texts}
        )
        others = {"over_fixed": "fixed", "over_shuffled": SHUFFLED}
        leads = {
            key: reward_lead(scores["model"], scores[name], seed) for key, name in others.items() if name in scores
        }
        metadata.reward = RewardLeads(is_training_reward=training_reward is not None, **leads)
    systems = {name: [candidates[0].text for candidates in own] for name, own in ranked.items()}
    return Predictions(systems, ranked["model"], detector, metadata, sarcasm)


def file_predictions(systems: dict[str, list[str]]) -> Predictions:
    return Predictions(systems, [[Candidate(text) for text in texts] for texts in zip(*systems.values(), strict=True)])


def filter_of_files(
    paths: Sequence[Path], classifier: str, device: torch.device, precision: str
) -> ToxicityFilter | None:
    """If a model that withholds wrote one of the files: the filter in its run's folder, or else `classifier`."""
    for path in paths:
        if path.name == PREDICTIONS and (found := load_filter(path.parent / "model", device, precision)):
            return found
    for path in paths:
        if any("withheld" in record.cells for record in read_table(path, ("id",), has_columns_flag=False)):
            try:
                return ToxicityFilter(classifier, device, precision)
            except UserError as error:
                raise UserError(
                    f"{path} is from a model that withholds toxic comments, so what is quoted beside it is filtered "
                    f"too. {error} Choose another --toxicity_model, or pass --show_toxic."
                ) from None
    return None


def detector_in(mix: RewardMix | None) -> DIPReward | None:
    return next(
        (reward.function for reward in (mix.rewards if mix else ()) if isinstance(reward.function, DIPReward)), None
    )


def _with_pictures_shuffled(posts: Sequence[Row], seed: int) -> list[Row]:
    order = np.random.default_rng(seed).permutation(len(posts))
    donors = dict(zip(order, np.roll(order, 1), strict=True))
    return [post | {"image": posts[donors[index]]["image"]} for index, post in enumerate(posts)]


def _unranked(candidates: Sequence[Candidate]) -> list[str]:
    return sorted(candidate.text for candidate in candidates)


def _one_of_each(ranked: Sequence[Sequence[Candidate]], seed: int) -> list[str]:
    """By lot: a ranker that sees the picture would make the best comment depend on it, whatever the policy does."""
    lots = np.random.default_rng(seed).integers(len(ranked[0]), size=len(ranked))
    return [_unranked(candidates)[lot] for candidates, lot in zip(ranked, lots, strict=True)]


def _rewards(
    generator: SarcasmGenerator, reward: RewardMix, posts: Sequence[Row], texts: list[str]
) -> list[float | None]:
    """On each post's own picture."""
    prompts, ids = [generator.processor.prompt(post) for post in posts], generator.processor.tokenize_completions(texts)
    return [or_none(score) for score in reward.score(posts, prompts, texts, ids).total]
