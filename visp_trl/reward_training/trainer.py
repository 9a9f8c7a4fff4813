"""Make a reward model, train it on comparisons, and score with it.

The loss is that of TRL's `RewardTrainer`. That one reads both texts of every pair, and no image; here an example's k
completions are read once for all the pairs among them.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from visp_trl.context.specs import shareable
from visp_trl.data.listing import listed
from visp_trl.data.rows import Row
from visp_trl.data.text import as_read_by
from visp_trl.errors import UserError
from visp_trl.losses.preference import preference_loss
from visp_trl.models.pretrained import load_config
from visp_trl.models.text_reward_model import TextRewardModel
from visp_trl.policies.loading import is_text_only
from visp_trl.policies.reward_model import VLMRewardModel
from visp_trl.reward_training.comparisons import Comparison, rows_of
from visp_trl.reward_training.data import RewardData
from visp_trl.runtime import machine_arguments
from visp_trl.scoring.builtin.vlm_reward import score_by_prompt
from visp_trl.settings.reward_training import TEXT_MODEL, RewardTrainingSettings
from visp_trl.trainers.base import BaseConfig, BaseTrainer

RewardModel = TextRewardModel | VLMRewardModel

_TEXTS_PER_BATCH = 64
_CENTER_REWARDS_COEFFICIENT = 0.01


class RewardModelTrainer(BaseTrainer):
    """Trains by the Bradley-Terry loss. Each comparison has the same weight, however many pairs it holds."""

    def __init__(self, reward_model: RewardModel, args: BaseConfig, training: Sequence[Comparison]) -> None:
        super().__init__(reward_model.model, args, train_dataset=training, data_collator=_collate)
        self.reward_model = reward_model

    def row_lengths(self) -> Sequence[int] | None:
        if isinstance(self.reward_model, VLMRewardModel):  # it pads nothing
            return None
        return [max(map(len, self.reward_model.encode(comparison.rows))) for comparison in self.train_dataset]

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> torch.Tensor:
        comparisons = inputs["comparisons"]
        scores = self.reward_model(rows_of(comparisons))
        sizes, losses = [len(comparison.rows) for comparison in comparisons], []
        for comparison, its_scores in zip(comparisons, scores.split(sizes), strict=True):
            chosen, rejected = its_scores[torch.tensor(comparison.pairs)].unbind(1)
            losses.append(preference_loss(chosen, rejected, _CENTER_REWARDS_COEFFICIENT))
        return torch.stack(losses).mean()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        self.reward_model.save_pretrained(folder)


def _collate(comparisons: list[Comparison]) -> dict[str, Any]:
    return {"comparisons": comparisons}


def new_reward_model(settings: RewardTrainingSettings, data: RewardData, precision: str) -> RewardModel:
    """Give `--model` a new head. Data with images needs a model that sees them, or that is told what they show."""
    name, plain_text = str(settings.model), not settings.keep_spelling
    is_told = bool(data.extractors) and is_text_only(name)
    if (hasattr(load_config(name), "vision_config") or is_told) != data.has_images:
        raise UserError(
            f"The data has images, and `{name}` reads none. Choose a vision-language --model, give a chat model "
            "their captions with --caption_extractor, or pass --no_pictures."
            if data.has_images
            else f"`{name}` reads images, and the data has none. Choose a text --model, such as {TEXT_MODEL}."
        )
    set_seed(settings.seed)
    if not data.has_images:
        if settings.lora_top_layers:
            raise UserError("--lora_top_layers would have no effect: without images no adapter is trained. Drop it.")
        return TextRewardModel(name, precision, max_length=settings.max_length, plain_text=plain_text)
    shared = settings.model_dump(include={"lora_r", "prompt_template", "max_prompt_length", "max_image_tokens"})
    shared["lora_top_layers"] = settings.lora_top_layers
    extractors = {part: shareable(spec) for part, spec in data.extractors.items()}
    return VLMRewardModel.from_base(name, precision, plain_text=plain_text, extractors=extractors, **shared)


def check_lengths(reward_model: RewardModel, rows: Sequence[Row], max_length: int | None) -> None:
    """Refuse a completion that is too long: cut short, the two sides of a pair could be one text."""
    if isinstance(reward_model, VLMRewardModel):
        texts = as_read_by(reward_model.policy.config, [row["text"] for row in rows])
        reward_model.processor.check_rows(rows)
        reward_model.processor.check_completions([row | {"text": text} for row, text in zip(rows, texts, strict=True)])
        encoded, limit = reward_model.processor.tokenize_completions(texts), max_length or math.inf
    else:
        encoded, limit = reward_model.encode(rows), reward_model.max_length
    lengths = zip(rows, map(len, encoded), strict=True)
    if long := [f"  {row['id']}: {length} tokens" for row, length in lengths if length > limit]:
        remedy = "raise --max_length" if limit == max_length else "choose a --model with more room"
        raise UserError(
            f"{len(long)} completions are over the limit of {limit} tokens:\n{listed(long)}\n"
            f"Shorten or remove them, or {remedy}."
        )


def trainer_config(settings: RewardTrainingSettings, device: torch.device, precision: str) -> BaseConfig:
    """The trainer's arguments, from settings whose defaults are filled in."""
    shared = {"learning_rate", "num_train_epochs", "per_device_train_batch_size", "save_steps", "seed"}
    return BaseConfig(
        output_dir=str(settings.output_dir),
        **settings.model_dump(include=shared),
        warmup_steps=0.1,
        logging_steps=10,
        save_total_limit=1,
        **machine_arguments(device, precision),
        report_to=[],
        disable_tqdm=False,
    )


@torch.no_grad()
def score(reward_model: RewardModel, rows: list[Row]) -> list[float]:
    """Score each row's `text` with the trained model."""
    reward_model.model.eval()
    if isinstance(reward_model, VLMRewardModel):
        return score_by_prompt(reward_model, rows)
    # Equal texts are scored once, so that rounding cannot break their tie.
    keys = [tuple(ids) for ids in reward_model.encode(rows)]
    distinct, scores = dict(zip(keys, rows, strict=True)), dict[tuple[int, ...], float]()
    in_order = sorted(distinct, key=len)
    for start in range(0, len(in_order), _TEXTS_PER_BATCH):
        batch = in_order[start : start + _TEXTS_PER_BATCH]
        scores.update(zip(batch, reward_model([distinct[key] for key in batch]).tolist(), strict=True))
    return [scores[key] for key in keys]
