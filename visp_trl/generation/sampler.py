"""Sample k completions for each prompt, exactly from the policy's distribution."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from visp_trl.errors import UserError
from visp_trl.policies.distribution import SamplingRules, Targets
from visp_trl.policies.interface import Policy

_BLOCK = 256
# Finding the finished rows makes the host wait for an accelerator, so it is done less often there.
_STEPS_BETWEEN_DROPS = {"cpu": 1}
_STEPS_BETWEEN_ACCELERATOR_DROPS = 8


class Samples(NamedTuple):
    """Sampled completions, with what the policy gave at each of their tokens.

    Attributes:
        candidates: Their token ids and mask, (prompts, k, tokens).
        logprobs: Each token's log-probability, (prompts, k, tokens), and 0 at padding.
        values: The value head's estimates, shaped and padded likewise, or None without one.
    """

    candidates: Targets
    logprobs: Tensor
    values: Tensor | None

    def split(self, prompts: int) -> list["Samples"]:
        """Cut into parts of so many prompts, each padded to its own longest completion."""
        parts, whole = [], self.candidates
        longest = whole.mask.sum(-1).amax(1).tolist()
        for start in range(0, len(longest), prompts):
            index = slice(start, start + prompts), slice(None), slice(max(longest[start : start + prompts]))
            support, values = (None if tensor is None else tensor[index] for tensor in (whole.support, self.values))
            candidates = Targets(whole.ids[index], whole.mask[index], whole.rules, support)
            parts.append(Samples(candidates, self.logprobs[index], values))
        return parts

    def token_lists(self) -> list[list[int]]:
        return [ids for group in self.candidates.token_lists() for ids in group]


@torch.no_grad()
def sample(
    policy: Policy,
    prompt: dict[str, Any],
    k: int,
    rules: SamplingRules,
    seeds: Sequence[int],
    on_step: Callable[[Tensor], None] | None = None,
) -> Samples:
    """Sample k completions for each prompt. One that reaches the length limit is cut, with no end token.

    Args:
        policy: The policy to sample from.
        prompt: A batch of prompts, as `policy.start` takes them.
        k: Completions for each prompt.
        rules: The temperature, top-k, length limits and end tokens.
        seeds: A seed for each prompt, on which alone its completions depend.
        on_step: Called before each further token with the ids so far, (prompts × k, tokens).
    """
    device, prompts, limit = policy.device, len(seeds), rules.max_new_tokens
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    noise = torch.cat([torch.rand(k, limit, 2, generator=generator) for generator in generators]).to(device)
    ids = torch.zeros(prompts * k, limit, dtype=torch.long, device=device)
    logprobs, values = torch.zeros(2, *ids.shape, device=device)
    support = ids.new_zeros(*ids.shape, rules.top_k)

    stepper, (logits, states) = policy.start(**prompt)
    active = torch.arange(prompts * k, device=device)
    stepper.select(active // k)
    logits, states = logits[active // k], states[active // k]

    drop_every = _STEPS_BETWEEN_DROPS.get(device.type, _STEPS_BETWEEN_ACCELERATOR_DROPS)
    for position in range(limit):
        logits = rules.apply(logits, torch.full_like(active, position))
        if rules.top_k:
            logits, kept = logits.topk(rules.top_k)
            support[active, position] = kept
        tokens, logprobs[active, position] = draw(logits, noise[active, position])
        if rules.top_k:
            tokens = kept.gather(1, tokens[:, None]).squeeze(1)
        ids[active, position] = tokens
        if policy.value_head is not None:
            values[active, position] = policy.values(states)
        if (position + 1) % drop_every == 0:
            refuse_nan(logprobs)
            unfinished = (~rules.is_end(ids[active, : position + 1]).any(1)).nonzero().squeeze(1)
            if not len(unfinished):
                break
            if len(unfinished) < len(active):
                stepper.select(unfinished)
                active, tokens = active[unfinished], tokens[unfinished]
        if position + 1 < limit:
            if on_step:
                on_step(ids[:, : position + 1])
            logits, states = stepper.step(tokens)

    refuse_nan(logprobs)
    is_end = rules.is_end(ids)
    mask = is_end.cumsum(1) - is_end.long() == 0
    longest = int(mask.sum(1).max())

    def shaped(flat: Tensor) -> Tensor:
        return flat[:, :longest].unflatten(0, (prompts, k))

    candidates = Targets(shaped(ids * mask), shaped(mask), rules, shaped(support) if rules.top_k else None)
    return Samples(candidates, shaped(logprobs * mask), None if policy.value_head is None else shaped(values * mask))


def refuse_nan(logprobs: Tensor) -> None:
    """Stop if the policy's logits were not finite: one NaN or +∞ makes its whole row of `logprobs` NaN."""
    if logprobs.isnan().any():
        raise UserError(
            "The model's logits are not finite (NaN), so it cannot write. In fp16 it has overflowed: use "
            "--mixed_precision bf16 or no. Otherwise its weights are broken: train with a lower learning rate."
        )


def draw(logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A token from each row's softmax and its log-probability, given two uniform numbers a row.

    The first picks a block of the vocabulary and the second a token in it. That is far faster than
    `torch.multinomial`, and a rare token is not rounded away as in one long fp32 cumulative sum.
    """
    probabilities = torch.softmax(logits, dim=-1)
    blocks = F.pad(probabilities, (0, -logits.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    block = _inverse_cdf(blocks.sum(2), noise[:, 0])
    rows = torch.arange(len(logits), device=logits.device)
    tokens = block * _BLOCK + _inverse_cdf(blocks[rows, block], noise[:, 1])
    tokens = tokens.clamp(max=logits.shape[1] - 1)  # NaN leads into the padding; the caller sees it in the result
    return tokens, probabilities[rows, tokens].log()


def _inverse_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    # The point lies in (0, total], so the first sum that reaches it never belongs to a weight of zero.
    cumulative = weights.cumsum(1)
    point = (1 - uniform[:, None]) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, point).squeeze(1).clamp(max=weights.shape[1] - 1)
