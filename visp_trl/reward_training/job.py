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

from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.listing import listed
from visp_trl.data.prompt_templates import template_fields
from visp_trl.data.rows import Row
from visp_trl.data.tables.sources import table_files
from visp_trl.data.text import as_read_by
from visp_trl.errors import UserError
from visp_trl.hub.cards import reward_card
from visp_trl.jobs.outputs import check_outputs
from visp_trl.models.pretrained import load_config, local_folder
from visp_trl.models.text_reward_model import TextRewardModel
from visp_trl.policies.reward_model import VLMRewardModel
from visp_trl.reward_training import data
from visp_trl.reward_training import folder as reward_folder
from visp_trl.reward_training.accuracy import accuracy_report, accuracy_summary, fit_baseline
from visp_trl.reward_training.comparisons import Comparison, fingerprint_comparisons, rows_of
from visp_trl.reward_training.migrations import resumed_comparisons
from visp_trl.reward_training.reading import ReadOptions, read_judgements
from visp_trl.reward_training.trainer import RewardModel, RewardModelConfig, RewardModelTrainer
from visp_trl.scoring.builtin.vlm_reward import REPORT, score_by_prompt
from visp_trl.settings.reward_training import PICTURE_MODEL, TEXT_MODEL, RewardTrainingSettings
from visp_trl.storage import STAMP, read_json, write_json, write_text

logger = logging.getLogger(__name__)

_WANTED_STEPS, _MOST_EPOCHS = 150, 5
_TEXTS_PER_BATCH = 64
# The data is known by its content, wherever it is.
_MAY_CHANGE_ON_RESUME = {"data", "posts", "output_dir", "overwrite_output_dir", "save_steps"}


