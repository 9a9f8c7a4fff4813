"""In rounds, DIP learns to tell the policy's comments from people's, and the policy trains against it again."""

import logging
import random
from pathlib import Path
from typing import Any

from visp_trl import launch
from visp_trl.data.examples import REQUIRED
from visp_trl.data.rows import Row
from visp_trl.data.splits import by_split
from visp_trl.data.text import text_key
from visp_trl.errors import UserError
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.jobs.fingerprints import images_of
from visp_trl.jobs.outputs import check_outputs
from visp_trl.pipeline.run_data import read_generator_rows
from visp_trl.pipeline.run_folder import is_finished, named_inputs, read_record
from visp_trl.pipeline.train import train, train_policy
from visp_trl.runtime import derive_seed
from visp_trl.sarcasm.dip.training_data import load_detector_data
from visp_trl.scoring.specs import parse_spec
from visp_trl.settings.loading import flatten, load_settings
from visp_trl.settings.schema import Settings
from visp_trl.storage import json_lines, write_text

logger = logging.getLogger(__name__)


def run_adversarial(settings: Settings, start: Path, rounds: int, posts_per_round: int) -> Path:
    """Each round is an ordinary run that starts from the one before. The last is exported and scored."""
    if not (is_finished(start / "reward") and is_finished(start / "ppo")):
        raise UserError(f"{start} must be a run that has trained its own DIP and finished PPO.")
    if settings.ppo.skipped or not any(parse_spec(spec).trained_as == "dip" for spec in settings.reward):
        raise UserError("A round trains PPO against its own detector. Keep `dip` or `dip_logit` in --reward, and PPO.")
    if read_record(start).get("recipe"):
        raise UserError(f"{start} was trained with a recipe's own rewards or losses, which a round cannot repeat.")
    machine, folder = launch.start(settings), Path(str(settings.output_dir)).absolute()
    with launch.state().main_process_first():
        posts = by_split(read_generator_rows(settings, REQUIRED), settings.seed)
        labelled = load_detector_data(settings, posts)
    _protect_inputs(settings, start, rounds, images_of(posts) + images_of(labelled))
    previous = start.absolute()
    for number in range(1, rounds + 1):
        logger.info("Round %d of %d.", number, rounds)
        run, table = folder / f"round-{number}", folder / f"round-{number}.jsonl"
        if launch.state().is_main_process and (settings.overwrite_output_dir or not table.exists()):
            chance = random.Random(derive_seed(settings.seed, number))
            chosen = chance.sample(list(posts["train"]), min(posts_per_round, len(posts["train"])))
            pairs = _real_and_written(chosen, previous / "ppo", machine, chance.getrandbits(32))
            write_text(table, json_lines(pairs + _replayed(labelled, len(pairs), chance)))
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


def _protect_inputs(settings: Settings, start: Path, rounds: int, images: list[str]) -> None:
    runs = [Path(str(settings.output_dir), f"round-{number}") for number in range(1, rounds + 1)]
    # The rounds may go in a folder inside `start`, so only its own parts are inputs.
    inputs = [*(start / name for name in ("reward", "ppo", "config.yaml")), *named_inputs(flatten(settings)), *images]
    check_outputs([run.with_suffix(".jsonl") for run in runs], runs, inputs=inputs)


def _real_and_written(posts: list[Row], policy: Path, settings: Settings, seed: int) -> list[Row]:
    """On each post's own picture, its reference as sarcastic and the policy's sample as not."""
    generator = SarcasmGenerator.from_pretrained(
        policy, device=launch.state().device, precision=settings.mixed_precision
    )
    generator.cache_images()
    written = generator.batch(posts, k=1, decoding="sample", temperature=1.0, top_k=0, seed=seed)
    return [
        {"id": f"{kind}-{post['id']}", "image": post["image"], "text": text, "label": label, "split": "train"}
        for post, (sample,) in zip(posts, written, strict=True)
        if sample.text and text_key(sample.text) != text_key(post["text"])
        for kind, text, label in (("real", post["text"], 1), ("written", sample.text, 0))
    ]


def _replayed(labelled: Any, count: int, chance: random.Random) -> list[Row]:
    """Some of DIP's own training posts, or it would forget sarcasm and learn only who wrote a text."""
    training = list(labelled["train"])
    return [*chance.sample(training, min(max(count, 2), len(training))), *labelled["validation"], *labelled["test"]]
