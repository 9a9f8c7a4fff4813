"""`visp train-reward`: learn a reward from pairs or ratings, and measure it on held-out ones."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch

from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.errors import UserError
from visp_trl.hub.cards import reward_card
from visp_trl.jobs.damage import model_damage
from visp_trl.jobs.folder import JobFolder, differences
from visp_trl.models.pretrained import load_config, local_folder
from visp_trl.reward_training import trainer
from visp_trl.reward_training.accuracy import accuracy_report, accuracy_summary, fit_baseline
from visp_trl.reward_training.comparisons import Comparison, compare, rows_of
from visp_trl.reward_training.data import RewardData
from visp_trl.reward_training.holding_out import split_judgements
from visp_trl.reward_training.migrations import resumed_comparisons
from visp_trl.scoring.builtin.vlm_reward import RECORD, REPORT
from visp_trl.settings.reward_training import PICTURE_MODEL, TEXT_MODEL, RewardTrainingSettings
from visp_trl.storage import STAMP, read_json, remove, write_json, write_text
from visp_trl.trainers.checkpoints import checkpoints_in, discard, flush, last_checkpoint

logger = logging.getLogger(__name__)

_WANTED_STEPS, _MOST_EPOCHS = 150, 5
# The data is known by its content, wherever it is.
_MAY_CHANGE_ON_RESUME = {"data", "posts", "output_dir", "overwrite_output_dir", "save_steps"}


def train_reward_model(
    settings: RewardTrainingSettings,
    device: torch.device,
    precision: str,
    extractors: dict[str, str],
    **table_options: Any,
) -> dict[str, Any]:
    """Train a reward model into `settings.output_dir`. A stopped job resumes, and a finished one is not done again.

    Args:
        settings: The command's.
        device: Where it trains.
        precision: "no", "bf16" or "fp16".
        extractors: The tool for each part of the prompt that the user named one for.
        **table_options: `columns`, `skip_bad_rows` and `fetch_images`.

    Returns:
        What `report.json` holds.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("`visp train-reward` runs in one process. Start it without a launcher.")
    data, seed = RewardData(settings, extractors, device, **table_options), settings.seed
    advice = "Choose another --output_dir, or pass --overwrite_output_dir to start again."
    folder = JobFolder(settings.output_dir, "reward", RECORD, end_mark=REPORT, advice=advice)
    with folder.locked():
        record = folder.existing_record("job", "files")
        if settings.overwrite_output_dir or not (folder.is_finished() or last_checkpoint(folder.path)):
            record = {}  # there is nothing to resume
        sides = resumed_comparisons(record, data)
        training, held_out = sides or data.by_side(compare(split_judgements(data.judgements, seed), seed))
        settings = _with_defaults(data.settings, training, data.has_images)
        recipe = settings.model_dump(exclude=_MAY_CHANGE_ON_RESUME) | {"mixed_precision": precision}
        job = recipe | {"data": data.fingerprint([*training, *held_out])}
        if record and _is_finished(folder, record, job):
            logger.info("%s is trained already.", folder.path)
            return read_json(folder.path / REPORT)

        reward_model = trainer.new_reward_model(settings, data, precision)
        trainer.check_lengths(reward_model, rows_of([*training, *held_out]), settings.max_length)
        provenance = Provenance(trained=ExampleHashes.of(rows_of(training)), seed=seed)
        provenance |= _base_provenance(str(settings.model))
        config, baseline = trainer.trainer_config(settings, device, precision), fit_baseline(training)
        if not record:
            _begin(folder, job)
        pairs = sum(len(comparison.pairs) for comparison in training)
        how = "with their images" if data.has_images else "by their text alone"
        logger.info("Learning from %d pairs, %s.", pairs, how)
        trainer.RewardModelTrainer(reward_model, config, training).train(resume_from_checkpoint=True)

        rows = rows_of(held_out)
        accuracy = accuracy_report(held_out, {"reward": trainer.score(reward_model, rows), "baseline": baseline(rows)})
        report = {**STAMP, "training_pairs": pairs, "held_out": accuracy}
        with folder.finishing() as scratch:
            reward_model.export(scratch)
            provenance.save(scratch)
            sources, summary = reward_model.model.config.sources, accuracy_summary(accuracy, by_source=False)
            write_text(scratch / "README.md", reward_card(sources, data.has_images, recipe, summary))
            write_json(scratch / REPORT, report)
            flush(scratch)
            folder.update_record(files=folder.in_finishing_order(scratch))
        for checkpoint in checkpoints_in(folder.path):
            remove(checkpoint)
    return report


def _is_finished(folder: JobFolder, record: Mapping[str, Any], job: Mapping[str, Any]) -> bool:
    """Whether the recorded job is finished. Refuses another `job` than that one, and a damaged result."""
    # `max_length` may change: it only refuses completions, where 0.2.0 cut them.
    compared = {name: value for name, value in job.items() if name != "max_length"}
    if changed := differences({name: record["job"].get(name) for name in compared}, compared):
        flags = ", ".join(f"--{name}" for name in changed)
        raise UserError(f"{folder.path} holds a reward that was trained with another {flags}. {folder.advice}")
    if folder.is_finished() and (problem := model_damage(folder.path, *record["files"])):
        raise UserError(f"{problem}. {folder.advice}")
    return folder.is_finished()


def _begin(folder: JobFolder, job: Mapping[str, Any]) -> None:
    """Delete the last job's files from the locked folder, and record this one. Every check comes before it."""
    for checkpoint in checkpoints_in(folder.path):
        discard(checkpoint)
    files = folder.read_record().get("files", [])
    for path in list(folder.path.iterdir()):
        if path.name in files:
            remove(path)
    folder.write_record(job=job, files=[])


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


def _base_provenance(name: str) -> Provenance:
    """What the model that training starts from has learnt, if visp-trl trained it."""
    if not hasattr(load_config(name), "sources"):
        return Provenance()
    unrecorded = "A reward started from a model with no record, whose posts cannot be left out."
    return Provenance.read(local_folder(name)) or Provenance.unknown(unrecorded)
