"""A report's verdict says what its figures show, for the paper's task and for a user's own."""

import json
import re
import tracemalloc
from statistics import fmean
from types import MappingProxyType, SimpleNamespace
from unittest.mock import Mock

import pytest
from files import read_lines, write_lines
from made_reports import SLOW, findings, report_on, reported
from pytest import approx
from smoke_runs import SMOKE

from visp_trl.data.descriptions import description_card
from visp_trl.data.task import HIGHER, TASKS, Metric, Task, Term, load_task
from visp_trl.evaluation import scorers
from visp_trl.evaluation.baselines import trivial_baselines
from visp_trl.evaluation.glossary import glossary
from visp_trl.evaluation.statistics import Difference, reward_lead
from visp_trl.generation.completions import Completions
from visp_trl.generation.selection import Candidate, rank
from visp_trl.policies.processor import Decoding
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.reports.predictions import Predictions, model_predictions
from visp_trl.reports.report import SHUFFLED, DecodingUsed, Metadata, Report
from visp_trl.reports.scored_rows import ScoredRows
from visp_trl.reports.summary import caveats, verdict_lines
from visp_trl.reports.verdict import verdict
from visp_trl.sarcasm.task import Sarcasm
from visp_trl.scoring.llm.judge import LLMJudge
from visp_trl.scoring.weighted_sum import WeightedSum


@pytest.fixture
def photos(posts):
    return [{"id": row["id"], "image": row["image"]} for row in posts[:12]]


def test_the_verdict_tells_a_win_from_a_tie_and_a_loss(posts, tmp_path):
    rows = posts[:12]
    systems = {"mine": [row["target"] for row in rows], "perfect": [row["text"] for row in rows], "mute": ["zz"] * 12}
    report = reported(systems, rows, tmp_path)
    assert findings(report, "floor")[0].claim == (
        "Against the echo baseline (the target alone), it ties on CIDEr and BLEU-1."
    )
    perfect, mute = findings(report, "system")
    assert (perfect.tone, mute.tone) == ("bad", "good")
    assert perfect.claim == "Against perfect, it loses on CIDEr and BLEU-1."
    low, high = report.differences["perfect"]["bleu1"].interval
    assert f"BLEU-1 {report.metrics['bleu1'] - 100:.2f} ({low:.2f} to {high:.2f})" in perfect.figures

    few = reported(systems, rows, tmp_path, report_posts=9)
    assert not findings(few, "floor") + findings(few, "system") and "fewer than 10 examples" in verdict_lines(few)[-1]
    assert (few.posts, few.drawn_from) == (9, 12)
    assert few.systems["perfect"]["bleu1"] == approx(100)


def test_no_win_is_called_good_beside_a_clear_loss(posts, tmp_path):
    report = reported({"mine": [row["text"] for row in posts[:12]], "rival": ["zz"] * 12}, posts[:12], tmp_path)
    assert [finding.tone for finding in findings(report, "system")] == ["good"]
    for key in ("rouge1", "rougeL"):
        report.differences["rival"][key] = Difference(difference=-2, interval=[-3, -1], posts=12)
    report.verdict = verdict(report)
    (finding,) = findings(report, "system")
    assert finding.tone == "mixed" and "ROUGE-L -2.00 (-3.00 to -1.00)" in finding.figures
    assert finding.claim == "Against rival, it wins on CIDEr and BLEU-1; loses on ROUGE-1 and ROUGE-L."


def test_a_test_on_descriptions_claims_nothing_of_pictures(tmp_path):
    rows = [{"id": str(n), "image": description_card(f"Scene {n}"), "text": f"all about scene{n}"} for n in range(12)]
    texts = [row["text"] for row in rows]
    metadata = Metadata(policy="A stand-in", decoding=DecodingUsed(method="greedy", k=1), changed_by_shuffling=1.0)
    systems = {"model": texts, SHUFFLED: texts[1:] + texts[:1]}
    report = report_on(Predictions(ScoredRows(rows, "test"), systems, metadata=metadata), tmp_path)
    (finding,) = findings(report, "picture")
    assert finding.tone == "note" and finding.claim.startswith("It uses the description: ")
    assert caveats(report)[0].startswith("12 of the 12 examples are descriptions")


