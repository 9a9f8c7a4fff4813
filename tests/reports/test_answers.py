"""Where a reward checks a held-out answer, the report opens with it."""

from dataclasses import replace

import pytest
from files import read_lines, write_lines
from made_reports import quiz, report_on, reported, right
from pytest import approx
from scipy.stats import binomtest
from smoke_runs import SMOKE, report_in

from visp_trl import SarcasmGenerator, UserError
from visp_trl.data.rows import images_of
from visp_trl.data.task import Task
from visp_trl.evaluation.baselines import answer_baselines
from visp_trl.evaluation.reward_metrics import RewardMetrics
from visp_trl.hub.cards import _results
from visp_trl.reports import predictions
from visp_trl.reports.report import Report
from visp_trl.reports.summary import caveats, run_summary
from visp_trl.scoring.weighted_sum import WeightedSum

REWARDS = """
def short(completions, **_):
    return [1 / (1 + len(text)) for text in completions]

def letters(completions, answer, **_):
    return [len(set(text) & set(wanted)) / len(set(wanted)) for text, wanted in zip(completions, answer)]
"""


@pytest.fixture(scope="module")
def quiz_report(posts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quiz")
    return report_on(quiz(posts), folder, report_by=["level"], skip_metrics=[]), folder


def test_each_stage_has_each_reward_and_the_one_that_checks_leads(quiz_report):
    report, folder = quiz_report
    stored = report_in(folder)
    assert next(iter(stored)) == "answers" and Report.model_validate(stored) == report
    assert list(stored["answers"]["scores"].items()) == [
        ("base model", {"right": 0, "one_word": 0}),
        ("SFT", {"right": 0.5, "one_word": 1}),
        ("model", {"right": 0.9, "one_word": 1}),
        ("commonest", {"right": 0.75, "one_word": 1}),
    ]
    gains = {stage: found["reward/right"] for stage, found in report.answers.gains.items()}
    assert (gains["SFT"].difference, gains["model"].difference) == approx((0.5, 0.4))
    assert gains["model"].interval == approx([0.2, 0.6], abs=0.051)  # the binomial's, for 8 of 20
    wilson = binomtest(20, 20).proportion_ci(method="wilson")
    assert report.intervals["model"]["reward/one_word"] == approx([wilson.low, 1], abs=1e-6)


def test_one_word_answers_earn_no_bad_verdict_and_load_no_other_metric(quiz_report):
    report, _ = quiz_report
    assert report.verdict[0].claim == (
        "The run was to raise right, which checks the held-out answer: base model 0.000, SFT 0.500, GRPO 0.900."
    )
    assert [finding.tone for finding in report.verdict] == ["good", "good", "good", "unclear"]
    assert not (report.missing or caveats(report) or any(report.warnings.values()))
    printed = run_summary(report, None)
    assert printed.split("\n")[1].endswith("on 20 test examples, with greedy decoding:")
    assert [line.split()[:2] for line in printed.split("\n")[4:6]] == [["SFT", "0.500"], ["GRPO", "0.900"]]
    assert "BLEU" not in printed and "Variety" not in printed and "baseline always gives: no" in printed


def test_one_word_references_earn_none_without_a_reward_either(posts, tmp_path):
    rows = [{"id": row["id"], "image": row["image"], "text": "yes"} for row in posts[:10]]
    report = reported({"mine": ["yes"] * 10}, rows, tmp_path)
    assert "bad" not in [finding.tone for finding in report.verdict] and not report.warnings["mine"]
    wordy = [row | {"text": "yes it is"} for row in rows]
    assert "has two words" in reported({"mine": ["yes"] * 10}, wordy, tmp_path).verdict[-2].claim


def test_the_figures_are_split_by_a_column(quiz_report, posts, tmp_path):
    report, _ = quiz_report
    easy, hard = report.by_column["Level"].values()
    assert (easy.posts, hard.posts) == (12, 8)
    assert [group.systems["SFT"]["reward/right"] for group in (easy, hard)] == approx([10 / 12, 0])
    assert hard.differences["SFT"]["reward/right"].difference == approx(6 / 8)
    large, small = run_summary(report, None).split("right, by Level:\n")[1].split("\n")[1:3]
    assert (large.count(" to "), small.count(" to ")) == (2, 0) and small.endswith("+0.750")
    with pytest.raises(UserError, match=r"--report_by levl: .* Did you mean Level"):
        report_on(quiz(posts), tmp_path, report_by=["levl"])


def test_a_penalty_is_better_low_and_a_reward_counts_where_it_applies(posts, tmp_path):
    def wrong(completions, answer, **_):
        return [
            None if wanted == "yes" else 1 - score
            for score, wanted in zip(right(completions, answer), answer, strict=True)
        ]

    made = quiz(posts)
    rewards = WeightedSum([replace(WeightedSum.of(wrong).rewards[0], name="<b>wrong|", weight=-1)])
    made.rewards = RewardMetrics.of_files(rewards, made.scored.rows, str, [])
    report = report_on(made, tmp_path)
    assert report.answers.scores["model"] == {"<b>wrong|": approx(2 / 15)}
    assert report.verdict[0].tone == "good" and report.verdict[0].claim.startswith("The run was to lower")
    assert "applies to 15 of the 20" in caveats(report)[0]
    card = _results(report)
    assert r"|  | \<b\>wrong\| |" in card and "<b>" not in card


@pytest.mark.parametrize(
    ("training", "columns", "expected"),
    [
        ([{"a": 1, "text": "It is 1."}, {"a": 2, "text": "So, 2."}, {"a": 2, "text": "2."}], ["a"], "So, 2."),
        ([{"a": None}, {"a": None}, {"a": ["red", "crimson"]}], ["a"], "red"),
        ([{"a": "x", "b": 0}], ["a", "b"], '{"a": "x", "b": 0}'),
    ],
)
def test_the_commonest_answer(training, columns, expected):
    assert answer_baselines([{}], training, Task(), columns) == {"commonest": [expected]}


def test_images_are_shuffled_among_rows_that_have_as_many():
    rows = [{}, {"image": "a"}, {"images": ["b", "c"]}, {"image": "d"}, {"images": ["e", "f"]}]
    shuffled = predictions._with_images_shuffled(rows, seed=0)
    assert list(map(images_of, shuffled)) == [[], ["d"], ["e", "f"], ["a"], ["b", "c"]]


@pytest.mark.slow
def test_a_run_generates_once_for_each_stage_and_evaluate_agrees(visp, refused, posts, tmp_path, monkeypatch):
    splits, answers = ["train"] * 4 + ["test"] * 4, ["a red cup", "one blue hat"] * 4
    rows = [
        {"id": str(n), "image": row["image"], "split": split, "answer": answer, "text": answer}
        for n, (row, split, answer) in enumerate(zip(posts[::12], splits, answers, strict=False))
    ]
    data, run, file = write_lines(tmp_path / "quiz.jsonl", rows), tmp_path / "run", tmp_path / "quiz.py"
    file.write_text(REWARDS)
    calls, batch = [], SarcasmGenerator.batch
    monkeypatch.setattr(SarcasmGenerator, "batch", lambda *given, **more: calls.append(1) or batch(*given, **more))
    monkeypatch.setattr(predictions, "single_samples", None)
    rewards, prompt = ["--reward", f"{file}:short", f"{file}:letters"], ["--prompt_template", "What is it?"]
    command = [*SMOKE, "--policy_model", "tiny:smolvlm", *prompt, *rewards, "--decoding", "greedy", "--data", data]
    command += ["--algorithm", "grpo", "--ppo_max_steps", 1, "--output_dir", run]
    assert "no such column" in refused(*command, "--report_by", "kind") and not run.exists()
    visp(*command)
    printed = visp(*command, "--report_by", "answer").out
    assert len(calls) == 4 and "letters, by answer:" in printed
    scores = report_in(run)["answers"]["scores"]
    assert list(scores) == ["base model", "SFT", "model", "shuffled images", "commonest", "references"]
    texts = [line["prediction"] for line in read_lines(run / "predictions.jsonl")]
    assert scores["model"]["short"] == approx(sum(1 / (1 + len(text)) for text in texts) / 4)
    card = (run / "model/README.md").read_text()
    assert card.split("\n## ")[1].startswith("Results") and "| base model |" in card and "red cup" not in card
    assert "reward=" not in card

    scoring = ["--data", data, *rewards, "--mixed_precision", "no", "--output_dir"]
    visp("evaluate", "--model", run / "model", *scoring, tmp_path / "saved")
    visp("evaluate", "--model", "tiny:smolvlm", *prompt, "--max_new_tokens", 12, *scoring, tmp_path / "stock")
    files = [tmp_path / name / "predictions.jsonl" for name in ("saved", "stock")]
    visp("evaluate", "--predictions", *files, *scoring, tmp_path / "files")
    found = {name: report_in(tmp_path / name)["answers"]["scores"] for name in ("saved", "stock", "files")}
    assert found["saved"]["model"] == found["files"]["saved/predictions"] == scores["model"]
    assert found["stock"]["model"] == found["files"]["stock/predictions"] == scores["base model"] != scores["model"]
    assert "--prompt_template" in refused("evaluate", "--model", "tiny:smolvlm", *scoring, tmp_path / "unasked")
