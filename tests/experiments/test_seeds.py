"""Intervals over seeds and examples: against values worked out by hand, and on simulated studies."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from visp_trl.evaluation.diversity import variety, variety_statistics
from visp_trl.evaluation.overlap import overlap_metrics
from visp_trl.evaluation.statistics import MetricStats, mean, mean_of_known
from visp_trl.experiments.comparison import RunOutput, Yardstick
from visp_trl.experiments.seeds import difference_over_seeds, mean_over_seeds
from visp_trl.reports.scored_rows import ScoredRows


def runs(table, first_seed=0):
    return {first_seed + seed: mean(scores) for seed, scores in enumerate(table)}


def test_seeds_that_agree_give_students_interval_over_the_examples():
    scores = [0.2, 0.9, 0.4, 0.7, 0.1]
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    for table in ([scores], [scores] * 3):
        assert mean_over_seeds(runs(table))[1] == pytest.approx(list(expected))


def test_examples_that_agree_give_students_interval_over_the_seeds():
    ours, theirs = [0.5, 0.7, 0.65], [0.4, 0.45, 0.6]
    tables = [np.tile(side, (4, 1)).T for side in (ours, theirs)]
    paired = difference_over_seeds(*map(runs, tables))
    assert paired.interval == pytest.approx(list(stats.ttest_rel(ours, theirs).confidence_interval()))
    unpaired = difference_over_seeds(runs(tables[0]), runs(tables[1], first_seed=7))
    assert unpaired.interval == pytest.approx(list(stats.ttest_ind(ours, theirs).confidence_interval()))
    assert (paired.paired_seeds, unpaired.paired_seeds) == ([0, 1, 2], [])


def test_an_interval_follows_the_analysis_of_variance():
    # The mean squares are 24 for the seeds, 8 for the examples and 2 for the rest, and there are 6 cells.
    # t is 12.7062 and 4.3027 at 1 and 2 degrees of freedom, and the median of chi-squared at 1 is 0.45494.
    table = np.array([[1, 1, 4], [3, 7, 8]])
    assert table.mean(0).var(ddof=1) * 2 == 8 and table.mean(1).var(ddof=1) * 3 == 24
    value, (low, high) = mean_over_seeds(runs(table))
    squared = 4.3027**2 * 8 / 6 + 12.7062**2 * (24 - 0.45494 * 2 - 0.1 * (8 - 2)) / 6
    assert (value, high - value, value - low) == pytest.approx((4, squared**0.5, squared**0.5), rel=1e-4)


def test_no_difference_is_real_from_one_seed_or_one_example():
    better, worse = np.ones((3, 50)), np.zeros((3, 50))
    assert difference_over_seeds(runs(better), runs(worse)).real
    for ours, theirs in [(better[:1], worse[:1]), (better, worse[:1]), (better[:, :1], worse[:, :1])]:
        assert not difference_over_seeds(runs(ours), runs(theirs)).real


def test_examples_that_a_reward_does_not_apply_to_are_no_evidence():
    def measured(*scores):
        ids, known = tuple("abcdefgh"), mean_of_known([*[None] * (8 - len(scores)), *scores])
        yardstick = Yardstick(*[None] * 8, {ids: SimpleNamespace(measure=lambda _: {"reward": known})})
        run = RunOutput(ScoredRows([{"id": name} for name in ids], "test"), dict.fromkeys(ids, ""), [])
        return dict.fromkeys((1, 2), yardstick._measure(run, [*ids, "z"])["reward"])

    expected = pytest.approx(list(stats.ttest_1samp([0.5, 0.9, 1.3], 0).confidence_interval()))
    assert mean_over_seeds(measured(0.5, 0.9, 1.3))[1] == expected
    assert difference_over_seeds(measured(0.5, 0.9, 1.3), measured(0, 0, 0)).interval == expected
    assert not difference_over_seeds(measured(1), measured(0)).real


def test_a_difference_must_survive_both_kinds_of_variation():
    zeros, on_one_example, in_one_seed = np.zeros((3, 3, 50))
    on_one_example[:, 0], in_one_seed[0] = 1, 1
    for table in (on_one_example, in_one_seed):
        assert not difference_over_seeds(runs(table), runs(zeros)).real


def test_a_corpus_metric_is_scored_again_without_each_example():
    references = ["a cat sat on the mat", "dogs bark at the moon", "rain falls on the plain", "we all like cake"]
    texts = ["a cat sat on a mat", "dogs bark at night", "rain falls on the plain", "we like the cake"]
    measures = {
        "bleu2": lambda texts, references: overlap_metrics(texts, references=references)["bleu2"].value(),
        "distinct_1": lambda texts, _: variety(texts)["distinct_1"],
    }
    computed = overlap_metrics(texts, references=references) | variety_statistics(texts)
    for name, measure in measures.items():
        without = [measure(texts[:at] + texts[at + 1 :], references[:at] + references[at + 1 :]) for at in range(4)]
        value, (_, high) = mean_over_seeds({0: computed[name]})
        assert value == pytest.approx(measure(texts, references))
        assert high - value == pytest.approx(stats.t.ppf(0.975, 3) * (3 * np.var(without)) ** 0.5)


def as_corpus_metric(scores):
    """A geometric mean of two ratios of sums, as BLEU is."""
    lengths = 10.0 + np.arange(len(scores)) % 7
    matches = np.column_stack([lengths * (0.5 + scores / 10), lengths * (0.3 + scores / 20), lengths])
    return MetricStats(matches, lambda sums: 100 * np.sqrt(sums[..., 0] * sums[..., 1]) / sums[..., 2])


def share_called_real(seeds, seed_spread, example_spread, *, paired=True, metric=mean, effect=0.0, studies=400):
    """Cases share each example's difficulty, and with paired seeds each seed's luck. Sampling adds noise of 1."""
    random, called = np.random.default_rng(0), 0
    for _ in range(studies):
        shared = random.normal(size=60) + random.normal(0, 0.3, (seeds, 1)) * paired
        own = random.normal(0, seed_spread, (2, seeds, 1)) + random.normal(0, example_spread, (2, 1, 60))
        ours, theirs = shared + own + random.normal(size=(2, seeds, 60))
        called += difference_over_seeds(
            {seed: metric(scores + effect) for seed, scores in enumerate(ours)},
            {seed + (0 if paired else 100): metric(scores) for seed, scores in enumerate(theirs)},
        ).real
    return called / studies


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_with_no_true_effect_about_one_study_in_twenty_finds_one(seeds):
    shares = [
        share_called_real(seeds, seed_spread, example_spread, paired=paired, metric=metric)
        for seed_spread in (0, 0.1, 1)
        for example_spread, paired, metric in [(0, True, mean), (1, False, mean), (0.5, True, as_corpus_metric)]
    ]
    assert min(shares) > 0.01 and max(shares) < 0.1
    assert np.mean(shares) == pytest.approx(0.05, abs=0.015)


def test_a_true_effect_is_found():
    assert share_called_real(3, 0.05, 0.3, effect=0.8, studies=100) > 0.85
    assert share_called_real(5, 0.05, 0.3, effect=0.5, metric=as_corpus_metric, studies=100) > 0.85
