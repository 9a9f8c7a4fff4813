"""A vision-language reward model as a reward: what `visp train-reward` makes of data with images."""

import shutil
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PretrainedConfig

from visp_trl.context.extraction import fill_context
from visp_trl.data.rows import Row, images_of, with_images
from visp_trl.errors import UserError
from visp_trl.models.pretrained import load_config, local_folder
from visp_trl.policies.probe import LinearProbeModel
from visp_trl.policies.reward_model import VLMRewardModel, is_vlm_reward_model
from visp_trl.scoring.calling import also_for_trl, listed_images, one_image_each
from visp_trl.scoring.reward import ModelReward, Reads
from visp_trl.storage import digest, file_digest

RECORD, REPORT = "training.json", "report.json"

_PROMPTS_PER_BATCH = 4
_TRAINING_FILES = (RECORD, REPORT, "result.json")
_MODEL_SUFFIXES = (".json", ".safetensors", ".jinja", ".txt", ".model")


class VLMReward(ModelReward):
    """Scores a completion beside its image. It builds its own prompt from the columns, whatever the policy's was."""

    kind = "learnt"
    takes_model = False
    inspected_in = "bf16"  # its files are copied, and fp32 would read and double a base of gigabytes
    folder: Path

    def __init__(self, name: str | Path, device: torch.device, precision: str = "no") -> None:
        self.folder = local_folder(name)
        kind = LinearProbeModel if getattr(load_config(str(self.folder)), "probe", False) else VLMRewardModel
        self.scorer = kind.from_pretrained(self.folder, device, precision)
        self.reads = Reads(required=frozenset(self.scorer.processor.prompt_columns))

    @classmethod
    def recognises(cls, config: PretrainedConfig | None) -> bool:
        return is_vlm_reward_model(config)

    @property
    def identity(self) -> str:
        """A hash of its saved weights."""
        return digest([file_digest(path) for path in sorted(self.folder.glob("*.safetensors"))])

    def cache_images(self, *, include_large: bool = True) -> None:
        """Share the frozen vision encoder's outputs, on disk, with a policy that has the same one."""
        self.scorer.cache_images()

    def save_pretrained(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for path in self.folder.iterdir():
            if path.suffix in _MODEL_SUFFIXES and path.name not in _TRAINING_FILES:
                shutil.copyfile(path, folder / path.name)

    def saved_size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))  # often an adapter alone

    @also_for_trl
    def __call__(self, completions: list[str], images: Sequence[Any], **columns: Any) -> list[float]:
        processor, name = self.scorer.processor, self.folder.absolute().name
        columns.setdefault("prompt", columns.get("prompts"))  # TRL passes that column under this name alone
        if lacking := [column for column in processor.prompt_columns if columns.get(column) is None]:
            raise UserError(f"The reward `{name}` reads the column `{lacking[0]}`, which these rows lack. Add it.")
        is_told = not processor.sees_images and all(
            None not in columns.get(part, [None]) for part in processor.extractors
        )
        needs_images = not (is_told or "prompt" in processor.prompt_columns)
        shown = list(map(listed_images, one_image_each(name, images) if needs_images else images))
        if self.scorer.prompts.collator.store:
            shown = [[getattr(image, "source", image) for image in of_row] for of_row in shown]
            if not all(isinstance(path, str) for of_row in shown for path in of_row):
                raise UserError(f"The reward `{name}` caches images on disk, so `image` must be a path in every row.")
        read = [column for column in ("target", *processor.extractors, *processor.prompt_columns) if column in columns]
        rows = [
            with_images({column: columns[column][index] for column in read} | {"text": text}, of_row)
            for index, (text, of_row) in enumerate(zip(completions, shown, strict=True))
        ]
        return score_by_prompt(self.scorer, self._with_context(rows))

    def _with_context(self, rows: list[Row]) -> list[Row]:
        """Fill in the OCR text, caption or objects that a row lacks, reading each image once."""
        extractors = self.scorer.processor.extractors
        keys = [(*map(id, images_of(row)), *(repr(row.get(part)) for part in extractors)) for row in rows]
        distinct: dict[Hashable, Row] = dict(zip(keys, rows, strict=True))
        keep = self.scorer.prompts.collator.store is not None  # a page's images must leave no trace
        read = fill_context(list(distinct.values()), extractors, self.scorer.policy.device, task=None, keep=keep)
        filled = dict(zip(distinct, read, strict=True))
        return [row | {part: filled[key][part] for part in extractors} for row, key in zip(rows, keys, strict=True)]


@torch.no_grad()
def score_by_prompt(scorer: VLMRewardModel, rows: Sequence[Row]) -> list[float]:
    """Score each row's `text`. The rows of one prompt go through the model together, so that it is read once."""
    groups, scores = scorer.group_by_prompt(rows), dict[int, float]()
    for start in tqdm(range(0, len(groups), _PROMPTS_PER_BATCH), desc="Scoring", delay=10, leave=False):
        indices = [index for group in groups[start : start + _PROMPTS_PER_BATCH] for index in group]
        scores.update(zip(indices, scorer([rows[index] for index in indices]).tolist(), strict=True))
    return [scores[index] for index in range(len(rows))]
