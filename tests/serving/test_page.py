"""The page of `visp serve`, in a browser."""

import base64
import io
import os
import signal
import socket
import time
from pathlib import Path
from queue import Queue

import pytest
from browser import PHONE, chromium, scrolls_sideways, tab  # noqa: F401
from files import read_lines
from markupsafe import Markup
from PIL import Image
from playwright.sync_api import expect
from tiny_models import tiny_policy, tiny_vlm

from visp_trl import SarcasmGenerator, UserError
from visp_trl.generation.selection import Candidate
from visp_trl.serving import page as page_module
from visp_trl.serving import server
from visp_trl.serving.feedback import FeedbackFile
from visp_trl.serving.rounds import Request, Round, generate_round, typed_fields
from visp_trl.serving.server import running, serve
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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


def send(tab, kind, path):
    tab.evaluate(SEND, [kind, path.name, base64.b64encode(path.read_bytes()).decode()])


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def shown_size(tab):
    address = tab.get_by_alt_text("Your picture").get_attribute("src")
    return Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).size


def excited(policy, prompts_seen):
    """Its comments differ in their number of `!`, which is their score. No reward applies to the one with none."""
    model, processor = policy
    processor.decode = lambda ids: [MARKUP + "!" * index for index in range(len(ids))]

    def excitement(prompts, completions, **_):
        prompts_seen.extend(prompts)
        return [text.count("!") or None for text in completions]

    return SarcasmGenerator(model, processor, excitement, "no")


@pytest.mark.slow
def test_trying_a_model_and_storing_nothing(tab, posts, tmp_path, monkeypatch):
    prompts = []
    generator = excited(tiny_policy(controls=["length"], extractors={"ocr": "rapidocr"}), prompts)
    monkeypatch.setenv("VISP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(page_module, "MAX_BYTES", 10**6)
    (broken := tmp_path / "broken.jpg").write_text("no picture")
    (large := tmp_path / "large.png").write_bytes(bytes(10**6 + 1))
    Image.new("RGB", (80, 40), "red").save(heic := tmp_path / "phone.HEIC", "HEIF")
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (90, 30)).save(turned := tmp_path / "turned.jpg", exif=exif)
    alert, comments, read = tab.get_by_role("alert"), tab.locator(".comment"), tab.locator(".read")

    with running(generator, free_port()) as address:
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

        tab.get_by_label("Target", exact=True).fill("the train")
        tab.get_by_label("short").check()
        press(tab, "Write")
        expect(comments).to_have_text([MARKUP + "!" * count for count in (4, 3, 2, 1, 0)])
        scores = [f"Score {count}.000 (excitement)" for count in (4, 3, 2, 1)]
        expect(tab.locator(".scores")).to_have_text([*scores, "No score (excitement)"])
        expect(tab.locator(".best .comment")).to_have_text([MARKUP + "!!!!"])
        expect(read).to_contain_text(posts[0]["ocr"].split()[0], ignore_case=True)
        assert "the train" in prompts[0] and "Length: short." in prompts[0]
        expect(tab.locator(".results button")).to_have_text(["Copy"])
        press(tab, "Copy")
        expect(tab.locator(".copy")).to_have_text("Copied")
        assert tab.evaluate("navigator.clipboard.readText()") == MARKUP + "!!!!"

        send(tab, "drop", broken)
        expect(alert).to_have_text("The image broken.jpg is damaged, or not in a known image format.")
        expect(comments.or_(read).or_(tab.get_by_alt_text("Your picture"))).to_have_count(0)
        press(tab, "Write")
        expect(tab.get_by_text("Drop in a picture first.")).to_be_visible()
        send(tab, "paste", heic)
        assert shown_size(tab) == (80, 40)
        send(tab, "drop", large)
        expect(alert).to_have_text("large.png was not uploaded. The limit is 1 MB.")
        send(tab, "drop", turned)
        assert shown_size(tab) == (30, 90)

        uploads = Path(os.environ["GRADIO_TEMP_DIR"])
        assert [path.read_bytes() for path in uploads.rglob("phone.*")] == [heic.read_bytes()]
        assert "the train" not in tab.evaluate("JSON.stringify([localStorage, sessionStorage])")
        tab.goto("about:blank")
    assert not uploads.exists()
    assert [path for path in cache_dir().rglob("*") if path.is_file()] == []


