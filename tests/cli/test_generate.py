"""`visp generate` on one image and on a table agrees with the Python interface and with `visp score`."""

import json

import pytest
from files import read_lines, write_lines

from visp_trl import SarcasmGenerator


def test_generate_returns_the_best_of_k(visp, run, posts):
    flags = ["generate", "--model", run / "model", "--image", posts[0]["image"], "--target", "the rain", "--ocr", ""]
    flags += ["--seed", 3]
    result = json.loads(visp(*flags, "--k", 4, "--json").out)
    scores = [candidate["score"] for candidate in result["candidates"]]
    assert len(set(scores)) == 4 and scores == sorted(scores, reverse=True)
    assert visp(*flags, "--k", 4).out == f"{result['candidates'][0]['text']}\n"
    generator = SarcasmGenerator.from_pretrained(run / "model")
    assert generator(posts[0]["image"], target="the rain", ocr="", k=4, seed=3) == result["prediction"]
    assert len(generator.candidates(posts[0]["image"], "the rain", ocr="", decoding="beam")) == 3
    assert generator(posts[0]["image"], "x", ocr="") != generator(posts[0]["image"], "x", ocr="")


def test_generate_a_table_then_score_it(visp, refused, run, posts, tmp_path):
    table = write_lines(
        tmp_path / "in.jsonl", [{key: row[key] for key in ("id", "image", "target", "ocr")} for row in posts[:3]]
    )
    flags = ["generate", "--model", run / "model", "--data", table, "--output", tmp_path / "out.jsonl"]
    flags += ["--mixed_precision", "no"]
    visp(*flags, "--json")
    written = read_lines(tmp_path / "out.jsonl")
    assert [line["id"] for line in written] == [row["id"] for row in posts[:3]]
    assert "--overwrite" in refused(*flags)
    write_lines(table, [row | {"text": line["prediction"]} for row, line in zip(posts, written, strict=False)])
    printed = visp("score", "--reward", "dip", "--model", run / "model", "--data", table).out
    expected = [line["candidates"][0]["score"] for line in written]
    assert [json.loads(line)["score"] for line in printed.splitlines()] == pytest.approx(expected, abs=1e-5)
