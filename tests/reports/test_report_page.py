"""The report's page, as a browser shows it."""

import re

import pytest
from browser import DESKTOP, PHONE, chromium, opened, scrolls_sideways  # noqa: F401
from files import write_lines
from made_reports import quiz, report_on, reported
from smoke_runs import report_in

from visp_trl.data.descriptions import description_card
from visp_trl.evaluation.statistics import reward_lead
from visp_trl.generation.selection import Candidate
from visp_trl.reports.predictions import Predictions
from visp_trl.reports.report import Metadata, RewardLeads
from visp_trl.reports.scored_rows import ScoredRows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tab(chromium):  # noqa: F811
    with opened(chromium) as page:
        yield page


@pytest.fixture
def show(tab):
    def open_report(folder, size=DESKTOP):
        tab.set_viewport_size(size)
        tab.set_content((folder / "report.html").read_text())
        tab.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        return tab

    return open_report


@pytest.fixture(scope="module")
def good_run(tmp_path_factory):
    """A run that raised its reward, and is further from the references than the template is."""
    folder = tmp_path_factory.mktemp("good")
    rows = [
        {"id": str(n), "image": description_card(f"Seat {n} on a plane"), "target": "the legroom"}
        | {"text": f"This legroom{n % 2 * ' again'}, i just love it, {n}. thanks for the great day"}
        for n in range(12)
    ]
    texts = [f"Row{n} fits{n} knees{n}" for n in range(12)]
    systems = {"model": texts, "one sample before GRPO": ["Nice."] * 12, "one sample after GRPO": ["Nice."] * 12}
    ranked = [[Candidate(text, 2), Candidate("Nice.", 1), Candidate("Nice.", 1)] for text in texts]
    gain = RewardLeads(is_training_reward=True, gain=reward_lead([1.0] * 12, [0.0] * 12, seed=0))
    metadata = Metadata(policy="A stand-in", algorithm="GRPO", rewarded_by=["reader"], reward=gain)
    log = [{"stage": "sft", "step": 1, "loss": 3.0}, {"stage": "sft", "step": 1, "eval_loss": 3.5}]
    log = write_lines(folder / "metrics.jsonl", log)
    report_on(Predictions(ScoredRows(rows, "test"), systems, ranked, metadata=metadata, training_log=log), folder)
    return folder


def test_a_good_run_opens_with_its_purpose_and_has_no_warning(show, good_run):
    assert report_in(good_run)["differences"]["template"]["bleu4"]["interval"][1] < 0
    page = show(good_run)
    assert re.match(
        r"Good\s+The run was to raise the reward \(reader\)", page.locator(".findings li").first.inner_text()
    )
    assert page.locator(".warning, .tone.bad, .tone.mixed").count() == 0


def test_a_baseline_is_called_that_and_the_template_is_quoted(show, good_run, run):
    assert "“i just love {target}. thanks <user> for the great day!”" in show(good_run).inner_text(".findings")
    page = show(run)
    page.evaluate("document.querySelectorAll('.example > :not(small)').forEach(quote => quote.remove())")
    ours = page.inner_text("body").replace("a sarcastic comment", "")
    assert "trivial baseline" in ours and not re.findall(r"(?i)\b(floor|post|comment|picture|second stage)s?\b", ours)


def test_a_description_is_shown_as_text(show, good_run):
    first = show(good_run).locator(".example").first
    assert first.locator("img").count() == 0 and "Seat 0 on a plane" in first.locator(".description").inner_text()


def test_the_validation_loss_is_given_and_plotted(show, good_run, run):
    loss = report_in(run)["stages"]["sft"]["validation"]["loss"]
    assert f"Supervised fine-tuning {loss:.2f}" in show(run).inner_text("#validation")
    assert show(good_run).get_by_alt_text("Loss in training and validation").count() == 1


def test_equal_completions_are_shown_once(show, good_run):
    first = show(good_run).locator(".example").first
    assert first.locator(".others dt").last.inner_text() == "one sample before GRPO; one sample after GRPO"
    assert first.locator("li").all_inner_texts() == ["Row0 fits0 knees0 2.00", "Nice. 1.000 (2 times)"]


def test_another_determiner_still_names_the_target(show, good_run):
    page = show(good_run)
    assert page.locator("tr", has_text="reference holds the target").locator("td").nth(1).inner_text() == "12"
    assert "lacks the target" not in page.inner_text("body")


def test_answers_come_first_and_the_wrong_ones_lead_the_gallery(show, posts, tmp_path):
    report_on(quiz(posts), tmp_path, report_by=["level"])
    page = show(tmp_path, PHONE)
    assert page.locator("h2").all_inner_texts()[:4] == ["Held-out answers", "Verdict", "By Level", "Gallery"]
    assert page.inner_text("#headline .subject").split()[:2] == ["GRPO", "0.900"] and not scrolls_sideways(page)
    shown = [page.locator(part).all_inner_texts()[:3] for part in (".prompt dd", ".answer dd", ".completion")]
    assert shown == [["Question 18?", "Question 19?", "Question 0?"], ["no", "no", "yes"], ["maybe", "maybe", "yes"]]


def test_a_row_may_be_a_chat_with_no_image_or_several(show, posts, tmp_path):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Which is wetter?"}]
    rows = [
        {"id": "two", "prompt": turns, "images": [row["image"] for row in posts[:2]]},
        {"id": "none", "prompt": "Hi"},
    ]
    reported({"mine": ["The first.", "Hello."]}, rows, tmp_path)
    two, none = show(tmp_path).locator(".example").all()
    assert (two.locator("img").count(), none.locator("img").count()) == (2, 0)
    assert two.locator(".prompt").inner_text().split("\n") == ["system", "Be brief.", "user", "Which is wetter?"]


def test_the_page_fits_a_phone_asks_for_nothing_and_keeps_text_as_text(tab, show, run, posts, tmp_path):
    markup = "<img src=gone.png><script>document.title = 'ran'</script>" + "w" * 200
    rows = [row | {"target": markup, "source": markup} for row in posts[:10]]
    reported({markup: [markup] * 10, "other": [row["text"] for row in rows]}, rows, tmp_path, report_by=["source"])
    asked = []
    tab.on("request", lambda request: asked.append(request.url))
    for folder, headings in ((run, ["Gallery"]), (tmp_path, ["By source", "Gallery"])):
        show(folder, PHONE)
        assert tab.locator("h2").all_inner_texts()[: len(headings) + 2] == ["Verdict", *headings, "Scores"]
        assert not scrolls_sideways(tab)
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert tab.locator(".completion").first.inner_text() == markup and tab.locator("script").count() == 0
    assert not [url for url in asked if not url.startswith("data:")]
