import shutil
import socket

import gradio
import pytest
from helpers import tiny_policy
from playwright.sync_api import expect, sync_playwright

from visp_trl import SarcasmGenerator, UserError
from visp_trl.serving import serve

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<b>bold</b> **stars**"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


@pytest.fixture
def served():
    model, processor = tiny_policy(lively=True, controls=["length"], extractors={"ocr": "rapidocr"})
    processor.decode = lambda ids: [MARKUP + "!" * index for index in range(len(ids))]
    prompts_seen = []

    def excitement(prompts, completions, **_):
        prompts_seen.extend(prompts)
        return [text.count("!") for text in completions]

    serve(SarcasmGenerator(model, processor, excitement, "no"), port := free_port())
    yield f"http://127.0.0.1:{port}", prompts_seen
    gradio.close_all(verbose=False)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
def test_the_page_in_a_browser(served, posts, tmp_path):
    address, prompts = served
    (broken := tmp_path / "broken.jpg").write_text("no picture")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        outside = []
        page.route(
            lambda url: not url.startswith(address), lambda route: (outside.append(route.request.url), route.abort())
        )
        page.goto(address)
        write = page.get_by_role("button", name="Write")
        write.click()
        expect(page.get_by_text("Drop in a picture first.")).to_be_visible()
        page.locator("input[type=file]").first.set_input_files(broken)
        expect(page.get_by_text("image broken.jpg is not in a known image format")).to_be_visible()

        page.reload()
        page.locator("input[type=file]").first.set_input_files(posts[0]["image"])
        expect(page.locator(".image-container img")).to_be_visible()
        write.click()
        expect(page.get_by_text("The target is empty.")).to_be_visible()
        page.get_by_label("Target").fill("the train")
        page.get_by_label("short").check()
        write.click()
        expect(page.get_by_text(MARKUP + "!!!!").last).to_be_visible()
        text = page.inner_text("body")
        assert text.rindex("4.000") < text.rindex("3.000") < text.rindex("0.000") and "excitement" in text
        read = page.get_by_label("Read from the picture").input_value()
    assert posts[0]["ocr"].split()[0].lower() in read.lower()
    assert "the train" in prompts[0] and "Length: short." in prompts[0]
    assert outside == []


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as holder, pytest.raises(UserError, match="Choose another --port"):
        serve(SarcasmGenerator(*tiny_policy()), holder.getsockname()[1])


def test_a_wrong_model_or_port(refused, tmp_path):
    assert "does not hold a saved policy" in refused("serve", "--model", tmp_path)
    assert "not a port" in refused("serve", "--model", tmp_path, "--port", 70000)
