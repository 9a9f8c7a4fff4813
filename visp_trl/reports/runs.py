"""The predictions of a training run: its model's completions, beside samples from before and after the RL stage."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from visp_trl import launch
from visp_trl.data.rows import Row
from visp_trl.evaluation.rewarded import Samples, single_samples
from visp_trl.evaluation.scorers import detector_in
from visp_trl.evaluation.statistics import reward_lead
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.generation.selection import Candidate, filter_toxic
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.interface import Policy
from visp_trl.policies.loading import load_policy
from visp_trl.policies.processor import Decoding, PolicyProcessor
from visp_trl.reports.predictions import CompletionCache, Predictions, model_predictions
from visp_trl.reports.report import RewardLeads
from visp_trl.reports.screening import best_shown
from visp_trl.scoring.toxicity_filter import load_filter
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.schema import Settings

_EXAMPLES = 5


def run_predictions(
    settings: Settings,
    processor: PolicyProcessor,
    rows: Sequence[Row],
    reward: WeightedSum | None,
    ranker: WeightedSum | None,
    cache: CompletionCache,
    load_initial_policy: Callable[[], Policy | None],
) -> Predictions:
    """Generate all that the report of a run compares.

    Args:
        settings: The run's. Its exported model is in `output_dir`.
        processor: The policy's.
        rows: The examples to generate for.
        reward: The RL stage's reward.
        ranker: Chooses among the model's candidates.
        cache: Keeps the completions for a second report.
        load_initial_policy: Gives the policy from before the RL stage, or None if it has been removed.

    Returns:
        The systems and their metadata. The caller adds what the model was trained on.
    """
    model, device = Path(str(settings.output_dir), "model"), launch.state().device
    stage, precision = None if settings.ppo.skipped else settings.rl_algorithm.title, settings.mixed_precision

    def sample(when: str, load: Callable[[], Policy | None]) -> Samples | None:
        def generate() -> Samples | None:
            if (loaded := load()) is None:
                return None
            encoder = PromptEncoder(loaded.to(device).eval(), processor, precision)
            return single_samples(encoder, reward, rows, settings.seed, precision)

        saved = cache.get(when, generate) if stage else None
        return Samples(*saved) if saved else None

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
    predictions = model_predictions(generator, rows, settings.seed, cache, reward if stage else None, k=decoding.k)
    predictions.detector = predictions.detector or detector_in(reward)
    predictions.toxicity_filter = load_filter(model, device, precision)

    samples = {f"{when} {stage}": drawn for when, drawn in (("before", before), ("after", after)) if drawn}
    predictions.systems |= {f"one sample {when}": drawn.texts for when, drawn in samples.items()}
    metadata = predictions.metadata
    metadata.algorithm, metadata.synthetic = stage, settings.data is None
    metadata.single_samples = {when: drawn.values for when, drawn in samples.items()}
    metadata.examples = _examples(predictions, rows, samples)
    if before and after and (gain := reward_lead(after.rewards, before.rewards, settings.seed)):
        metadata.reward = metadata.reward or RewardLeads(is_training_reward=True)
        metadata.reward.gain = gain
    return predictions


def _examples(predictions: Predictions, rows: Sequence[Row], samples: dict[str, Samples]) -> list[dict[str, str]]:
    examples = []
    for index in range(0, len(rows), max(1, len(rows) // _EXAMPLES))[:_EXAMPLES]:
        row, candidates = rows[index], predictions.ranked[index]
        example = {"target": row["target"]} if row.get("target") else {"post": row["id"]}
        example |= {when: drawn.texts[index] for when, drawn in samples.items()}
        example[f"best of {len(candidates)}"] = best_shown(*filter_toxic(predictions.toxicity_filter, [candidates]))
        examples.append(example)
    return examples
