"""OpenAI's own client against `visp serve`."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai
import pytest
import torch
from PIL import Image
from servers import MODEL, Gate, data_url, served, wait_until
from tiny_models import classifier, tiny_policy, tiny_vlm

from visp_trl import SarcasmGenerator
from visp_trl.context import extraction
from visp_trl.generation.saved_model import SavedModel
from visp_trl.policies.processor import Decoding
from visp_trl.scoring.toxicity_filter import ToxicityFilter
from visp_trl.serving import work_queue
from visp_trl.serving.prompts import as_served
from visp_trl.storage import cache_dir

RED = Image.new("RGB", (32, 32), "red")
EPS = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\n%%EOF\n"


def image_part(image="red"):
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def user(text="the weather", images=("red",)):
    return {"role": "user", "content": [*map(image_part, images), {"type": "text", "text": text}]}


@contextmanager
def client_of(generator):
    with served(generator) as address, openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0) as client:
        yield client


def ask(client, *messages, **options):
    return client.chat.completions.create(**{"model": MODEL, "messages": list(messages or [user()])} | options)


def texts(reply):
    return [choice.message.content for choice in reply.choices]


def pieces(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return [choice.delta.content for choice in choices if choice.delta.content]


def length(completions, **_):
    return [len(text) for text in completions]


def lively(ranker=None, **processor):
    return SarcasmGenerator(*tiny_policy(lively=True, **{"extractors": {}} | processor), ranker, "no")


@pytest.fixture(scope="module")
def generator():
    return lively(length)


@pytest.fixture(scope="module")
def client(generator):
    with client_of(generator) as client:
        yield client


def test_the_choices_are_the_python_calls_best(client, generator):
    expected = generator.candidates(RED, "the weather", seed=3)
    assert texts(ask(client, seed=3)) == [expected[0].text]
    reply = ask(client, seed=3, n=3)
    assert [(choice.index, choice.message.content, choice.score) for choice in reply.choices] == [
        (index, candidate.text, len(candidate.text)) for index, candidate in enumerate(expected[:3])
    ]
    assert (reply.model, reply.object, reply.choices[0].message.role) == (MODEL, "chat.completion", "assistant")
    more = generator.candidates(RED, "the weather", seed=3, k=7, temperature=0.5, top_k=9)
    assert texts(ask(client, seed=3, n=7, temperature=0.5, extra_body={"top_k": 9})) == [one.text for one in more]
    assert texts(ask(client, temperature=0)) == [generator(RED, "the weather", decoding="greedy")]
    assert texts(ask(client, n=5)) != texts(ask(client, n=5))


@pytest.mark.parametrize(("name", "limit"), [("max_tokens", 3), ("max_completion_tokens", 4)])
def test_usage_and_finish_reasons(client, generator, name, limit):
    row = {"image": RED, "target": "the weather"}
    _, written = generator.generate([row], Decoding(k=16), 1, max_new_tokens=limit)
    reply = ask(client, seed=1, n=16, **{name: limit})
    end = generator.processor.tokenizer.eos_token_id
    expected = [(text, "stop" if end in ids else "length") for text, ids in zip(*written[:2], strict=True)]
    assert sorted((choice.message.content, choice.finish_reason) for choice in reply.choices) == sorted(expected)
    assert {reason for _, reason in expected} == {"stop", "length"} and max(map(len, written.ids)) == limit
    read = len(generator.processor.tokenizer(generator.processor.prompt(row))["input_ids"])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (read, sum(map(len, written.ids)))
    assert reply.usage.total_tokens == read + reply.usage.completion_tokens


def test_choices_with_the_same_text_keep_their_own_tokens(client, generator, monkeypatch):
    options = {"seed": 1, "n": 16, "max_tokens": 4}
    distinct = ask(client, **options)
    monkeypatch.setattr(generator.processor, "decode", lambda ids: ["Yes."] * len(ids))
    same = ask(client, **options)
    assert same.usage == distinct.usage and {choice.finish_reason for choice in same.choices} == {"stop", "length"}


def test_max_tokens_ends_at_the_models_last_position_and_beams_are_served():
    generator = lively(decoding=Decoding("beam", k=2))
    generator.model.text_model.final_logits_bias[0, 2], generator.processor.positions = -100, 14
    with client_of(generator) as client:
        assert ask(client, max_tokens=8000).usage.completion_tokens == 14
        best = generator.candidates(RED, "the weather")
        assert texts(ask(client, n=2)) == [one.text for one in best]
        assert pieces(ask(client, stream=True)) == [best[0].text]


def test_models_and_health(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    assert client.get(str(client.base_url.join("/health")), cast_to=object) == {"status": "ok"}
    for call in (lambda: client.models.retrieve("gpt-4o"), lambda: ask(client, model="gpt-4o")):
        with pytest.raises(openai.NotFoundError, match=f"model is `{MODEL}`") as refusal:
            call()
        assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="The API has POST /v1/chat/completions"):
        client.embeddings.create(model=MODEL, input="a")


def test_a_ranked_answer_is_streamed_once_it_is_chosen(client):
    whole = ask(client, seed=3, n=2)
    chunks = list(ask(client, seed=3, n=2, stream=True, stream_options={"include_usage": True}))
    assert [pieces(chunks, index) for index in range(2)] == [[text] for text in texts(whole)]
    assert chunks[-1].usage == whole.usage and not chunks[-1].choices and len({chunk.id for chunk in chunks}) == 1


def test_an_unranked_answer_is_streamed_as_it_is_written():
    gate = Gate(generator := lively())
    with client_of(generator) as client:
        whole = ask(client, seed=2, n=6)
        gate.is_open.clear()
        with client.chat.completions.stream(model=MODEL, messages=[user()], seed=2, n=6) as stream:
            next(stream)
            assert len(gate.ended) == 1  # the first token has come while the model is held up
            gate.is_open.set()
            stream.until_done()
            choices = stream.current_completion_snapshot.choices
    assert [(one.message.content, one.finish_reason) for one in choices] == [
        (one.message.content, one.finish_reason) for one in whole.choices
    ]
    assert len(set(texts(whole))) > 1


def test_a_stream_holds_back_half_a_character():
    generator = lively()
    generator.processor.decode = lambda ids: ["é 猫!".encode()[: len(ids[0])].decode(errors="replace").strip()]
    generator.model.text_model.final_logits_bias[0, 2] = -100
    with client_of(generator) as client:
        assert pieces(ask(client, stream=True)) == ["é", " 猫", "!"]


def test_what_the_filter_withholds_is_never_sent(tmp_path):
    generator, written = lively(), ["rain rain", "so fun", "more rain"]
    generator.toxicity_filter = ToxicityFilter(str(classifier(tmp_path)), torch.device("cpu"))
    generator.processor.decode = lambda ids: written[: len(ids)]
    with client_of(generator) as client:
        outcomes = [(choice.message.content, choice.finish_reason) for choice in ask(client, n=3).choices]
        assert outcomes[0][0] == "so fun" and outcomes[1:] == [("", "content_filter")] * 2
        for n, expected in ((3, ["so fun"]), (1, [])):
            chunks = list(ask(client, n=n, stream=True))
            assert pieces(chunks) == expected and chunks[-1].choices[0].finish_reason == "content_filter"
            assert "rain" not in str(chunks)


def test_the_text_in_the_image_reaches_the_prompt_and_nothing_is_kept(tmp_path, monkeypatch):
    gate = Gate(generator := lively(extractors={"ocr": "rapidocr"}, controls=["length"]))
    monkeypatch.setenv("VISP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(extraction, "_build", lambda *_: lambda images: [str(images[0].getpixel((0, 0)))])
    with client_of(generator) as client:
        ask(client)
        ask(client, extra_body={"fields": {"ocr": "given"}, "length": "short"})
        assert list(tmp_path.glob("visp-serve*")) == [path for path in cache_dir().rglob("*") if path.is_file()] == []
    assert [row["ocr"] for row in gate.rows] == ["(255, 0, 0)", "given"]


@pytest.mark.parametrize(
    ("template", "text", "fields", "expected"),
    [
        ("Praise {product}.", "a {kettle}", {}, "Praise a {kettle}."),
        ("{tone} on {target}", "tea", {"tone": "Kind"}, "Kind on tea"),
        ("{tone} on {target}", "Kind", {"target": "tea"}, "Kind on tea"),
        ("{tone} on {count}", "", {"tone": "Kind", "count": 0}, "Kind on 0"),
        ("Describe it.", "", {}, "Describe it."),
        ("Describe it.", "Describe it.", {}, "Describe it."),
        ("Describe it.", "In French!", {}, "In French!"),
        ("Praise {product}.", "In French!", {"product": "tea"}, "error: no field left"),
        ("{tone} on {target}", "tea", {}, "error: has tone, target. Give the others in `fields`"),
        ("{tone} on {target}", "tea", {"mood": "Kind"}, "error: no field `mood`. Its fields are: tone, target"),
        ("Praise {product}.", " ", {}, "error: The product is empty"),
    ],
)
def test_how_a_message_fills_a_template(client, generator, template, text, fields, expected, monkeypatch):
    prompts = []
    monkeypatch.setattr(generator.processor, "prompt_template", template)
    monkeypatch.setattr(generator.processor, "needs_target", "{target}" in template)
    monkeypatch.setattr(generator, "ranker", generator._usable(lambda **given: prompts.extend(given["prompts"]) or [0]))
    try:
        ask(client, user(text), temperature=0, extra_body={"fields": fields})
    except openai.BadRequestError as error:
        assert expected.startswith("error: ") and expected.removeprefix("error: ") in error.body["message"]
    else:
        assert prompts == [expected]


def test_a_chat_model_gets_the_whole_conversation():
    model, processor = tiny_vlm(extractors={}, prompt_template="{prompt}", needs_target=False, max_prompt_length=400)
    generator, blue = SarcasmGenerator(model, processor, precision="no"), Image.new("RGB", (32, 32), "blue")
    words = [{"type": "text", "text": "this"}, {"type": "text", "text": "or that?"}]
    with client_of(generator) as client:
        first = ask(client, {"role": "user", "content": "Hello"}, seed=0)
        assert texts(first) == [generator(prompt="Hello", seed=0)]
        earlier = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
        last = {"role": "user", "content": [words[0], image_part("red"), words[1], image_part("blue")]}
        reply = ask(client, *earlier, first.choices[0].message, last, seed=0)
    turns = [*earlier, {"role": "assistant", "content": texts(first)[0]}]
    turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    turns.append({"role": "user", "content": [words[0], {"type": "image"}, words[1], {"type": "image"}]})
    assert texts(reply) == [generator([RED, blue], prompt=turns, seed=0)]
    stock = processor.chat.processor
    tokens = stock(text=stock.apply_chat_template(turns, add_generation_prompt=True), images=[RED, blue])["input_ids"]
    assert reply.usage.prompt_tokens == len(tokens[0])


def prompts_read(generator):
    """Collects the text that the model's chat template is given for each request."""
    read, assemble = [], generator.processor.assemble

    def note(rows, images):
        turns = generator.processor.messages(rows[0])
        read.append([(turn["role"], *(part.get("text", "image") for part in turn["content"])) for turn in turns])
        return assemble(rows, images)

    generator.processor.assemble = note
    return read


