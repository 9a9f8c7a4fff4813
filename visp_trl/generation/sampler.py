"""Draw k comments for each prompt, exactly from the policy's distribution."""

from collections.abc import Sequence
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
    """`logprobs` and `values` are (prompts, k, tokens), like the candidates, and 0 at padding."""

    candidates: Targets
    logprobs: Tensor
    values: Tensor | None

    def split(self, prompts: int) -> list["Samples"]:
        """Parts of so many prompts each, padded to their own longest comments."""
        parts, whole = [], self.candidates
        longest = whole.mask.sum(-1).amax(1).tolist()
        for start in range(0, len(longest), prompts):
            own = slice(start, start + prompts), slice(None), slice(max(longest[start : start + prompts]))
            support, values = (None if one is None else one[own] for one in (whole.support, self.values))
            parts.append(
                Samples(Targets(whole.ids[own], whole.mask[own], whole.rules, support), self.logprobs[own], values)
            )
        return parts

    def token_lists(self) -> list[list[int]]:
        return [comment for own in self.candidates.token_lists() for comment in own]


@torch.no_grad()
def sample(policy: Policy, prompt: dict[str, Any], k: int, rules: SamplingRules, seeds: Sequence[int]) -> Samples:
    """A prompt's comments depend on its own seed alone. One that reaches the length limit is cut, with no end token."""
    device, prompts, limit = policy.device, len(seeds), rules.max_new_tokens
    noise = torch.cat([torch.rand(k, limit, 2, generator=torch.Generator().manual_seed(seed)) for seed in seeds]).to(
        device
    )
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
            going = (~rules.is_end(ids[active, : position + 1]).any(1)).nonzero().squeeze(1)
            if not len(going):
                break
            if len(going) < len(active):
                stepper.select(going)
                active, tokens = active[going], tokens[going]
        if position + 1 < limit:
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
    """One logit that is NaN or +∞ makes all its row's log-probabilities NaN."""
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
