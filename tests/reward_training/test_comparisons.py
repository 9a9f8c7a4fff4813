"""What a reward is learnt from, and the figures that it is measured by."""

import json

import pytest
from files import write_lines
from pytest import approx
from scipy.stats import binomtest

from visp_trl import UserError
from visp_trl.data.text import plain_text
from visp_trl.models.text_reward_model import pass_sizes
from visp_trl.reports.rating_sheets import write_sheet
from visp_trl.reports.ratings import import_ratings
from visp_trl.reward_training.accuracy import accuracy_report, accuracy_summary, fit_baseline
from visp_trl.reward_training.comparisons import Comparison, compare
from visp_trl.reward_training.holding_out import split_judgements
from visp_trl.reward_training.reading import read_judgements
from visp_trl.settings.reward_training import RewardTrainingSettings


def judgements_in(*sources, columns=None, skip_bad_rows=False, **settings):
    given = RewardTrainingSettings(data=list(map(str, sources)), output_dir="unused", **settings)
    return read_judgements(given, columns, skip_bad_rows)


def pairs_of(*sources, **how):
    judgements = judgements_in(*sources, **how)
    for judgement in judgements:
        judgement.example["split"] = "train"
    return sorted(
        (group.rows[better].get("target"), group.rows[better]["text"], group.rows[worse]["text"])
        for group in compare(judgements, 0)
        for better, worse in group.pairs
    )


def comparison(texts, pairs, group=0, source=None):
    return Comparison(
        [{"text": text, "split": "test", "source": source, "linked_group": group} for text in texts], pairs
    )


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("It's GREAT!!! #not #2020vision", "it s great"),
        ("it ' s great . # not emoji_12", "it s great"),
        ("#1 in C# today", "1 in c today"),
        ("#SoFun", "sofun"),
        ("Ура, дождь! #сарказм", "ура дождь"),
    ],
)
def test_plain_text_has_no_case_punctuation_or_hashtags(typed, plain):
    assert plain_text(typed) == plain


def test_texts_share_a_pass_unless_padding_costs_more():
    assert pass_sizes([10, 11, 12, 12]) == [4]
    assert pass_sizes([5] * 8 + [20] * 8 + [90]) == [8, 8, 1]


def test_ratings_are_compared_within_a_post_and_raters_are_averaged(posts, tmp_path):
    rated = [
        ("a", "x", 5),
        ("a", "x", 1),
        ("a", "y", "3,5"),
        ("a", "z", 3),
        ("b", "p", 1),
        ("b", "q", 2),
        ("b", "r", ""),
    ]
    rows = [{"image": posts[0]["image"], "target": target, "Comment": text, "stars": n} for target, text, n in rated]
    table, columns = write_lines(tmp_path / "t.jsonl", rows), {"text": "Comment"}
    assert pairs_of(table, rating=["stars"], columns=columns) == [("a", "y", "x"), ("a", "y", "z"), ("b", "q", "p")]
    with pytest.raises(UserError, match="`text` and `rating`"):
        pairs_of(table, columns=columns)
    with pytest.raises(UserError, match="line 2: `rating` is 'fine', not a number"):
        pairs_of(write_lines(table, [{"text": "a", "rating": 1}, {"text": "b", "rating": "fine"}]))


def test_comments_with_no_post_in_common_are_compared_with_one_another(tmp_path):
    (tmp_path / "t.csv").write_text("id,text,rating\n1,a,1\n2,b,3\n3,c,3\n")
    assert pairs_of(tmp_path / "t.csv") == [(None, "b", "a"), (None, "c", "a")]


@pytest.mark.parametrize("total", ["score", "reward"])
def test_scored_samples_find_their_posts_by_id(posts, tmp_path, total):
    table = str(write_lines(tmp_path / "posts.jsonl", posts[:2]))
    scored = [("x", 0.1, 9), ("y", 0.7, 2), ("z", None, None)]
    candidates = [{"text": text, total: score, "rewards": {"Judge": rating}} for text, score, rating in scored]
    samples = write_lines(tmp_path / "samples.jsonl", [{"id": posts[1]["id"], "candidates": candidates}] * 2)
    assert pairs_of(samples, posts=table) == [(posts[1]["target"], "y", "x")]
    assert pairs_of(samples, posts=table, rating=["Judge"]) == [(posts[1]["target"], "x", "y")]
    assert judgements_in(samples, posts=table)[0].example["image"] == posts[1]["image"]
    with pytest.raises(UserError, match="--posts"):
        pairs_of(samples)
    with pytest.raises(UserError, match="has no row with the id"):
        pairs_of(samples, posts=str(write_lines(tmp_path / "other.jsonl", posts[:1])))


@pytest.mark.parametrize("ids_only", [False, True])
def test_a_rating_sheets_folder_is_read_as_it_is(posts, tmp_path, ids_only):
    folder, table = tmp_path / "out", str(write_lines(tmp_path / "posts.jsonl", posts[:2]))
    write_sheet({"one": ["witty", "witty"], "two": ["dull", "dull"]}, posts[:2], 2, 0, folder)
    with pytest.raises(UserError, match="import-ratings"):
        pairs_of(folder)
    key = json.loads((folder / "key.json").read_text())
    lines = [f"{item},{'2,5,5' if entry['text'] == 'witty' else '4,1,1'}" for item, entry in key["items"].items()]
    (tmp_path / "filled.csv").write_text("\n".join(["item,fluent,on_target,sarcastic", *lines]))
    if ids_only:
        key["items"] = {item: {"id": entry["id"], "systems": entry["systems"]} for item, entry in key["items"].items()}
        (folder / "key.json").write_text(json.dumps(key))
    import_ratings(folder, [tmp_path / "filled.csv"])
    how, targets = {"posts": table} if ids_only else {}, sorted(row["target"] for row in posts[:2])
    assert pairs_of(folder, **how) == [(target, "witty", "dull") for target in targets]
    assert pairs_of(folder, rating=["fluent"], **how) == [(target, "dull", "witty") for target in targets]


