"""Load ViSP's encoder-decoder, and refuse one that our code would not run exactly."""

from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM

from visp_trl.errors import UserError, first_line
from visp_trl.models.pretrained import load_config, load_tokenizer, load_weights
from visp_trl.policies.distribution import Targets
from visp_trl.policies.visp.packed_bart import PackedBart
from visp_trl.policies.visp.seq2seq import Seq2Seq

_TRIAL_PROMPTS = ["so much rain", "what a great day for a picnic in the park"]
_TOLERANCE = 1e-3
_START_WITH_THE_LABELS_END = ("mbart", "plbart")


def load_text_model(name: str) -> tuple[Any, Any]:
    """Load an encoder-decoder and its tokenizer, and check our logits against the model's own."""
    config = load_config(name)
    if not config.is_encoder_decoder:
        raise UserError(
            f"The text model must be an encoder-decoder such as BART or T5; `{name}` is {config.model_type}. "
            "A vision-language model is given as --policy_model."
        )
    model, tokenizer = load_weights(AutoModelForSeq2SeqLM, name), load_tokenizer(name)
    if end_token_id(tokenizer) is None or tokenizer.pad_token_id is None:
        raise UserError(f"The tokenizer of `{name}` needs an end token and a padding token.")
    rows = model.get_input_embeddings().num_embeddings
    if max(set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids)) >= rows:
        raise UserError(
            f"The tokenizer of `{name}` has {len(tokenizer)} tokens, and the model has embeddings for {rows}. "
            "Call the model's `resize_token_embeddings`, and save it again."
        )
    try:
        problem = "its logits differ from its own" if _largest_gap(model, tokenizer) > _TOLERANCE else None
    except Exception as error:  # an architecture that we have never met can fail in any way
        problem = f"{type(error).__name__}: {first_line(error)}"
    if problem:
        raise UserError(f"`{name}` ({config.model_type}) cannot be the text model ({problem}). Choose a BART or a T5.")
    return model, tokenizer


def runner(model: Any, prefix: list[int]) -> Seq2Seq:
    """The fastest of our ways to run this model."""
    return (PackedBart if PackedBart.supports(model) else Seq2Seq)(model, prefix)


def end_token_id(tokenizer: Any) -> int:
    """The token that ends a text, which for BERT's tokenizer is [SEP]."""
    return tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id


def decoder_prefix(model: Any, tokenizer: Any) -> list[int]:
    """The start token, then whatever the tokenizer puts before a text: `</s><s>` for BART, `<pad>` for T5."""
    start = getattr(model.config, "decoder_start_token_id", None)
    if start is None:
        start = model.generation_config.decoder_start_token_id
    wrapped = tokenizer(text_target="a")["input_ids"]
    first = wrapped.index(tokenizer(text_target="a", add_special_tokens=False)["input_ids"][0])
    # These were trained to start from the token that closes their labels, which is mBART-cc25's language code.
    names_no_language = start in (None, tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id)
    has_closing_code = wrapped[-1] != tokenizer.eos_token_id and tokenizer.eos_token_id in wrapped
    lacks_start = start is None or (names_no_language and has_closing_code)
    if lacks_start and model.config.model_type in _START_WITH_THE_LABELS_END:
        start = wrapped[-1]
    return [tokenizer.pad_token_id if start is None else start, *wrapped[:first]]


@torch.no_grad()
def _largest_gap(model: Any, tokenizer: Any) -> float:
    """The largest difference of our batched log-probabilities, scored and stepped, from the model's own."""
    ours = runner(model, prefix := decoder_prefix(model, tokenizer))
    batch = tokenizer(_TRIAL_PROMPTS, padding=True, padding_side="right", return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"].bool()
    completions = ids[:, :3]
    memory = ours.encode(ours.embed(ids), mask, ids)
    targets = completions[:, None]
    (scored,) = ours.score(memory, [Targets(targets, torch.ones_like(targets, dtype=torch.bool))])
    stepper, first = ours.start(memory)
    stepper.select(torch.arange(len(ids)))
    stepped = torch.stack([first.logits, *(stepper.step(tokens).logits for tokens in completions.T[:-1])], dim=1)
    gaps = []
    for row, completion in enumerate(completions):
        inputs = torch.tensor([[*prefix, *completion[:-1].tolist()]])
        prompt = ids[row, mask[row]][None]
        logits = model(input_ids=prompt, attention_mask=torch.ones_like(prompt), decoder_input_ids=inputs).logits
        stock = logits[0, len(prefix) - 1 :].log_softmax(-1)
        gaps.append(stock - stepped[row].log_softmax(-1))
        gaps.append(stock.gather(1, completion[:, None])[:, 0] - scored.logprobs[row, 0])
    return max(gap.abs().max().item() for gap in gaps)