class Slogans(Task):
    name = "slogans"
    terms = MappingProxyType({"brevity": Term("Brevity score", "Minus the characters.", HIGHER)})

    def metrics(self, rows, rewards):
        return {"brevity": Metric(lambda texts: [-len(text) for text in texts], "by counting"), "rhyme": "Not yet."}

    def baselines(self, rows, training):
        return {"stock": ["Simply the best."] * len(rows)}


def test_a_new_task_brings_its_metrics_and_baselines_to_the_stored_report(photos, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, Slogans.name, f"{__name__}:Slogans")
    scored, metadata = ScoredRows(photos, "test"), Metadata(policy="A stand-in")
    predictions = Predictions(scored, {"model": ["Buy it."] * 12}, metadata=metadata, model_task=Slogans())
    report = report_on(predictions, tmp_path)
    stored = Report.model_validate_json((tmp_path / "report.json").read_text())
    assert stored == report and "brevity" in stored.headline
    assert findings(stored, "floor")[0].claim.endswith("it wins on the Brevity score.")
    assert "Not yet." in (tmp_path / "report.html").read_text()


def test_a_short_answer_that_training_has_too_is_no_copy(posts, tmp_path):
    rows = [{"id": row["id"], "image": row["image"], "text": "red"} for row in posts[:4]]
    report = reported({"mine": ["red"] * 2}, rows[:2], tmp_path, training=rows[2:])
    assert report.metrics["training_duplicates"] == 0 and "reference is in training" not in report.subsets


