"""Batching changes no result: metrics of all rows, and the last batch."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from sklearn import metrics as reference

import jreg
from jreg import losses, metrics, optim, parallel, schedules
from jreg.training import resampling
from tests import toys
from tests.toys import X, Y

METRICS = {"roc_auc": metrics.roc_auc, "macro_f1": metrics.macro_f1}
LARGE = toys.blobs(300, seed=2)  # of three chunks


def score_probabilities(probabilities, y, weights=None):
    return {
        "roc_auc": reference.roc_auc_score(
            y, probabilities, multi_class="ovr", sample_weight=weights
        ),
        "macro_f1": reference.f1_score(
            y, probabilities.argmax(1), average="macro", sample_weight=weights
        ),
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["logit", "column", "two", "classes", "one-hot", "multilabel"])
def test_metrics_equal_scikit_learn_with_ties_and_weights(kind, seed):
    rng = np.random.default_rng(seed)
    width = {"logit": 1, "column": 1, "two": 2}.get(kind, 4)
    logits = rng.normal(size=(40, width))[rng.integers(40, size=200)]
    weights, y = rng.integers(3, size=200) * rng.random(200), rng.integers(max(width, 2), size=200)
    scores, predicted, targets = special.softmax(logits, 1), logits.argmax(1), y
    if width == 1:
        scores, predicted = logits[:, 0], logits[:, 0] > 0
        logits = logits[:, 0] if kind == "logit" else logits
    elif kind == "two":
        scores = scores[:, 1]
    elif kind == "one-hot":
        targets = np.eye(4)[y]
    elif kind == "multilabel":
        y = targets = rng.integers(2, size=(200, 4))
        scores, predicted = logits, logits > 0
    auc = reference.roc_auc_score(y, scores, multi_class="ovr", sample_weight=weights)
    f1 = reference.f1_score(y, predicted, average="macro", sample_weight=weights)
    assert metrics.roc_auc(logits, targets, weights) == pytest.approx(auc, abs=1e-5)
    assert metrics.macro_f1(logits, targets, weights) == pytest.approx(f1, abs=1e-5)


def test_saturated_logits_absent_classes_and_nan():
    logits, y = (
        np.array([[0, 30, -99], [0, 40, -99], [0, 50, -99], [9, 0, -99.0]]),
        np.array([0, 1, 1, 0]),
    )
    assert metrics.roc_auc(logits, y) == 1
    assert metrics.macro_f1(logits, y) == pytest.approx(
        reference.f1_score(y, logits.argmax(1), average="macro")
    )
    assert np.isnan(metrics.roc_auc(logits, np.ones(4, int)))
    assert all(np.isnan(metric(logits * np.nan, y)) for metric in METRICS.values())


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_accuracy_thresholds_a_single_logit(shape):
    correct = metrics.accuracy(np.reshape([1.0, 1.0, -1.0, -1.0], shape), np.array([0, 1, 1, 0]))
    assert correct.tolist() == [0, 1, 0, 1]


def get_recipe(scores):
    return lambda h: jreg.Recipe(**vars(toys.mlp(h)) | {"metrics": scores})


@pytest.mark.parametrize("is_cpu", [True, False], ids=["cpu", "accelerator"])
def test_validation_test_and_ensemble_scores_cover_all_rows(is_cpu, monkeypatch):
    monkeypatch.setattr(parallel, "on_cpu", lambda: is_cpu)
    weights = np.random.default_rng(0).integers(3, size=300)
    members = jreg.population([toys.SETTING], seeds=2)
    run = toys.fit(members, get_recipe(METRICS), valid=(*LARGE, weights), monitor="roc_auc")
    test = toys.blobs(200, seed=3)
    tested, summary = run.score_members(*test), run.summary(test)
    expected_valid = score_probabilities(run.ensemble([1]).predict(LARGE[0]), LARGE[1], weights)
    expected_test = score_probabilities(run.ensemble([1]).predict(test[0]), test[1])
    expected_ensemble = score_probabilities(run.ensemble().predict(test[0]), test[1])
    for name in METRICS:
        assert run.members[f"valid_{name}"][1] == pytest.approx(expected_valid[name], abs=1e-4)
        assert tested[f"test_{name}"][1] == pytest.approx(expected_test[name], abs=1e-4)
        assert summary[f"ensemble_test_{name}"][0] == pytest.approx(
            expected_ensemble[name], abs=1e-4
        )
    assert run.members.valid_roc_auc[1] == run.history.query("member == 1").valid_roc_auc.max()
    selected = run.select(metric="roc_auc").score(*LARGE, weights)["roc_auc"]
    assert selected >= run.members.valid_roc_auc.max() - 1e-4


def median_margin(outputs, y, weights):
    return jnp.median(outputs[:, 0] - outputs[:, 1])


@pytest.mark.parametrize("ignores_weights", [False, True])
def test_held_out_rows_are_scored_without_padding(ignores_weights):
    scores = METRICS | ({"margin": metrics.DatasetMetric(median_margin)} if ignores_weights else {})
    members = jreg.population([toys.SETTING], seeds=2, resample=jreg.Bootstrap())
    run = toys.fit(members, get_recipe(scores), *LARGE)
    for member, logits in enumerate(run.predict_members(LARGE[0])):
        rows = resampling.unpack(run.record.held_out[member, 0])
        expected = score_probabilities(special.softmax(logits[rows], 1), LARGE[1][rows])
        expected |= {"margin": np.median(logits[rows, 0] - logits[rows, 1])}
        for name in scores:
            assert run.members[f"valid_{name}"][member] == pytest.approx(expected[name], abs=1e-4)


@pytest.mark.parametrize(
    "metric",
    [
        lambda z, y: jnp.full(len(y), (z.argmax(1) == y).mean()),
        lambda z, y: jnp.square(z[:, 0] - y) / y.var(),
        lambda z, y: z[:, 0].argsort().argsort(),
        lambda z, y: (z.argmax(1) == y).mean(),
    ],
    ids=["mean", "variance of targets", "rank", "scalar"],
)
def test_a_metric_that_couples_rows_is_refused_with_the_remedy(metric):
    with pytest.raises(ValueError, match=r"use jreg\.metrics\.DatasetMetric"):
        toys.fit_one(metrics={"score": metric})


def test_a_loss_that_couples_rows_trains_with_a_notice():
    with pytest.warns(jreg.Notice, match="loss of a row depends on other rows"):
        toys.fit_one(loss=lambda z, y: losses.cross_entropy(z - z.mean(0, keepdims=True), y))


def test_a_dataset_metric_must_give_a_scalar():
    with pytest.raises(ValueError, match="must give a scalar"):
        toys.fit_one(metrics={"score": metrics.DatasetMetric(lambda z, y, weights: weights)})


class Regression(nn.Module):
    has_counter: bool

    @nn.compact
    def __call__(self, x, train):
        if self.has_counter:  # which makes the last batch short, and not padded
            self.variable("counter", "rows", jnp.zeros, ()).value += len(x) * train
        return nn.Dense(1)(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x))


@pytest.mark.parametrize("has_counter", [False, True])
def test_a_last_batch_of_one_row_leaves_the_running_statistics_right(has_counter):
    x, rate = X[:65], schedules.cosine(0.05, 200)
    options = {"epochs": 100, "batch_size": 64}
    run = toys.fit_one(
        x,
        Y[:65],
        options,
        model=Regression(has_counter),
        loss=losses.squared,
        optimizer=optim.adam(rate),
    )
    statistics = run.variables(0)["batch_stats"]["BatchNorm_0"]
    np.testing.assert_allclose(statistics["mean"], x.mean(0), atol=0.06)
    np.testing.assert_allclose(statistics["var"], x.var(0), rtol=0.1)
