"""Where `visp serve` listens, whom it answers, and how it stops."""

import base64
import shutil
import signal
import socket
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai
import pytest
from servers import MODEL, served
from tiny_models import tiny_policy

from visp_trl import SarcasmGenerator, load_rewards
from visp_trl.scoring.ranker import save_ranker
from visp_trl.serving import server
from visp_trl.serving.access import Listener

KEY = "open:sesame"
POSTS = ["/v1/chat/completions", "/page/write", "/page/prefer", "/page/preview"]


@pytest.fixture(scope="module")
def generator():
    return SarcasmGenerator(*tiny_policy(extractors={}))


def status(address, path, **headers):
    """A POST that is let in gets 400, since it has no body."""
    with closing(HTTPConnection(urlsplit(address).netloc, timeout=60)) as connection:
        spelt = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("POST" if path in POSTS else "GET", path, headers=spelt)
        return connection.getresponse().status


def basic(credentials):
    return f"Basic {base64.b64encode(credentials.encode()).decode()}"


def test_only_our_own_page_and_programs_are_answered(generator):
    with served(generator) as address:
        for path in POSTS:
            assert status(address, path) == status(address, path, origin=address) == 400
            others = [{"origin": "http://site.test"}, {"origin": "null"}, {"sec_fetch_site": "same-site"}]
            assert [status(address, path, **headers) for headers in others] == [403] * 3
        assert [status(address, "/", host=name) for name in ("localhost:80", "[::1]:80", "127.0.0.1")] == [200] * 3
        for name in ("site.test", "127.0.0.1.site.test", "localhost.site.test:80"):
            assert {status(address, path, host=name, origin=f"http://{name}") for path in ["/", *POSTS]} == {403}


def test_a_key_guards_all_but_health(generator):
    with served(generator, api_key=KEY) as address:
        assert status(address, "/health") == 200
        assert {status(address, path) for path in ["/", "/page.js", "/v1/models", "/none", *POSTS]} == {401}
        wrong = ["Bearer open", "Bearer é", "Basic é", "Basic a", basic("me:open"), basic(KEY)]
        assert {status(address, "/", authorization=given) for given in wrong} == {401}
        assert status(address, "/", authorization=basic(f"me:{KEY}"), host="lab.test") == 200
        assert status(address, POSTS[1], authorization=basic(f"me:{KEY}"), origin="http://site.test") == 403
        with openai.OpenAI(base_url=f"{address}/v1", api_key=KEY) as client:
            assert client.models.list().data[0].id == MODEL
            with pytest.raises(openai.AuthenticationError, match="key is missing or wrong"):
                client.with_options(api_key="other").models.list()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_stops_the_server(name, generator, monkeypatch):
    number = getattr(signal, name)
    usual = signal.default_int_handler if name == "SIGINT" else lambda *_: pytest.fail("not caught")
    monkeypatch.setattr(server, "print", lambda *_, **__: signal.raise_signal(number), raising=False)
    before = signal.signal(number, usual)
    try:
        server.serve(generator, MODEL, listener := Listener())
        assert signal.getsignal(number) is usual
    finally:
        signal.signal(number, before)
    socket.create_server(("127.0.0.1", urlsplit(listener.url).port)).close()


def test_wrong_flags_are_refused_before_the_model_loads(refused, tmp_path, monkeypatch):
    monkeypatch.delenv("VISP_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as holder:
        command = ["serve", "--model", tmp_path, "--port", holder.getsockname()[1]]
        assert "in use. Choose another --port" in refused(*command)
    assert "does not hold a saved policy" in refused(*command)
    assert "not a port" in refused(*command, "--port", 70000)
    assert "Name a .jsonl file" in refused(*command, "--feedback", tmp_path / "liked.csv")
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    for host in ("0.0.0.0", "::", "", "lab.test"):
        assert "needs a key" in refused(*command, "--host", host)
    assert "cannot be empty" in refused(*command, "--host", "0.0.0.0", "--api_key", "")


def test_a_model_that_lacks_its_plugin_is_refused_at_the_start(run, visp, refused, tmp_path, monkeypatch):
    model = shutil.copytree(run / "model", tmp_path / "model", ignore=shutil.ignore_patterns("ranker*"))
    plugin = tmp_path / "brief.py"
    plugin.write_text("def reward(completions, **_):\n    return [-len(text) for text in completions]\n")
    save_ranker(load_rewards([str(plugin)]), model)
    served_ks = []
    monkeypatch.setattr(server, "serve", lambda generator, *_: served_ks.append(generator.decoding().k))
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = ["serve", "--model", model, "--port", free.getsockname()[1]]
    assert "(--reward brief), or ask for one unranked completion (--k 1)" in refused(*command)
    visp(*command, "--reward", plugin)
    visp(*command, "--k", 1)
    assert served_ks == [3, 1]