def test_a_text_stays_on_one_side_and_a_tables_split_is_followed(tmp_path, caplog):
    rows = [{"chosen": f"Good {n // 2}{'!' * (n % 2)}", "rejected": f"bad {n}"} for n in range(60)]

    def splits():
        judgements = judgements_in(write_lines(tmp_path / "t.jsonl", rows))
        return [judgement.example["split"] for judgement in split_judgements(judgements, 0)]

    drawn = splits()
    assert drawn[::2] == drawn[1::2] and drawn.count("validation") == 12
    rows = [row | {"split": "test" if n < 3 else "train"} for n, row in enumerate(rows)]
    assert splits() == ["test"] * 3 + ["train"] * 56
    assert "2 training completions are left out" in caplog.text


def test_a_picture_stays_on_one_side(posts, tmp_path):
    rows = [{"image": row["image"], "target": n, "chosen": "a", "rejected": "b"} for row in posts[:40] for n in "xy"]
    split = split_judgements(judgements_in(write_lines(tmp_path / "t.jsonl", rows)), 0)
    sides = [
        {judgement.example["image"] for judgement in split if judgement.example["split"] == name}
        for name in ("train", "validation")
    ]
    assert len(split) == 80 and all(sides) and sides[0].isdisjoint(sides[1])


@pytest.mark.parametrize(("better", "worse"), [("so good", "so so good"), ("So good", "so good"), ("good!", "good.")])
def test_the_baseline_knows_length_case_and_punctuation_and_no_word(better, worse):
    baseline = fit_baseline([comparison([better, worse], [(0, 1)])] * 5)
    first, second, other_words = baseline([{"text": text} for text in (better, worse, better.replace("good", "vile"))])
    assert first > second and first == other_words


def test_accuracy_has_wilsons_interval_by_source_and_a_tie_is_half():
    held_out = [comparison("ab", [(0, 1)], n, "left" if n < 10 else "right") for n in range(40)]
    report = accuracy_report(held_out, {"reward": [1, 0] * 30 + [0, 1] * 10, "baseline": [0, 0] * 40})
    whole = report["test"]
    assert (whole["reward"]["accuracy"], whole["baseline"]["accuracy"], whole["gain"]["accuracy"]) == (0.75, 0.5, 0.25)
    for figures, wins, pairs in (
        (whole, 30, 40),
        (whole["sources"]["left"], 10, 10),
        (whole["sources"]["right"], 20, 30),
    ):
        assert figures["reward"]["interval"] == approx(binomtest(wins, pairs).proportion_ci(method="wilson"), abs=1e-6)
    assert "do not show" not in accuracy_summary(report)


def test_pairs_that_stand_or_fall_together_count_once():
    held_out = [comparison("ab", [(0, 1)], n // 10) for n in range(40)]
    scores = [1, 0] * 30 + [0, 1] * 10
    report = accuracy_report(held_out, {"reward": scores, "baseline": [0, 1] * 40})
    assert report["test"]["reward"]["interval"] == approx(binomtest(3, 4).proportion_ci(method="wilson"), abs=1e-6)
    assert "do not show" in accuracy_summary(report)


def sides(*sources):
    judgements = split_judgements(judgements_in(*sources), 0)
    return [judgement.example["split"] for judgement in judgements]


def marked_pairs(numbers, **cells):
    return [{"chosen": f"great day {at}", "rejected": f"cold rain {at}"} | cells for at in numbers]


def test_pairs_that_are_held_out_are_never_trained_on(tmp_path):
    test = write_lines(tmp_path / "marked.jsonl", marked_pairs(range(10), split="test"))
    with pytest.raises(UserError, match="Every row of the data is marked test"):
        sides(test)
    assert sides(test, write_lines(tmp_path / "more.jsonl", marked_pairs(range(10, 20))))[:10] == ["test"] * 10
    named = [write_lines(tmp_path / f"pairs_{name}.jsonl", marked_pairs([name])) for name in ("train", "test")]
    assert sides(*named) == ["train", "test"]


def test_a_short_answer_to_another_prompt_is_no_leak_and_losing_most_pairs_is_refused(tmp_path):
    rows = [{"chosen": "red", "rejected": "3", "split": split} for split in ("train", "train", "test")]
    asked = [row | {"prompt": f"Question {at}?"} for at, row in enumerate(rows)]
    assert sides(write_lines(tmp_path / "asked.jsonl", asked)) == ["train", "train", "test"]
    with pytest.raises(UserError, match="4 of the 4 training completions would be left out"):
        sides(write_lines(tmp_path / "same.jsonl", rows))


def test_ratings_on_one_post_are_compared_whatever_their_source(tmp_path):
    rows = [
        {"target": target, "text": source, "rating": rating, "source": source}
        for target in ("bus", "rain")
        for source, rating in (("human", 4), ("model", 1))
    ]
    assert pairs_of(write_lines(tmp_path / "r.jsonl", rows)) == [("bus", "human", "model"), ("rain", "human", "model")]


def test_a_thousands_separator_is_no_decimal_comma(tmp_path):
    def scored(*scores):
        return write_lines(tmp_path / "r.jsonl", [{"target": "t", "text": score, "score": score} for score in scores])

    assert pairs_of(scored("1,200", "950.5")) == [("t", "1,200", "950.5")]
    with pytest.raises(UserError, match=r"may be 1200 or 1\.2"):
        pairs_of(scored("1,200", "950"))
