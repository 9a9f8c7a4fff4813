"""Train the DIP detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit, logit

from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.models.pretrained import inside_run, local_folder
from visp_trl.sarcasm.dip.metrics import detector_metrics
from visp_trl.sarcasm.dip.model import DIPModel
from visp_trl.sarcasm.dip.processor import DIPProcessor, image_state_cache
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.settings.schema import DIPSettings
from visp_trl.trainers.base import BaseConfig, BaseTrainer


@dataclass
class DIPTrainingConfig(BaseConfig):
    """`TrainingArguments` for `DIPTrainer`.

    Args:
        learning_rate: The rate of the two pretrained encoders.
        head_learning_rate: The rate of DIP's own layers.
        calibrate: Whether to fit the classifier's bias to `eval_dataset` after training.
    """

    learning_rate: float = 2e-5
    head_learning_rate: float = 5e-5
    calibrate: bool = False


class DIPTrainer(BaseTrainer):
    """Trains a `DIPModel` on rows of `image` (a path), `text` and `label` (1 for sarcastic, 0 for plain).

    Args:
        model: The detector.
        args: The training arguments.
        processing_class: The detector's processor.
        **options: `train_dataset`, `eval_dataset` and `Trainer`'s other arguments.
    """

    def __init__(self, model: DIPModel, args: DIPTrainingConfig, *, processing_class: DIPProcessor, **options: Any):
        super().__init__(model.train(), args, processing_class=processing_class, data_collator=self.collate, **options)
        if args.calibrate and {row["label"] for row in self.eval_dataset or ()} != {0, 1}:
            raise UserError("`calibrate` needs an `eval_dataset` with sarcastic and plain posts.")
        self.scorer = DIPReward(model, processing_class, args.precision)
        if model.config.freeze_image_tower:
            self.scorer.cache = image_state_cache(model, processing_class, args.precision)
            self.scorer.cache.fill([row["image"] for row in self.train_dataset or ()])

    def train(self, *args: Any, **options: Any) -> Any:
        result = super().train(*args, **options)
        if self.args.calibrate:
            self._calibrate(list(self.eval_dataset))
        return result

    def _calibrate(self, rows: list[Row]) -> None:
        """Shift the bias to its likeliest value, at which the mean score is the share of sarcastic posts."""
        self.model.eval()
        scores = self.scorer.score([row["text"] for row in rows], [row["image"] for row in rows])
        logits, share = logit(np.clip(scores, 1e-7, 1 - 1e-7)), np.mean([row["label"] for row in rows])
        self.model.classifier.bias.data += brentq(lambda shift: expit(logits + shift).mean() - share, -50, 50)

    def collate(self, rows: list[Row]) -> dict[str, torch.Tensor]:
        inputs = self.processing_class.encode_texts([row["text"] for row in rows], with_polarities=True)
        paths = [row["image"] for row in rows]
        if self.scorer.cache:
            inputs["image_states"] = torch.stack(self.scorer.cache(paths))
        else:
            inputs["pixel_values"] = self.processing_class.encode_images(paths)
        return inputs | {"labels": torch.tensor([row["label"] for row in rows])}

    def row_lengths(self) -> Sequence[int]:
        texts = [row["text"] for row in self.train_dataset]
        return [len(ids) for ids in self.processing_class.tokenizer(texts)["input_ids"]]

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            decayed = set(self.get_decay_parameter_names(self.model))
            groups: dict[tuple[float, float], list[torch.Tensor]] = {}
            for name, parameter in self.model.named_parameters():
                if parameter.requires_grad:
                    in_tower = name.startswith(("text_tower.", "image_tower."))
                    rate = self.args.learning_rate if in_tower else self.args.head_learning_rate
                    groups.setdefault((rate, self.args.weight_decay * (name in decayed)), []).append(parameter)
            optimizer_class, options = self.get_optimizer_cls_and_kwargs(self.args, self.model)
            self.optimizer: Any = optimizer_class(
                [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()],
                **options,
            )
        return self.optimizer

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> torch.Tensor:
        outputs = model(**inputs)
        self.track({f"loss/{name}": value for name, value in outputs.loss_terms.items()})
        return outputs.loss

    def validation_metrics(self, dataset: Any) -> dict[str, float]:
        return detector_metrics(self.scorer.score, list(dataset), self.args.seed)


def starting_detector(settings: DIPSettings) -> tuple[DIPModel, DIPProcessor]:
    """The detector before training: a saved one, or else new from its two encoders."""
    if settings.model:
        folder = local_folder(inside_run(settings.model, "reward"))
        return DIPModel.from_pretrained(folder), DIPProcessor.from_pretrained(folder)
    towers = settings.text_model, settings.image_model
    model = DIPModel.from_parts(*towers, freeze_image_tower=settings.freeze_image_tower)
    return model, DIPProcessor.from_parts(*towers)
