from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score, roc_auc_score

from knowsteer.calibrate import probes
from knowsteer.calibrate.probes import Examples
from knowsteer.calibrate.protocols import balanced, best_threshold, divergence
from knowsteer.calibrate.stages.epistemic.band import best_accuracy
from knowsteer.calibrate.stages.keen import paper as keen
from knowsteer.calibrate.stages.latents import separation
from knowsteer.calibrate.stages.uncertainty import t_statistics
from knowsteer_common.statistics import auroc, calibration_error, correlation

SEEDS = st.integers(0, 10**6).map(np.random.default_rng)


def test_auroc_equals_scikit_learns_with_ties():
    rng = np.random.default_rng(0)
    labels = rng.random(300) < 0.3
    scores = rng.integers(0, 5, 300) + labels
    ours = auroc(labels, scores, np.arange(300))
    assert ours["value"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-3)
    assert ours["interval"][0] < ours["value"] < ours["interval"][1]


def test_auroc_within_strata_ignores_what_only_tells_strata_apart():
    labels, strata = np.array([1, 1, 1, 0, 1, 0, 0, 0], bool), np.repeat([0, 1], 4)
    assert auroc(labels, -strata, np.arange(8))["value"] == 0.75
    assert auroc(labels, -strata, np.arange(8), strata)["value"] == 0.5


@given(SEEDS)
def test_a_weight_is_the_same_as_repeating_a_row(rng):
    x, y, weights = rng.normal(size=20), rng.normal(size=20), rng.integers(1, 4, 20)
    expected = stats.pearsonr(x.repeat(weights), y.repeat(weights)).statistic
    assert correlation(x, y)(weights) == pytest.approx(expected)


@given(SEEDS)
def test_t_statistics_are_welchs_and_zero_for_a_dead_latent(rng):
    values, wrong = rng.normal(size=(30, 3)) * [1, 5, 0], np.arange(30) < 11
    expected = stats.ttest_ind(values[wrong, :2], values[~wrong, :2], equal_var=False).statistic
    assert t_statistics(values, wrong) == pytest.approx([*expected, 0])


@given(SEEDS)
def test_balancing_keeps_the_rarer_label_of_each_token_and_as_many_of_the_other(rng):
    labels, tokens = rng.random(60) < 0.3, rng.integers(0, 9, 60)
    rows = balanced(labels, tokens)
    assert len(set(rows)) == len(rows)
    for token in range(9):
        before, after = (
            np.bincount(labels[r][tokens[r] == token], minlength=2) for r in (..., rows)
        )
        assert after.tolist() == [before.min()] * 2


def test_thresholds_and_calibration_error():
    labels, scores = np.array([0, 0, 1, 0, 1, 1], bool), np.array([0.05, 0.05, 0.3, 0.5, 0.9, 1])
    assert f1_score(labels, scores > best_threshold(labels, scores)) == pytest.approx(6 / 7)
    assert best_accuracy(labels, scores) == round(5 / 6, 3)
    assert calibration_error(labels, scores, np.arange(6))["value"] == round(1.4 / 6, 3)


def planted(signal, n=4000):
    rng = np.random.default_rng(0)
    layers = rng.normal(size=(4, n, 8))
    truth = 1 / (1 + np.exp(-signal(layers)))
    return Examples(layers.__getitem__, rng.random(n) < truth, np.arange(n) % 6), truth


@pytest.mark.parametrize("penalty", [1.0, 500.0])
def test_the_fitter_agrees_with_scikit_learn_whatever_the_features_scales(penalty):
    rng = np.random.default_rng(0)
    plain = stats.zscore(rng.normal(size=(400, 30)))
    targets, scales = (
        plain @ rng.normal(size=30) + 3 * rng.normal(size=400),
        rng.uniform(0.1, 99, 30),
    )
    features, labels = plain * scales + 50, targets > 2
    weights, bias = probes.fit_linear(features, probes.logistic(labels), penalty)
    expected = LogisticRegression(C=0.5 / penalty, tol=1e-8).fit(plain, labels)
    assert expit(features @ weights + bias)[:, 0] == pytest.approx(
        expected.predict_proba(plain)[:, 1], abs=0.01
    )
    examples = Examples(None, labels, None, regressed=targets)
    found = examples.learn(features, np.full(400, True), penalty) * scales
    assert found == pytest.approx(Ridge(8 * penalty).fit(plain, targets).coef_, abs=0.01)