def test_a_conversation_leads_up_to_a_models_own_prompt(monkeypatch):
    monkeypatch.setattr(extraction, "_build", lambda *_: lambda images: ["EXIT"] * len(images))
    settings = {"prompt_template": "Mock {target}: {ocr}", "extractors": {"ocr": "rapidocr"}, "system_prompt": "Saved."}
    ranked = []
    generator = SarcasmGenerator(*tiny_vlm(**settings), lambda ocr, **_: ranked.extend(ocr) or [0], "no")
    read, system = prompts_read(generator), {"role": "developer", "content": "Be dry."}
    text_first = {"role": "user", "content": user("tea")["content"][::-1]}
    with client_of(generator) as client:
        for messages in (
            [system, text_first],
            [user("tea"), {"role": "assistant", "content": "Hot."}, user("cake", ["blue"])],
            [user("tea", ["red", "blue"])],
            [user("tea", [])],
        ):
            ask(client, *messages, temperature=0)
        with pytest.raises(openai.BadRequestError, match="do not fit in the model's"):
            generator.processor.system_prompt = None
            ask(client, system | {"content": "rain " * generator.processor.positions}, user())
    saved = ("system", "Saved.")
    assert read == [
        [("system", "Be dry."), ("user", "image", "Mock tea: EXIT")],
        [saved, ("user", "image", "tea"), ("assistant", "Hot."), ("user", "image", "Mock cake: EXIT\nEXIT")],
        [saved, ("user", "image", "image", "Mock tea: EXIT\nEXIT")],
        [saved, ("user", "Mock tea:")],
    ]
    assert ranked == ["EXIT", "EXIT\nEXIT", "EXIT\nEXIT", ""]


