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

from visp_trl import VispModel
from visp_trl.policies.distribution import SamplingRules
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.settings.schema import RLSettings


class Scored(NamedTuple):
    """What a teacher-forced pass gives for each of a completion's tokens."""

    logprobs: Tensor  # (prompts, completions, tokens)
    states: Tensor  # the decoder's last: (prompts, completions, tokens, hidden)


def encode(policy: VispModel, prompt: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Run the text encoder on the fused image and prompt. Returns its states and their mask."""
    embeddings, mask = policy.fuse(**prompt)
    return policy.text_model.get_encoder()(inputs_embeds=embeddings, attention_mask=mask.long())[0], mask.long()


@torch.no_grad()
def generate(policy: VispModel, prompt: dict[str, Any], k: int, rules: SamplingRules) -> tuple[Tensor, Tensor]:
    """Sample `k` completions for each prompt. Returns their ids and mask, each (prompts, k, tokens)."""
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


def teacher_force(
    policy: VispModel, encoded: tuple[Tensor, Tensor], ids: Tensor, rules: SamplingRules | None = None
) -> Scored:
    """Score the completions `ids`, under the sampling `rules` if they are given."""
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
def dip_scores(reward: DIPReward, texts: list[str], image_states: Tensor) -> Tensor:
    """Score all the completions with DIP in one padded batch. Returns (prompts, k)."""
    inputs = {name: tensor.to(image_states.device) for name, tensor in reward.processor.encode_texts(texts).items()}
    repeated = image_states.repeat_interleave(len(texts) // len(image_states), 0)
    return reward.model(**inputs, image_states=repeated).logits.sigmoid().view(len(image_states), -1)


def losses(
    policy: VispModel,
    prompt: dict[str, Any],
    labels: Tensor,
    candidates: tuple[Tensor, Tensor],
    texts: list[str],
    rewards: Tensor,
    reference_logprobs: Tensor,
    rules: SamplingRules,
    config: RLSettings,
) -> dict[str, Tensor]:
    """Compute the leave-one-out PPO loss, the cross-entropy and the contrastive loss of one rollout."""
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
    for row, best in enumerate(rewards.argmax(1).tolist()):
        if others := [index for index in range(k) if texts[row * k + index] != texts[row * k + best]]:
            cosines = F.cosine_similarity(embeddings[row, best, None], embeddings[row, others])
            contrastive = contrastive + ((cosines - 1) / config.contrastive_temperature).logsumexp(0) / len(ids)
    return {"ppo": ppo, "ce": ce, "contrastive": contrastive}
