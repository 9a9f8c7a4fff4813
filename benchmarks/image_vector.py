"""Measure how much the image vector disturbs the pretrained model: cross-entropy at step 0, with and without it."""

import argparse
import json

import torch

from visp_trl import VispModel, VispProcessor, load_posts
from visp_trl.policies.collation import PromptEncoder
from visp_trl.runtime import autocast, resolve_precision
from visp_trl.settings.schema import VIT


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="Its validation split is used.")
    parser.add_argument("--text_model", default="facebook/bart-base")
    arguments = parser.parse_args()
    rows, device = list(load_posts(arguments.data)["validation"]), torch.device("cpu")
    precision, losses = resolve_precision("auto", device), {}
    for fusion in ("none", "cls"):
        model = VispModel.from_parts(arguments.text_model, VIT, fusion=fusion, freeze_image_encoder=True)
        processor = VispProcessor.for_model(model)
        encoder, total, tokens = PromptEncoder(model, processor, precision), 0.0, 0
        for batch in (rows[start : start + 16] for start in range(0, len(rows), 16)):
            labels, prompt = processor.completion_labels([row["text"] for row in batch]), encoder(batch)
            with autocast(device, precision):
                total -= model(labels=labels, **prompt).label_logprobs.sum().item()
            tokens += int((labels >= 0).sum())
        losses[fusion] = round(total / tokens, 4)
    change = round(losses["cls"] / losses["none"] - 1, 4)
    print(json.dumps({"text_model": arguments.text_model, "posts": len(rows), "ce": losses, "change": change}))


if __name__ == "__main__":
    main()
