"""An image's URL is fetched only if the user asks, once, and within the limits."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from files import picture, write_lines

from visp_trl.data.examples import read_examples
from visp_trl.data.tables import image_sources
from visp_trl.errors import UserError


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A function that reads a row whose image is at a path of a local server, and the paths that were asked for."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("VISP_CACHE", str(tmp_path / "cache"))
    picture(tmp_path / "a.png", 0)
    (tmp_path / "page.html").write_text("Sign in")
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def read(path, **options):
            row = {"prompt": "Why?", "image": f"http://127.0.0.1:{server.server_port}/{path}"}
            return read_examples(write_lines(tmp_path / "urls.jsonl", [row]), **options)[0]

        yield read, asked
        server.shutdown()


def test_a_url_is_fetched_once_and_only_if_asked(site, tmp_path):
    read, asked = site
    with pytest.raises(UserError, match=r"line 1: .*--fetch_images"):
        read("a.png")
    assert asked == []
    for _ in range(2):
        assert Path(read("a.png", fetch_images=True)["image"]).read_bytes() == (tmp_path / "a.png").read_bytes()
    assert asked == ["/a.png"]


@pytest.mark.parametrize(
    ("path", "why"), [("gone.png", "answered 404"), ("page.html", "not in a known image"), ("a.png", "over the limit")]
)
def test_a_failed_fetch_is_a_bad_row_and_leaves_nothing(site, tmp_path, monkeypatch, path, why):
    monkeypatch.setattr(image_sources, "MAX_BYTES", 100)
    with pytest.raises(UserError, match=f"line 1: image http.*{path} .*{why}"):
        site[0](path, fetch_images=True)
    assert list((tmp_path / "cache" / "images").iterdir()) == []
