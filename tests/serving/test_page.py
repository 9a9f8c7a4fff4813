"""The page of `visp serve`, in a browser."""

import base64
import io
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from browser import PHONE, chromium, scrolls_sideways, tab  # noqa: F401
from files import read_lines
from markupsafe import Markup
from PIL import Image
from playwright.sync_api import expect
from servers import Gate, data_url, served, wait_until
from tiny_models import tiny_policy, tiny_vlm

from visp_trl import SarcasmGenerator, UserError, load_rewards
from visp_trl.context import extraction
from visp_trl.generation.selection import Candidate
from visp_trl.scoring.ranker import SavedReward
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.serving import page as page_module
from visp_trl.serving.feedback import FeedbackFile
from visp_trl.serving.prompts import typed_fields
from visp_trl.serving.rounds import Round, generate_round
from visp_trl.serving.views import EXAMPLES
from visp_trl.storage import cache_dir

# ruff: noqa: F811

MARKUP = "<b>bold</b> **stars** ${1 + 1} {{value}} `tick`"
SEND = """([kind, name, content]) => {
    const data = new DataTransfer();
    data.items.add(new File([Uint8Array.from(atob(content), (one) => one.charCodeAt(0))], name));
    const options = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
    document.querySelector(".picture-box").dispatchEvent(
        kind === "drop" ? new DragEvent(kind, options) : new ClipboardEvent(kind, options));
}"""


def send(tab, kind, path):
    tab.evaluate(SEND, [kind, path.name, base64.b64encode(path.read_bytes()).decode()])


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def shown_size(tab):
    address = tab.locator(".picture-box img:visible").get_attribute("src")
    return Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).size


