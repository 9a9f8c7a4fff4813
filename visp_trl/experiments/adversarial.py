"""Adversarial rounds: DIP learns to tell the policy's completions from people's, and the policy trains against it."""

import logging
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from visp_trl import launch
from visp_trl.data.examples import REQUIRED
from visp_trl.data.rows import Row
from visp_trl.data.run_rows import read_run_rows
from visp_trl.data.splits import Splits, by_split
from visp_trl.data.text import text_key
from visp_trl.errors import UserError
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.jobs.fingerprints import images_of
from visp_trl.jobs.folder import JobFolder, differences
from visp_trl.jobs.outputs import check_outputs
from visp_trl.pipeline.idle_settings import check_for_runs
from visp_trl.pipeline.run_folder import is_finished, named_inputs
from visp_trl.pipeline.run_record import read_record
from visp_trl.pipeline.train import train, train_policy
from visp_trl.runtime import derive_seed
from visp_trl.sarcasm.dip.stage import load_detector_data
from visp_trl.scoring.specs import parse_specs
from visp_trl.settings.loading import flatten, load_settings
from visp_trl.settings.schema import Settings, Source
from visp_trl.storage import json_lines, write_text

logger = logging.getLogger(__name__)


def round_settings(start: Path, flags: Mapping[str, Any]) -> Settings:
    """Load the settings of the rounds: those of the run in `start`, with the user's `flags` laid over them."""
    if not (start / "run.json").is_file():
        raise UserError(f"--start {start} is not a run's folder.")
    # A round is too short for the first training's warm-up, and must not be uploaded over its model unasked.
    defaults = {"output_dir": f"{start.resolve()}-adversarial", "dip_warmup_steps": 0.1, "push_to_hub": False}
    settings = load_settings(start / "config.yaml", **{**defaults, **flags})
    settings.given.update(dict.fromkeys(defaults.keys() - flags.keys(), Source.STORED))  # not the user's
    starts_from = {"sft_model": start / "ppo", "dip_model": start / "reward"}
    return check_for_runs(settings, [starts_from] if all(map(Path.is_dir, starts_from.values())) else [{}])


def run_adversarial(settings: Settings, start: Path, rounds: int, rows_per_round: int) -> Path:
    """Train the rounds. Each is an ordinary run that starts from the one before, and the last is exported and scored.

    Args:
        settings: What `round_settings` returns.
        start: A finished run that trained its own DIP.
        rounds: How many rounds to train.
        rows_per_round: For how many training rows the policy generates in a round.

    Returns:
        The folder of the last round's model.
    """
    if not (is_finished(start / "reward") and is_finished(start / "ppo")):
        raise UserError(f"{start} must be a run that has trained its own DIP and finished PPO.")
    if settings.ppo.skipped or not any(spec.trains_detector for spec in parse_specs(settings.reward)):
        raise UserError("A round trains PPO against its own detector. Keep `dip` or `dip_logit` in --reward, and PPO.")
    if read_record(start).get("recipe"):
        raise UserError(f"{start} was trained with a recipe's own rewards or losses, which a round cannot repeat.")
    machine, folder = launch.start(settings), settings.folder.absolute()
    with launch.state().main_process_first():
        splits = by_split(read_run_rows(settings, REQUIRED), settings.seed)
        labelled = load_detector_data(settings, splits)
    runs = [settings.folder / f"round-{number}" for number in range(1, rounds + 1)]
    # The rounds may go in a folder inside `start`, so only its own parts are inputs.
    inputs = [*(start / name for name in ("reward", "ppo", "config.yaml")), *named_inputs(flatten(settings))]
    inputs += images_of(splits) + images_of(labelled)
    check_outputs([run.with_suffix(".jsonl") for run in runs], runs, inputs=inputs)
    if launch.state().is_main_process:
        _record_size(settings, rows_per_round)
    previous = start.absolute()
    for number in range(1, rounds + 1):
        logger.info("Round %d of %d.", number, rounds)
        run, table = folder / f"round-{number}", folder / f"round-{number}.jsonl"
        if launch.state().is_main_process and (settings.overwrite_output_dir or not table.exists()):
            rng = random.Random(derive_seed(settings.seed, number))
            chosen = rng.sample(list(splits["train"]), min(rows_per_round, len(splits["train"])))
            pairs = _real_and_generated(chosen, previous / "ppo", machine, rng.getrandbits(32))
            write_text(table, json_lines(pairs + _replayed(labelled, len(pairs), rng)))
        launch.state().wait_for_everyone()
        changes = {
            "output_dir": run,
            "sft_model": previous / "ppo",
            "dip_model": previous / "reward",
            "reward_data": table,
            "reward_images": None,
            "extra_text": None,
        }
        (train if number == rounds else train_policy)(load_settings(None, **flatten(settings) | changes))
        previous = run
    return previous / "model"


def _record_size(settings: Settings, rows_per_round: int) -> None:
    """Refuse another `--posts` than the rounds' tables were drawn with, as they are not drawn again."""
    advice = "Choose another --output_dir, or pass --overwrite_output_dir to train the rounds again."
    job, asked = JobFolder(settings.folder, "series of rounds", "rounds.json", advice=advice), {"posts": rows_per_round}
    if (settings.folder / "round-1.jsonl").exists() and not settings.overwrite_output_dir:
        job.refuse_changes(differences(job.read_record().get("settings", asked), asked, "--").values())
    job.write_record(settings=asked)


def _real_and_generated(rows: list[Row], policy: Path, settings: Settings, seed: int) -> list[Row]:
    """Make DIP's training pairs: on each image, the reference as sarcastic and the policy's sample as not."""
    generator = SarcasmGenerator.from_pretrained(
        policy, device=launch.state().device, precision=settings.mixed_precision
    )
    generator.cache_images()
    groups = generator.batch(rows, k=1, decoding="sample", temperature=1.0, top_k=0, seed=seed)
    return [
        {"id": f"{kind}-{row['id']}", "image": row["image"], "text": text, "label": label, "split": "train"}
        for row, (sample,) in zip(rows, groups, strict=True)
        if sample.text and text_key(sample.text) != text_key(row["text"])
        for kind, text, label in (("real", row["text"], 1), ("written", sample.text, 0))
    ]


def _replayed(labelled: Splits, count: int, rng: random.Random) -> list[Row]:
    """Draw some of DIP's own training rows, or it would forget sarcasm and learn only who wrote a text."""
    training = list(labelled["train"])
    return [*rng.sample(training, min(max(count, 2), len(training))), *labelled["validation"], *labelled["test"]]