@pytest.mark.slow
def test_feedback_on_a_vision_language_model_with_its_own_prompt_on_a_phone(tab, tmp_path):
    prompts, file = [], tmp_path / "new" / "liked.jsonl"
    policy = tiny_vlm(extractors={}, prompt_template="<i>Praise</i> {target} for {reader}.", needs_target=False)
    comments, better = tab.locator(".comment"), tab.get_by_label("Or type a better one")

    with running(excited(policy, prompts), free_port(), FeedbackFile(file)) as address:
        tab.set_viewport_size(PHONE)
        tab.goto(address)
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
        expect(tab.locator(".results [role=status]")).to_have_text("Saved to liked.jsonl.")
        expect(tab.get_by_role("button", name="Pick as best")).to_have_count(0)
        expect(better).to_have_value('Purr "é"')
        press(tab, "Save")
        expect(better).to_have_value("")

        press(tab, "A rocket")
        expect(comments.or_(better)).to_have_count(0)
        tab.goto("about:blank")
    lines = read_lines(file)
    assert [(file.parent / line.pop("image")).read_bytes() for line in lines] == [EXAMPLES[1].path.read_bytes()] * 2
    assert lines == [
        {"reader": "a vet", "chosen": MARKUP + "!!", "rejected": MARKUP + "!!!!"},
        {"reader": "a vet", "chosen": 'Purr "é"', "rejected": MARKUP + "!!"},
    ]


@pytest.mark.slow
def test_the_last_press_of_write_wins_and_a_pair_keeps_what_it_was_written_for(tab, tmp_path, monkeypatch):
    started, allowed, file = Queue(), Queue(), tmp_path / "liked.jsonl"

    def held_up(generator, picture, fields, k, controls):
        started.put(about := f"{fields['target']} in {picture.name}")
        allowed.get(timeout=60)
        return Round({"image": str(picture), **fields}, [Candidate(f"{word} {about}") for word in ("Love", "Hate")])

    def write_on(words):
        target.fill(words)
        press(tab, "Write")

    def next_started():
        deadline = time.monotonic() + 60
        while started.empty() and time.monotonic() < deadline:
            tab.wait_for_timeout(50)  # the tab's requests move only while Playwright runs
        return started.get_nowait()

    def pick():
        tab.get_by_role("button", name="Pick as best").first.click()
        expect(tab.get_by_text("Your pick")).to_be_visible()

    monkeypatch.setattr(page_module, "generate_round", held_up)
    Image.new("RGB", (8, 8), "red").save(red := tmp_path / "red.png")
    target, best, uploads = tab.get_by_label("Target", exact=True), tab.locator(".best .comment"), []
    with running(SarcasmGenerator(*tiny_policy(extractors={})), free_port(), FeedbackFile(file)) as address:
        tab.goto(address)
        press(tab, "A cat")
        expect(target).to_have_value("the cat's enthusiasm")
        write_on("the weather")
        assert next_started() == "the weather in chelsea.png"
        with tab.expect_response(lambda response: "my boss" in (response.request.post_data or "")):
            write_on("my boss")
        allowed.put(True)
        assert next_started() == "my boss in chelsea.png"
        expect(tab.locator(".results")).to_have_text("Writing…")
        allowed.put(True)
        expect(best).to_have_text("Love my boss in chelsea.png")
        target.fill("never sent")
        expect(tab.locator(".asked .text")).to_have_text("my boss")
        pick()

        write_on("lunch")
        assert next_started() == "lunch in chelsea.png"
        tab.route("**/upload*", lambda route: uploads.append(route))
        with tab.expect_request("**/upload*"):
            send(tab, "drop", red)
        write_on("the colour")  # while the picture is still on its way
        allowed.put(True)
        uploads[0].continue_()
        assert next_started() == "the colour in red.png"
        allowed.put(True)
        expect(best).to_have_text("Love the colour in red.png")
        pick()

        write_on("the shade")
        assert next_started() == "the shade in red.png"
        press(tab, "A rocket")
        press(tab, "Write")
        allowed.put(True)
        assert next_started() == "another delayed launch in rocket.jpg"
        allowed.put(True)
        expect(best).to_have_text("Love another delayed launch in rocket.jpg")
        tab.goto("about:blank")
    assert [(line["target"], line["chosen"], (tmp_path / line["image"]).read_bytes()) for line in read_lines(file)] == [
        ("my boss", "Love my boss in chelsea.png", EXAMPLES[1].path.read_bytes()),
        ("the colour", "Love the colour in red.png", red.read_bytes()),
    ]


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
    generator = SarcasmGenerator(*tiny_policy(extractors={}, controls=["length"]))
    written = generate_round(generator, EXAMPLES[0].path, {"target": " it "}, 3, {"length": "long"})
    assert [candidate.score for candidate in written.candidates] == [None] * 3
    assert written.row == {"image": str(EXAMPLES[0].path), "target": "it", "asked_length": "long"}
    with pytest.raises(UserError, match="does not fit in a prompt of 256 tokens"):
        generate_round(generator, EXAMPLES[0].path, {"target": "rain " * 300}, 1, {})