def excited(policy, prompts_seen):
    """Its comments differ in their number of `!`, which is their score. No reward applies to the one with none."""
    model, processor = policy
    processor.decode = lambda ids: [MARKUP + "!" * index for index in range(len(ids))]

    def excitement(prompts, completions, **_):
        prompts_seen.extend(prompts)
        return [text.count("!") or None for text in completions]

    return SarcasmGenerator(model, processor, excitement, "no")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One server for most tests: a model that reads text, ranks by two weighted rewards, and collects preferences."""
    folder = tmp_path_factory.mktemp("page")
    model, processor = tiny_policy(extractors={"ocr": "rapidocr"})
    processor.decode = lambda ids: [f"What a {word} day it is" for word in ("great", "fine", "wet", "long", "grey")]
    ranker = load_rewards(["freshness=0.8", "coverage", "length_fit=2"], options={"length_fit": {"max_words": 4}})
    gate = Gate(generator := SarcasmGenerator(model, processor, ranker, "no"))
    Image.new("RGB", (80, 40), "red").save(photo := folder / "plane.png")
    with served(generator, FeedbackFile(file := folder / "liked.jsonl")) as address:
        yield SimpleNamespace(address=address, generator=generator, gate=gate, file=file, photo=photo)


@pytest.fixture
def site(shared, tab, monkeypatch):
    monkeypatch.setattr(extraction, "_build", lambda *_: lambda images: ["GATE CLOSED"])
    shared.file.write_text("")
    shared.gate.rows.clear()
    shared.gate.is_open.set()
    tab.goto(shared.address)
    return shared


def target_box(tab):
    return tab.get_by_label("Target", exact=True)


def write(tab, site, target="a wet day"):
    send(tab, "drop", site.photo)
    target_box(tab).fill(target)
    press(tab, "Write")
    expect(tab.locator(".comment")).to_have_count(5)


def pairs(file):
    return [(line["chosen"], line["rejected"]) for line in read_lines(file)]


@pytest.mark.slow
def test_saved_stands_beside_what_is_saved_and_nowhere_else(tab, site):
    write(tab, site)
    top, second, *_ = tab.locator(".comment").all_inner_texts()
    better, saved = tab.get_by_label("Or type a better one"), tab.locator(".item:has(.saved) > .text")
    tab.get_by_role("button", name="Pick as best").nth(1).click()
    expect(saved).to_have_text([second])
    better.fill("Mine")
    press(tab, "Save")
    expect(saved).to_have_text([second, "Mine"])
    expect(tab.get_by_text("Your comment is saved to liked.jsonl.")).to_be_in_viewport()
    expect(better).to_have_value("")
    better.fill("Not yet")
    expect(tab.locator("#improve")).not_to_contain_text("saved", ignore_case=True)
    assert pairs(site.file) == [(second, top), ("Mine", second)]
    tab.locator(".typed").get_by_role("button", name="Undo").click()
    expect(saved).to_have_text([second])
    expect(better).to_have_value("Not yet")
    assert pairs(site.file) == [(second, top)]


@pytest.mark.slow
def test_a_pick_stays_in_view_and_can_be_copied_and_undone(tab, site):
    tab.set_viewport_size(PHONE)
    write(tab, site)
    texts, item = tab.locator(".comment").all_inner_texts(), tab.locator(".item").nth(1)
    item.evaluate("item => item.scrollIntoView({block: 'center'})")
    before = item.bounding_box()["y"]
    item.get_by_role("button", name="Pick as best").click()
    expect(item.get_by_role("status")).to_be_in_viewport(ratio=1)
    assert item.bounding_box()["y"] == before
    item.get_by_role("button", name="Copy").click()
    expect(item.locator(".copy")).to_have_text("Copied")
    assert tab.evaluate("navigator.clipboard.readText()") == texts[1]
    press(tab, "Undo")
    expect(tab.get_by_role("status")).to_have_count(0)
    assert pairs(site.file) == []
    tab.get_by_role("button", name="Pick as best").nth(3).click()
    expect(tab.get_by_role("status")).to_have_count(1)
    assert pairs(site.file) == [(texts[3], texts[0])]


@pytest.mark.slow
def test_a_cut_connection_and_a_restart_lose_nothing(tab, site):
    with served(site.generator, FeedbackFile(site.file)) as address:
        tab.goto(address)
        write(tab, site)
    better = tab.get_by_label("Or type a better one")
    better.fill("My draft")
    for button in ("Save", "Write"):
        press(tab, button)
        expect(tab.locator(f":is(button, div):has-text('{button}') + [role=alert]")).to_contain_text(
            "cannot be reached"
        )
    expect(better).to_have_value("My draft")
    expect(tab.locator(".best")).to_be_visible()
    assert shown_size(tab) == (80, 40)
    with served(site.generator, FeedbackFile(site.file), port=urlsplit(address).port):
        press(tab, "Save")
        expect(tab.get_by_role("status")).to_be_visible()
        expect(tab.get_by_role("alert")).to_have_count(0)
    (line,) = read_lines(site.file)
    assert (line["chosen"], line["target"], line["ocr"]) == ("My draft", "a wet day", "GATE CLOSED")
    assert (site.file.parent / line["image"]).read_bytes() == site.photo.read_bytes()


@pytest.mark.slow
def test_an_examples_target_goes_with_it_and_a_typed_one_stays(tab, site):
    press(tab, "A cup of coffee")
    press(tab, "A cat")
    expect(target_box(tab)).to_have_value("the cat's enthusiasm")
    send(tab, "drop", site.photo)
    expect(target_box(tab)).to_have_value("")
    target_box(tab).fill("the legroom")
    press(tab, "A rocket")
    send(tab, "drop", site.photo)
    expect(target_box(tab)).to_have_value("the legroom")


@pytest.mark.slow
def test_a_phone_shows_the_work_and_then_the_answer_with_what_it_was_written_for(tab, site):
    tab.set_viewport_size(PHONE | {"height": 560})
    site.gate.is_open.clear()
    press(tab, "A cat")
    press(tab, "Write")
    expect(tab.locator("#progress")).to_have_text("Writing…")
    expect(tab.locator("#progress")).to_be_in_viewport(ratio=1)
    site.gate.is_open.set()
    for shown in (tab.locator(".best"), tab.get_by_text("GATE CLOSED"), tab.locator(".asked")):
        expect(shown).to_be_in_viewport(ratio=1)
    target_box(tab).fill("never sent")
    expect(tab.locator(".asked")).to_have_text("Target: the cat's enthusiasm")
    assert not scrolls_sideways(tab)


@pytest.mark.slow
def test_a_score_is_explained_and_adds_up(tab, site):
    write(tab, site, "wet weather")
    (stock,) = (
        WeightedSum(site.generator.ranker.rewards[:1])
        .score([{}], [""], ["What a wet day it is"], None)
        .parts["freshness"]
    )
    terms = f"0.8 × freshness ({stock:.3f}) + coverage (0.500) + 2 × length_fit (-0.200)"
    expected = f"Score {0.8 * stock + 0.5 - 0.4:.3f} = {terms}"
    expect(tab.locator(".best .scores")).to_have_text(expected.replace("-", "−"))
    expect(tab.locator(".legend")).to_contain_text("higher is better")
    expect(tab.locator(".legend")).to_contain_text("freshness, weight 0.8. Penalises stock phrases")


@pytest.mark.slow
def test_a_saved_reader_is_explained(tab, site, monkeypatch):
    reader = SavedReward(name="reader", kind="learnt", weight=1).reward_class
    monkeypatch.setattr(type(site.generator.ranker.rewards[1].function), "code", object.__new__(reader))
    write(tab, site)
    expect(tab.locator(".legend")).to_contain_text("how well a reader would rate the comment")


@pytest.mark.slow
def test_a_pdf_is_called_one_and_the_formats_are_listed(tab, site, tmp_path):
    Image.new("RGB", (8, 8)).save(scan := tmp_path / "scan.pdf")
    send(tab, "drop", scan)
    formats = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC"
    expect(tab.get_by_role("alert")).to_have_text(f"The image scan.pdf is a PDF. Save it as {formats}.")


@pytest.mark.slow
def test_the_last_press_of_write_wins_and_a_pair_keeps_what_it_was_written_for(tab, site):
    def write_on(words):
        target_box(tab).fill(words)
        tab.locator("#write").click()
        wait_until(lambda: words in [row["target"] for row in site.gate.rows], lambda _: tab.wait_for_timeout(10))

    site.gate.is_open.clear()
    site.gate.ended.clear()
    press(tab, "A cat")
    write_on("the weather")
    write_on("my boss")
    tab.route("**/preview", lambda route: None)  # Write does not wait for it
    send(tab, "drop", site.photo)
    expect(tab.locator("#write")).to_have_text("Write")
    write_on("the colour")
    site.gate.is_open.set()
    expect(tab.locator(".asked .text")).to_have_text("the colour")
    target_box(tab).fill("never sent")
    tab.get_by_role("button", name="Pick as best").first.click()
    expect(tab.get_by_text("Your pick")).to_be_visible()
    assert [row["target"] for row in site.gate.ended] == ["the colour"]
    (line,) = read_lines(site.file)
    assert (line["target"], (site.file.parent / line["image"]).read_bytes()) == ("the colour", site.photo.read_bytes())


@pytest.mark.slow
def test_another_sites_page_cannot_drive_the_server_or_frame_it(tab, site):
    class OtherSite(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f"<link rel=icon href=data:,><iframe src='{site.address}'></iframe>".encode())

    image = {"type": "image_url", "image_url": {"url": data_url("red")}}
    body = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "it"}]}]}
    post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body: JSON.stringify(body)}).catch(String)"
    tab.evaluate(post, [f"{site.address}/v1/chat/completions", body])
    assert len(site.gate.rows) == 1  # from our own page
    with HTTPServer(("127.0.0.1", 0), OtherSite) as other:
        Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        tab.goto(f"http://127.0.0.1:{other.server_port}")
        other.shutdown()
    tab.evaluate(post, [f"{site.address}/v1/chat/completions", body])
    assert len(site.gate.rows) == 1 and "Write" not in tab.frames[1].content()


@pytest.mark.slow
def test_trying_a_model_and_storing_nothing(tab, posts, tmp_path, monkeypatch):
    prompts = []
    generator = excited(tiny_policy(controls=["length"], extractors={"ocr": "rapidocr"}), prompts)
    monkeypatch.setenv("VISP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(page_module, "MAX_PICTURE_BYTES", 10**6)
    (broken := tmp_path / "broken.jpg").write_text("no picture")
    (large := tmp_path / "large.png").write_bytes(bytes(10**6 + 1))
    Image.new("RGB", (80, 40), "red").save(heic := tmp_path / "phone.HEIC", "HEIF")
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (90, 30)).save(turned := tmp_path / "turned.jpg", exif=exif)
    alert, comments, read = tab.get_by_role("alert"), tab.locator(".comment"), tab.locator(".read")

    with served(generator) as address:
        tab.goto(address)
        expect(tab.get_by_role("heading", name="Sarcastic comments")).to_be_visible()
        press(tab, "Write")
        expect(alert).to_have_text("Drop in a picture first.")
        with tab.expect_file_chooser() as choosing:
            tab.locator(".picture-box").click()
        choosing.value.set_files(posts[0]["image"])
        expect(tab.get_by_alt_text("Your picture")).to_be_visible()
        press(tab, "Write")
        expect(alert).to_contain_text("The target is empty")

        target_box(tab).fill("the train")
        tab.get_by_label("short").check()
        press(tab, "Write")
        expect(comments).to_have_text([MARKUP + "!" * count for count in (4, 3, 2, 1, 0)])
        scores = [f"Score {count}.000 (excitement)" for count in (4, 3, 2, 1)]
        expect(tab.locator(".scores")).to_have_text([*scores, "No score, since no reward applies"])
        expect(tab.locator(".best .comment")).to_have_text([MARKUP + "!!!!"])
        expect(read).to_contain_text(posts[0]["ocr"].split()[0], ignore_case=True)
        assert "the train" in prompts[0] and "Length: short." in prompts[0]
        expect(tab.locator(".results button:visible")).to_have_text(["Copy"] * 5)
        tab.locator(".best .copy").click()
        expect(tab.locator(".best .copy")).to_have_text("Copied")
        assert tab.evaluate("navigator.clipboard.readText()") == MARKUP + "!!!!"

        send(tab, "drop", broken)
        expect(alert).to_contain_text(
            "The image broken.jpg is damaged, or not in a known image format. Save it as JPEG"
        )
        expect(comments.or_(read).or_(tab.locator(".picture-box img:visible"))).to_have_count(0)
        press(tab, "Write")
        expect(alert).to_have_text("Drop in a picture first.")
        send(tab, "paste", heic)
        assert shown_size(tab) == (80, 40)
        send(tab, "drop", large)
        expect(alert).to_have_text("large.png is too large. The limit is 1 MB.")
        send(tab, "drop", turned)
        assert shown_size(tab) == (30, 90)

        assert tab.evaluate("localStorage.length + sessionStorage.length") == 0
        assert list(tmp_path.glob("visp-serve*")) == [path for path in cache_dir().rglob("*") if path.is_file()] == []


@pytest.mark.slow
def test_feedback_behind_a_key_on_a_vision_language_model_with_its_own_prompt_on_a_phone(tab, tmp_path):
    prompts, file = [], tmp_path / "new" / "liked.jsonl"
    policy = tiny_vlm(extractors={}, prompt_template="<i>Praise</i> {target} for {reader}.", needs_target=False)
    comments, better = tab.locator(".comment"), tab.get_by_label("Or type a better one")

    with served(excited(policy, prompts), FeedbackFile(file), api_key="sesame") as address:
        tab.set_viewport_size(PHONE)
        tab.goto(address.replace("://", "://me:sesame@"))
        expect(tab.get_by_text("<i>Praise</i> {target} for {reader}.")).to_be_visible()
        assert "sarcas" not in tab.inner_text("body").lower()
        press(tab, "A cat")
        expect(tab.get_by_label("Target (optional)")).to_have_value("the cat's enthusiasm")
        press(tab, "Write")
        expect(tab.get_by_role("alert")).to_contain_text("The reader is empty")
        tab.get_by_label("Target (optional)").fill("")
        tab.get_by_label("Reader").fill("a vet")
        tab.get_by_label("Reader").press("Enter")
        expect(tab.locator(".best")).to_be_in_viewport(ratio=1)
        assert prompts[0] == "<i>Praise</i>  for a vet."
        assert not scrolls_sideways(tab) and not file.exists()

        better.fill('Purr "é"')
        tab.get_by_role("button", name="Pick as best").nth(2).click()
        expect(tab.get_by_role("status")).to_have_text("Your pick is saved to liked.jsonl.")
        expect(tab.get_by_role("button", name="Pick as best", disabled=False)).to_have_count(0)
        expect(better).to_have_value('Purr "é"')
        press(tab, "Save")
        expect(better).to_have_value("")

        press(tab, "A rocket")
        expect(comments).to_have_count(0)
        expect(better).to_be_hidden()
    lines = read_lines(file)
    assert [(file.parent / line.pop("image")).read_bytes() for line in lines] == [EXAMPLES[1].path.read_bytes()] * 2
    assert lines == [
        {"reader": "a vet", "chosen": MARKUP + "!!", "rejected": MARKUP + "!!!!"},
        {"reader": "a vet", "chosen": 'Purr "é"', "rejected": MARKUP + "!!"},
    ]


@pytest.mark.slow
def test_a_chat_model_takes_a_prompt_with_no_picture(tab, tmp_path):
    policy, file = tiny_vlm(extractors={}, prompt_template="{prompt}", needs_target=False), tmp_path / "liked.jsonl"
    with served(excited(policy, []), FeedbackFile(file)) as address:
        tab.goto(address)
        press(tab, "A cat")
        press(tab, "None")
        tab.get_by_label("Prompt").fill("Two\nlines")
        press(tab, "Write")
        tab.get_by_role("button", name="Pick as best").first.click()
        expect(tab.get_by_role("status")).to_be_visible()
    assert read_lines(file) == [{"prompt": "Two\nlines", "chosen": MARKUP + "!!!!", "rejected": MARKUP + "!!!"}]
    FeedbackFile(file)


@pytest.mark.slow
def test_a_text_only_model_asks_for_no_picture(tab):
    policy = tiny_vlm("llama", extractors={}, prompt_template="{prompt}", needs_target=False)
    with served(excited(policy, prompts := [])) as address:
        tab.goto(address)
        assert "picture" not in tab.inner_text("body").lower()
        tab.get_by_label("Prompt").fill("Hello")
        press(tab, "Write")
        expect(tab.locator(".best")).to_be_visible()
    assert prompts[0] == "Hello"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"target": True}),
        ({"needs_target": False}, {"target": False}),
        ({"prompt_template": "Describe it. {ocr}", "needs_target": False}, {}),
        ({"prompt_template": "{tone} on {target}: {caption}"}, {"tone": True, "target": True}),
    ],
)
def test_the_boxes_are_those_that_the_prompt_needs(settings, expected):
    assert typed_fields(tiny_policy(**settings)[1]) == expected


def test_a_model_with_no_ranker_gives_several_comments_to_pick_from():
    generator, row = SarcasmGenerator(*tiny_policy(extractors={}, controls=["length"])), {"image": EXAMPLES[0].path}
    written = generate_round(generator, row | {"target": "it"}, 3, {"length": "long"})
    assert [candidate.score for candidate in written.candidates] == [None] * 3
    assert written.row == row | {"target": "it", "asked_length": "long"}
    with pytest.raises(UserError, match="256"):
        generate_round(generator, row | {"target": "rain " * 300}, 1, {})


def test_a_reward_that_does_not_apply_is_left_out_of_the_sum():
    page = page_module.Page(excited(tiny_policy(extractors={}), []), None)
    shown = page._shown(Round({"target": "it"}, [Candidate("a", 0.75, {"dip": 0.75, "<short>": None})]))
    assert "Score 0.750 (dip) · <short> does not apply" in Markup(shown["html"]).striptags()


def test_only_an_upload_is_opened_and_only_this_models_comments_are_judged(tmp_path):
    page = page_module.Page(excited(tiny_policy(extractors={}), []), FeedbackFile(file := tmp_path / "liked.jsonl"))
    Image.new("RGB", (8, 8)).save(private := tmp_path / "private.png")

    def pick(**row):
        shown = Round(row, [Candidate("a"), Candidate("b")])
        page.prefer(page_module.Preference(action="pick", round=shown), None)

    with pytest.raises(UserError, match="opens no path"):
        page.preview(page_module.Picture(url=str(private)), None)
    with pytest.raises(UserError, match="Reload the page"):
        pick(product="a kettle")
    pick(target="it", image=str(private))
    assert read_lines(file) == [{"target": "it", "chosen": "a", "rejected": "b"}]
