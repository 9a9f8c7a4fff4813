"""`visp train-reward`: learn a reward from pairs or ratings, and measure it on held-out ones."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import set_seed

from visp_trl.data.learnt import Learnt
from visp_trl.data.likeness import Marks
from visp_trl.data.rows import Row
from visp_trl.data.tables import table_files
from visp_trl.data.templates import template_fields
from visp_trl.errors import UserError
from visp_trl.hub.cards import reward_card
from visp_trl.models.pretrained import load_config, local_folder
from visp_trl.models.text_scorer import TextScorer
from visp_trl.outputs import check_outputs
from visp_trl.pipeline import reward_data, reward_folder
from visp_trl.pipeline.run_folder import locked
from visp_trl.policies.scorer import PictureScorer
from visp_trl.preferences.accuracy import accuracy_report, accuracy_summary
from visp_trl.preferences.baseline import fit_baseline
from visp_trl.preferences.comparisons import Comparison
from visp_trl.preferences.reading import Reading, read_judgements
from visp_trl.scoring.learnt import REPORT, scores_by_post
from visp_trl.settings.learning import PICTURE_MODEL, TEXT_MODEL, LearningSettings
from visp_trl.storage import STAMP, digest, file_digest, read_json, write_json, write_text
from visp_trl.trainers.reward import Scorer, ScorerConfig, ScorerTrainer

logger = logging.getLogger(__name__)

_WANTED_STEPS, _MOST_EPOCHS = 150, 5
_TEXTS_PER_BATCH = 64
# The data is known by its content, wherever it is.
_FREE = {"data", "posts", "output_dir", "overwrite_output_dir", "save_steps"}


def learn_reward(
    settings: LearningSettings,
    device: torch.device,
    precision: str,
    extractors: Mapping[str, str] | None = None,
    **table_options: Any,
) -> dict[str, Any]:
    """Returns the report. A stopped job goes on from its last checkpoint, and a finished one is not done again."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("`visp train-reward` runs in one process. Start it without a launcher.")
    folder, template = settings.output_dir, settings.prompt_template
    tables = [file for source in (*settings.data, settings.posts) if source for file in table_files(source)]
    check_outputs(folders=[folder], inputs=[*tables, settings.model])
    how = Reading(
        settings.posts, settings.rating, template_fields(template or ""), settings.no_pictures, **table_options
    )
    judgements = read_judgements(settings.data, how)
    posts = [one.post for one in judgements]
    check_outputs(folders=[folder], inputs=[post.get("image") for post in posts])
    pictures = reward_data.has_pictures(posts, template)
    tools = reward_data.prompt_extractors(posts, template, extractors or {}) if pictures else {}
    training, held_out = reward_data.training_and_held_out(
        reward_data.with_context(judgements, tools, device), settings
    )
    settings = _with_defaults(settings, training, pictures)
    recipe = settings.model_dump(exclude=_FREE) | {"mixed_precision": precision}
    with locked(folder):
        if reward_folder.claim(
            folder, recipe | {"data": _fingerprint([*training, *held_out], tools)}, settings.overwrite_output_dir
        ):
            logger.info("%s is trained already.", folder)
            return read_json(folder / REPORT)
        scorer = _new_scorer(settings, pictures, reward_data.saved_extractors(tools), precision)
        if isinstance(scorer, PictureScorer):
            scorer.processor.check_targets([one.rows[0] for one in (*training, *held_out)])
        learnt = Learnt(trained=Marks.of(_rows(training)), seed=settings.seed) | _learnt_by_base(str(settings.model))
        pairs = sum(len(one.pairs) for one in training)
        logger.info("Learning from %d pairs, %s.", pairs, "with their pictures" if pictures else "by their text alone")
        ScorerTrainer(scorer, _trainer_config(settings, device, precision), training).train(resume_from_checkpoint=True)
        scores = {"reward": _scores(scorer, _rows(held_out)), "baseline": fit_baseline(training)(_rows(held_out))}
        accuracy = accuracy_report(held_out, scores)
        report = {**STAMP, "training_pairs": pairs, "held_out": accuracy}

        def write(scratch: Path) -> None:
            scorer.export(scratch)
            learnt.save(scratch)
            card = reward_card(scorer.model.config.sources, pictures, recipe, accuracy_summary(accuracy))
            write_text(scratch / "README.md", card)
            write_json(scratch / REPORT, report)

        reward_folder.finish(folder, write)
    return report