def test_a_stock_text_model_is_served_as_a_chat_model():
    model = SavedModel("tiny:llama", torch.device("cpu"), "no", prompting={"max_new_tokens": 6})
    generator, ranked = as_served(model).load(), []
    generator.ranker = generator._usable(lambda prompts, **_: ranked.extend(prompts) or [0] * len(prompts))
    messages = [{"role": "system", "content": "Be\xa0brief."}, {"role": "user", "content": "Hello"}]
    with client_of(generator) as client:
        assert texts(ask(client, *messages)) == [generator(prompt=messages)]
        assert ranked == [[messages[0] | {"content": "Be brief."}, messages[1]]] * 2
        sampled = texts(ask(client, *messages, n=3, seed=0, temperature=1))
        assert texts(ask(client, *messages, n=3, seed=0)) == sampled and len(set(sampled)) == 3
        for message, reason in ((user(), "reads text alone"), (user(" ", []), "is empty")):
            with pytest.raises(openai.BadRequestError, match=reason):
                ask(client, message)
    templated = replace(model, prompting={"prompt_template": "Praise {product}."})
    assert as_served(templated) is templated


def test_a_thought_that_is_dropped_is_not_streamed():
    generator = as_served(SavedModel("tiny:llama", torch.device("cpu"), "no", prompting={"max_new_tokens": 3})).load()
    generator.processor.tokenizer.response_template = {"fields": {}}
    generator.processor.chat.content_of = lambda ids: "Yes." if len(ids) == 3 else "Let me think"
    with client_of(generator) as client:
        assert pieces(ask(client, user("Well?", []), stream=True)) == ["Yes."]


