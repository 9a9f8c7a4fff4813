"""What each metric is called, what it means, which way is better, and why it may have no value."""

import math

from visp_trl.data.task import HIGHER, LOWER, NEITHER, Task, Term
from visp_trl.evaluation.statistics import Values

DETECTOR = "dip"
"""The kind of reward model that `--detector` names, and the key of the metric that a task may make of it."""

_JUDGE_TERMS = {
    "judge": Term("Judge's score", "What a model that had no part in training makes of a completion.", HIGHER),
    "judge_unparsed": Term("Unrated by the judge", "The share of completions that its score leaves out.", LOWER),
}
_TERMS = {
    "cider": Term("CIDEr", "Phrases shared with the reference, with more weight on rare ones.", HIGHER),
    "bleu1": Term("BLEU-1", "The share of a completion's words that the reference has too, out of 100.", HIGHER),
    **{f"bleu{n}": Term(f"BLEU-{n}", f"As BLEU-1, for runs of up to {n} words.", HIGHER) for n in (2, 3, 4)},
    "rouge1": Term("ROUGE-1", "Words shared with the reference, counted both ways, out of 100.", HIGHER),
    "rouge2": Term("ROUGE-2", "As ROUGE-1, for pairs of words.", HIGHER),
    "rougeL": Term("ROUGE-L", "As ROUGE-1, for the most words that come in the same order.", HIGHER),
    "rougeL_coco": Term("ROUGE-L (COCO)", "As ROUGE-L, with more weight on covering the reference.", HIGHER),
    "meteor": Term("METEOR", "Words shared with the reference, allowing for stems and synonyms.", HIGHER),
    "sent_bert": Term("Sent-BERT", "How close a completion is to the reference in meaning, up to 100.", HIGHER),
    "target_relevance": Term("Relevance to the target", "How close a completion is to the target in meaning.", HIGHER),
    "target_words": Term("Use of the target", "The share of the target's words that a completion repeats.", NEITHER),
    "incongruity": Term("Distance from the image", "How poorly a completion's words match its image.", LOWER),
    "toxicity": Term("Toxicity", "How likely a classifier finds it that a completion is toxic.", LOWER),
    "distinct_1": Term("Variety of words", "The share of all the completions' words that are distinct.", HIGHER),
    "distinct_2": Term("Variety of word pairs", "The share of all their word pairs that are distinct.", HIGHER),
    "commonest_opening": Term("Same opening", "The share of completions with the commonest first three words.", LOWER),
    "prompt_copying": Term("Copied from the prompt", "The share of words that the target or OCR text has.", LOWER),
    "training_copying": Term("Copied from training", "The share of four-word runs that a training example has.", LOWER),
    "training_duplicates": Term(
        "Training examples repeated", "The share of completions that are a training example.", LOWER
    ),
    "words": Term("Length", "Words in a completion, on average.", NEITHER),
}
_WHY_UNDEFINED = {
    **dict.fromkeys(("bleu1", "rouge1", "rougeL", "rougeL_coco", "meteor"), "no reference has a word"),
    **{f"bleu{n}": f"no reference has {n} words" for n in (2, 3, 4)},
    "rouge2": "no reference has 2 words",
    "cider": "it weighs words by how few references hold them, and needs two that differ",
    **dict.fromkeys(("distinct_1", "prompt_copying"), "no completion has a word"),
    "distinct_2": "no completion has 2 words",
    "training_copying": "no completion has 4 words",
    "target_words": "no target has a word",
}


def glossary(task: Task) -> dict[str, Term]:
    """The term for each metric of a task, in the order in which a report shows them."""
    return _JUDGE_TERMS | {metric: task.terms[metric] for metric in task_metrics(task)} | _TERMS | dict(task.terms)


def task_metrics(task: Task) -> list[str]:
    """The keys of the metrics that a task adds to the shared ones, and that it is judged by."""
    return [metric for metric, term in task.terms.items() if term.is_goal and metric not in _JUDGE_TERMS | _TERMS]


def headline_metrics(task: Task) -> list[str]:
    """The keys of the metrics that a summary table shows."""
    return ["bleu1", "bleu4", "cider", *task_metrics(task), "judge", "distinct_2", "commonest_opening"]


def why_undefined(values: Values) -> dict[str, str]:
    """A sentence for each metric whose value is NaN."""
    return {
        metric: f"It is undefined here: {_WHY_UNDEFINED.get(metric, 'its model gave no number')}."
        for metric, value in values.items()
        if math.isnan(value)
    }
