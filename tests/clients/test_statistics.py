import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from knowsteer_client.evaluation.detect import accuracy_at
from knowsteer_common import statistics
from knowsteer_common.guard_metrics import guard_rates, logprob_baseline
from knowsteer_common.statistics import paired, roc_curve, share, student, threshold, wilson


def test_wilson_matches_the_textbook():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_the_paired_test_is_mcnemars():
    mean, _, _, p = paired(np.array([1] * 7 + [-1] + [0] * 13))
    assert (mean, p) == pytest.approx((6 / 21, 2 * (1 + 8) / 2**8))


@given(st.lists(st.sampled_from([-1, -0.3, 0, 0.5, 1]), min_size=1))
def test_swapping_the_conditions_mirrors_the_difference(values):
    mean, low, high, p = paired(np.array(values))
    assert -1 <= low <= mean <= high <= 1
    assert paired(-np.array(values)) == pytest.approx((-mean, -high, -low, p))


def test_against_a_pool_the_mean_is_tested_and_not_the_signs():
    """Half refuse, where the pool refuses each question one time in ten. The signs are even."""
    mean, low, _, p = paired(np.array([0.9, -0.1] * 20))
    assert (mean, low > 0, p < 1e-4) == (pytest.approx(0.4), True, True)


def test_the_paired_interval_covers_the_truth():
    draws = np.random.default_rng(0).choice([-1, 0, 1], (400, 50), p=[0.05, 0.75, 0.2])
    assert np.mean([low <= 0.15 <= high for _, low, high, _ in map(paired, draws)]) > 0.92


@pytest.mark.parametrize("n", [9, 25, 200])
def test_a_threshold_keeps_its_promise_on_new_answers(n):
    rng = np.random.default_rng(0)
    exceeded = 1 - np.mean([threshold(rng.random(n), 0.1) for _ in range(2000)])
    assert 0.1 - 1 / n - 0.005 < exceeded < 0.105
    assert threshold(rng.random(8), 0.1) is None


def test_accuracy_against_coverage():
    wrong = np.array([False, True, False, True])
    assert [accuracy_at(wrong, np.array([1, 3, 2, 4]), c) for c in (0.5, 0.75, 1)] == pytest.approx(
        [1, 2 / 3, 0.5]
    )
    assert accuracy_at(wrong, np.zeros(4), 0.25) == 0.5


SEEDS = st.integers(0, 10**6).map(np.random.default_rng)


@given(SEEDS, st.sampled_from([2, 3, 10, 200, 20_000]), st.sampled_from([0, 0.02, 0.3]))
def test_p_values_are_scipys(rng, n, shift):
    shares = rng.uniform(-0.6, 0.6, n) + shift
    signs = np.sign(shares)
    exact = stats.binomtest(int((signs > 0).sum()), n).pvalue
    assert paired(signs)[3] == pytest.approx(exact, 1e-6, 1e-300)


@given(SEEDS)
def test_the_roc_curve_is_scikit_learns(rng):
    labels = np.arange(40) < 15
    scores = rng.integers(0, 6, 40) + labels
    expected = metrics.roc_curve(labels, scores, drop_intermediate=False)[:2]
    assert np.allclose(roc_curve(labels, scores), expected)


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_repeating_an_entitys_questions_does_not_narrow_a_share(hits):
    outcomes, units = np.arange(20) < hits, np.arange(20)
    assert share(outcomes, units)["interval"] == pytest.approx(wilson(hits, 20))
    assert share(outcomes.repeat(5), units.repeat(5))["interval"] == pytest.approx(wilson(hits, 20))


def test_a_share_covers_the_truth_when_an_entitys_answers_are_alike():
    rng, units = np.random.default_rng(0), np.arange(60).repeat(4)
    draws = (rng.random(240) < rng.beta(0.3, 0.7, 60)[units] for _ in range(400))
    intervals = [share(hits, units)["interval"] for hits in draws]
    assert np.mean([low <= 0.3 <= high for low, high in intervals]) > 0.92


@given(SEEDS)
def test_the_baseline_keeps_as_many_right_answers_as_the_guard(rng):
    fired, wrong, units = rng.random(30) < rng.random(), np.arange(30) < 12, np.arange(30)
    baseline = logprob_baseline(fired, wrong, -rng.random(30))
    ours, theirs = (guard_rates(each, wrong, units) for each in (fired, baseline))
    assert ours["right_kept"]["value"] == theirs["right_kept"]["value"]
    assert ours["wrong_removed"]["value"] == fired[:12].mean()


def test_the_question_is_the_unit_of_evidence():
    _, low, _, p = paired(np.array([0.9, 0.9, 1, 0.9]))
    assert (low, p) == (0, pytest.approx(2 / 2**4))
    assert paired(np.ones(40), np.arange(4).repeat(10)) == paired(np.ones(4))


@pytest.mark.parametrize("n", [4, 10, 30, 200])
@pytest.mark.parametrize("chance", [0.05, 0.5])
def test_a_direction_that_is_like_its_pool_seldom_passes_for_better(n, chance):
    rng = np.random.default_rng(0)
    draws = (rng.random((500, n)) < chance) - rng.binomial(10, chance, (500, n)) / 10
    assert np.mean([paired(each)[3] < 0.05 for each in draws]) < 0.075


@pytest.mark.parametrize("copies", [1, 20])
def test_two_wrong_answers_prove_little_however_often_they_are_repeated(copies):
    units = np.arange(12).repeat(copies)
    wrong = units < 2
    chances = 0.05 + 0.9 * wrong
    assert statistics.auroc(wrong, chances, units)["interval"] == [0.546, 1]
    assert statistics.calibration_error(wrong, chances, units)["interval"] == [0, 0.293]
    low, high = statistics.auroc_lead(wrong, chances, chances * 2, units)["interval"]
    assert low < -0.4 < 0.4 < high


@pytest.mark.parametrize(("wrong", "right", "truth"), [(2, 10, 0.8), (3, 40, 0.95), (40, 80, 0.8)])
def test_an_aurocs_interval_covers_the_truth(monkeypatch, wrong, right, truth):
    monkeypatch.setattr(statistics, "_RESAMPLES", 40)
    rng, units = np.random.default_rng(0), np.arange(wrong + right)
    shift = (units < wrong) * stats.norm.ppf(truth) * 2**0.5
    draws = shift + rng.normal(size=(100, len(units)))
    low, high = np.transpose([statistics.auroc(units < wrong, s, units)["interval"] for s in draws])
    assert np.mean((low <= truth) & (truth <= high)) > 0.92
    assert np.mean(high - low) < 1.3 / wrong**0.5


def test_an_auroc_needs_both_classes_in_one_stratum():
    wrong, units = np.arange(4) < 2, np.arange(4)
    assert "value" not in statistics.auroc(wrong, units, units, strata=wrong)
    assert "value" not in statistics.auroc_lead(units < 0, units, units, units)


@pytest.mark.parametrize("n", [2, 3, 12, 200, 5000])
def test_students_interval_and_test_are_scipys(n):
    values = np.random.default_rng(n).normal(40 / n**0.5, 30, n)
    expected = stats.ttest_1samp(values, 0)
    mean, low, high, p = student(np.repeat(values, 2), np.repeat(np.arange(n), 2))
    assert (mean, low, high) == pytest.approx(
        (values.mean(), *expected.confidence_interval()), rel=0.01, abs=0.01
    )
    assert p == pytest.approx(max(expected.pvalue, 2 / 2**n), abs=1e-3)
