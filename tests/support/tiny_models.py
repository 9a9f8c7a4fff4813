"""Tiny policies and a tiny classifier, built in a moment."""

import torch
from transformers import AutoModelForSequenceClassification

from visp_trl import VispModel, VispProcessor
from visp_trl.models.pretrained import load_tokenizer, locate
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.policies.vlm.processor import VLMProcessor


def tiny_policy(text="bart", encoder="vit", fusion="cls", frozen=False, lively=False, **processor):
    """`lively` gives weights large enough that every input matters, and comments that end at varied lengths."""
    torch.manual_seed(0)
    model = VispModel.from_parts(
        f"tiny:{text}",
        f"tiny:{encoder}",
        fusion=fusion,
        freeze_image_encoder=frozen,
        vilt_tokenizer="tiny:bert",
        control_vectors="controls" in processor,
    )
    if lively:
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if weight.ndim == 2 and (text == "bart" or "text_model" not in name):
                    weight.normal_(std=0.2)
            if text == "bart":
                model.text_model.final_logits_bias[0, 2] = 6
    return model, VispProcessor.for_model(model, **{"max_new_tokens": 10} | processor)


def save_tiny_policy(folder):
    """A model folder with no ranker, for the commands to load."""
    for part in tiny_policy(encoder="vilt", lively=True):
        part.save_pretrained(folder)
    return folder


def tiny_vlm(name="smolvlm", frozen=True, **processor):
    """Its comments end at varied lengths."""
    model = VLMPolicy.from_base(f"tiny:{name}", freeze_image_encoder=frozen)
    with torch.no_grad():
        model.lm_head.weight[3] *= 3
    return model, VLMProcessor.for_model(model, **{"max_new_tokens": 10} | processor)


def classifier(folder, word="rain", labels=("ok", "toxic"), bias=-1.0):
    """It flags the texts that hold `word`: only that has an embedding, and attention spreads it evenly."""
    model = AutoModelForSequenceClassification.from_pretrained(locate("tiny:bert"), id2label=dict(enumerate(labels)))
    tokenizer = load_tokenizer("tiny:bert")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(name.endswith("LayerNorm.weight"))
        model.bert.embeddings.word_embeddings.weight[tokenizer.convert_tokens_to_ids(word), 0] = 1
        attention = model.bert.encoder.layer[0].attention
        for layer in (attention.self.value, attention.output.dense, model.bert.pooler.dense):
            layer.weight.copy_(torch.eye(32))
        model.classifier.weight[-1, 0], model.classifier.bias[-1] = 5, bias
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return folder
