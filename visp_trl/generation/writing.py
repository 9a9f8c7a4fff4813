"""Write comments for any number of posts, by sampling, greedily or with beams."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from visp_trl.context.extraction import fill_context
from visp_trl.data.controls import control_column
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.generation.beams import beam_search
from visp_trl.generation.sampler import sample
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.interface import Policy
from visp_trl.policies.processor import Decoding, PolicyProcessor
from visp_trl.runtime import autocast, derive_seed
from visp_trl.scoring.inference import known_columns

_POSTS_PER_BATCH, _SEQUENCES_PER_BATCH = 32, 160


class Comments(NamedTuple):
    """`k` consecutive entries for each post."""

    texts: list[str]
    ids: list[list[int]]
    k: int

    def of_posts(self, posts: slice) -> "Comments":
        entries = slice(posts.start * self.k, posts.stop * self.k)
        return Comments(self.texts[entries], self.ids[entries], self.k)


def comments_each(decoding: Decoding) -> int:
    return 1 if decoding.method == "greedy" else decoding.k


def posts_per_batch(policy: Policy, k: int) -> int:
    most = policy.rows_per_cpu_batch if policy.device.type == "cpu" else _POSTS_PER_BATCH
    return min(most, max(1, _SEQUENCES_PER_BATCH // k))


def refuse_unread(given: Mapping[str, Any], processor: PolicyProcessor) -> None:
    """Stop at a value that the prompt has no place for, since it would change nothing."""
    known = known_columns(processor)
    if unread := [name for name, value in given.items() if value not in (None, "", []) and name not in known]:
        raise UserError(
            f"This model's prompt has no `{unread[0]}`, so that would have no effect. Leave it out. "
            f"The prompt is made of: {', '.join(known)}."
        )


def as_prompted(
    rows: Sequence[Mapping[str, Any]],
    processor: PolicyProcessor,
    decoding: Decoding,
    device: torch.device | None = None,
) -> list[Row]:
    """The rows with all that their prompts need: the controls asked for, and what is read from the image."""
    decoding.check_controls(processor.controls)
    asked = {control_column(control): getattr(decoding, control) for control in processor.controls}
    posts = [{**row, **asked} for row in rows]
    for column in processor.prompt_columns:
        if not all(column in post for post in posts):
            raise UserError(f"This model's prompt needs `{column}`. It is: {processor.prompt_template}")
    if processor.needs_target and not all(str(post.get("target") or "").strip() for post in posts):
        raise UserError("The target is empty. Say what the comment should be about, such as `the weather`.")
    processor.check_targets(posts)
    return fill_context(posts, processor.extractors, device)


@torch.no_grad()
def write_comments(
    reader: PromptEncoder,
    rows: Sequence[Row],
    decoding: Decoding,
    seed: int,
    precision: str,
    min_new_tokens: int = 1,
    first_row: int = 0,
) -> Comments:
    policy, processor = reader.policy, reader.processor
    greedy = decoding.method == "greedy"
    k = comments_each(decoding)
    temperature = decoding.temperature if decoding.method == "sample" else 1.0
    rules = processor.sampling_rules(temperature, 1 if greedy else decoding.top_k, min_new_tokens)
    size = posts_per_batch(policy, k)
    ids: list[list[int]] = []
    for start in tqdm(range(0, len(rows), size), desc="Writing comments", delay=5, leave=False):
        batch = rows[start : start + size]
        inputs = reader(batch)
        with autocast(policy.device, precision):
            if decoding.method == "beam":
                ids += beam_search(policy, inputs, k, rules)
            else:
                seeds = [derive_seed(seed, first_row + start + offset) for offset in range(len(batch))]
                ids += sample(policy, inputs, k, rules, seeds).token_lists()
    return Comments(processor.decode(ids) if ids else [], ids, k)
