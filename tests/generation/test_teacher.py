"""A model behind an endpoint writes a table to train on."""

import json
from itertools import count

import pytest
from fake_judge import fake_judge
from files import read_lines, write_lines

from visp_trl.data.examples import read_examples
from visp_trl.generation import teacher


@pytest.fixture
def server(monkeypatch, tmp_path):
    """It numbers its answers."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("VISP_CACHE", str(tmp_path / "cache"))
    numbers = count(1)
    with fake_judge(lambda _: f"<think>Hm.</think>\nJoke {next(numbers)}.\n") as running:
        yield running


@pytest.fixture
def table(posts, tmp_path):
    rows = [{"id": f"p{n}", "image": posts[n]["image"], "target": f"thing {n}", "text": "old"} for n in range(4)]
    return write_lines(
        tmp_path / "posts.jsonl", [row | {"split": "test" if row is rows[3] else "train"} for row in rows]
    )


def teach(server, *flags, **options):
    options = {"llm": {"url": server.url, "concurrency": 1, "retries": 0} | options}
    return ["generate", "--model", "llm:big:7b", "--reward_options", json.dumps(options), *flags]


def bodies(server):
    return [request["body"] for request in server.requests]


def cut(text):
    return 200, {}, json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "length"}]})


def test_each_completion_is_a_row_to_train_on_and_is_paid_for_once(server, table, posts, visp, tmp_path):
    output = tmp_path / "elsewhere/taught.jsonl"
    command = teach(server, "--data", table, "--output", output, "--k", 2, "--split", "train", "--overwrite")
    visp(*command)
    rows = read_examples(output)
    assert [(row["id"], row["target"], row["text"]) for row in rows[:3]] == [
        ("p0", "thing 0", "Joke 1."),
        ("p0#2", "thing 0", "Joke 2."),
        ("p1", "thing 1", "Joke 3."),
    ]
    assert [row["image"] for row in rows] == [post["image"] for post in posts[:3] for _ in range(2)]
    assert all(row["prediction"] == row["text"] and row["split"] == "train" for row in rows)
    first = bodies(server)[0]
    (system, (image, text)) = (turn["content"] for turn in first["messages"])
    assert first["model"] == "big:7b" and not {"temperature", "seed"} & first.keys() and "one comment" in system
    assert image["image_url"]["url"].startswith("data:image/jpeg;base64,")
    assert text["text"] == "The target of sarcasm is thing 0. Write a sarcastic comment based on this."

    visp(*command)
    assert len(server.requests) == 6 and read_examples(output) == rows
    visp(*command, "--seed", 1)
    assert len(server.requests) == 12 and bodies(server)[6]["seed"] != bodies(server)[7]["seed"]


@pytest.mark.parametrize(("cache", "asked_again"), [(True, 1), (False, 2)])
def test_a_stopped_job_goes_on(server, table, visp, refused, tmp_path, monkeypatch, cache, asked_again):
    monkeypatch.setattr(teacher, "PART_SIZE", 2)
    flags, answer = ("--data", table, "--output", output := tmp_path / "taught.jsonl"), server.answer
    server.answer = lambda body: (503, {}, "busy") if "thing 3" in str(body) else answer(body)
    assert "The teacher at" in refused(*teach(server, *flags, cache=cache)) and not output.exists()
    server.answer = answer
    assert "--system_prompt" in refused(*teach(server, *flags, "--system_prompt", "Be kind.", cache=cache))
    visp(*teach(server, *flags, cache=cache, concurrency=2))
    assert len(server.requests) == 4 + asked_again
    assert [row["text"] for row in read_lines(output)][:2] == ["Joke 1.", "Joke 2."] and len(read_lines(output)) == 4
    assert any((tmp_path / "cache").glob("llm/*/*.json")) == cache
    assert "exists" in refused(*teach(server, *flags))


def test_a_cut_or_empty_answer_is_left_out_and_asked_again(server, table, visp, refused, tmp_path):
    command = teach(server, "--data", table, "--output", output := tmp_path / "taught.jsonl", "--overwrite")
    answer, server.answer = server.answer, lambda _: " "
    assert "answered none of the 4" in refused(*command) and not output.exists()
    server.answer = lambda body: cut("Half a") if "thing 1" in str(body) else answer(body)
    assert "1 of 4 questions got no answer, and are left out: p1" in visp(*command).err
    assert [row["id"] for row in read_lines(output)] == ["p0", "p2", "p3"]
    server.answer = answer
    visp(*command)
    assert [row["text"] for row in read_lines(output)] == ["Joke 1.", "Joke 4.", "Joke 2.", "Joke 3."]


def test_a_conversation_is_sent_and_saved_with_its_images_in_place(server, posts, visp, tmp_path):
    content = [{"type": "image"}, {"type": "text", "text": "or"}, {"type": "image"}]
    turns = [{"role": "user", "content": content}, {"role": "assistant", "content": "old"}]
    images = [post["image"] for post in posts[:2]]
    table = write_lines(tmp_path / "chats.jsonl", [{"messages": turns, "images": images}] * 2)
    visp(*teach(server, "--data", table, "--output", tmp_path / "taught.jsonl", "--temperature", 0.5))
    (turn,) = bodies(server)[0]["messages"]
    assert [part["type"] for part in turn["content"]] == ["image_url", "text", "image_url"]
    assert turn["content"][0] != turn["content"][2] and bodies(server)[0]["temperature"] == 0.5
    assert [(row["prompt"], row["images"], row["text"]) for row in read_examples(tmp_path / "taught.jsonl")] == [
        (turns[:1], images, f"Joke {number}.") for number in (1, 2)
    ]


def test_a_teacher_that_reads_only_text_answers_a_request(server, posts, visp):
    flags = ["--image", posts[0]["image"], "--caption", "A bus.", "--field", "Mood=dry", "--max_new_tokens", 30]
    command = teach(server, *flags, "--prompt_template", "{mood}: {caption}", "--k", 2, picture=False)
    assert visp(*command).out == "Joke 1.\nJoke 2.\n"
    assert bodies(server)[0] == {
        "max_tokens": 30,
        "model": "big:7b",
        "messages": [{"role": "user", "content": "dry: A bus."}],
    }


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ([], {"url": None}, "url: http"),
        ([], {"rubric": "x"}, "no option `rubric`"),
        ([], {"picture": False}, "would know nothing"),
        (["--top_k", 0], {}, "--top_k is for"),
        (["--k", 0], {}, "--k"),
        (["--reward", "dip"], {}, "visp score"),
        (["--temperature", 1], {"request": {"temperature": 0}}, "Keep one"),
        (["--prompt", "Hi", "--target", "it"], {}, "no `target`"),
        (["--prompt_template", "{mood}"], {}, "--field mood="),
        (["--prompt", "Hi", "--ocr_extractor", "rapidocr"], {}, "no effect"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(server, posts, refused, flags, options, message):
    assert message in refused(*teach(server, "--image", posts[0]["image"], *flags, **options))
    assert not server.requests