def test_a_probe_finds_the_layer_that_holds_the_signal_and_gives_chances():
    examples, truth = planted(lambda x: 2 * x[1, :, 0] - 1)
    probe, _ = probes.choose_probe("it", examples, range(4))
    assert probe.layers == [1]
    assert np.abs(expit(probe.odds(examples.features)) - truth).mean() < 0.03


def test_a_wide_probe_adds_layers_up_and_never_looks_at_the_test_split():
    examples, truth = planted(lambda x: 2 * x[0, :, 0] - 2 * x[3, :, 5])
    flipped = replace(examples, labels=examples.labels ^ ~examples.seen)
    one, other = (probes.choose_probe("it", x, range(4), wide=True)[0] for x in (examples, flipped))
    assert {0, 3} < set(one.layers)
    assert np.abs(expit(one.odds(examples.features)) - truth).mean() < 0.04
    np.testing.assert_equal((one.weights, one.biases), (other.weights, other.biases))


def test_a_few_separable_rows_do_not_give_certainty():
    scale, bias = probes.scaling(np.array([-1.0, -1, 1, 1]), np.array([0.0, 0, 1, 1]))
    assert (scale, bias) == pytest.approx((np.log(3), 0), abs=0.01)


def test_the_best_latent_is_the_best_in_its_worst_type_among_the_quiet_ones():
    # Latents: best but loud, good in one type alone, fair in both, unknown, dead, and inert.
    on_known = [[1, 1, 0.6, 0, 0, 0.1], [1, 0.1, 0.5, 0.1, 0, 0]]
    on_unknown = [[0, 0, 0.1, 0.7, 0, 0.1], [0, 0, 0.1, 0.9, 0, 0]]
    rates, background = np.stack([on_known, on_unknown], 1), np.array([0.25, 0, 0.24, 0, 0, 0])
    assert separation.ranked(rates, background, 1)[:2] == [2, 1]
    assert separation.ranked(rates, background, -1)[0] == 3
    assert separation.controls(rates, background, 1) == [5]


def test_the_test_separation_is_the_lowest_over_the_types():
    known, kinds = np.resize([True, False], 16), np.repeat(["a", "b"], 8)
    groups = separation.Groups(known, kinds, np.full(16, "test"), ["a", "b"])
    fired = known.copy()
    fired[[8, 9]] = False, True
    assert groups.on_test(fired, 1)["value"] == 0.5
    assert groups.on_test(fired, 1, ["a"])["value"] == 1


def test_keen_scales_on_train_alone_and_recovers_a_planted_share():
    rng, splits = np.random.default_rng(0), np.resize(["train", "validation", "test"], 300)
    shares = rng.random(300)
    layers = torch.tensor(rng.normal(size=(3, 300, 6))).float()
    layers[..., 0] = 40 * torch.tensor(shares) + layers[..., 0]
    layers[..., 1], layers[:, 2, 2] = 7, 1e3  # A constant, and an outlier in the test split.
    gold = keen.Gold(shares, splits, np.arange(300))
    features, _ = keen.averaged(layers, gold)
    assert features[::3].min() == 0
    assert features[::3].max() <= 1 < features[2, 2]
    features[2, 2] = 0.5
    assert gold.pearson((features @ keen.train(features, gold)).numpy())["value"] > 0.95


def test_the_tuned_heads_loss_is_lowest_at_the_references_own_logits():
    logits = torch.randn(5, 20, generator=torch.Generator().manual_seed(0)).requires_grad_()
    chances, ids = logits.detach().softmax(-1).topk(4)
    divergence(chances, logits.softmax(-1).gather(1, ids)).backward()
    assert logits.grad.abs().max() < 1e-6
    assert divergence(chances, (2 * logits).softmax(-1).gather(1, ids)) > 0.01
