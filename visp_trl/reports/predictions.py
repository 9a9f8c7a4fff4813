"""The completions that a report scores, and how a saved model or a training run generates them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import compress, repeat
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from visp_trl import launch
from visp_trl.context.extraction import fill_context
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row, having, images_of, with_images
from visp_trl.data.task import Task, load_task, reported_task
from visp_trl.evaluation.baselines import answer_of
from visp_trl.evaluation.diversity import sample_metrics
from visp_trl.evaluation.reward_metrics import RewardMetrics
from visp_trl.evaluation.scorers import detector_in
from visp_trl.evaluation.statistics import RewardLead, Values, reward_lead
from visp_trl.generation.completions import Completions
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.generation.selection import Candidate, filter_toxic, rank, single_samples
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.interface import Policy
from visp_trl.policies.loading import load_policy
from visp_trl.policies.processor import Decoding, PolicyProcessor
from visp_trl.reports.report import SHUFFLED, DecodingUsed, Metadata, RewardLeads
from visp_trl.reports.scored_rows import ScoredRows
from visp_trl.reports.screening import best_shown
from visp_trl.scoring.reward import ModelReward
from visp_trl.scoring.toxicity_filter import ToxicityFilter, load_filter
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.schema import Settings
from visp_trl.storage import DamagedFile, file_digest, read_json, write_json

_EXAMPLES = 5

PolicyLoader = Callable[[], Policy | None]
"""Gives the policy of an earlier stage, or None if it has been removed."""


class CompletionCache:
    """Keeps generated completions in the JSON file `path`, if given, for as long as `key` stays the same."""

    def __init__(self, path: Path | None = None, key: str = "") -> None:
        self.path, self.values = path, {"key": key}
        with suppress(DamagedFile):
            if path and path.exists() and (saved := read_json(path)).get("key") == key:
                self.values = saved

    def get(self, name: str, generate: Callable[[], Any]) -> Any:
        """The JSON value under `name`, which `generate` makes if there is none yet."""
        if name not in self.values:
            self.values[name] = generate()
            if self.path:
                write_json(self.path, self.values)
        return self.values[name]


@dataclass
class Predictions:
    """The completions that a report scores, and what is known of their origin."""

    scored: ScoredRows
    systems: dict[str, list[str]]
    """By name, one completion for each row. The first system is the report's subject."""
    ranked: list[list[Candidate]] = field(default_factory=list)
    """The subject's candidates for each row, best first. By default they are the systems' completions."""
    detector: ModelReward | None = None
    """A reward model that the task may use as a metric."""
    metadata: Metadata = field(default_factory=Metadata)
    model_task: Task = field(default_factory=load_task)
    is_task_named: bool = False
    """Whether `--task` chose the model's task."""
    provenance: Provenance = field(default_factory=Provenance)
    """What the subject and its rewards were trained on."""
    toxicity_filter: ToxicityFilter | None = None
    """For what the report quotes. Its figures are of unfiltered completions."""
    training_log: Path | None = None
    """Where the subject's `metrics.jsonl` would be, for the training curves."""
    rewards: RewardMetrics | None = None
    """The rewards by which the systems are compared, if any."""
    earlier_stages: list[str] = field(default_factory=list)
    """Those of the systems that are the subject's earlier stages, in the order of training."""

    def __post_init__(self) -> None:
        by_row = zip(*self.systems.values(), strict=True)
        self.ranked = self.ranked or [list(map(Candidate, texts)) for texts in by_row]

    @property
    def answer_columns(self) -> list[str]:
        """The held-out columns that a reward checks."""
        return self.rewards.answer_columns if self.rewards else []

    @property
    def task(self) -> Task:
        """The task to score for. Unless it is named, files have the default one if each row has what that needs."""
        rows, kinds = self.scored.rows, [self.detector.kind] if self.detector else []
        is_known = self.metadata.policy or self.detector or self.is_task_named
        if not is_known and (self.answer_columns or not (having(rows, "target") & having(rows, "text")).all()):
            return load_task(Task.name)
        return reported_task(self.model_task, kinds, is_named=self.is_task_named)

    def within(self, kept: ScoredRows) -> Self:
        """Keep the completions of those of the rows that `kept` has."""
        is_kept = np.isin([row["id"] for row in self.scored.rows], [row["id"] for row in kept.rows])
        systems = {name: list(compress(texts, is_kept)) for name, texts in self.systems.items()}
        return replace(self, scored=kept, systems=systems, ranked=list(compress(self.ranked, is_kept)))