@pytest.mark.parametrize(
    ("options", "message", "param"),
    [
        ({"top_p": 0.9}, "`top_p` is not supported", "top_p"),
        ({"stop": ["."]}, "not supported", "stop"),
        ({"logprobs": True}, "not supported", "logprobs"),
        ({"response_format": {"type": "json_object"}}, "not supported", "response_format"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "not supported", "tools"),
        ({"n": 33}, "less than or equal to 32", "n"),
        ({"n": 2, "temperature": 0}, "Give a `temperature` above 0", "n"),
        ({"max_tokens": 0}, "greater than or equal to 1", "max_tokens"),
        ({"temperature": "hot"}, "valid number", "temperature"),
        ({"extra_body": {"length": "short"}}, "trained with --controls length", None),
        ({"messages": []}, "at least 1", "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "'user'", "messages[0].role"),
        ({"messages": [user(), {"role": "assistant", "content": "a"}]}, "must be the user's", "messages"),
        ({"messages": [{"role": "system", "content": "Be kind."}, user()]}, "ViSP reads none", None),
        ({"messages": [user(), {"role": "assistant", "content": "a"}, user(images=[])]}, "ViSP reads one", None),
        ({"messages": [user(), {"role": "system", "content": "a"}, user()]}, "Only the first", "messages"),
        ({"messages": [user(images=[])]}, "needs an image", None),
        ({"messages": [user(images=["red"] * 2)]}, "cannot take this prompt", None),
        ({"messages": [user(images=["red"] * 17)]}, "the limit is 16", "messages"),
        ({"messages": [user(images=[EPS])]}, "not in a known image format", None),
        ({"messages": [user("")]}, "The target is empty", None),
        ({"messages": [user("rain " * 300)], "stream": True}, "256", None),
        ({"messages": [user("rain " * 50_000)]}, "over the limit of 200,000 characters", None),
        ({"messages": [user(images=[b"%PDF-1.7"])], "stream": True}, "image messages[0].content[0] is a PDF", None),
    ],
)
def test_what_cannot_be_done_is_refused_in_openais_form(client, options, message, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, **options)
    assert message in refusal.value.body["message"]
    assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", param)


def test_the_defaults_that_clients_send_are_taken(client):
    defaults = {"top_p": 1.0, "frequency_penalty": 0, "stop": None, "tools": [], "user": "me", "max_tokens": None}
    defaults |= {"parallel_tool_calls": True, "service_tier": "auto"}
    message = user()
    message["content"][0]["image_url"]["detail"] = "auto"
    assert texts(ask(client, message, seed=1, **defaults)) == texts(ask(client, seed=1))


def test_no_url_is_fetched_and_no_path_is_opened(client, tmp_path):
    RED.save(file := tmp_path / "private.png")
    with socket.create_server(("127.0.0.1", 0)) as other:
        other.setblocking(False)
        urls = [f"http://127.0.0.1:{other.getsockname()[1]}/a.png", file.as_uri(), str(file), "data:;base64,b'AA=='"]
        for url in urls:
            with pytest.raises(openai.BadRequestError, match=r"fetches no URL|not valid base64"):
                ask(
                    client,
                    {
                        "role": "user",
                        "content": [{"type": "image_url", "image_url": {"url": url}}, *user(images=[])["content"]],
                    },
                )
        with pytest.raises(BlockingIOError):
            other.accept()


def test_a_failure_is_a_500_or_ends_the_stream_and_the_server_goes_on(monkeypatch):
    generator = lively()
    with client_of(generator) as client:
        with monkeypatch.context() as patch:
            patch.setattr(generator, "select", lambda *_: 1 / 0)
            with pytest.raises(openai.InternalServerError, match="division by zero"):
                ask(client)
            with pytest.raises(openai.APIError, match="division by zero"):
                list(ask(client, stream=True))
        assert ask(client).choices


def test_ten_clients_at_once_each_get_their_own_answer(client, generator):
    def colour(number):
        return (25 * number, 0, 250 - 25 * number)

    def answer(number):
        reply = ask(client, user(f"day {number}", [colour(number)]), seed=7, stream=bool(number % 2))
        return "".join(pieces(reply) if number % 2 else texts(reply))

    expected = [generator(Image.new("RGB", (32, 32), colour(at)), f"day {at}", seed=7) for at in range(10)]
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(answer, range(10))) == expected
    assert len(set(expected)) >= 5


