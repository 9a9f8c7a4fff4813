"""Signs that a score was earned by copying or by repeating one phrase."""

import math
from collections import defaultdict
from collections.abc import Sequence

from visp_trl.data.leaks.near_duplicates import is_short
from visp_trl.data.rows import Row, column, having
from visp_trl.data.text import ngrams, text_key, words
from visp_trl.evaluation.statistics import MetricStats, Values, mean, ratio

IMPLEMENTATIONS = {
    "distinct_1": "distinct words over all words",
    "distinct_2": "distinct word pairs over all word pairs",
    "commonest_opening": "share of completions with the commonest first three words",
    "target_words": "share of the target's words that the completion holds",
    "prompt_copying": "share of the completion's words that are in the target or the image's text",
    "training_copying": "share of the completion's 4-grams that are in a training example",
    "training_duplicates": "share of completions that equal a training example, short answers aside",
    "words": "mean words in a completion",
}
_TEMPLATE_SHARE = 0.25
_COPY_SHARE = 0.5
_VARY = "Sample at a higher --temperature, or add the reward `variety`"
_UNDO = "Train for fewer steps, or with a reward against that"


class CopyScorer:
    """How much of the completions is copied from the prompts, or from the training examples."""

    def __init__(self, rows: Sequence[Row], training: Sequence[Row]) -> None:
        self.rows = rows
        self.has_target, self.has_ocr = having(rows, "target").any(), having(rows, "ocr").any()
        self.targets = [set(words(target)) for target in column(rows, "target")]
        self.prompts = [{*target, *words(ocr)} for target, ocr in zip(self.targets, column(rows, "ocr"), strict=True)]
        references = list(filter(None, column(training, "text")))
        self.known_texts = {text_key(text) for text in references}
        self.known_grams = {gram for text in references for gram in ngrams(words(text), 4)}

    def __call__(self, texts: Sequence[str]) -> dict[str, MetricStats]:
        tokenized = [words(text) for text in texts]
        lengths = [len(tokens) for tokens in tokenized]
        metrics = {}
        if self.has_target:
            pairs = zip(tokenized, self.targets, strict=True)
            named = [len(target.intersection(tokens)) / max(len(target), 1) for tokens, target in pairs]
            metrics["target_words"] = ratio(named, [bool(target) for target in self.targets])
        if self.has_target or self.has_ocr:
            pairs = zip(tokenized, self.prompts, strict=True)
            copied = [sum(word in prompt for word in tokens) for tokens, prompt in pairs]
            metrics["prompt_copying"] = ratio(copied, lengths)
        metrics["words"] = mean(lengths)
        if self.known_texts:
            all_grams = [ngrams(tokens, 4) for tokens in tokenized]
            seen = [sum(gram in self.known_grams for gram in grams) for grams in all_grams]
            metrics["training_copying"] = ratio(seen, [len(grams) for grams in all_grams])
            by_row = zip(texts, self.rows, strict=True)
            is_copy = [text_key(text) in self.known_texts and not is_short(text, row) for text, row in by_row]
            metrics["training_duplicates"] = mean(is_copy)
        return metrics


def warnings_for(values: Values, references: Values, examples: int) -> list[str]:
    """Signs that a system's scores mislead, from its metrics and the references' on that many examples."""
    # Every comparison with an undefined figure is false.
    values, references = (defaultdict(lambda: math.nan, known) for known in (values, references))
    warnings, share = [], values["commonest_opening"]
    if values["words"] == 0:
        warnings.append("its completions have no words")
    elif share > max(_TEMPLATE_SHARE, 2 / examples, 2 * references["commonest_opening"]):
        warnings.append(f"{share:.0%} of its completions open with the same three words, like a template. {_VARY}")
    if values["distinct_2"] < references["distinct_2"] / 2:
        warnings.append(f"its completions are under half as varied as the references (distinct-2). {_VARY}")
    if values["prompt_copying"] > max(_COPY_SHARE, 2 * references["prompt_copying"]):
        warnings.append(f"{values['prompt_copying']:.0%} of its words are copied from the prompt. {_UNDO}")
    if values["training_duplicates"] > max(_TEMPLATE_SHARE, references.get("training_duplicates", 0)):
        warnings.append(f"{values['training_duplicates']:.0%} of its completions repeat a training example. {_UNDO}")
    return warnings