def model_predictions(
    generator: SarcasmGenerator,
    scored: ScoredRows,
    seed: int,
    cache: CompletionCache | None = None,
    training_reward: WeightedSum | None = None,
    rewards: RewardMetrics | None = None,
    **decoding: Any,
) -> Predictions:
    """Generate for the rows, and again with the same seeds on shuffled images, which shows whether the image matters.

    Args:
        generator: The model and its ranker.
        scored: The examples to generate for.
        seed: Of the sampling and the shuffle.
        cache: Keeps the completions for a second report.
        training_reward: Scores the completions where some row has no reference. By default the ranker does.
        rewards: Those that the report is to open with, since one of them checks an answer.
        **decoding: Overrides of the model's decoding, as `generator.batch` takes them.

    Returns:
        The system "model", and `SHUFFLED` unless all images, or all answers, are the same.
    """
    cache, processor = cache or CompletionCache(), generator.processor
    rows = fill_context(scored.rows, processor.extractors, generator.model.device, task=processor.task)

    ranked = {"model": _ranked(cache, "model", lambda: generator.batch(rows, seed=seed, **decoding))}
    overrides = {"method" if name == "decoding" else name: value for name, value in decoding.items()}
    metadata = Metadata(
        policy=generator.model.describe(),
        decoding=DecodingUsed.model_validate(asdict(processor.decoding) | overrides | {"k": len(ranked["model"][0])}),
        prompt_template=processor.prompt_template,
        rewarded_by=[term.name for term in reward.rewards] if (reward := training_reward or generator.ranker) else [],
    )
    shuffled = _with_images_shuffled(rows, seed)
    moved = [index for index, row in enumerate(rows) if _digests(row) != _digests(shuffled[index])]
    answers = {answer_of(row, rewards.answer_columns if rewards else ["text"]) for row in rows}
    if moved and processor.sees_images and (len(answers) > 1 or answers == {("",)}):
        ranked[SHUFFLED] = _ranked(cache, SHUFFLED, lambda: generator.batch(shuffled, seed=seed, **decoding))
        changes = [_unranked(ranked["model"][i]) != _unranked(ranked[SHUFFLED][i]) for i in moved]
        metadata.changed_by_shuffling = float(np.mean(changes))
    systems = {name: [candidates[0].text for candidates in ranked[name]] for name in ranked}
    detector = detector_in(generator.ranker, training_reward)
    is_named = bool(processor.task_name)
    predictions = Predictions(scored, systems, ranked["model"], detector, metadata, processor.task, is_named)

    if rewards:
        predictions.scored, predictions.rewards = replace(scored, rows=rows), rewards
    elif reward and not having(rows, "text").all():
        texts = {name: _drawn_by_lot(ranked[name], seed) for name in ranked}
        texts["fixed"] = [predictions.task.fixed_sentence] * len(rows)
        scores = {name: _rewarded(cache, name, processor, reward, rows, texts[name]) for name in texts}
        rivals = {"over_fixed": "fixed", "over_shuffled": SHUFFLED}
        leads = {key: _lead(scores["model"], scores[name], seed) for key, name in rivals.items() if name in texts}
        metadata.reward = RewardLeads(is_training_reward=training_reward is not None, **leads)
    return predictions


