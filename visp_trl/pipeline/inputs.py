"""Load and check everything that a run will need, before any training starts."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM
from transformers.integrations import get_available_reporting_integrations

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import choose_extractors, shareable
from visp_trl.data.demo import demo_folder
from visp_trl.data.extra_text import extra_posts
from visp_trl.data.labelled import load_labelled, without_posts
from visp_trl.data.posts import read_posts
from visp_trl.data.rows import Row
from visp_trl.data.splits import by_split
from visp_trl.errors import UserError
from visp_trl.generation.selection import HIDDEN_FROM_RANKER
from visp_trl.models.lora import lora_targets
from visp_trl.models.pretrained import config_from_dict
from visp_trl.models.processor import VispProcessor
from visp_trl.pipeline.evaluate import check_judge
from visp_trl.pipeline.policies import starting_detector, starting_policy
from visp_trl.scoring.loading import load_rewards, parse_spec
from visp_trl.settings.loading import column_map
from visp_trl.settings.schema import PARTS, Settings

logger = logging.getLogger(__name__)


@dataclass
class Inputs:
    posts: Any
    labelled: Any
    """The detector's data; None if no detector is trained."""
    processor: VispProcessor
    extra_posts: list[Row]


def load_inputs(settings: Settings) -> Inputs:
    check_reporting(settings)
    if settings.data is None:
        logger.info("Using the demo set. It is synthetic: model-written comments on pictures drawn by code.")
    rows = read_generator_rows(settings)
    posts = by_split(rows, settings.seed)
    _check_splits(settings, posts)
    wants_dip = any(parse_spec(spec).uses_own_dip for spec in settings.reward + settings.ranker)
    if settings.reward_data and not wants_dip:
        raise UserError(
            "--reward_data trains `dip`, which is not among the rewards. Add `dip` to --reward, or drop it."
        )
    labelled = load_detector_data(settings, posts) if wants_dip else None

    policy, processor = starting_policy(settings)
    logger.info("Policy: %s.", policy.config.describe())
    _check_policy(settings, policy.config, processor)
    processor.check_targets(rows)
    _try_rewards(settings, processor, rows[:2])

    asked = {part: getattr(settings, f"{part}_extractor") for part in PARTS}
    if settings.sft_model:
        extractors = {part: asked[part] or shareable(spec) for part, spec in processor.extractors.items()}
    else:
        extractors = choose_extractors(settings.prompt_parts, asked, rows)
    processor.extractors = {part: shareable(spec) for part, spec in extractors.items()}
    posts = by_split(fill_context(rows, extractors), settings.seed)
    logger.info("Posts: %s.", ", ".join(f"{len(split)} {name}" for name, split in posts.items()))
    extra = []
    if settings.extra_text and not (settings.sft.skipped or settings.sft_model):
        extra = extra_posts(settings.extra_text, posts, settings.seed)
        processor.check_targets(extra)
        logger.info("Extra text: %d posts, each with a phrase of its own as target and a borrowed picture.", len(extra))
    return Inputs(posts, labelled, processor, extra)


def read_generator_rows(settings: Settings) -> list[Row]:
    source = settings.data or demo_folder() / "posts.jsonl"
    return read_posts(source, columns=column_map(settings.columns), skip_bad_rows=settings.skip_bad_rows)


