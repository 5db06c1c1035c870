"""Blending, calibration, scores and baselines, against closed forms and scikit-learn."""

import jax
import numpy as np
import pytest
from scipy import special
from sklearn import linear_model, metrics

from jreg import models
from jreg.tabular import baselines, calibrating, scores
from jreg.tabular.calibrating import Conformal, Tempering

RANDOM = np.random.default_rng(0)
ROWS = 20_000
ONES = np.ones(ROWS)


def test_tempering_undoes_overconfidence_and_never_reaches_certainty():
    logits = RANDOM.normal(size=(ROWS, 3))
    y = (logits + RANDOM.gumbel(size=(ROWS, 3))).argmax(1)
    rule = Tempering.of(special.softmax(3 * logits, 1), y, ONES, np.full(3, 1 / 3))
    assert rule.power == pytest.approx(1 / 3, rel=0.05)
    certain = rule(np.array([[1.0, 0, 0]]))
    assert certain.min() > 0 and certain.sum() == pytest.approx(1)


def test_tempering_falls_back_on_the_shares_of_the_classes():
    y, noise = RANDOM.random(ROWS) < 0.1, RANDOM.dirichlet([5, 5], ROWS)
    rule = Tempering.of(noise, y, ONES, np.array([0.9, 0.1]))
    np.testing.assert_allclose(rule(noise)[:, 1], 0.1, atol=0.02)


def test_conformal_factors_are_order_statistics():
    flat = np.ones(19)
    rule = Conformal.of(flat, flat, -np.arange(1.0, 20), flat)
    halves = [rule(flat, flat, level)[0] for level in (0.5, 0.9, 0.91, 0.95, 0.96)]
    np.testing.assert_allclose(halves, [10, 18, 19, 19, np.inf])
    with pytest.raises(ValueError, match="level must be from"):
        rule(flat, flat, 90)


def test_intervals_cover_quiet_and_noisy_rows_alike():
    size, useless = RANDOM.uniform(0.2, 3, (2, 2, ROWS))
    errors = size * RANDOM.standard_t(4, (2, ROWS))
    half = Conformal.of(size[0], useless[0], errors[0], ONES)(size[1], useless[1], 0.9)
    for rows in (size[1] < 1, size[1] > 2):
        assert np.mean(abs(errors[1][rows]) <= half[rows]) == pytest.approx(0.9, abs=0.025)


def test_a_blend_weighs_independent_errors_by_their_precision():
    y, deviations = RANDOM.normal(size=(ROWS, 1)), np.array([1, 2, 30])[:, None, None, None]
    predictions = y[None, ..., None] + deviations * RANDOM.normal(size=(3, ROWS, 1, 2))
    np.testing.assert_allclose(
        calibrating.blend(predictions, y, ONES, [0]), [0.8, 0.2, 0], atol=0.02
    )


def test_a_blend_of_probabilities_finds_the_mixture_that_drew_the_labels():
    each = RANDOM.dirichlet([0.5, 0.5], (2, ROWS, 1))
    y = RANDOM.random((ROWS, 1)) < 0.7 * each[0, ..., 1] + 0.3 * each[1, ..., 1]
    np.testing.assert_allclose(calibrating.blend(each, y * 1.0, ONES, [2]), [0.7, 0.3], atol=0.03)


def test_scores_and_the_linear_baseline_are_those_of_scikit_learn():
    x, weight = RANDOM.normal(size=(300, 4)), RANDOM.uniform(0.5, 2, 300)
    y = 100 + x @ [3, -2, 0, 1] + RANDOM.normal(size=300)
    fitted = baselines.fitted(x, y, weight, x, 0, 5.0)
    np.testing.assert_allclose(
        fitted, linear_model.Ridge(5).fit(x, y, weight).predict(x), atol=0.01
    )
    found = scores.scores(scores.condensed(scores.Forecast(fitted), y), weight)
    judges = metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score
    np.testing.assert_allclose(
        list(found.values()), [f(y, fitted, sample_weight=weight) for f in judges]
    )

    labels = np.digitize(y, [98, 102])
    expected = linear_model.LogisticRegression(alpha=5).fit(x, labels, weight).predict_proba(x)
    np.testing.assert_allclose(baselines.fitted(x, labels, weight, x, 3, 5.0), expected, atol=0.01)
    y, p = labels > 1, expected[:, 2].clip(0.1, 0.9).round(1)
    found = scores.scores(scores.condensed(scores.Forecast(np.c_[1 - p, p]), y * 1.0), weight)
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(y, p, sample_weight=weight))
    assert found["log_loss"] == pytest.approx(metrics.log_loss(y, p, sample_weight=weight))


def test_embeddings_interpolate_and_pool():
    slopes, ranks = RANDOM.normal(size=(2, 3, 4)), RANDOM.random((9, 2))
    found = jax.jit(models.PiecewiseLinear(4, 3).apply)({"params": {"embedding": slopes}}, ranks)
    knots = np.pad(slopes.cumsum(2), [(0, 0), (0, 0), (1, 0)]) - slopes.sum(2, keepdims=True) / 2
    for column, unit in np.ndindex(2, 3):
        expected = np.interp(ranks[:, column], np.linspace(0, 1, 5), knots[column, unit])
        np.testing.assert_allclose(found[:, column, unit], expected, atol=1e-5)
    vectors, tokens = slopes[0], np.array([[0, 2], [1, -1], [-1, -1]])
    found = jax.jit(models.Bag(3, 4).apply)({"params": {"embedding": vectors}}, tokens)
    expected = [(vectors[0] + vectors[2]) / 2**0.5, vectors[1], np.zeros(4)]
    np.testing.assert_allclose(found, expected, atol=1e-6)
