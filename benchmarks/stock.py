"""The same algorithm from stock parts: `generate`, padded batches and full logits.

It is the benchmarks' baseline and the tests' oracle, so it shares no arithmetic with the tuned path. Like that path
it encodes a prompt once, and with one pass over a rollout it does not rescore for the old log-probabilities.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput


class Scored(NamedTuple):
    """(prompts, comments, tokens), and the decoder's states with one more dimension."""

    logprobs: Tensor
    states: Tensor


def encode(policy: Any, prompt: dict[str, Any]) -> tuple[Tensor, Tensor]:
    embeddings, mask = policy.fuse(**prompt)
    return policy.text_model.get_encoder()(inputs_embeds=embeddings, attention_mask=mask.long())[0], mask.long()


@torch.no_grad()
def generate(policy: Any, prompt: dict[str, Any], k: int, rules: Any) -> tuple[Tensor, Tensor]:
    """Ids and their mask, (prompts, k, tokens)."""
    states, mask = encode(policy, prompt)
    prefix = policy.config.decoder_prefix
    policy.text_model.generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        num_return_sequences=k,
        min_new_tokens=rules.min_new_tokens,
        max_new_tokens=rules.max_new_tokens,
        suppress_tokens=list(rules.banned_token_ids),
        decoder_start_token_id=prefix[0],
        eos_token_id=rules.end_token_ids[0],
        pad_token_id=rules.end_token_ids[0],
    )
    sequences = policy.text_model.generate(
        encoder_outputs=BaseModelOutput(states),
        attention_mask=mask,
        decoder_input_ids=torch.tensor([prefix] * len(mask), device=mask.device),
    )
    ids = sequences[:, len(prefix) :].unflatten(0, (-1, k))
    ends = (ids == rules.end_token_ids[0]).long()
    return ids, ends.cumsum(-1) - ends == 0


def teacher_force(policy: Any, encoded: tuple[Tensor, Tensor], ids: Tensor, rules: Any = None) -> Scored:
    states, mask = encoded
    prefix, flat = policy.config.decoder_prefix, ids.flatten(0, 1)
    outputs = policy.text_model(
        encoder_outputs=BaseModelOutput(states.repeat_interleave(ids.shape[1], 0)),
        attention_mask=mask.repeat_interleave(ids.shape[1], 0),
        decoder_input_ids=torch.cat([flat.new_tensor([prefix] * len(flat)), flat[:, :-1]], dim=1),
        output_hidden_states=True,
        use_cache=False,
    )
    logits, forced = outputs.logits, len(prefix) - 1
    if rules:
        logits[..., list(rules.banned_token_ids)] = -1e4
        logits[:, : forced + rules.min_new_tokens, rules.end_token_ids[0]] = -1e4
    losses = F.cross_entropy(logits.flatten(0, 1), F.pad(flat, (forced, 0)).flatten(), reduction="none")
    logprobs = -losses.view(*ids.shape[:2], -1)[..., forced:]
    return Scored(logprobs, outputs.decoder_hidden_states[-1][:, forced:].unflatten(0, ids.shape[:2]))


@torch.no_grad()
def dip_scores(reward: Any, texts: list[str], image_states: Tensor) -> Tensor:
    """(prompts, k), from one padded batch."""
    inputs = {name: tensor.to(image_states.device) for name, tensor in reward.processor.encode_texts(texts).items()}
    repeated = image_states.repeat_interleave(len(texts) // len(image_states), 0)
    return reward.model(**inputs, image_states=repeated).logits.sigmoid().view(len(image_states), -1)


def losses(
    policy: Any,
    prompt: dict[str, Any],
    labels: Tensor,
    candidates: tuple[Tensor, Tensor],
    texts: list[str],
    rewards: Tensor,
    reference_logprobs: Tensor,
    rules: Any,
    config: Any,
) -> dict[str, Tensor]:
    """Leave-one-out PPO, cross-entropy and the contrastive term."""
    ids, mask = candidates
    encoded, k = encode(policy, prompt), ids.shape[1]
    logprobs, states = teacher_force(policy, encoded, ids, rules)
    is_label = labels[:, None] != -100
    ce = -teacher_force(policy, encoded, labels[:, None].clamp(min=0)).logprobs[is_label].mean()

    old = logprobs.detach()
    returns = rewards - config.kl_coef * ((old - reference_logprobs) * mask).sum(-1)
    advantages = (returns - (returns.sum(1, keepdim=True) - returns) / (k - 1))[..., None].expand_as(mask)[mask]
    advantages = (advantages - advantages.mean()) / (advantages.var(correction=0) + 1e-6).sqrt()
    ratio = (logprobs - old)[mask].exp()
    ppo = torch.max(-advantages * ratio, -advantages * ratio.clamp(1 - config.clip_range, 1 + config.clip_range)).mean()

    embeddings = (states.float() * mask[..., None]).sum(2) / mask.sum(2, keepdim=True)
    contrastive = ppo.new_zeros(())
    for post, best in enumerate(rewards.argmax(1).tolist()):
        if others := [index for index in range(k) if texts[post * k + index] != texts[post * k + best]]:
            cosines = F.cosine_similarity(embeddings[post, best, None], embeddings[post, others])
            contrastive = contrastive + ((cosines - 1) / config.contrastive_temperature).logsumexp(0) / len(ids)
    return {"ppo": ppo, "ce": ce, "contrastive": contrastive}
