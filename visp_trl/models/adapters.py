"""Load a stock Transformers model with an adapter that PEFT saved, merged into one."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from peft import PeftConfig, PeftModel
from peft.utils import load_peft_weights
from transformers.utils import find_adapter_config_file

from visp_trl.errors import UserError
from visp_trl.models.pretrained import ADAPTER_RECORD, load_config, load_with_new_head, loading, local_folder, locate


class StockAdapter(NamedTuple):
    """An adapter that PEFT saved, and the name of its base."""

    name: str
    folder: Path
    base: str

    @classmethod
    def find(cls, name: str) -> Self | None:
        """The adapter at `name`. None for a whole model, and for an adapter of ours, which has its own record."""
        with loading(name):
            if not find_adapter_config_file(locate(name, weights=False)):
                return None
            if ((folder := local_folder(name)) / ADAPTER_RECORD).exists():
                return None
            config = PeftConfig.from_pretrained(str(folder))
        if not config.base_model_name_or_path:
            raise UserError(
                f"The adapter `{name}` names no base. Set base_model_name_or_path in its adapter_config.json."
            )
        return cls(name, folder, config.base_model_name_or_path + (f"@{config.revision}" if config.revision else ""))

    def holder_of(self, file: str) -> str:
        """The adapter if it was saved with that file, such as a tokenizer's, and else its base."""
        return str(self.folder) if (self.folder / file).exists() else self.base

    def classifier_config(self) -> Any:
        """The config, with as many classes as the saved head has. PEFT does not save their number."""
        config = load_config(self.holder_of("config.json"))
        heads = ("score.weight", "classifier.weight", "out_proj.weight")
        saved = {key: weight for key, weight in self._weights().items() if key.endswith(heads)}
        if keys := [key for key in saved if ".pre_classifier." not in key]:
            config.num_labels = len(saved[keys[-1]])
        return config

    def merged(self, model_class: Any, vocabulary: int, **options: Any) -> Any:
        """Load the base and merge the adapter. What the base lacks, such as a head, the adapter must hold."""
        model, new = load_with_new_head(model_class, self.base, **options)
        saved = {key.removeprefix("base_model.model.") for key in self._weights()}
        if lacking := new - saved:
            raise UserError(
                f"Neither the adapter `{self.name}` nor its base `{self.base}` holds {min(lacking)}, so its scores "
                "would be random. For a reward, train the adapter with task_type SEQ_CLS, which saves the head."
            )
        with loading(self.name):
            if vocabulary > model.get_input_embeddings().num_embeddings:  # a chat template brought its own tokens
                model.resize_token_embeddings(vocabulary, mean_resizing=False)
            return PeftModel.from_pretrained(model, str(self.folder), torch_device="cpu").merge_and_unload()

    def _weights(self) -> dict[str, torch.Tensor]:
        with loading(self.name):
            return load_peft_weights(str(self.folder), device="cpu")