def start_request(address, body, **headers):
    connection = HTTPConnection(urlsplit(str(address)).netloc, timeout=60)
    connection.request("POST", "/v1/chat/completions", body, headers)
    return closing(connection)


def test_a_full_queue_refuses_at_once_and_a_client_that_leaves_frees_its_place(monkeypatch):
    monkeypatch.setattr(work_queue, "MAX_REQUESTS", 2)
    gate = Gate(generator := lively(decoding=replace(Decoding(), k=1)))
    gate.is_open.clear()

    def is_full():
        with pytest.raises(openai.APIStatusError) as refusal:
            ask(client, top_p=0.5)
        return (refusal.value.status_code, refusal.value.code) == (429, "queue_full")

    def start(target):
        return start_request(client.base_url, json.dumps({"messages": [user(target)]}))

    with client_of(generator) as client, ExitStack() as running:
        running.enter_context(start("running"))
        wait_until(lambda: gate.rows)
        with start("waiting"):
            wait_until(is_full)
            assert client.models.list().data
        wait_until(lambda: not is_full())
        with start("next") as connection:
            running.close()
            wait_until(lambda: len(gate.rows) == 2)
            gate.is_open.set()
            assert connection.getresponse().status == 200
    assert [[row["target"] for row in rows] for rows in (gate.rows, gate.ended)] == [["running", "next"], ["next"]]


def test_a_body_that_is_too_large_too_slow_or_not_json(client, monkeypatch):
    def status(body, **headers):
        with start_request(client.base_url, body, **headers) as connection:
            response = connection.getresponse()
            return response.status, json.load(response).get("error", {}).get("message")

    assert status(b"", **{"Content-Length": "50000001"}) == (
        413,
        "The request is over the limit of 50 MB. Send smaller images.",
    )
    assert status(b"{'a': 1}")[0] == status(b"[" * 10_000)[0] == status(b"[]")[0] == status(b"\xff")[0] == 400
    assert status(json.dumps({"messages": [user()]}, indent=2).replace("\n", "\r\n").encode("utf-8-sig")) == (200, None)
    monkeypatch.setattr(work_queue, "MAX_REQUEST_BYTES", 100)
    assert status(iter([bytes(60)] * 2))[0] == 413  # in chunks, with no length given
    monkeypatch.setattr(work_queue, "MAX_UPLOAD_SECONDS", 0.01)
    assert status(b"{", **{"Content-Length": "50"})[0] == 408
