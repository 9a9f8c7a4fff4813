"""Keep a ranker to the columns that a user has at inference, since any other could be its answer key."""

import logging
from collections.abc import Sequence
from typing import Any

from visp_trl.data.controls import control_column
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.scoring.reward import STANDARD_ARGUMENTS
from visp_trl.scoring.weighted_sum import WeightedReward, WeightedSum

logger = logging.getLogger(__name__)

NOT_RANKING = "The reward `%s` reads `%s`, which a user does not have at inference, so it ranks no completions."

_SAMPLE_COMPLETION = "A dog runs along the beach."


def known_columns(processor: PolicyProcessor) -> list[str]:
    """The columns that a user has at inference: the image, and what the model's prompt is made of."""
    fields = ["target"] if processor.prompt_template is None else processor.prompt_columns
    return ["image", *fields, *processor.extractors, *map(control_column, processor.controls)]


def as_at_inference(rows: Sequence[Row], processor: PolicyProcessor) -> list[Row]:
    """The rows with only their `known_columns`."""
    known = known_columns(processor)
    return [_with_only(row, known) for row in rows]


def _with_only(row: Row, columns: Sequence[str]) -> Row:
    return {name: row.get(str(name)) for name in columns} | ({"images": row["images"]} if row.get("images") else {})


def usable_ranker(
    rewards: WeightedSum, processor: PolicyProcessor, rows: Sequence[Row] = (), *, is_named: bool
) -> WeightedSum:
    """Drop the rewards that need a column which a user lacks at inference.

    Args:
        rewards: The candidates.
        processor: The policy's, which knows its prompt's columns.
        rows: The table, whose other columns a reward must not read even if it can do without.
        is_named: Whether the user chose these as the ranker, in which case such a reward is refused.
    """
    kept = []
    for reward in rewards.rewards:
        if not (lacking := held_out_columns(reward, processor, rows)):
            kept.append(reward)
        elif is_named:
            raise UserError(
                f"`{reward.name}` cannot rank completions: it reads `{lacking[0]}`, and a ranker sees only what a user "
                f"has at inference ({', '.join(known_columns(processor))}). Drop it from --ranker, or from the "
                "--reward of a command that generates; or train with that column in --prompt_template."
            )
        else:
            logger.info(NOT_RANKING, reward.name, lacking[0])
    return WeightedSum(kept)


def try_on(rewards: WeightedSum, processor: PolicyProcessor, rows: Sequence[Row], columns: Sequence[str] = ()) -> None:
    """Call the rewards on two of the rows, so that a faulty one fails early. With `columns`, they get only those."""
    blank = dict.fromkeys(processor.extractors, "") | dict.fromkeys(map(control_column, processor.controls), "any")
    chosen = sorted(rows, key=lambda row: bool(row.get("target")))[:2]  # a reward may need the target that these lack
    trial = [row | {name: row.get(name) or cell for name, cell in blank.items()} for row in chosen]
    shown = [_with_only(row, columns) for row in trial] if columns else trial
    texts = [row.get("text") or _SAMPLE_COMPLETION for row in trial]
    prompts, tokens = list(map(processor.reward_prompt, trial)), processor.tokenize_completions(texts)
    scores = rewards.score(shown, prompts, texts, tokens)
    if not (processor.task.rewards_get_messages and trial) or columns:
        return
    for reward in rewards.rewards:
        if max(scores.parts[reward.name]) <= 0 and _pays_for_texts(reward, processor, trial, texts):
            raise UserError(
                f"The reward `{reward.name}` pays for the reference completion only if that is a text. But the prompts "
                'are messages, so as in TRL, each completion is [{"role": "assistant", "content": text}]. '
                'Read completion[0]["content"], or train with --task custom to get texts.'
            )


def _pays_for_texts(reward: WeightedReward, processor: PolicyProcessor, rows: Sequence[Row], texts: list[str]) -> bool:
    """Whether the user's reward checks a column and accepts these texts. Given messages, `==` would fail silently."""
    reads = reward.function.reads.without(STANDARD_ARGUMENTS)
    if not (reward.function.is_user_code and (reads.required or reads.optional)):
        return False
    prompts = list(map(processor.prompt, rows))
    try:
        scores = WeightedSum([reward]).score(rows, prompts, texts, processor.tokenize_completions(texts))
    except UserError:  # it is written for messages
        return False
    return all(score > 0 for score in scores.parts[reward.name])


def tokens_for_rewards(texts: Sequence[str], processor: PolicyProcessor | None) -> list[list[int]]:
    """The `completion_ids` of finished texts. With no model there is no tokenizer, so the words are numbered."""
    if processor:
        return [[*tokens, processor.end_token_ids()[0]] for tokens in processor.tokenize_completions(texts)]
    numbers: dict[str, int] = {}
    return [[numbers.setdefault(word, len(numbers)) for word in text.split()] for text in texts]


def held_out_columns(reward: WeightedReward, processor: PolicyProcessor, rows: Sequence[Row]) -> list[str]:
    """The columns that a reward reads and that a user lacks at inference, such as those of the answer."""
    reads = reward.function.reads.without(known := {*known_columns(processor), *STANDARD_ARGUMENTS})
    others = {name for row in rows for name in row}.difference(known, reward.options)
    lacking = reads.required | (reads.optional & others)
    if not lacking and others and reads.may_read_more:
        try:
            try_on(WeightedSum([reward]), processor, rows, known_columns(processor))
        except UserError as error:
            if missed := [name for name in others if repr(name) in str(error.__cause__)]:
                return sorted(missed)
        names = [_WatchedName(name) for name in others]
        try_on(WeightedSum([reward]), processor, rows, [*known_columns(processor), *names])
        lacking = frozenset(str(name) for name in names if name.is_looked_up)
    return sorted(lacking)


class _WatchedName(str):
    """A keyword that notices when it meets a parameter or a look-up in `**kwargs`, however far it is handed on."""

    is_looked_up = False
    __hash__ = str.__hash__

    def __eq__(self, other: Any) -> bool:
        is_equal = str(self) == str(other)
        self.is_looked_up |= is_equal and other is not self
        return is_equal
