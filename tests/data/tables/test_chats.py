"""Every form of chat table gives the same rows, and what cannot be learnt is refused by row."""

import base64
import json
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset, Image, List
from files import picture, read_lines, write_lines

from visp_trl.data.examples import read_examples
from visp_trl.data.messages import messages_of, request_of
from visp_trl.data.rows import images_of
from visp_trl.data.tables.cells import as_text
from visp_trl.errors import UserError

IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def user(*content):
    return {"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}


def assistant(words):
    return {"role": "assistant", "content": words}


def sharegpt(*values):
    return [{"from": ("human", "gpt")[turn % 2], "value": value} for turn, value in enumerate(values)]


@pytest.fixture
def read(tmp_path):
    """Read rows whose images are a.png, b.png and c.png."""
    for seed, name in enumerate("abc"):
        picture(tmp_path / f"{name}.png", seed, size=16)
    return lambda *rows, **options: read_examples(write_lines(tmp_path / "chats.jsonl", rows), **options)


def names(row):
    return "".join(Path(path).stem for path in images_of(row))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("Why?")], "completion": [assistant("So.")], "image": "a.png"},
        {"prompt": [user(IMAGE, text("Why?"))], "completion": "So.", "images": ["a.png"]},
        {"prompt": "Why?", "completion": [assistant([text("So.")])], "image": ["a.png"]},
        {"Messages": [user(text("Why?")), assistant("So.")], "images": "a.png"},
        {"messages": [user({"type": "image_url", "image_url": {"url": "a.png"}}, text("Why?")), assistant("So.")]},
        {"messages": [user(IMAGE | {"image": "a.png", "text": None}, text("Why?")), assistant("So.")]},
        {"messages": [user("<image>Why?"), assistant("So.")], "images": ["a.png"], "prompt": "Why?"},
        {"conversations": sharegpt("<image>\nWhy?", "So."), "image": "a.png"},
        {"conversations": {"from": ["human", "gpt"], "value": ["Why?", "So."]}, "image": "a.png"},
    ],
)
def test_every_form_gives_the_same_row(read, tmp_path, row):
    expected = {"prompt": [user(IMAGE, text("Why?"))], "text": "So.", "image": str(tmp_path / "a.png"), "id": "row-1"}
    assert read(row) == [expected]


def test_every_kind_of_file_holds_messages_and_lists_of_images(read, tmp_path):
    turns = [user(text("Is"), IMAGE, text("like"), IMAGE), assistant([text("No.")])]
    rows = [
        {"messages": turns, "images": ["b.png", "a.png"]},
        {"messages": [user(text("2+2?")), turns[1]], "images": []},
    ]
    expected = read(*rows)
    assert list(map(names, expected)) == ["ba", ""] and expected[0]["prompt"] == turns[:1]
    (tmp_path / "list.json").write_text(json.dumps(rows))
    pd.DataFrame(rows).map(json.dumps).to_csv(tmp_path / "json.csv", index=False)
    pd.DataFrame(rows).to_csv(tmp_path / "repr.csv", index=False)
    pd.DataFrame(rows).to_parquet(tmp_path / "padded.parquet")
    pd.read_parquet(tmp_path / "padded.parquet").to_csv(tmp_path / "arrays.csv", index=False)
    for name in ("list.json", "json.csv", "repr.csv", "padded.parquet", "arrays.csv"):
        assert read_examples(tmp_path / name) == expected, name

    rows[0]["images"] = images_of(expected[0])
    Dataset.from_list(rows).cast_column("images", List(Image())).save_to_disk(tmp_path / "saved")
    saved = read_examples(tmp_path / "saved")
    assert [row["prompt"] for row in saved] == [row["prompt"] for row in expected]
    assert [Path(path).read_bytes() for path in saved[0]["images"]] == [
        Path(path).read_bytes() for path in rows[0]["images"]
    ]


def test_a_system_prompt_and_earlier_turns_stay_with_their_images_in_order(read, tmp_path):
    data_url = "data:image/png;base64," + base64.b64encode((tmp_path / "c.png").read_bytes()).decode()
    inline = {"type": "image_url", "image_url": {"url": data_url, "detail": "low"}}
    turns = [{"role": "developer", "content": "Be brief."}, user(IMAGE, text("One?")), assistant("Yes.")]
    (row,) = read(
        {"messages": [*turns, user(text("And"), inline, IMAGE), assistant("No.")], "images": ["b.png", "a.png"]}
    )
    assert [turn["role"] for turn in row["prompt"]] == ["system", "user", "assistant", "user"]
    assert (row["prompt"][-1], row["text"], request_of(row)) == (user(text("And"), IMAGE, IMAGE), "No.", "And")
    assert [Path(path).read_bytes() for path in row["images"]] == [(tmp_path / f"{n}.png").read_bytes() for n in "bca"]
    assert messages_of(row, "And", "Another.") == row["prompt"]


