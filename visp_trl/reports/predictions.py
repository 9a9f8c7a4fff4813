"""The completions that a report scores, and how a saved model or a training run generates them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from visp_trl import launch
from visp_trl.context.extraction import fill_context
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row, having
from visp_trl.data.task import Task, load_task, reported_task
from visp_trl.evaluation.diversity import sample_metrics
from visp_trl.evaluation.scorers import detector_in
from visp_trl.evaluation.statistics import Values, reward_lead
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.generation.selection import Candidate, filter_toxic, single_samples
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.interface import Policy
from visp_trl.policies.loading import load_policy
from visp_trl.policies.processor import Decoding, PolicyProcessor
from visp_trl.reports.report import SHUFFLED, DecodingUsed, Metadata, RewardLeads
from visp_trl.reports.scored_rows import ScoredRows
from visp_trl.reports.screening import best_shown
from visp_trl.scoring.reward import ModelReward
from visp_trl.scoring.toxicity_filter import ToxicityFilter, load_filter
from visp_trl.scoring.weighted_sum import WeightedSum, or_none
from visp_trl.settings.schema import Settings
from visp_trl.storage import DamagedFile, file_digest, read_json, write_json

_EXAMPLES = 5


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

    def __post_init__(self) -> None:
        by_row = zip(*self.systems.values(), strict=True)
        self.ranked = self.ranked or [list(map(Candidate, texts)) for texts in by_row]

    @property
    def task(self) -> Task:
        """The task to score for. Files name none, and the default one has a target and a reference in every row."""
        rows, kinds = self.scored.rows, [self.detector.kind] if self.detector else []
        if not (self.metadata.policy or self.detector or (having(rows, "target") & having(rows, "text")).all()):
            return load_task(Task.name)
        return reported_task(self.model_task, kinds, is_named=self.is_task_named)

    def drawn(self, count: int | None, seed: int) -> Self:
        """Keep the completions of a random `count` of the rows, or of all."""
        kept = self.scored.drawn(count, seed)
        is_kept = np.isin([row["id"] for row in self.scored.rows], kept.undrawn, invert=True)
        systems = {name: list(compress(texts, is_kept)) for name, texts in self.systems.items()}
        return replace(self, scored=kept, systems=systems, ranked=list(compress(self.ranked, is_kept)))


def model_predictions(
    generator: SarcasmGenerator,
    scored: ScoredRows,
    seed: int,
    cache: CompletionCache | None = None,
    training_reward: WeightedSum | None = None,
    **decoding: Any,
) -> Predictions:
    """Generate for the rows, and again with the same seeds on shuffled images, which shows whether the image matters.

    Args:
        generator: The model and its ranker.
        scored: The examples to generate for.
        seed: Of the sampling and the shuffle.
        cache: Keeps the completions for a second report.
        training_reward: Scores the completions where some row has no reference. By default the ranker does.
        **decoding: Overrides of the model's decoding, as `generator.batch` takes them.

    Returns:
        The system "model", and `SHUFFLED` unless all images are the same.
    """
    cache, processor = cache or CompletionCache(), generator.processor
    rows = fill_context(scored.rows, processor.extractors, generator.model.device, task=processor.task)

    def generate(name: str, examples: Sequence[Row]) -> list[list[Candidate]]:
        saved = cache.get(
            name, lambda: [list(map(asdict, found)) for found in generator.batch(examples, seed=seed, **decoding)]
        )
        return [[Candidate(**fields) for fields in candidates] for candidates in saved]

    ranked = {"model": generate("model", rows)}
    overrides = {"method" if name == "decoding" else name: value for name, value in decoding.items()}
    metadata = Metadata(
        policy=generator.model.describe(),
        decoding=DecodingUsed.model_validate(asdict(processor.decoding) | overrides | {"k": len(ranked["model"][0])}),
        prompt_template=processor.prompt_template,
    )
    shuffled = _with_images_shuffled(rows, seed)
    if moved := [i for i, row in enumerate(rows) if file_digest(row["image"]) != file_digest(shuffled[i]["image"])]:
        ranked[SHUFFLED] = generate(SHUFFLED, shuffled)
        changes = [_unranked(ranked["model"][i]) != _unranked(ranked[SHUFFLED][i]) for i in moved]
        metadata.changed_by_shuffling = float(np.mean(changes))
    systems = {name: [candidates[0].text for candidates in ranked[name]] for name in ranked}
    detector = detector_in(generator.ranker, training_reward)
    is_named = bool(processor.task_name)
    predictions = Predictions(scored, systems, ranked["model"], detector, metadata, processor.task, is_named)

    if (reward := training_reward or generator.ranker) and not having(rows, "text").all():
        texts = {name: _drawn_by_lot(ranked[name], seed) for name in ranked}
        texts["fixed"] = [predictions.task.fixed_sentence] * len(rows)
        scores = cache.get("rewards", lambda: {name: _rewards(generator, reward, rows, texts[name]) for name in texts})
        rivals = {"over_fixed": "fixed", "over_shuffled": SHUFFLED}
        leads = {key: reward_lead(scores["model"], scores[name], seed) for key, name in rivals.items() if name in texts}
        metadata.reward = RewardLeads(is_training_reward=training_reward is not None, **leads)
    return predictions


class _Samples(NamedTuple):
    """One unranked completion for each example, with the metrics of them all, as the cache holds them."""

    values: Values
    texts: list[str]
    rewards: list[float | None]


def run_predictions(
    settings: Settings,
    processor: PolicyProcessor,
    scored: ScoredRows,
    reward: WeightedSum | None,
    ranker: WeightedSum | None,
    cache: CompletionCache,
    load_initial_policy: Callable[[], Policy | None],
) -> Predictions:
    """Generate all that a run's report compares: the model's completions, and samples from before and after RL.

    Args:
        settings: The run's. Its exported model is in `output_dir`.
        processor: The policy's.
        scored: The examples to generate for.
        reward: The RL stage's reward.
        ranker: Chooses among the model's candidates.
        cache: Keeps the completions for a second report.
        load_initial_policy: Gives the policy from before the RL stage, or None if it has been removed.

    Returns:
        The systems and their metadata. The caller adds what the model was trained on.
    """
    model, device = Path(str(settings.output_dir), "model"), launch.state().device
    stage, precision = None if settings.ppo.skipped else settings.rl_algorithm.title, settings.mixed_precision

    def sample(when: str, load: Callable[[], Policy | None]) -> _Samples | None:
        def generate() -> _Samples | None:
            if (loaded := load()) is None:
                return None
            encoder = PromptEncoder(loaded.to(device).eval(), processor, precision)
            completions, rewards = single_samples(encoder, reward, scored.rows, settings.seed)
            return _Samples(sample_metrics(completions, rewards), completions.texts, rewards)

        saved = cache.get(when, generate) if stage else None
        return _Samples(*saved) if saved else None

    before = sample("before", load_initial_policy)
    policy = load_policy(model, precision).to(device)
    after = sample("after", lambda: policy)
    decoding = processor.decoding
    if ranker is None and decoding.method == "sample":  # nothing could choose among several
        decoding = replace(decoding, k=1)
    if after and decoding == Decoding(k=1) and not processor.controls:  # the samples are its completions too
        cache.get("model", lambda: [[asdict(Candidate(text))] for text in after.texts])
    generator = SarcasmGenerator(policy, processor, ranker, precision)
    generator.cache_images()
    predictions = model_predictions(generator, scored, settings.seed, cache, reward if stage else None, k=decoding.k)
    predictions.detector = predictions.detector or detector_in(reward)
    predictions.toxicity_filter = load_filter(model, device, precision)
    predictions.training_log = model.with_name("metrics.jsonl")

    samples = {f"{when} {stage}": found for when, found in (("before", before), ("after", after)) if found}
    predictions.systems |= {f"one sample {when}": found.texts for when, found in samples.items()}
    metadata = predictions.metadata
    metadata.algorithm, metadata.synthetic = stage, settings.data is None
    metadata.single_samples = {when: found.values for when, found in samples.items()}
    metadata.examples = _examples(predictions, samples)
    if before and after and (gain := reward_lead(after.rewards, before.rewards, settings.seed)):
        metadata.reward = metadata.reward or RewardLeads(is_training_reward=True)
        metadata.reward.gain = gain
    return predictions


def _examples(predictions: Predictions, samples: dict[str, _Samples]) -> list[dict[str, str]]:
    rows, examples = predictions.scored.rows, []
    for index in range(0, len(rows), max(1, len(rows) // _EXAMPLES))[:_EXAMPLES]:
        row, candidates = rows[index], predictions.ranked[index]
        example = {"target": row["target"]} if row.get("target") else {"post": row["id"]}
        example |= {when: found.texts[index] for when, found in samples.items()}
        example[f"best of {len(candidates)}"] = best_shown(*filter_toxic(predictions.toxicity_filter, [candidates]))
        examples.append(example)
    return examples


def _with_images_shuffled(rows: Sequence[Row], seed: int) -> list[Row]:
    order = np.random.default_rng(seed).permutation(len(rows))
    donors = dict(zip(order, np.roll(order, 1), strict=True))
    return [row | {"image": rows[donors[index]]["image"]} for index, row in enumerate(rows)]


def _unranked(candidates: Sequence[Candidate]) -> list[str]:
    return sorted(candidate.text for candidate in candidates)


def _drawn_by_lot(ranked: Sequence[Sequence[Candidate]], seed: int) -> list[str]:
    """Any candidate for each row. A ranker that sees the image would make the best one depend on it."""
    lots = np.random.default_rng(seed).integers(len(ranked[0]), size=len(ranked))
    return [_unranked(candidates)[lot] for candidates, lot in zip(ranked, lots, strict=True)]


def _rewards(
    generator: SarcasmGenerator, reward: WeightedSum, rows: Sequence[Row], texts: list[str]
) -> list[float | None]:
    """Each text's reward beside its row's true image."""
    prompts, ids = [generator.processor.prompt(row) for row in rows], generator.processor.tokenize_completions(texts)
    return [or_none(score) for score in reward.score(rows, prompts, texts, ids).total]