def load_detector_data(settings: Settings, posts: Any) -> Any:
    """The labelled data, without the generator's validation and test posts in its training split."""
    if settings.reward_data is None and settings.data is not None:
        raise UserError(
            "The `dip` reward has no public weights, so it must be trained. Give --reward_data (labelled posts, such "
            "as MMSD2.0), or --reward with a trained DIP, a text classifier or a plug-in from rewards/."
        )
    if settings.dip.skipped:
        raise UserError("DIP cannot be trained for 0 steps. To use a trained one, give its folder as --reward.")
    labelled = load_labelled(
        settings.reward_data or demo_folder() / "labelled.jsonl",
        settings.reward_images,
        seed=settings.seed,
        borrow_missing_images=settings.dip.borrow_missing_images,
        skip_bad_rows=settings.skip_bad_rows,
    )
    if posts is not None:
        before = len(labelled["train"])
        labelled["train"] = without_posts(labelled["train"], [*posts["validation"], *posts["test"]])
        logger.info("Kept %d of the generator's held-out posts out of DIP's training.", before - len(labelled["train"]))
    if set(labelled["train"]["label"]) != {0, 1}:
        raise UserError("The detector's training split needs both sarcastic (1) and plain (0) posts.")
    if settings.dip.calibrate and set(labelled["validation"]["label"]) != {0, 1}:
        raise UserError(
            "Calibrating DIP needs sarcastic and plain posts in the validation split of --reward_data. "
            "Add some, or pass --dip_calibrate false."
        )
    if (settings.dip.metric_for_best_model or settings.dip.eval_steps) and not len(labelled["validation"]):
        raise UserError("Validating DIP needs a validation split in --reward_data.")
    starting_detector(settings.dip)
    return labelled


def check_reporting(settings: Settings) -> None:
    available = ["none", *get_available_reporting_integrations()]
    if unknown := [name for name in settings.report_to if name not in available]:
        raise UserError(f"--report_to {unknown[0]} is unknown or not installed. Available now: {', '.join(available)}.")


def _check_splits(settings: Settings, posts: Any) -> None:
    if not len(posts["train"]):
        raise UserError(f"{settings.data} has no training post.")
    validates = any(stage.metric_for_best_model or stage.eval_steps for stage in (settings.sft, settings.ppo))
    if validates and not len(posts["validation"]):
        raise UserError(f"Validating during training needs a validation split, and {settings.data} has none.")
    if not len(posts[settings.report_split]):
        logger.warning("There is no %s post, so the run will end without a report.", settings.report_split)


def _check_policy(settings: Settings, config: Any, processor: VispProcessor) -> None:
    text = config_from_dict(config.text_tower)
    positions = getattr(text, "max_position_embeddings", None)
    longest = max(processor.max_prompt_length + 1, processor.max_new_tokens + len(config.decoder_prefix))
    if positions and longest > positions:
        raise UserError(f"The text model has {positions} positions. Lower --max_prompt_length or --max_new_tokens.")
    if settings.use_peft:
        with torch.device("meta"):
            lora_targets(AutoModelForSeq2SeqLM.from_config(text), settings.lora_target_modules)
    elif settings.lora_export == "adapter":
        raise UserError("--lora_export adapter needs --use_peft.")
    if settings.lora_export == "adapter" and settings.push_to_hub:
        bases = [settings.sft_model] if settings.sft_model else [settings.text_model, settings.image_encoder]
        if local := [name for name in bases if Path(name).exists()]:
            raise UserError(
                f"Nobody could load an adapter of the local model {local[0]}. Push with --lora_export merged."
            )
    if settings.ppo.skipped and (settings.sft.skipped or settings.sft_model):
        raise UserError("Both SFT and PPO are skipped, so there is nothing to train.")


def _try_rewards(settings: Settings, processor: VispProcessor, rows: list[Row]) -> None:
    """Call each reward that exists already on two references."""
    rows = [row | {part: row.get(part) or "" for part in processor.extractors} for row in rows]
    texts = [row["text"] for row in rows]
    ids = processor.tokenizer(texts, add_special_tokens=False)["input_ids"]
    mixes = []
    for specs in (settings.reward, settings.ranker):
        if ready := [spec for spec in specs if not parse_spec(spec).uses_own_dip]:
            mix = load_rewards(ready, device=torch.device("cpu"))
            mixes.append(mix)
            prompts = [processor.prompt(row) for row in rows]
            mix.score(rows, prompts, texts, ids)
            if specs is (settings.ranker or settings.reward):
                try:
                    mix.score(rows, prompts, texts, ids, HIDDEN_FROM_RANKER)
                except UserError as error:
                    raise UserError(
                        f"{error}\nAt inference a ranker never gets the reference `text`. Let the reward return None "
                        "without it, or choose another ranker with --ranker."
                    ) from None
    check_judge(settings.judge, mixes)