def test_a_template_adds_to_the_last_turn_and_leaves_its_images_in_place():
    row = {"prompt": [user(text("Is"), IMAGE, text("red?"))], "image": "a.png"}
    system = {"role": "system", "content": [text("Be brief.")]}
    assert messages_of(row, "Q: Is\nred? A:", "Be brief.") == [system, user(text("Q: Is"), IMAGE, text("red? A:"))]
    assert row["prompt"] == [user(text("Is"), IMAGE, text("red?"))]


def test_spaces_that_a_template_drops_move_no_image():
    row = {"prompt": [user(text(" Is\u00a0"), IMAGE, text("red?\n"))], "image": "a.png"}
    assert messages_of(row, as_text(request_of(row))) == row["prompt"]


def test_a_text_prompt_stays_a_text_unless_other_rows_have_messages(read):
    plain = {"prompt": "<image>\nWhy?", "completion": 3, "image": "a.png"}
    assert [(row["prompt"], row["text"]) for row in read(plain)] == [("Why?", "3")]
    assert read(plain, {"prompt": [user("How?")], "completion": "4"})[0]["prompt"] == [user(IMAGE, text("Why?"))]
    assert read({"prompt": "What does <image> do in SVG?"})[0]["prompt"] == "What does <image> do in SVG?"
    assert read({"prompt": "Route?", "completion": '[{"from": "A", "to": "B"}]'})[0]["text"].startswith('[{"from"')


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("Sky?")], "chosen": [assistant("Blue.")], "rejected": [assistant("Red.")]},
        {"chosen": [user("Sky?"), assistant("Blue.")], "rejected": [user("Sky?"), assistant("Red.")]},
        {"prompt": "Sky?", "chosen": sharegpt("Sky?", "Blue."), "rejected": sharegpt("Sky?", "Red.")},
        {"conversations": sharegpt("Sky?"), "chosen": sharegpt("", "Blue.")[1], "rejected": sharegpt("", "Red.")[1]},
    ],
)
def test_a_pair_becomes_plain_text_and_an_implicit_prompt_is_found(read, row):
    assert read(row) == [{"prompt": [user("Sky?")], "chosen": "Blue.", "rejected": "Red.", "id": "row-1"}]


def test_only_text_pairs_with_nothing_else_to_answer_have_an_implicit_prompt(read):
    pair = {"chosen": "The sky is blue.", "rejected": "The sky is red."}
    assert [(row["prompt"], row["chosen"].strip()) for row in read(pair)] == [("The sky is", "blue.")]
    assert read(pair | {"image": "a.png"})[0].items() >= pair.items()


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [("The sky is", " blue.", " black."), ("Rain?", " Yes", " Yes indeed"), ("天是", "蓝的", "红的")],
)
def test_a_text_pair_is_split_between_words(read, prompt, chosen, rejected):
    (row,) = read({"chosen": prompt + chosen, "rejected": prompt + rejected})
    assert (row["prompt"], row["chosen"].strip(), row["rejected"].strip()) == (prompt, chosen.strip(), rejected.strip())


def test_a_pair_that_datasets_wrote_as_csv_is_read_as_messages(tmp_path):
    answers = {"chosen": "It's \"blue\" } {'a' 'b'}, array(1, dtype=object)", "rejected": "Red.\n Or\\"}
    row = {"prompt": "Sky?"} | {side: [user("Sky?"), assistant(answer)] for side, answer in answers.items()}
    Dataset.from_list([row]).to_csv(tmp_path / "pairs.csv")
    assert read_examples(tmp_path / "pairs.csv")[0].items() >= (answers | {"prompt": [user("Sky?")]}).items()


def test_a_pair_that_repeats_the_question_keeps_the_prompts_system_message(read):
    pair = {"chosen": sharegpt("Sky?", "Blue."), "rejected": sharegpt("Sky?", "Red.")}
    prompt = [{"role": "system", "content": "Be brief."}, user("Sky?")]
    for cells in ({"prompt": prompt}, {"system": "Be\u00a0brief.\ud83d", "conversations": sharegpt("Sky?")}):
        assert read(pair | cells)[0]["prompt"] == prompt