def test_the_nearest_floor_needs_little_memory():
    rows = [{"target": f"the thing{n}", "text": str(n)} for n in range(4000)]
    trivial_baselines(rows[:1], rows[:1], load_task())  # its imports
    tracemalloc.start()
    nearest = trivial_baselines(rows, rows, load_task())["nearest"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert nearest == [row["text"] for row in rows] and peak < 40e6  # all cosines at once would take 128 MB


def test_a_measure_that_is_not_independent_stays_out_of_the_verdict(run):
    report = Report.model_validate_json((run / "report.json").read_text())
    assert report.verdict == verdict(report) and report.metrics.keys() <= glossary(load_task()).keys()
    purpose, *others = verdict_lines(report)
    assert "no independent evidence" in purpose and not [line for line in others if "DIP" in line or "reward" in line]
    assert "DIP score" in verdict(report.model_copy(update={"not_independent": {}}))[1].figures
    systems, gain = report.systems, report.second_stage.differences["bleu1"].difference
    assert gain == approx(systems["one sample after PPO"]["bleu1"] - systems["one sample before PPO"]["bleu1"])


def test_rewards_are_paired_on_the_posts_where_both_apply():
    before = [float(100 * index) for index in range(11)]
    lead = reward_lead([*(score + 1 for score in before[:10]), None, 5.0], [*before, None], seed=0)
    assert lead.model_dump(by_alias=True, exclude_unset=True) == {
        "from": 450,
        "to": 451,
        "difference": 1,
        "interval": approx([1, 1]),
        "posts": 10,
    }
    assert reward_lead([1.0, None], [None, 2.0], seed=0) is None


def test_floors_need_no_target(posts, photos):
    training = [{"text": text} for text in ("a red cup", "a red hat", "a blue hat", "snow")]
    assert {name: set(texts) for name, texts in trivial_baselines(photos, training, Task()).items()} == {
        "fixed": {"A photo of an everyday scene."},
        "typical": {"a red hat"},
    }
    assert list(trivial_baselines(posts[:2], photos, Task())) == ["echo", "fixed"]


def test_reference_metrics_are_on_the_posts_that_have_one(posts, photos, tmp_path):
    rows = [*posts[:4], *photos[4:]]
    report = reported({"mine": [row.get("text", "zz") for row in rows]}, rows, tmp_path)
    assert report.metrics["bleu4"] == approx(100) and report.metrics["rouge1"] == approx(100)
    assert report.differences["references"]["words"] == Difference(difference=0, interval=[0, 0], posts=4)
    assert "on the 4 examples that have one" in (tmp_path / "report.html").read_text()


def test_a_judge_is_compared_on_the_comments_that_it_rated(photos, tmp_path, monkeypatch):
    ratings = {"fine": 0.75, "odd": None, "A photo of an everyday scene.": 0.25}
    judge = Mock(LLMJudge, on_rows=lambda rows, texts: [ratings[text] for text in texts], tokenizer=None)
    judge.describe.return_value = "a stand-in"
    monkeypatch.setattr(scorers, "load_judge", lambda *_: judge)
    report = reported({"mine": ["fine"] * 11 + ["odd"]}, photos, tmp_path, judge="llm_judge:any")
    assert (report.metrics["judge"], report.metrics["judge_unparsed"]) == approx((0.75, 1 / 12))
    assert verdict_lines(report)[0] == (
        "Against the fixed baseline (“A photo of an everyday scene.” for every example), it wins on the judge's score. "
        "Judge's score +0.500 (0.500 to 0.500)."
    )
    assert "no rating: up to 8.3%" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("write", "changed", "fall", "tone"),
    [
        (lambda row, pictures: [row["image"]], 1, 1, "good"),
        (lambda row, pictures: [row["image"][::-1]], 1, 0, "unclear"),
        # Its ranker always finds the right comment, but the policy writes the same ones whatever it is shown.
        (lambda row, pictures: pictures, 0, 0, "bad"),
    ],
)
def test_whether_the_picture_matters(photos, tmp_path, write, changed, fall, tone):
    def names_its_picture(completions, image, **_):
        return [float(text == path) for text, path in zip(completions, image, strict=True)]

    def batch(rows, seed):
        texts = [text for row in rows for text in write(row, [photo["image"] for photo in photos])]
        return rank(ranker, rows, [""] * len(rows), Completions(texts, None, len(texts) // len(rows)))

    ranker = WeightedSum.of(names_its_picture)
    processor = SimpleNamespace(
        extractors={}, decoding=Decoding(), prompt_template="Name it.", reward_prompt=str, task_name=None
    )
    processor.tokenize_completions = lambda texts: None
    processor.task, processor.sees_images = Task(), True
    model = SimpleNamespace(device="cpu", describe=lambda: "A stand-in")
    generator = SimpleNamespace(model=model, processor=processor, ranker=ranker, batch=batch)
    report = report_on(model_predictions(generator, ScoredRows(photos, "test"), seed=0), tmp_path)
    assert (report.changed_by_shuffling, report.reward.over_shuffled.difference) == (changed, fall)
    assert [finding.tone for finding in findings(report, "picture")] == [tone]


@pytest.mark.parametrize(
    ("dips", "is_hacking"), [([0.9] * 12, True), ([0.9] * 4, False), ([0.9] * 7 + [0.1] * 5, False)]
)
def test_only_clear_differences_are_a_sign_of_reward_hacking(posts, tmp_path, monkeypatch, dips, is_hacking):
    dip = Metric(lambda texts: dips if texts[0] == "wow" else [0.5] * len(texts), "a stand-in")
    monkeypatch.setattr(Sarcasm, "metrics", lambda *_: {"dip": dip})
    rows = [row | {"text": f"I love {row['target']}"} for row in posts[: len(dips)]]
    report = reported({"mine": ["wow"] * len(rows)}, rows, tmp_path)
    assert report.metrics["dip"] > report.references["dip"]
    assert any("reward hacking" in warning for warning in report.warnings["mine"]) == is_hacking


def test_each_reward_is_shown_beside_their_sum(photos, tmp_path):
    def short(completions, **_):
        return [float(len(text) < 5) for text in completions]

    def capital(completions, **_):
        return [float(text[0].isupper()) for text in completions]

    def never(completions, **_):
        return [None] * len(completions)

    processor = SimpleNamespace(
        extractors={}, decoding=Decoding(), prompt_template="Name it.", reward_prompt=str, task_name=None
    )
    processor.tokenize_completions, processor.task, processor.sees_images = lambda texts: None, Task(), True
    generator = SimpleNamespace(
        model=SimpleNamespace(device="cpu", describe=lambda: "A stand-in"),
        processor=processor,
        ranker=WeightedSum.of([short, capital, never]),
        batch=lambda rows, seed: [[Candidate("cat")] for _ in rows],
    )
    report = report_on(model_predictions(generator, ScoredRows(photos, "test"), seed=0), tmp_path)
    (finding,) = findings(report, "reward")
    assert finding.tone == "unclear" and "never" not in finding.figures
    assert "short 1.000 against 0.000: +1.000" in finding.figures
    assert "capital 0.000 against 1.000: -1.000" in finding.figures
    assert Report.model_validate_json((tmp_path / "report.json").read_text()).reward == report.reward


@pytest.mark.slow
def test_a_run_on_photos_with_its_own_prompt(visp, posts, tmp_path, monkeypatch):
    splits = ["train"] * 4 + ["test"] * 14
    rows = [{"image": row["image"], "split": split} for row, split in zip(posts[12:], splits, strict=False)]
    data, run = write_lines(tmp_path / "photos.jsonl", rows), tmp_path / "run"
    reward = tmp_path / "characters.py"
    reward.write_text("def reward(completions, **_):\n    return [len(text) for text in completions]\n")
    read, encode_images = [], VLMPolicy.encode_images
    monkeypatch.setattr(VLMPolicy, "encode_images", lambda self, some: read.extend(some) or encode_images(self, some))
    monkeypatch.setenv("VISP_CACHE", str(tmp_path / "cache"))
    flags = ["--policy_model", "tiny:smolvlm", "--use_peft", "--freeze_image_encoder", "--algorithm", "grpo"]
    flags += ["--prompt_template", "Write alt text.", "--reward", reward, "--ppo_max_steps", 2]
    flags += ["--ppo_learning_rate", 0.1]
    printed = visp(*SMOKE, *flags, "--data", data, "--report_posts", 10, "--output_dir", run).out
    report, page = Report.model_validate_json((run / "report.json").read_text()), (run / "report.html").read_text()
    written = json.loads((run / ".comments.json").read_text())
    before, after = (fmean(map(len, written[when][1])) for when in ("before", "after"))
    assert before != after and report.reward.gain.difference == approx(after - before)
    assert report.single_samples["after GRPO"]["reward"] == approx(after)
    assert report.reward.over_fixed.theirs == len("A photo of an everyday scene.")
    assert "no independent evidence" in findings(report, "reward")[0].figures
    assert all(line in printed for line in verdict_lines(report))
    assert list(report.floors) == ["fixed"] and not {"bleu1", "target_words"} & report.metrics.keys()
    assert all(said in printed and said in page for said in ("no reference completions", "Only 10 of"))
    words = re.sub(r"base64,[^\"]*", "", page + printed).lower()
    assert not re.findall(r"sarcas|irony|\bdip\b|\bppo\b|none", words.split("</style>")[1])

    common = ["--data", data, "--skip_metrics", *SLOW, "--mixed_precision", "no", "--output_dir"]
    model = ["--model", run / "model", "--reward", reward, "--report_posts", 10]
    visp("evaluate", *model, *common, tmp_path / "again")
    assert read_lines(tmp_path / "again/predictions.jsonl") == read_lines(run / "predictions.jsonl")
    assert len(read) == 4 + 10, "each picture goes through the tower once"
    assert "Only 10 of" in visp("evaluate", "--predictions", run / "predictions.jsonl", *common, tmp_path / "file").out