def _with_defaults(settings: LearningSettings, training: Sequence[Comparison], pictures: bool) -> LearningSettings:
    comments = fmean(len(one.rows) for one in training)
    size = settings.per_device_train_batch_size or max(2, round((16 if pictures else 32) / comments))
    size = min(size, len(training))
    defaults = {
        "model": PICTURE_MODEL if pictures else TEXT_MODEL,
        "learning_rate": 3e-4 if pictures else 3e-5,
        "num_train_epochs": min(math.ceil(_WANTED_STEPS / math.ceil(len(training) / size)), _MOST_EPOCHS),
    }
    chosen = {name: getattr(settings, name) or default for name, default in defaults.items()}
    return settings.model_copy(update=chosen | {"per_device_train_batch_size": size})


def _new_scorer(settings: LearningSettings, pictures: bool, extractors: dict[str, str], precision: str) -> Scorer:
    name, plain_text = str(settings.model), not settings.keep_spelling
    if hasattr(load_config(name), "vision_config") != pictures:
        raise UserError(
            f"The data has pictures, and `{name}` reads none. Choose a vision-language --model, or pass --no_pictures."
            if pictures
            else f"`{name}` reads pictures, and the data has none. Choose a text --model, such as {TEXT_MODEL}."
        )
    set_seed(settings.seed)
    if not pictures:
        return TextScorer(name, precision, max_length=settings.max_length, plain_text=plain_text)
    shared = settings.model_dump(include={"lora_r", "prompt_template", "max_prompt_length", "max_image_tokens"})
    return PictureScorer.from_base(
        name, precision, plain_text=plain_text, extractors=extractors, max_new_tokens=settings.max_length, **shared
    )


def _trainer_config(settings: LearningSettings, device: torch.device, precision: str) -> ScorerConfig:
    shared = {"learning_rate", "num_train_epochs", "per_device_train_batch_size", "save_steps", "seed"}
    return ScorerConfig(
        output_dir=str(settings.output_dir),
        **settings.model_dump(include=shared),
        warmup_steps=0.1,
        logging_steps=10,
        save_total_limit=1,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        use_cpu=device.type == "cpu",
        report_to=[],
        disable_tqdm=False,
    )


def _learnt_by_base(name: str) -> Learnt:
    """A model that visp-trl trained brings its own past."""
    if not hasattr(load_config(name), "sources"):
        return Learnt()
    unrecorded = "A reward started from a model with no record, whose posts cannot be left out."
    return Learnt.read(local_folder(name)) or Learnt(unchecked=frozenset([unrecorded]))


@torch.no_grad()
def _scores(scorer: Scorer, rows: list[Row]) -> list[float]:
    scorer.model.eval()
    if isinstance(scorer, PictureScorer):
        return scores_by_post(scorer, rows)
    # Equal texts are scored once, so that rounding cannot break their tie.
    keys = [tuple(ids) for ids in scorer.encode(rows)]
    distinct, scores = dict(zip(keys, rows, strict=True)), dict[tuple[int, ...], float]()
    in_order = sorted(distinct, key=len)
    for start in range(0, len(in_order), _TEXTS_PER_BATCH):
        batch = in_order[start : start + _TEXTS_PER_BATCH]
        scores.update(zip(batch, scorer([distinct[key] for key in batch]).tolist(), strict=True))
    return [scores[key] for key in keys]


def _rows(comparisons: Sequence[Comparison]) -> list[Row]:
    return [row for one in comparisons for row in one.rows]


def _fingerprint(comparisons: Sequence[Comparison], extractors: Mapping[str, str]) -> str:
    rows = [row | {"image": row.get("image") and file_digest(row["image"])} for row in _rows(comparisons)]
    return digest(rows, [one.pairs for one in comparisons], list(extractors))
