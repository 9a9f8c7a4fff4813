"""The paper's task: a sarcastic comment on a picture, aimed at a target if the post has one."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from string import Formatter
from typing import Any, ClassVar

from visp_trl.data.prompt_templates import on_one_line
from visp_trl.data.rows import OTHER_TEXTS, Row
from visp_trl.data.splits import Splits
from visp_trl.data.task import HIGHER, LOWER, NEITHER, BundledData, Metric, RatingMarks, Task, Term
from visp_trl.sarcasm import synthetic
from visp_trl.sarcasm.stock_remarks import borrowed_endings, stock_endings, with_random_remarks
from visp_trl.settings.schema import Settings

TEMPLATE_BASELINE = "i just love {}. thanks <user> for the great day!"

_PAPERS_MODELS = {"facebook/bart-base", "dandelin/vilt-b32-mlm"}
# On a few hundred posts, chance alone parts the two detectors by a few hundredths.
_HACKING_GAP = 0.1


def _similar_jokes(row: Mapping[str, Any]) -> str:
    from visp_trl.sarcasm.similar_jokes import similar_jokes  # here, so that choosing a task loads no torch

    caption = on_one_line(row.get("caption"))
    jokes = similar_jokes(caption, on_one_line(row.get("target"))) if caption else []
    return "\n- ".join(["\nChoose one of these jokes, and tailor it to the picture:", *jokes]) if jokes else ""


class Sarcasm(Task):
    """Sarcasm generation as in "ViSP: A PPO-Driven Framework for Sarcasm Generation with Contrastive Learning"."""

    name = "sarcasm"
    default_rewards = ("dip",)
    detector_kinds = frozenset({"dip", "dip_logit"})
    bundled_data: ClassVar[Mapping[str, BundledData]] = {
        "scenes": BundledData(
            "visp-trl's written set `scenes`: descriptions that stand in for photos, with model-written comments",
            add_to=partial(synthetic.with_scenes, name="scenes"),
            rows=partial(synthetic.scene_posts, "scenes"),
        ),
        "witty": BundledData(
            "visp-trl's written set `witty`: descriptions that stand in for photos, with model-written jokes",
            add_to=partial(synthetic.with_scenes, name="witty"),
            rows=partial(synthetic.scene_posts, "witty"),
            examples=_similar_jokes,
        ),
        "posts": BundledData(
            "its maker's table, with the model-written comments of visp-trl's written set `posts` for their own",
            add_to=synthetic.with_written_comments,
        ),
    }
    hides_answers = True  # a meme often shows its own comment, and a model would score well by copying it

    fixed_sentence = "Oh great, just what I needed today."
    baseline_descriptions: ClassVar[Mapping[str, str]] = {
        "template": f"“{TEMPLATE_BASELINE.format('{target}')}”",
        "random_remark": "a system's subject, with a stock remark drawn at random",
    }
    terms: ClassVar[Mapping[str, Term]] = {
        "dip": Term(
            "DIP score", "How likely the DIP detector finds it that image and completion are sarcastic.", HIGHER
        ),
        "incongruity": Term(
            "Incongruity", "How far a completion is from its image. Sarcasm is, and so is noise.", NEITHER
        ),
        "stock_endings": Term(
            "Stock endings",
            "The share of completions whose last four words end three or more training examples.",
            LOWER,
            is_goal=False,
        ),
        "borrowed_endings": Term(
            "Borrowed endings",
            "The share of completions whose last four words end a bundled joke, such as the prompt shows.",
            NEITHER,
            is_goal=False,
        ),
    }
    rating_marks = RatingMarks(
        good=("fluent", "on_target", "sarcastic", "fits_picture"),
        sharp=("own_joke",),
        explanation="Where there is no target, on_target means that the comment has a clear butt. own_joke means a "
        "joke of its own: it depends on this picture or target, and would not work as well after many other subjects.",
    )
    judged_quality = "irony"
    no_judge_advice = "Train one with `visp train-judge`, and pass it, or any text classifier, as --judge."
    expects_judge = True
    reward_stage_title = "DIP"
    page_title = "Sarcastic comments"
    card_title = "Sarcastic comments on images"
    card_tags = ("sarcasm-generation",)

    def matches(self, template: str | None) -> bool:
        """Whether the prompt asks for sarcasm, as the paper's does."""
        if template is None:
            return True
        wording = " ".join(text for text, *_ in Formatter().parse(template))
        affirmed = re.sub(r"\b(no|not|non|never|without|avoid|don't)\b[^.!?,;]*", "", wording, flags=re.IGNORECASE)
        return bool(re.search(r"\b(sarcas|irony\b|ironic)", affirmed, re.IGNORECASE))

    def prompt(self, row: Row) -> str:
        if target := on_one_line(row.get("target")):
            return f"The target of sarcasm is {target}. Write a sarcastic comment based on this."
        return "Write a sarcastic comment on this picture."

    def extra_rows(self, settings: Settings, splits: Splits, recorded: str | None) -> list[Row]:
        # Here, so that choosing a task stays quick.
        from visp_trl.sarcasm.extra_text import extra_posts
        from visp_trl.sarcasm.migrations import resumed_extra_text

        extra = extra_posts(str(settings.extra_text), splits, settings.seed)
        return resumed_extra_text(extra, recorded, settings, splits)

    def metrics(self, rows: Sequence[Row], rewards: Sequence[object]) -> dict[str, Metric | str]:
        from visp_trl.sarcasm.dip.reward import DIPReward  # here, so that choosing a task loads no torch

        detector = next((reward for reward in rewards if isinstance(reward, DIPReward)), None)
        if detector is None:
            return {"dip": "No DIP is at hand. Give a trained one to `visp evaluate` as --detector."}
        images = [row["image"] for row in rows]
        description = "mean probability by DIP; no evidence of quality where DIP was the reward"
        return {"dip": Metric(lambda comments: detector.score(comments, images), description)}

    def copying_metrics(self, training: Sequence[Row]) -> dict[str, Metric]:
        comments = [text for row in training for text in (row.get("text"), *(row.get(OTHER_TEXTS) or ())) if text]
        if jokes := synthetic.jokes_shown_with(training):
            return {"stock_endings": stock_endings(comments + jokes), "borrowed_endings": borrowed_endings(jokes)}
        return {"stock_endings": stock_endings(comments)} if comments else {}

    def baselines(self, rows: Sequence[Row], training: Sequence[Row]) -> dict[str, list[str]]:
        if all(row.get("target") for row in rows):
            return {"template": [TEMPLATE_BASELINE.format(row["target"]) for row in rows]}
        return super().baselines(rows, training)

    def sheet_baselines(self, systems: Mapping[str, Sequence[str]], seed: int) -> dict[str, list[str]]:
        comments = with_random_remarks(systems, seed)
        return {"random_remark": comments} if comments else {}

    def warnings(
        self, values: Mapping[str, float], references: Mapping[str, float], sides: Mapping[str, int]
    ) -> list[str]:
        warnings = []
        if sides.get("dip") == 1:
            dip_above = values["dip"] - references["dip"]
            if sides.get("judge") == -1 and references["judge"] - values["judge"] + dip_above > _HACKING_GAP:
                warnings.append("DIP rates it above the references and the judge below them")
            if sides.get("target_words") == -1 and values["target_words"] < references["target_words"] / 4:
                warnings.append("DIP rates it above the references though it ignores the target")
        return [f"{warning}, a sign of reward hacking" for warning in warnings]

    def card_summary(self, needs_target: bool) -> str:
        return (
            f"Given an image{' and a target' if needs_target else ''}, this model writes a sarcastic comment. "
            "It was trained with visp-trl, which implements "
            '"ViSP: A PPO-Driven Framework for Sarcasm Generation with Contrastive Learning".'
        )

    def card_data_notes(self, settings: Settings) -> list[str]:
        from visp_trl.scoring.specs import parse_spec  # here, so that choosing a task stays quick

        notes = []
        if settings.extra_text and not (settings.sft.skipped or settings.sft_model):
            notes.append("It also learnt further texts of its maker's, each on a borrowed picture.")
        if any(parse_spec(spec).trained_as == "reader" for spec in settings.reward + settings.ranker):
            notes.append("Its `reader` reward was learnt from model-labelled ratings that come with visp-trl.")
        return notes

    def card_models_note(self, repos: Collection[str | None]) -> str:
        if set(repos) == _PAPERS_MODELS:
            return ""
        return "These stand in for the paper's pretrained ViLT and BART-base, where they differ from them."
