"""The rows that SFT and PPO train on: the posts, any extra text, and the labels of the controls."""

from pathlib import Path

from visp_trl.data.controls import control_column, with_lengths, with_strengths
from visp_trl.data.rows import Row
from visp_trl.pipeline.inputs import Inputs
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.settings.schema import Settings

# Extra text is several times the size of the posts, whose targets and pictures are the real ones.
POST_REPEATS_BESIDE_EXTRA_TEXT = 2


def sft_examples(settings: Settings, inputs: Inputs) -> list[Row]:
    posts = _labelled([row for row in inputs.posts["train"] if row.get("text")], settings, inputs)
    if not inputs.extra_posts:
        return posts
    return posts * POST_REPEATS_BESIDE_EXTRA_TEXT + _labelled(inputs.extra_posts, settings, inputs)


def ppo_examples(settings: Settings, inputs: Inputs) -> list[Row]:
    """No prompt asks for a mild comment, since the reward would teach the policy to ignore that."""
    strength = control_column("strength")
    rows = _labelled(list(inputs.posts["train"]), settings, inputs)
    return [row | {strength: "any"} if row.get(strength) == "mild" else row for row in rows]


def _labelled(rows: list[Row], settings: Settings, inputs: Inputs) -> list[Row]:
    processor = inputs.processor
    if not all(row.get("text") for row in rows):
        return rows
    if "strength" in processor.controls and settings.reward:
        texts = [row["text"] for row in rows]
        ids = processor.tokenize_completions(texts)
        prompts = [processor.prompt(row) for row in rows]
        first = rewards_of_run(
            settings.reward[:1], Path(str(settings.output_dir)), settings.mixed_precision, settings.reward_options
        )
        rows = with_strengths(rows, first.score(rows, prompts, texts, ids).total)
    return with_lengths(rows, settings.seed) if "length" in processor.controls else rows
