"""Comments in other scripts than English's, and metrics that their input leaves undefined."""

import math

import pytest
import torch
from pytest import approx
from rouge_score.rouge_scorer import RougeScorer

from visp_trl import SarcasmMetrics, UserError
from visp_trl.data.spelling import natural_spelling
from visp_trl.data.task import load_task
from visp_trl.data.text import copy_key, spaced_words, text_key, words
from visp_trl.evaluation.baselines import trivial_baselines
from visp_trl.evaluation.cheating import CopyScorer, warnings_for
from visp_trl.evaluation.diversity import variety
from visp_trl.evaluation.overlap import overlap_metrics
from visp_trl.evaluation.scorers import Scorers
from visp_trl.evaluation.statistics import defined, interval, resample_counts
from visp_trl.settings.schema import ReportSettings

SLOW = ["meteor", "sent_bert", "incongruity", "toxicity"]
# Each pair has no word in common.
PAIRS = {
    "Hindi": ("दिल दिन मिल सिर", "दाल दान माल सार"),
    "Thai": ("ดีมีปีสี", "ดูมูปูสู"),
    "Chinese": ("天气真好", "又下雨了"),
    "Arabic": ("يا له من يوم", "شكرا على هذا المطر"),
    "Vietnamese": ("mà bà là cà", "má bá lá cá"),
    "emoji": ("🙄👏🎉👍🏽", "😍🌧️🇮🇳👍🏿"),
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It's 5_000 café #Mondays ©", ["it", "s", "5", "000", "café", "mondays"]),
        ("वाह, क्या दिन है।", ["वाह", "क्या", "दिन", "है"]),
        ("ดีมาก", ["ดี", "ม", "า", "ก"]),
        ("又是Monday。", ["又", "是", "monday"]),
        ("يَوْم جميل؟", ["يَوْم", "جميل"]),
        ("great👍🏽👩‍💻🇮🇳🇬🇧❤️", ["great", "👍🏽", "👩‍💻", "🇮🇳", "🇬🇧", "❤"]),
    ],
)
def test_words_by_hand(text, expected):
    assert words(text) == expected


def test_the_papers_word_count_splits_only_unspaced_scripts_further():
    assert spaced_words("it's fine , 真好 दिन") == ["it's", "fine", ",", "真", "好", "दिन"]


@pytest.mark.parametrize(("first", "other"), PAIRS.values(), ids=list(PAIRS))
def test_a_script_survives_cleaning_keys_and_metrics(first, other):
    assert natural_spelling(f"{first} !") == f"{first}!"
    assert (
        text_key(f"{first}! #{words(first)[0]}" if first[0].isalpha() else f"{first}!")
        == text_key(first)
        != text_key(other)
    )

    copies, swapped = (overlap_metrics(texts, [first, other]) for texts in ([first, other], [other, first]))
    assert {name: measure.value() for name, measure in copies.items()} == approx(
        dict.fromkeys(copies, 100) | {"cider": 1000}
    )
    assert [measure.value() for measure in swapped.values()] == approx([0] * len(copies), abs=1e-6)
    assert variety([first, first, other]) == approx(
        {"distinct_1": 8 / 12, "distinct_2": 6 / 9, "commonest_opening": 2 / 3}
    )

    training = [{"target": text, "text": text} for text in (other, first)]
    rows = [{"target": " ".join(words(first)[:2])}]
    assert trivial_baselines(rows, training, load_task())["nearest"] == [first]
    values = {name: measure.value() for name, measure in CopyScorer(rows, training[:1])([first]).items()}
    assert values == {"target_words": 1, "prompt_copying": 0.5, "words": 4} | dict.fromkeys(
        ("training_copying", "training_duplicates"), 0
    )


def test_english_with_a_stray_accent_has_rouge_scores_own_figures():
    written, wanted = "what a lovely day", "what a lovely café " + "day after day " * 40 + "à la carte"
    theirs = RougeScorer(["rouge1", "rouge2", "rougeL"]).score(wanted, written)
    ours = overlap_metrics([written], [wanted])
    assert [ours[name].value() for name in theirs] == approx([100 * metric.fmeasure for metric in theirs.values()])


def test_another_emoji_makes_another_comment_of_the_same_post():
    assert text_key("Great day 🙄") == text_key("great day emoji_12") == text_key("Great day 😍")
    assert copy_key("Great day 🙄") == copy_key("great day! 🙄 #mondays") != copy_key("Great day 😍")
    assert text_key("真好 #天气#又下雨了") != text_key("真好 #天气#又下雪了")


def test_an_undefined_metric_is_missing_and_a_bad_score_is_zero():
    values = SarcasmMetrics().compute(predictions=["दिल"], references=["दाल"], targets=["?"], skip_metrics=SLOW)
    undefined = {"bleu2", "bleu3", "bleu4", "rouge2", "cider", "distinct_2", "target_words"}
    assert undefined <= values["missing"].keys() and not undefined & values.keys()
    assert "no reference has 4 words" in values["missing"]["bleu4"]
    assert (values["bleu1"], values["rouge1"]) == approx((0, 0), abs=1e-6)
    assert all(math.isnan(measure.value()) for measure in overlap_metrics(["", "!"], ["...", "?"]).values())


def test_an_interval_rests_on_the_resamples_where_the_metric_is_defined():
    texts = ["one two three four", "five"]
    bleu = overlap_metrics(texts, texts)["bleu4"]
    assert math.isnan(bleu.value([1])) and interval(bleu.resampled(resample_counts(2, 0))) == approx([100, 100])


def test_comments_without_words_get_a_warning_and_no_figure_for_copying():
    copying = CopyScorer([{"target": "rain"}], [])

    def values(text):
        return defined({name: measure.value() for name, measure in copying([text]).items()} | variety([text]))

    assert values("...") == {"target_words": 0, "words": 0, "commonest_opening": 1}
    assert warnings_for(values("..."), values("what lovely rain"), 1) == ["its completions have no words"]


def test_a_model_that_lacks_the_script_gives_no_score(posts):
    rows = [posts[0] | {"text": text} for text in PAIRS["Thai"]]
    models = {"sentence_model": "tiny:bert", "incongruity_model": "tiny:siglip"}
    settings = ReportSettings(skip_metrics=["meteor", "toxicity"], **models)
    scorers = Scorers(rows, [], settings, None, torch.device("cpu"), "no")
    assert all("cannot read these completions" in scorers.missing[name] for name in ("sent_bert", "incongruity"))
    assert not {"sent_bert", "incongruity"} & scorers(PAIRS["Thai"]).keys()


def test_the_evaluate_module_takes_a_cut_emoji_and_refuses_a_list():
    options = {"references": ["so fun"], "skip_metrics": SLOW}
    assert SarcasmMetrics().compute(predictions=["so\u00a0fun \ud83d"], **options)["rouge2"] == 100
    with pytest.raises(UserError, match="must be one text"):
        SarcasmMetrics().compute(predictions=[["so fun"]], **options)
