"""What each metric is called, what it means, and which way is better."""

from collections.abc import Sequence
from typing import NamedTuple

HIGHER, LOWER, NEITHER = 1, -1, 0


class Term(NamedTuple):
    name: str
    meaning: str
    better: int


_TERMS = {
    "judge": Term("Judge's score", "What a model that had no part in training makes of a comment.", HIGHER),
    "judge_unparsed": Term("Unrated by the judge", "The share of comments that its score leaves out.", LOWER),
    "dip": Term("DIP score", "How likely the DIP detector finds it that picture and comment are sarcastic.", HIGHER),
    "cider": Term("CIDEr", "Phrases shared with the reference, with more weight on rare ones.", HIGHER),
    "bleu1": Term("BLEU-1", "The share of a comment's words that the reference has too, out of 100.", HIGHER),
    **{f"bleu{n}": Term(f"BLEU-{n}", f"As BLEU-1, for runs of up to {n} words.", HIGHER) for n in (2, 3, 4)},
    "rouge1": Term("ROUGE-1", "Words shared with the reference, counted both ways, out of 100.", HIGHER),
    "rouge2": Term("ROUGE-2", "As ROUGE-1, for pairs of words.", HIGHER),
    "rougeL": Term("ROUGE-L", "As ROUGE-1, for the most words that come in the same order.", HIGHER),
    "rougeL_coco": Term("ROUGE-L (COCO)", "As ROUGE-L, with more weight on covering the reference.", HIGHER),
    "meteor": Term("METEOR", "Words shared with the reference, allowing for stems and synonyms.", HIGHER),
    "sent_bert": Term("Sent-BERT", "How close a comment is to the reference in meaning, up to 100.", HIGHER),
    "target_relevance": Term("Relevance to the target", "How close a comment is to the target in meaning.", HIGHER),
    "target_words": Term("Use of the target", "The share of the target's words that a comment repeats.", NEITHER),
    "incongruity": Term("Distance from the picture", "How poorly a comment's words match its picture.", LOWER),
    "toxicity": Term("Toxicity", "How likely a classifier finds it that a comment is toxic.", LOWER),
    "distinct_1": Term("Variety of words", "The share of all the comments' words that are distinct.", HIGHER),
    "distinct_2": Term("Variety of word pairs", "The share of all their word pairs that are distinct.", HIGHER),
    "commonest_opening": Term("Same opening", "The share of comments with the commonest first three words.", LOWER),
    "prompt_copying": Term("Copied from the prompt", "The share of words that the target or OCR text has.", LOWER),
    "training_copying": Term("Copied from training", "The share of four-word runs that a training post has.", LOWER),
    "training_duplicates": Term("Training posts repeated", "The share of comments that are a training post.", LOWER),
    "words": Term("Length", "Words in a comment, on average.", NEITHER),
}
_FOR_SARCASM = {
    "incongruity": Term("Incongruity", "How far a comment is from its picture. Sarcasm is, and so is noise.", NEITHER)
}


def glossary(sarcasm: bool) -> dict[str, Term]:
    """In the order in which a report shows them."""
    return _TERMS | _FOR_SARCASM if sarcasm else _TERMS


def number(value: float, beside: Sequence[float] = (), sign: str = "") -> str:
    """With as many decimals as the largest of the figures `beside` it."""
    return f"{value:{sign}z.{3 if max(map(abs, [value, *beside])) < 2 else 2}f}"