def test_each_of_several_rewards_is_shown():
    comments = [Candidate("a", 1.5, {"dip": 0.75, "<short>": None})]
    page = page_module.Page(excited(tiny_policy(extractors={}), []), None, Path())
    shown = " ".join(
        Markup(page._results(page_module.Session(request=Request(None, {}, 1, {}, Round({}, comments)))))
        .striptags()
        .split()
    )
    assert "Score 1.500 · dip 0.750 · <short> does not apply" in shown


def test_only_an_upload_is_opened_and_only_the_comments_on_show_are_judged(tmp_path):
    generator, file = excited(tiny_policy(extractors={}), []), tmp_path / "liked.jsonl"
    page, visit = page_module.Page(generator, FeedbackFile(file), tmp_path / "uploads"), page_module.Session()
    Image.new("RGB", (8, 8)).save(tmp_path / "private.png")

    def event(**data):
        return page_module.gr.EventData(None, data | {"choice": 1})

    picture, _ = page.take_upload(visit, event(name="a.png", path=f"{tmp_path}/uploads/../private.png"))
    assert "was not uploaded" in picture and visit.image is None
    page.take_example(visit, event(place=0))
    page.take_request(visit, "it", 2)
    page.generate(visit)
    earlier = visit.round.id
    page.take_request(visit, "it", 2)
    page.generate(visit)
    assert "have been replaced" in page.prefer(visit, event(round=earlier, place=1, text=""))
    assert not file.exists()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_stops_the_server_and_removes_its_uploads(name, monkeypatch):
    number, folders = getattr(signal, name), []
    usual = signal.default_int_handler if name == "SIGINT" else lambda *_: pytest.fail("not caught")

    def on_start(*_, **__):
        folders.append(Path(os.environ["GRADIO_TEMP_DIR"]))
        signal.raise_signal(number)

    monkeypatch.setattr(server, "print", on_start, raising=False)
    before = signal.signal(number, usual)
    try:
        serve(SarcasmGenerator(*tiny_policy()), port := free_port())
        assert signal.getsignal(number) is usual
    finally:
        signal.signal(number, before)
    assert not folders[0].exists()
    socket.create_server(("127.0.0.1", port)).close()


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as holder, pytest.raises(UserError, match="Choose another --port"):
        serve(SarcasmGenerator(*tiny_policy()), holder.getsockname()[1])


def test_a_wrong_model_port_or_feedback_file(refused, tmp_path):
    assert "does not hold a saved policy" in refused("serve", "--model", tmp_path)
    assert "not a port" in refused("serve", "--model", tmp_path, "--port", 70000)
    assert "Name a .jsonl file" in refused("serve", "--model", tmp_path, "--feedback", tmp_path / "liked.csv")
