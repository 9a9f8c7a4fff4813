"""What a run says of the detector that it has trained: a line of its summary, and a card."""

from visp_trl.hub.cards import DEMO_SET, public_settings, scorer_card, yaml_block
from visp_trl.settings.schema import Settings


def detector_line(figures: dict[str, float], split: str) -> str:
    """The `detector_metrics` of a split, in words."""
    if not figures:
        return f"DIP's data has no {split} split to score, or no post in it that DIP has not learnt."
    line = f"DIP on {figures['posts']} {split} posts: accuracy {figures['accuracy']:.1%}, F1 {figures['f1']:.1%}"
    line += f" (always the commoner label: {figures['majority_accuracy']:.1%})."
    if "same_image_ranking" in figures:
        ranking = figures["same_image_ranking"]
        line += f" It ranks the real comment above a plain one on the same image in {ranking:.1%}."
    if figures["borrowed_images"]:
        line += f" {figures['borrowed_images']} of the posts borrow an image, so for those this is a text-side figure."
    if "left_out_as_learnt" in figures:
        line += f" {figures['left_out_as_learnt']} more are left out, since it has learnt them."
    return line


def detector_card(sources: dict[str, str], settings: Settings, figures: dict[str, float]) -> str:
    """The `README.md` of a trained detector. `sources` names the encoders that it started from."""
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
    return scorer_card(sources, ["sarcasm-detection"], introduction, results, limits, shown)
