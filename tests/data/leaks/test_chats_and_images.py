"""The leak checks, on rows that have their own prompts, and no image or several."""

import pytest
from files import picture, write_lines

from visp_trl.data.examples import read_examples
from visp_trl.data.leaks.between_splits import linked_rows, separate_training_leaks
from visp_trl.data.leaks.left_out import without_learnt
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import with_images
from visp_trl.jobs.fingerprints import fingerprint_splits

LONG = "There are three red apples in this picture."


@pytest.fixture
def row(tmp_path):
    def make(prompt, answer, *seeds, **cells):
        images = [str(tmp_path / picture(tmp_path / f"{seed}.png", seed)) for seed in seeds]
        return with_images({"id": f"{prompt}{seeds}", "prompt": prompt, "text": answer, **cells}, images)

    return make


def chat(*texts):
    return [{"role": "user", "content": text} for text in texts]


CASES = {
    "one question and short answer on other images": (("How many?", "3", 1), ("How many?", "3", 2), False),
    "the same on other sets of images": (("Alike?", "no", 1, 2), ("Alike?", "no", 3, 4), False),
    "an image that is not the first": (("Alike?", "no", 1, 2), ("Same?", "yes", 3, 2), True),
    "one of several images, alone": (("Alike?", "no", 1, 2), ("What?", "dog", 2), True),
    "a long answer": (("What?", LONG, 1), ("What?", LONG, 2), True),
    "a question with no image, whatever its answer": (("What is 2+2?", "4"), ("what is  2+2", "four"), True),
    "the same as messages": ((chat("What is 2+2?"), None), ("What is 2+2?", None), True),
    "a short answer to another question": (("What is 2+2?", "4"), ("What is 2*2?", "4"), False),
    "questions that differ by a sign": (("Is a+b even?", "yes"), ("Is a-b even?", "yes"), False),
    "one last turn after other turns": ((chat("Dogs?", "Why?"), "so"), (chat("Cats?", "Why?"), "so"), False),
    "a question with an image and without": (("Why?", "so", 1), ("Why?", "so"), False),
}


@pytest.mark.parametrize(("first", "second", "is_leak"), CASES.values(), ids=CASES)
def test_every_check_agrees_on_what_is_a_leak(row, tmp_path, first, second, is_leak):
    trained, tested = row(*first, split="train"), row(*second, split="test")
    assert len(set(linked_rows([trained, tested]))) == 2 - is_leak
    assert separate_training_leaks([trained, tested], may_lose_most=True)[1] == [trained] * is_leak
    Provenance(trained=ExampleHashes.of([trained])).save(tmp_path)
    assert without_learnt([tested], Provenance.read(tmp_path), "test")[1].trained_on == is_leak


def test_a_table_can_ask_for_answers_to_be_compared_only_within_a_question(row):
    rows = [row("What?", LONG, seed, linked_by="question") for seed in (1, 2, 2)]
    first, second, third = linked_rows(rows)
    assert first != second == third


def test_a_templates_fields_are_the_question_of_a_row_with_no_image(tmp_path):
    rows = [{"question": question, "answer": at} for at, question in enumerate(["Why?", "How?", "Why?"])]
    first, second, third = linked_rows(read_examples(write_lines(tmp_path / "t.jsonl", rows), fields=["question"]))
    assert first == third != second


def test_a_fingerprint_follows_each_images_content_and_not_its_path(row, tmp_path):
    several = row("Alike?", "no", 1, 2)
    before = fingerprint_splits({"train": [several]})
    moved = (tmp_path / "2.png").rename(tmp_path / "moved.png")
    several["images"][1] = str(moved)
    assert fingerprint_splits({"train": [several]}) == before
    picture(moved, 3)
    assert fingerprint_splits({"train": [several]}) != before