@pytest.mark.parametrize(
    ("row", "why"),
    [
        ({"messages": [user("Why?")]}, "no answer of the assistant's"),
        ({"messages": [user("Why?"), assistant(" ")]}, "last turn of `messages` is empty"),
        ({"prompt": [user("Why?"), assistant("As")], "completion": "so"}, "ends with the assistant's turn"),
        ({"conversations": sharegpt("<image> Why?", "So.")}, r"1 image mark\(s\), and the row has 0"),
        ({"conversations": sharegpt("<image>?", "So."), "image": ["a.png", "b.png"]}, "row has 2 image"),
        ({"messages": [user("Why?"), {"role": "tool", "content": "7"}, assistant("So.")]}, "the role 'tool'"),
        ({"messages": [user({"type": "video"}), assistant("So.")]}, "'video'"),
        ({"messages": [user("Draw."), assistant([IMAGE])]}, "image in the assistant's turn"),
        ({"messages": '[{"role": "user", "content": "Wh'}, "not valid JSON"),
        ({"prompt": "Why?", "completion": '[{"role": "assistant", "content": "S'}, "not valid JSON"),
        ({"messages": [{"speaker": "user", "text": "Why?"}], "image": "a.png"}, "needs `role` and `content`"),
        ({"prompt": ["Why?"], "completion": "So."}, "must be a text, or a list of messages"),
        ({"prompt": "Why?", "completion": "So.", "images": ["a.png", "z.png"]}, "z.png does not exist"),
        ({"prompt": "Why?", "completion": "So.", "image": "data:image/png;base64,A"}, "not base64"),
        ({"prompt": "Why?", "completion": "So.", "image": "a.png", "images": ["b.png"]}, "differ"),
        ({"chosen": sharegpt("Why?", "So."), "rejected": sharegpt("How?", "So.")}, "only in the last turn"),
        ({"completion": "So.", "image": "a.png"}, "`prompt` is empty"),
    ],
)
def test_what_cannot_be_learnt_is_refused_by_row(read, row, why):
    good = {"messages": [user("How?"), assistant("Thus.")]}
    with pytest.raises(UserError, match=f"1 of 2 rows cannot be used:\n.*line 2: .*{why}"):
        read(good, row)
    assert [row["text"] for row in read(good, row, skip_bad_rows=True)] == ["Thus."]


def test_images_under_another_name_are_not_passed_over(read):
    row = {"question": "Why?", "prompt": "Why?", "photo": "a.png"}
    for fields in ([], ["question"]):
        with pytest.raises(UserError, match="--columns image=photo"):
            read(row, fields=fields)
    assert names(read(row, columns={"image": "photo"})[0]) == "a"
    assert names(read(row | {"image": None})[0]) == ""


def test_a_table_without_prompts_has_one_image_a_row_unless_the_model_takes_any(read):
    rows = [{"image": cell, "target": "it"} for cell in (None, ["a.png", "b.png"], "c.png")]
    assert list(map(names, read(*rows, any_images=True))) == ["", "ab", "c"]
    with pytest.raises(UserError, match=r"line 1: `image` is empty\n.*line 2: it has 2 images"):
        read(*rows)
    with pytest.raises(UserError, match="`image` is empty"):
        read({"image": "", "target": "it"}, rows[2], any_images=True)


def test_llavas_conversations_on_one_image_may_share_its_id(read):
    rows = [
        {"id": "007", "image": "a.png", "conversations": sharegpt(question, "So.")} for question in ("Why?", "How?")
    ]
    assert [row["id"] for row in read(*rows)] == ["007", "007#2"]


def test_a_prepared_chat_table_reads_as_it_did(read, visp, tmp_path):
    cells = (["a.png", "b.png"], ["c.png"], [])
    rows = read(*({"conversations": sharegpt(f"{at}?", "So."), "images": cell} for at, cell in enumerate(cells)))
    visp("prepare", "--data", tmp_path / "chats.jsonl", "--prompt_parts", "--output_dir", tmp_path / "out")
    assert read_lines(tmp_path / "out" / "data.jsonl")[0]["images"] == ["../a.png", "../b.png"]
    again = read_examples(tmp_path / "out")
    assert [(names(row), row["prompt"]) for row in again] == [(names(row), row["prompt"]) for row in rows]
