"""Write comments for any number of posts, by sampling, greedily or with beams."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from visp_trl.context.extraction import fill_context
from visp_trl.data.prompts import control_column
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.generation.sampler import sample
from visp_trl.models.collation import PromptCollator, to_device
from visp_trl.models.distribution import SamplingRules
from visp_trl.models.policy import VispModel
from visp_trl.models.processor import Decoding, VispProcessor
from visp_trl.models.seq2seq import Memory
from visp_trl.runtime import autocast, derive_seed

_SEQUENCES_PER_BATCH = 160


class Comments(NamedTuple):
    """`k` consecutive entries for each post."""

    texts: list[str]
    ids: list[list[int]]
    k: int


def as_prompted(rows: Sequence[Mapping[str, Any]], processor: VispProcessor, decoding: Decoding) -> list[Row]:
    """The rows with all that their prompts need: the controls asked for, and what is read from the image."""
    decoding.check_controls(processor.controls)
    asked = {control_column(control): getattr(decoding, control) for control in processor.controls}
    posts = [{**row, **asked} for row in rows]
    if not all(str(post.get("target") or "").strip() for post in posts):
        raise UserError("The target is empty. Say what the comment should mock, such as `the weather`.")
    processor.check_targets(posts)
    return fill_context(posts, processor.extractors)


@torch.no_grad()
def write_comments(
    collator: PromptCollator,
    rows: Sequence[Row],
    decoding: Decoding,
    seed: int,
    precision: str,
    min_new_tokens: int = 1,
) -> Comments:
    policy, processor = collator.policy, collator.processor
    greedy = decoding.method == "greedy"
    k = 1 if greedy else decoding.k
    rules = processor.sampling_rules(decoding.temperature, 1 if greedy else decoding.top_k, min_new_tokens)
    size = min(32, max(1, _SEQUENCES_PER_BATCH // k))
    ids: list[list[int]] = []
    for start in tqdm(range(0, len(rows), size), desc="Writing comments", delay=5, leave=False):
        batch = rows[start : start + size]
        inputs = to_device(collator(batch), policy.device)
        with autocast(policy.device, precision):
            memory = policy.encode(**inputs)
            if decoding.method == "beam":
                ids += _beam_search(policy, memory, k, rules)
            else:
                seeds = [derive_seed(seed, start + offset) for offset in range(len(batch))]
                ids += sample(policy, memory, k, rules, seeds).token_lists()
    return Comments(processor.decode(ids) if ids else [], ids, k)


def _beam_search(policy: VispModel, memory: Memory, k: int, rules: SamplingRules) -> list[list[int]]:
    prefix, eos = policy.config.decoder_prefix, rules.eos_token_id
    # The text model's own generation config would add its forced tokens and n-gram bans.
    policy.text_model.generation_config = GenerationConfig(
        num_beams=max(k, 4),
        num_return_sequences=k,
        min_new_tokens=rules.min_new_tokens,
        max_new_tokens=rules.max_new_tokens,
        suppress_tokens=list(rules.banned_token_ids),
        decoder_start_token_id=prefix[0],
        eos_token_id=eos,
        pad_token_id=eos,
    )
    sequences = policy.text_model.generate(
        encoder_outputs=BaseModelOutput(memory.states),
        attention_mask=memory.mask.long(),
        decoder_input_ids=torch.tensor([prefix] * len(memory.mask), device=memory.mask.device),
    )
    return [ids[: ids.index(eos) + 1] if eos in ids else ids for ids in sequences[:, len(prefix) :].tolist()]
