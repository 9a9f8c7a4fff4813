"""Start from an adapter, whether PEFT or this package saved it, by merging it into its base."""

from pathlib import Path
from typing import Any

from peft import PeftConfig, get_peft_model, load_peft_weights
from torch import nn

from visp_trl.errors import UserError
from visp_trl.models.pretrained import loading


def merged_into(stock: Any, folder: Path, name: str) -> Any:
    """Merge the adapter in `folder` into `stock`, its base in fp32. Every weight of it must find its place."""
    with loading(name):
        config = PeftConfig.from_pretrained(folder)
        if config.is_prompt_learning:
            raise UserError(f"`{name}` is a learnt prompt, which cannot be merged into a model. Choose a LoRA.")
        # An adapter that was trained with new tokens holds the larger embeddings.
        for key, weight in load_peft_weights(str(folder), device="cpu").items():
            if key.endswith(("embed_tokens.weight", "embed_tokens.base_layer.weight")):
                stock.resize_token_embeddings(len(weight), mean_resizing=False)
        config.base_model_name_or_path = None
        model = get_peft_model(stock, config)
        report = model.load_adapter(folder, "default", torch_device="cpu", strict_adapter_check="ignore")
        if wrong := [key for key in (*report.missing_keys, *report.unexpected_keys) if "value_head" not in key]:
            raise UserError(f"`{name}` does not fit its base: {len(wrong)} weights differ, such as {min(wrong)}.")
        head = stock.lm_head
        if hasattr(head, "base_layer") or hasattr(stock.get_input_embeddings(), "base_layer"):
            # Merged into tied weights, an update of one would change the other.
            head = getattr(head, "base_layer", head)
            head.weight = nn.Parameter(head.weight.detach().clone())
        stock = model.merge_and_unload()
    if stock.lm_head.weight is not stock.get_input_embeddings().weight:
        stock.config.tie_word_embeddings = stock.config.get_text_config().tie_word_embeddings = False
    stock.config.holds_merged_adapter = True
    return stock.requires_grad_(True)
