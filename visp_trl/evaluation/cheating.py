"""Signs that a score was earned by copying or by repeating one phrase."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from visp_trl.data.leaks.near_duplicates import is_short
from visp_trl.data.rows import Row
from visp_trl.data.text import ngrams, text_key, words
from visp_trl.evaluation.columns import column, having
from visp_trl.evaluation.diversity import commonest_opening, distinct_n
from visp_trl.evaluation.statistics import Measure, mean, ratio

IMPLEMENTATIONS = {
    "distinct_1": "distinct words over all words",
    "distinct_2": "distinct word pairs over all word pairs",
    "commonest_opening": "share of comments with the commonest first three words",
    "target_words": "share of the target's words that the comment holds",
    "prompt_copying": "share of the comment's words that are in the target or the image's text",
    "training_copying": "share of the comment's 4-grams that are in a training post",
    "training_duplicates": "share of comments that equal a training post, short answers aside",
    "words": "mean words in a comment",
}
_TEMPLATE_SHARE = 0.25
_COPY_SHARE = 0.5
# On a few hundred posts, chance alone parts the two detectors by a few hundredths.
_HACKING_GAP = 0.1


def variety(texts: Sequence[str]) -> dict[str, float]:
    """These depend on the size of the set, and a resample repeats posts, so they get no interval."""
    return {
        "distinct_1": distinct_n(texts, 1),
        "distinct_2": distinct_n(texts, 2),
        "commonest_opening": commonest_opening(texts)[1],
    }


class CopyScorer:
    def __init__(self, rows: Sequence[Row], training: Sequence[Row]) -> None:
        self.rows = rows
        self.has_target, self.has_ocr = having(rows, "target").any(), having(rows, "ocr").any()
        self.targets = [set(words(target)) for target in column(rows, "target")]
        self.prompts = [{*own, *words(ocr)} for own, ocr in zip(self.targets, column(rows, "ocr"), strict=True)]
        comments = list(filter(None, column(training, "text")))
        self.known_texts = {text_key(text) for text in comments}
        self.known_grams = {gram for text in comments for gram in ngrams(words(text), 4)}

    def __call__(self, texts: Sequence[str]) -> dict[str, Measure]:
        written = [words(text) for text in texts]
        lengths = [len(own) for own in written]
        named = [
            len(target & set(own)) / max(len(target), 1) for own, target in zip(written, self.targets, strict=True)
        ]
        copied = [sum(word in prompt for word in own) for own, prompt in zip(written, self.prompts, strict=True)]
        measures = {}
        if self.has_target:
            measures["target_words"] = ratio(named, [bool(target) for target in self.targets])
        if self.has_target or self.has_ocr:
            measures["prompt_copying"] = ratio(copied, lengths)
        measures["words"] = mean(lengths)
        if self.known_texts:
            grams = [ngrams(own, 4) for own in written]
            seen = [sum(gram in self.known_grams for gram in own) for own in grams]
            measures["training_copying"] = ratio(seen, [len(own) for own in grams])
            measures["training_duplicates"] = mean(
                [
                    text_key(text) in self.known_texts and not is_short(text, row)
                    for text, row in zip(texts, self.rows, strict=True)
                ]
            )
        return measures


def warnings_for(own: Mapping[str, float], references: Mapping[str, float], posts: int) -> list[str]:
    """What a reader should know before believing a system's scores."""
    # Every comparison with an undefined figure is false.
    own, references = (defaultdict(lambda: math.nan, values) for values in (own, references))
    found = []
    if own["words"] == 0:
        found.append("its comments have no words")
    elif own["commonest_opening"] > max(_TEMPLATE_SHARE, 2 / posts, 2 * references["commonest_opening"]):
        found.append(f"{own['commonest_opening']:.0%} of its comments open with the same three words, like a template")
    if own["distinct_2"] < references["distinct_2"] / 2:
        found.append("its comments are under half as varied as the references (distinct-2)")
    if own["prompt_copying"] > max(_COPY_SHARE, 2 * references["prompt_copying"]):
        found.append(f"{own['prompt_copying']:.0%} of its words are copied from the prompt")
    if own.get("training_duplicates", 0) > max(_TEMPLATE_SHARE, references.get("training_duplicates", 0)):
        found.append(f"{own['training_duplicates']:.0%} of its comments are training posts")
    if "dip" in own and own["dip"] > references["dip"]:
        judged_below = references.get("judge", 0) - own.get("judge", 0)
        if judged_below > 0 and judged_below + own["dip"] - references["dip"] > _HACKING_GAP:
            found.append("DIP rates it above the references and the judge below them, a sign of reward hacking")
        if own["target_words"] < references["target_words"] / 4:
            found.append("DIP rates it above the references though it ignores the target, a sign of reward hacking")
    return found
