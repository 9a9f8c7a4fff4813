"""Beam search on any policy's stepper, by the rules of Transformers' extensions."""

from collections.abc import Callable
from typing import Any

import torch

from visp_trl.generation.sampler import refuse_nan
from visp_trl.policies.distribution import SamplingRules
from visp_trl.policies.interface import Policy

_FEWEST_BEAMS = 4


@torch.no_grad()
def beam_search(
    policy: Policy, prompt: dict[str, Any], k: int, rules: SamplingRules, on_step: Callable[[], None] | None = None
) -> list[list[int]]:
    """Find each prompt's k completions with the highest mean log-probability a token: their ids, best first."""
    width = max(k, _FEWEST_BEAMS)
    stepper, (logits, _) = policy.start(**prompt)
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in logits]
    # A beam is its prompt's index and its tokens. An extension is a total log-probability, a beam's row and a token.
    beams: list[tuple[int, list[int]]] = [(prompt_index, []) for prompt_index in range(len(logits))]
    totals = logits.new_zeros(len(logits), dtype=torch.float32)
    for length in range(1, rules.max_new_tokens + 1):
        logprobs = rules.apply(logits.float().log_softmax(-1), totals.new_full((len(beams),), length - 1))
        refuse_nan(logprobs)
        best = (totals[:, None] + logprobs).topk(min(width * (1 + len(rules.end_token_ids)), logits.shape[1]))
        by_prompt: list[list[tuple[float, int, int]]] = [[] for _ in finished]
        for row, (scores, tokens) in enumerate(zip(best.values.tolist(), best.indices.tolist(), strict=True)):
            by_prompt[beams[row][0]] += [(score, row, token) for score, token in zip(scores, tokens, strict=True)]
        survivors = []
        for done, extensions in zip(finished, by_prompt, strict=True):
            extensions.sort(reverse=True)
            ends = [token in rules.end_token_ids or length == rules.max_new_tokens for _, _, token in extensions]
            leaders = zip(extensions[:width], ends, strict=False)
            done += [(score / length, [*beams[row][1], token]) for (score, row, token), end in leaders if end]
            done[:] = sorted(done, reverse=True)[:width]
            running = [extension for extension, end in zip(extensions, ends, strict=True) if not end][:width]
            if running and (len(done) < width or running[0][0] / length > done[-1][0]):
                survivors += sorted(running, key=lambda extension: extension[1])
        if not survivors:
            break
        beams = [(beams[row][0], [*beams[row][1], token]) for _, row, token in survivors]
        totals, rows, chosen = (torch.tensor(column, device=logits.device) for column in zip(*survivors, strict=True))
        if on_step:
            on_step()
        stepper.select(rows)
        logits = stepper.step(chosen).logits
    return [ids for done in finished for _, ids in done[:k]]