class _Samples(NamedTuple):
    """One unranked completion for each example, with the metrics of them all, as the cache holds them."""

    values: Values
    texts: list[str]
    rewards: list[float | None]
    parts: Sequence[dict[str, float | None]] = ()
    """Each one's rewards by name. An earlier cache has only their sums."""

    @property
    def candidates(self) -> list[Candidate]:
        return list(map(Candidate, self.texts, self.rewards, self.parts or repeat({})))


def run_predictions(
    settings: Settings,
    processor: PolicyProcessor,
    scored: ScoredRows,
    reward: WeightedSum | None,
    ranker: WeightedSum | None,
    cache: CompletionCache,
    earlier_stages: Mapping[str, PolicyLoader],
) -> Predictions:
    """Generate all that a run's report compares with its model.

    Where a reward checks an answer, that is each earlier stage under the model's own decoding. Otherwise it is one
    plain sample from before the RL stage, and one from after it.

    Args:
        settings: The run's. Its exported model is in `output_dir`.
        processor: The policy's.
        scored: The examples to generate for.
        reward: The run's rewards.
        ranker: Chooses among the model's candidates.
        cache: Keeps the completions for a second report.
        earlier_stages: By the name of its system, each policy from before the last stage, in the order of training.

    Returns:
        The systems and their metadata. The caller adds what the model was trained on.
    """
    model, device, rows = Path(str(settings.output_dir), "model"), launch.state().device, scored.rows
    stage, precision = None if settings.ppo.skipped else settings.rl_algorithm.title, settings.mixed_precision
    rewards, decoding = RewardMetrics.of_model(reward, processor, rows), processor.decoding
    if ranker is None and decoding.method == "sample":  # nothing could choose among several
        decoding = replace(decoding, k=1)

    def generator_of(policy: Policy) -> SarcasmGenerator:
        generator = SarcasmGenerator(policy.to(device), processor, ranker, precision)
        generator.cache_images()
        return generator

    def answer(load: PolicyLoader) -> Sequence[Sequence[Candidate]]:
        loaded = load()
        return [] if loaded is None else generator_of(loaded).batch(rows, seed=settings.seed, k=decoding.k)

    def sample(when: str, load: PolicyLoader) -> _Samples | None:
        def generate() -> _Samples | None:
            if (loaded := load()) is None:
                return None
            encoder = PromptEncoder(loaded.to(device).eval(), processor, precision)
            completions, candidates = single_samples(encoder, reward, rows, settings.seed)
            scores, parts = [each.score for each in candidates], [each.rewards for each in candidates]
            return _Samples(sample_metrics(completions, scores), completions.texts, scores, parts)

        saved = cache.get(when, generate) if stage and not rewards else None
        return _Samples(*saved) if saved else None

    # One policy is in memory at a time.
    earlier = {name: _ranked(cache, name, partial(answer, load)) for name, load in earlier_stages.items() if rewards}
    before = sample("before", [*earlier_stages.values()][-1])
    policy = load_policy(model, precision)
    after = sample("after", lambda: policy)
    if after and decoding == Decoding(k=1) and not processor.controls:  # the samples are its completions too
        cache.get("model", lambda: [[asdict(Candidate(text))] for text in after.texts])
    trained_by = reward if stage else None
    predictions = model_predictions(
        generator_of(policy), scored, settings.seed, cache, trained_by, rewards, k=decoding.k
    )
    predictions.detector = predictions.detector or detector_in(reward)
    predictions.toxicity_filter = load_filter(model, device, precision)
    predictions.training_log = model.with_name("metrics.jsonl")
    metadata = predictions.metadata
    metadata.algorithm, metadata.synthetic = stage, settings.data is None
    if rewards:
        predictions.earlier_stages = [name for name, ranked in earlier.items() if ranked]
        predictions.systems |= {name: [best.text for best, *_ in earlier[name]] for name in predictions.earlier_stages}
        return predictions

    samples = {f"{when} {stage}": found for when, found in (("before", before), ("after", after)) if found}
    predictions.systems |= {f"one sample {when}": found.texts for when, found in samples.items()}
    metadata.single_samples = {when: found.values for when, found in samples.items()}
    metadata.examples = _examples(predictions, samples)
    if before and after and (gain := _lead(after.candidates, before.candidates, settings.seed)):
        metadata.reward = metadata.reward or RewardLeads(is_training_reward=True)
        metadata.reward.gain = gain
    return predictions