def train_reward_model(
    settings: RewardTrainingSettings,
    device: torch.device,
    precision: str,
    extractors: Mapping[str, str] | None = None,
    **table_options: Any,
) -> dict[str, Any]:
    """Train a reward model into `settings.output_dir`. A stopped job resumes, and a finished one is not done again.

    Args:
        settings: The command's.
        device: Where it trains.
        precision: "no", "bf16" or "fp16".
        extractors: The tool for each part of the prompt that the user named one for.
        **table_options: `columns` and `skip_bad_rows`.

    Returns:
        What `report.json` holds.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("`visp train-reward` runs in one process. Start it without a launcher.")
    folder, template = settings.output_dir, settings.prompt_template
    tables = [file for source in (*settings.data, settings.posts) if source for file in table_files(source)]
    check_outputs(folders=[folder], inputs=[*tables, settings.model])
    how = ReadOptions(
        settings.posts, settings.rating, template_fields(template or ""), settings.no_pictures, **table_options
    )
    judgements = read_judgements(settings.data, how)
    examples = [judgement.example for judgement in judgements]
    check_outputs(folders=[folder], inputs=[example.get("image") for example in examples])
    has_images = data.has_images(examples, template)
    tools = data.prompt_extractors(examples, template, extractors or {}) if has_images else {}
    judgements = data.with_context(judgements, tools, device)
    job_folder = reward_folder.job_folder(folder)
    record = reward_folder.job_in(job_folder, settings.overwrite_output_dir)
    sides = None
    if record and record["format_version"] == 1:
        sides = resumed_comparisons(record["job"]["data"], judgements, settings, how, tools, device)
    training, held_out = sides or data.training_and_held_out(judgements, settings)
    settings = _with_defaults(settings, training, has_images)
    recipe = settings.model_dump(exclude=_MAY_CHANGE_ON_RESUME) | {"mixed_precision": precision}
    job = recipe | {"data": fingerprint_comparisons([*training, *held_out], tools)}
    with job_folder.locked():
        record = reward_folder.job_in(job_folder, settings.overwrite_output_dir)
        # This only refuses completions, where 0.2.0 cut them.
        if record and reward_folder.is_finished(
            job_folder, record, job | {"max_length": record["job"].get("max_length")}
        ):
            logger.info("%s is trained already.", folder)
            return read_json(folder / REPORT)
        reward_model = _new_reward_model(settings, has_images, data.saved_extractors(tools), precision)
        _check_lengths(reward_model, rows_of([*training, *held_out]), settings.max_length)
        provenance = Provenance(trained=ExampleHashes.of(rows_of(training)), seed=settings.seed) | _base_provenance(
            str(settings.model)
        )
        config, baseline = _trainer_config(settings, device, precision), fit_baseline(training)
        if not record:
            reward_folder.begin(job_folder, job)
        pairs = sum(len(comparison.pairs) for comparison in training)
        logger.info(
            "Learning from %d pairs, %s.", pairs, "with their pictures" if has_images else "by their text alone"
        )
        RewardModelTrainer(reward_model, config, training).train(resume_from_checkpoint=True)
        scores = {"reward": _scores(reward_model, rows_of(held_out)), "baseline": baseline(rows_of(held_out))}
        accuracy = accuracy_report(held_out, scores)
        report = {**STAMP, "training_pairs": pairs, "held_out": accuracy}

        def write(scratch: Path) -> None:
            reward_model.export(scratch)
            provenance.save(scratch)
            card = reward_card(
                reward_model.model.config.sources, has_images, recipe, accuracy_summary(accuracy, by_source=False)
            )
            write_text(scratch / "README.md", card)
            write_json(scratch / REPORT, report)

        reward_folder.finish(job_folder, write)
    return report


def _check_lengths(reward_model: RewardModel, rows: Sequence[Row], max_length: int | None) -> None:
    """Refuse a completion that is too long: cut short, the two sides of a pair could be one text."""
    if isinstance(reward_model, VLMRewardModel):
        texts = as_read_by(reward_model.policy.config, [row["text"] for row in rows])
        reward_model.processor.check_targets(rows)
        reward_model.processor.check_completions([row | {"text": text} for row, text in zip(rows, texts, strict=True)])
        encoded, limit = reward_model.processor.tokenize_completions(texts), max_length or math.inf
    else:
        encoded, limit = reward_model.encode(rows), reward_model.max_length
    if long := [
        f"  {row['id']}: {len(ids)} tokens" for row, ids in zip(rows, encoded, strict=True) if len(ids) > limit
    ]:
        remedy = "raise --max_length" if limit == max_length else "choose a --model with more room"
        raise UserError(
            f"{len(long)} comments are over the limit of {limit} tokens:\n{listed(long)}\n"
            f"Shorten or remove them, or {remedy}."
        )


def _with_defaults(
    settings: RewardTrainingSettings, training: Sequence[Comparison], has_images: bool
) -> RewardTrainingSettings:
    completions = fmean(len(comparison.rows) for comparison in training)
    size = settings.per_device_train_batch_size or max(2, round((16 if has_images else 32) / completions))
    size = min(size, len(training))
    defaults = {
        "model": PICTURE_MODEL if has_images else TEXT_MODEL,
        "learning_rate": 3e-4 if has_images else 3e-5,
        "num_train_epochs": min(math.ceil(_WANTED_STEPS / math.ceil(len(training) / size)), _MOST_EPOCHS),
    }
    chosen = {name: getattr(settings, name) or default for name, default in defaults.items()}
    return settings.model_copy(update=chosen | {"per_device_train_batch_size": size})


def _new_reward_model(
    settings: RewardTrainingSettings, has_images: bool, extractors: dict[str, str], precision: str
) -> RewardModel:
    name, plain_text = str(settings.model), not settings.keep_spelling
    if hasattr(load_config(name), "vision_config") != has_images:
        raise UserError(
            f"The data has pictures, and `{name}` reads none. Choose a vision-language --model, or pass --no_pictures."
            if has_images
            else f"`{name}` reads pictures, and the data has none. Choose a text --model, such as {TEXT_MODEL}."
        )
    set_seed(settings.seed)
    if not has_images:
        return TextRewardModel(name, precision, max_length=settings.max_length, plain_text=plain_text)
    shared = settings.model_dump(include={"lora_r", "prompt_template", "max_prompt_length", "max_image_tokens"})
    return VLMRewardModel.from_base(name, precision, plain_text=plain_text, extractors=extractors, **shared)


def _trainer_config(settings: RewardTrainingSettings, device: torch.device, precision: str) -> RewardModelConfig:
    shared = {"learning_rate", "num_train_epochs", "per_device_train_batch_size", "save_steps", "seed"}
    return RewardModelConfig(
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


def _base_provenance(name: str) -> Provenance:
    """A model that visp-trl trained brings its own past."""
    if not hasattr(load_config(name), "sources"):
        return Provenance()
    unrecorded = "A reward started from a model with no record, whose posts cannot be left out."
    return Provenance.read(local_folder(name)) or Provenance(unchecked=frozenset([unrecorded]))


@torch.no_grad()
def _scores(reward_model: RewardModel, rows: list[Row]) -> list[float]:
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
