"""The tables of a comparison, the grid of cases, and `visp evaluate --runs`."""

import csv
import io
import json
import shutil
import subprocess

import numpy as np
import pytest
from files import read_lines, write_lines
from markdown_it import MarkdownIt
from smoke_runs import FAST_METRICS, report_in

from visp_trl import UserError
from visp_trl.data.leaks.left_out import NOTHING_LEFT_OUT
from visp_trl.evaluation.statistics import mean
from visp_trl.experiments import tables
from visp_trl.experiments.comparison import Comparison, compare_part
from visp_trl.experiments.page import comparison_folder, write_comparison
from visp_trl.settings.ablations import choose_cases

NAMES = ["plain", "=1+1", "0.10", "5,1", "[a]_b & 50% #1 $x^2$ \\input{y} ~", "<img src=x>|*λ*", "March 1", "--x"]


@pytest.fixture(scope="module")
def comparison():
    """Each case scores its place, exactly, but for the last, which is the first again."""
    cases = {
        name: {seed: {"reward/a_b": mean(np.full(4, place % 7))} for seed in (1, 2)} for place, name in enumerate(NAMES)
    }
    return Comparison(
        **{name: {} for name in ("not_independent", "references", "implementations", "missing")},
        split="test",
        posts=4,
        same_examples=True,
        left_out=NOTHING_LEFT_OUT,
        seeds=[1, 2],
        parts={"@part": dict(compare_part(cases))},
        floors={"echo": {"reward/a_b": 0.5}},
        titles={"reward/a_b": "Reward: a_b"},
        columns=["reward/a_b"],
    )


def test_names_stay_text_in_a_spreadsheet(comparison):
    rows = list(csv.DictReader(io.StringIO(tables.as_csv(comparison).removeprefix("\ufeff"))))
    assert [row["case"] for row in rows] == ["plain", *(f"'{name}" for name in NAMES[1:]), "echo (trivial)"]
    assert [row["reward/a_b real"] for row in rows] == ["", *["True"] * 6, "False", ""]
    assert (rows[2]["part"], rows[2]["against"], rows[2]["reward/a_b difference"]) == ("'@part", "plain", "2.0")


def test_names_stay_text_in_markdown_and_on_the_page(comparison, tmp_path):
    tokens = MarkdownIt().enable("table").parse(tables.as_markdown(comparison))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert {*NAMES, "1.00 ± 0.00 ↑", "0.00 ± 0.00"} <= {cell[0].content for cell in cells if cell}
    write_comparison(comparison, {}, comparison_folder(tmp_path, "comparison"))
    assert "&lt;img src=x&gt;" in (page := (tmp_path / "ablations.html").read_text()) and "<img" not in page


def test_names_stay_text_in_latex(comparison):
    escaped = r"{[}a{]}\_b \& 50\% \#1 \$x\textasciicircum{}2\$ \textbackslash{}input\{y\} \textasciitilde{}"
    assert rf"{escaped} & 2 & $4.00_{{\pm 0.00}}$$\uparrow$ \\" in tables.as_latex(comparison)
    assert "\n-{}-x & 2" in tables.as_latex(comparison)  # and no dash


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_compiles_with_booktabs_alone(comparison, tmp_path):
    opening = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{opening}\n{tables.as_latex(comparison)}\\end{{document}}\n")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)


def test_a_grid_is_every_combination(tmp_path):
    file = tmp_path / "cases.yaml"
    file.write_text("p: {first: {}, grid: {ppo_k: [2, 4], reward: [dip, [dip, variety]], ppo_ramp: 0}}")
    cases = choose_cases([], file)["p"]
    assert list(cases)[:3] == ["first", "ppo_k=2,reward=dip", "ppo_k=2,reward=dip+variety"] and len(cases) == 5
    assert cases["ppo_k=4,reward=dip"] == {"ppo_k": 4, "reward": ["dip"], "ppo_ramp": 0}
    many = list(range(1, 18))
    for grid, message in [
        ("{k: []}", "lists the values"),
        ("{k: [1, 1]}", "twice"),
        (f"{{k: {many}, top_k: {many}}}", "289"),
    ]:
        file.write_text(f"p: {{grid: {grid}}}")
        with pytest.raises(UserError, match=message):
            choose_cases([], file)


def copy_of(run, folder, words, **settings):
    """The run as if other settings had made it, and it had written so many words for each row."""
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("sft", "ppo", "checkpoint-*"))
    record = json.loads((run / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"settings": record["settings"] | settings}))
    (folder / "report.json").write_text(json.dumps(report_in(run) | {"seed": settings["seed"]}))
    lines = read_lines(run / "predictions.jsonl")
    write_lines(folder / "predictions.jsonl", [{"id": line["id"], "prediction": "word " * words} for line in lines])
    return folder


@pytest.mark.slow
def test_finished_runs_are_grouped_by_all_but_their_seed(visp, refused, run, tmp_path):
    runs = [copy_of(run, tmp_path / f"base-seed{seed}", seed, seed=seed, threads=seed) for seed in (1, 2, 3)]
    runs += [copy_of(run, tmp_path / f"long_{seed}", seed + 5, seed=seed, ppo_k=2) for seed in (1, 2, 3)]
    command = ["evaluate", *FAST_METRICS, "--output_dir", tmp_path / "table", "--runs"]
    printed = visp(*command, *runs, "--metrics", "words", "reward/dip").out
    found = json.loads((tmp_path / "table/ablations.json").read_text())
    assert found["cases"] == {"runs": {"base": {}, "long": {"ppo_k": 2}}}
    # Student's interval of 1, 2 and 3 is 2 ± 2.48, and each seed gains exactly 5.
    assert "2.00 ± 2.48 |" in " ".join(printed.split()) and "7.00 ± 2.48 ↑" in printed
    assert found["parts"]["runs"]["long"]["differences"]["words"]["interval"] == pytest.approx([5, 5])
    assert all((tmp_path / f"table/ablations.{kind}").stat().st_size for kind in ("csv", "md", "tex", "html"))
    assert "pass --overwrite" in refused(*command, *runs)
    twin = copy_of(run, tmp_path / "twin", 1, seed=1)
    assert "the same seed" in refused(*command, runs[0], twin, "--overwrite")
    assert "is no finished run" in refused(*command, tmp_path)
    assert "--k has no effect" in refused(*command, *runs, "--k", 2)


def test_a_file_of_predictions_is_scored_beside_its_rows(visp, refused, tmp_path):
    (tmp_path / "same.py").write_text(
        "def reward(completions, answer=None, **_):\n"
        "    return [len(text) + 10 * (text == right) for text, right in zip(completions, answer or 'zz')]\n"
    )
    rows = [{"id": name, "prompt": "What?", "answer": name * 2} for name in "abc"]
    predictions = write_lines(tmp_path / "p.jsonl", [{"id": "c", "prediction": "cc"}, {"id": "a", "prediction": ""}])
    command = ["score", "--reward", tmp_path / "same.py", "--predictions", predictions]

    def scores(*flags):
        return {line["id"]: line["score"] for line in map(json.loads, visp(*command, *flags).out.splitlines())}

    assert scores("--data", write_lines(tmp_path / "data.jsonl", rows)) == {"a": 0, "c": 12}
    assert scores() == {"a": 0, "c": 2}
    assert "1 not among" in refused(*command, "--data", write_lines(tmp_path / "few.jsonl", rows[:2]))
    assert "is an input" in refused(*command, "--data", tmp_path / "data.jsonl", "--output", predictions, "--overwrite")