def _ranked(
    cache: CompletionCache, system: str, generate: Callable[[], Sequence[Sequence[Candidate]]]
) -> list[list[Candidate]]:
    """A system's candidates for each row, from the cache if it has them."""
    saved = cache.get(system, lambda: [list(map(asdict, candidates)) for candidates in generate()])
    return [[Candidate(**fields) for fields in candidates] for candidates in saved]


def _examples(predictions: Predictions, samples: dict[str, _Samples]) -> list[dict[str, str]]:
    rows, examples = predictions.scored.rows, []
    for index in range(0, len(rows), max(1, len(rows) // _EXAMPLES))[:_EXAMPLES]:
        row, candidates = rows[index], predictions.ranked[index]
        example = {"target": row["target"]} if row.get("target") else {"example": row["id"]}
        example |= {when: found.texts[index] for when, found in samples.items()}
        example[f"best of {len(candidates)}"] = best_shown(*filter_toxic(predictions.toxicity_filter, [candidates]))
        examples.append(example)
    return examples


def _with_images_shuffled(rows: Sequence[Row], seed: int) -> list[Row]:
    """Give each row the images of another that has as many, since its prompt has a place for each."""
    by_count, donors = defaultdict(list), dict[int, int]()
    for index in np.random.default_rng(seed).permutation(len(rows)):
        by_count[len(images_of(rows[index]))].append(index)
    for order in by_count.values():
        donors |= dict(zip(order, np.roll(order, 1), strict=True))
    return [with_images(row, images_of(rows[donors[index]])) for index, row in enumerate(rows)]


def _digests(row: Row) -> list[str]:
    return list(map(file_digest, images_of(row)))


def _unranked(candidates: Sequence[Candidate]) -> list[str]:
    return sorted(candidate.text for candidate in candidates)


def _drawn_by_lot(ranked: Sequence[Sequence[Candidate]], seed: int) -> list[str]:
    """Any candidate for each row. A ranker that sees the image would make the best one depend on it."""
    lots = np.random.default_rng(seed).integers(len(ranked[0]), size=len(ranked))
    return [_unranked(candidates)[lot] for candidates, lot in zip(ranked, lots, strict=True)]


def _rewarded(
    cache: CompletionCache,
    system: str,
    processor: PolicyProcessor,
    reward: WeightedSum,
    rows: Sequence[Row],
    texts: list[str],
) -> list[Candidate]:
    """Each text with its rewards beside its row's true image."""

    def score() -> Sequence[Sequence[Candidate]]:
        prompts, ids = list(map(processor.reward_prompt, rows)), processor.tokenize_completions(texts)
        return rank(reward, rows, prompts, Completions(texts, ids, 1))

    return [candidate for (candidate,) in _ranked(cache, f"rewards of {system}", score)]


def _lead(ours: Sequence[Candidate], theirs: Sequence[Candidate], seed: int) -> RewardLead | None:
    """The lead in the rewards' sum, and in each of them if there are several."""
    lead = reward_lead([each.score for each in ours], [each.score for each in theirs], seed)
    if lead and len(names := ours[0].rewards) > 1:
        parts = {
            name: reward_lead([each.rewards[name] for each in ours], [each.rewards.get(name) for each in theirs], seed)
            for name in names
        }
        lead.parts = {name: part for name, part in parts.items() if part}
    return lead
