"""Score the detector that a run has trained."""

from pathlib import Path
from typing import Any

from visp_trl import launch
from visp_trl.data.leaks.left_out import without_learnt
from visp_trl.hub.card_data import DEMO_SET
from visp_trl.hub.cards import public_settings, scorer_card, yaml_block
from visp_trl.sarcasm.dip.metrics import detector_metrics
from visp_trl.sarcasm.dip.model import DIPConfig
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.settings.schema import Settings
from visp_trl.storage import write_text


def score_detector(settings: Settings, labelled: Any) -> dict[str, float]:
    """Its figures on the posts that it has not learnt. They go into its card."""
    folder, split = Path(str(settings.output_dir), "reward"), settings.report_split
    detector = DIPReward.from_pretrained(folder, launch.state().device, settings.mixed_precision)
    detector.cache_images()
    rows, left_out = without_learnt(list(labelled[split]), detector.training_record(), split)
    figures = detector_metrics(detector.score, rows, settings.seed) if rows else {}
    if figures and left_out.posts:
        figures["left_out_as_learnt"] = left_out.posts
    write_text(folder / "README.md", detector_card(DIPConfig.from_pretrained(folder), settings, figures))
    return figures


def detector_line(figures: dict[str, float], split: str) -> str:
    if not figures:
        return f"DIP's data has no {split} split to score, or no post in it that DIP has not learnt."
    line = f"DIP on {figures['posts']} {split} posts: accuracy {figures['accuracy']:.1%}, F1 {figures['f1']:.1%}"
    line += f" (always the commoner label: {figures['majority_accuracy']:.1%})."
    if "same_image_ranking" in figures:
        line += (
            f" It ranks the real comment above a plain one on the same image in {figures['same_image_ranking']:.1%}."
        )
    if figures["borrowed_images"]:
        line += f" {figures['borrowed_images']} of the posts borrow an image, so for those this is a text-side figure."
    if "left_out_as_learnt" in figures:
        line += f" {figures['left_out_as_learnt']} more are left out, since it has learnt them."
    return line


def detector_card(config: DIPConfig, settings: Settings, figures: dict[str, float]) -> str:
    """The `README.md` of a trained detector."""
    introduction = [
        "# DIP sarcasm detector",
        "The probability that an image and a text together are sarcastic, by the Dual Incongruity Perceiving network "
        "(Wen, Jia and Yang, CVPR 2023), trained with visp-trl.",
        "" if settings.reward_data else f"It was trained on {DEMO_SET}.",
    ]
    results = [
        f"## Results on the {settings.report_split} split",
        yaml_block({name: round(value, 4) for name, value in figures.items()}) if figures else "There are none.",
    ]
    if figures.get("borrowed_images"):
        results.append("Posts with `borrowed_images` had a random picture, so for them these are text-side figures.")
    limits = "A detector shares the biases of its data. A policy can learn to fool one."
    prefixes = ("dip_", "reward_data", "reward_images", "seed")
    shown = {name: value for name, value in public_settings(settings).items() if name.startswith(prefixes)}
    return scorer_card(config.sources or {}, ["sarcasm-detection"], introduction, results, limits, shown)
