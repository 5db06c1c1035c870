import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special, stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss

import jreg
from jreg import averages, ensembles, losses, models, optim, schedules
from jreg.data.encoding import Encoding
from jreg.ensembles import ensemble as ensemble_module
from tests import toys
from tests.toys import VALID, X, Y, assert_close

TEST = toys.blobs(200, seed=2)


@pytest.fixture(scope="module")
def run():
    members = jreg.population(toys.settings(lr=[1e-4, 0.05]), seeds=4, resample=jreg.Bootstrap())
    return toys.fit(members, epochs=10)


@pytest.fixture(scope="module")
def each(run):
    return special.softmax(run.predict_members(TEST[0]).astype(float), -1)


def linear(loss, outputs=3):
    def recipe(h):
        return jreg.Recipe(model=nn.Dense(outputs), loss=loss, optimizer=optim.adam(0.1))

    return recipe


def test_weights_votes_and_the_top_settings(run, each):
    weighted = run.ensemble([0, 5, 6], weights=[1, 0, 3])
    assert_close(weighted.predict(TEST[0]), (each[0] + 3 * each[6]) / 4)
    assert_close(weighted.std(TEST[0]), each[[0, 6, 6, 6]].std(0))
    votes = run.ensemble(top=2, combine="vote").predict(TEST[0])
    assert_close(votes, np.eye(3)[each.argmax(-1)].mean(0))
    assert run.ensemble(top=2).members == (4, 5, 6, 7, 0, 1, 2, 3)
    assert run.ensemble().score(*TEST)["loss"] == pytest.approx(
        log_loss(TEST[1], each[4:].mean(0)), 1e-5
    )


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_a_tied_vote_goes_to_the_more_probable_class(array):
    tied = array([[[0.6, 0.4, 0], [0.9, 0.1, 0]], [[0.1, 0.9, 0], [0.4, 0.6, 0]]])
    assert ensembles.vote(tied).astype(np.float32).argmax(-1).tolist() == [1, 0]
    assert_close(np.asarray(ensembles.vote(tied, [3, 1])), np.array([[0.75, 0.25, 0]] * 2))


def test_greedy_selection_finds_the_mixture_and_passes_over_nan():
    a, b, c = np.random.default_rng(0).standard_normal((3, 50))
    candidates = np.stack([a * np.nan, a, b, c])
    weights = ensembles.greedy(candidates, lambda p: jnp.square(p - (3 * a + b) / 4).mean(), 7)
    assert weights.tolist() == [0, 0.75, 0.25, 0]


def test_selection_is_no_worse_than_the_best_candidate_on_its_rows(run, each):
    chosen = run.ensemble(top=2).select(*TEST)
    assert chosen.score(*TEST)["loss"] <= min(log_loss(TEST[1], p) for p in each) + 1e-6
    assert_close(chosen.predict(TEST[0]), np.average(each[list(chosen.members)], 0, chosen.weights))
    # Bags hold out different rows, so it is their settings that are chosen among.
    by_setting = dict(zip(run.select().members, run.select().weights, strict=True))
    assert by_setting[4] == by_setting[7] > by_setting.get(0, 0)
    validated = toys.fit(jreg.population(toys.settings(lr=[1e-4, 0.05]), seeds=4), valid=VALID)
    best = validated.members.valid_accuracy.max()
    assert validated.select(metric="accuracy").score(*VALID)["accuracy"] >= best - 1e-6


def test_architectures_and_encodings_mix(run, each):
    encoding = Encoding.learn(X, None, classify=False)
    other = toys.fit(jreg.population(), linear(losses.cross_entropy), encoding=encoding).ensemble()
    joined = jreg.Ensemble.join(run.ensemble(), other, weights=[3, 1])
    expected = 0.75 * each[4:].mean(0) + 0.25 * other.predict(TEST[0])
    assert_close(joined.predict(TEST[0]), expected)
    assert_close(np.asarray(jax.jit(joined)(TEST[0])), expected)

    scores = toys.fit(jreg.population(), linear(losses.hinge)).ensemble()
    with pytest.raises(ValueError, match="some of these members give probabilities"):
        jreg.Ensemble.join(other, scores)
    assert jreg.Ensemble.join(other, scores, combine="vote").score(*TEST)["accuracy"] > 0.7
    named = Encoding(classes=["a", "b", "c"])
    y = np.array(named.classes)[Y]
    labelled = toys.fit(jreg.population(), linear(losses.cross_entropy), y=y, encoding=named)
    with pytest.raises(ValueError, match="different classes"):
        jreg.Ensemble.join(other, labelled.ensemble())


def test_amounts_mix_in_their_own_units_and_cannot_vote():
    y, recipe = 100 + 10 * X[:, 0], linear(losses.squared, 1)
    scaled = toys.fit(jreg.population(), recipe, y=y, encoding=Encoding.learn(X, y, classify=False))
    pair = scaled.ensemble(), toys.fit(jreg.population(), recipe, y=y).ensemble()
    expected = (pair[0].predict(X) + pair[1].predict(X)) / 2
    assert_close(jreg.Ensemble.join(*pair).predict(X), expected)
    assert_close(np.asarray(jreg.Ensemble.join(*pair[::-1])(X)), expected)
    with pytest.raises(ValueError, match="only classifiers can vote"):
        scaled.ensemble(combine="vote")


def test_an_ensemble_is_differentiable_in_its_inputs_and_its_variables(run):
    ensemble, model, x = run.ensemble(), models.MLP(hidden=(8,), outputs=3), TEST[0][:5]

    def by_hand(variables, x):
        return sum(jax.nn.softmax(model.apply(own, x)) for own in variables) / len(variables)

    def gradients(function):
        loss = lambda *arguments: jnp.log(function(*arguments)[:, 0]).sum()  # noqa: E731
        return jax.jit(jax.grad(loss, (0, 1)))(ensemble.variables, x)

    assert_close(gradients(ensemble.apply), gradients(by_hand))
    assert_close(np.asarray(jax.jit(jax.vmap(ensemble))(x[:, None])[:, 0]), ensemble.predict(x))


def test_entropy_splits_into_noise_and_disagreement(run, each):
    total, noise, disagreement = run.ensemble().entropy(TEST[0])
    assert_close(total, stats.entropy(each[4:].mean(0), axis=-1))
    assert_close(noise, stats.entropy(each[4:], axis=-1).mean(0))
    assert_close(disagreement, stats.entropy(each[4:], each[4:].mean(0), axis=-1).mean(0))
    assert ensembles.entropy([[[1, 0]], [[0, 1]]]).disagreement == pytest.approx(np.log(2))


def test_attributes_vote_and_have_entropy_one_by_one():
    run = toys.fit(jreg.population(seeds=3), linear(losses.logistic, 2), y=X[:, :2] > 1)
    p = special.expit(run.predict_members(X))
    assert_close(run.ensemble(combine="vote").predict(X), (p > 0.5).mean(0))
    assert_close(run.ensemble().entropy(X).total, stats.bernoulli(p.mean(0)).entropy())


def test_error_moments_recover_a_known_correlation():
    rng = np.random.default_rng(0)
    errors = np.sqrt(0.5) * rng.normal(size=20_000) + np.sqrt(1.5) * rng.normal(size=(6, 20_000))
    v, c = ensembles.error_moments(errors + 7, np.full(20_000, 7))
    assert (v, c) == pytest.approx((2, 0.5), abs=0.03)
    assert ensembles.expected_error(v, c, 3) == pytest.approx(errors[:3].mean(0).var(), abs=0.03)


def test_calibration_is_scikit_learns():
    rng = np.random.default_rng(0)
    p = rng.random(1000)
    y = rng.random(1000) < p**2
    table, error = ensembles.calibration(p, y, bins=10)
    observed, predicted = calibration_curve(y, p, n_bins=10, strategy="quantile")
    assert_close([table.predicted.values, table.observed.values], [predicted, observed])
    assert error == pytest.approx(abs(predicted - observed).mean())
    assert ensembles.calibration([[0.9, 0.1]] * 4, [0, 0, 0, 1]).error == pytest.approx(0.15)


@pytest.mark.parametrize("elements", [1 << 25, 500], ids=["whole", "in blocks"])
def test_the_curve_runs_from_one_member_to_all(run, each, elements, monkeypatch):
    monkeypatch.setattr(ensemble_module, "BLOCK_ELEMENTS", elements)
    found, errors = run.diagnose(TEST), each[4:] - np.eye(3)[TEST[1]]
    products = np.einsum("irc,jrc->ij", errors, errors) / 200
    assert found.variance == pytest.approx(products.diagonal().mean(), 1e-5)
    assert found.covariance == pytest.approx(products[~np.eye(4, dtype=bool)].mean(), 1e-5)
    summary, curve = run.summary(TEST).iloc[0], found.curve.set_index("size")
    assert curve.loss[[1, 4]].tolist() == pytest.approx(
        [summary.test_loss, summary.ensemble_test_loss], 1e-5
    )
    exact = [1, 3, 4]  # sizes for which every subset is used
    assert_close(curve.squared_error[exact].values, curve.expected_error[exact].values)
    expected = ensembles.calibration(each[4:].mean(0), TEST[1], bins=10).error
    assert (found.stage, found.calibration.error) == ("test", pytest.approx(expected, 1e-4))


def test_a_held_out_diagnosis_uses_only_members_that_held_the_row_out():
    run = toys.fit(jreg.population([toys.SETTING], seeds=2, resample=jreg.KFold(3)))
    found, scores = run.diagnose(), run.score_held_out()
    assert (found.stage, found.rows, scores["coverage"]) == ("valid", 100, 1)
    assert found.curve["size"].tolist() == [1, 2]
    assert found.curve.loss.iloc[-1] == pytest.approx(scores["loss"], 1e-5)


def test_snapshots_are_the_variables_at_the_ends_of_the_cycles(tmp_path):
    def recipe(h):
        rate = schedules.cyclic(0.05, 2 * h["steps_per_epoch"])
        return dataclasses.replace(toys.mlp(h), optimizer=optim.adam(rate))

    members = jreg.population([toys.SETTING], seeds=2)
    run = toys.fit(members, recipe, epochs=6, snapshots=3, out=tmp_path, report=False)
    shorter = [toys.fit(members, recipe, epochs=epochs) for epochs in (2, 4, 6)]
    assert run.history.equals(shorter[-1].history)
    for kept in (run, jreg.load(tmp_path, recipe)):
        assert_close(kept.snapshots(1), {2 * i + 2: r.variables(1) for i, r in enumerate(shorter)})
        expected = np.mean([short.ensemble().predict(X) for short in shorter], 0)
        assert_close(kept.ensemble(snapshots=True).predict(X), expected)
    with pytest.raises(ValueError, match="has no snapshots"):
        shorter[0].ensemble(snapshots=True)
    with pytest.raises(ValueError, match="4 snapshots need as many epochs"):
        toys.fit(members, snapshots=4)


def test_the_uniform_average_is_the_plain_mean_from_its_start():
    def after(epochs, **parts):
        options = {"epochs": epochs, "batch_size": None}
        return toys.fit_one(options=options, **parts).variables(0)

    expected = jax.tree.map(lambda *path: np.mean(path, 0), *map(after, (3, 4, 5)))
    assert_close(after(5, average=averages.uniform(start=2)), expected)


class Deep(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=True)(x)  # frozen
        return nn.Dense(3)(nn.BatchNorm(use_running_average=not train)(nn.Dense(5)(x)))


@pytest.mark.parametrize("average", [0.9, averages.uniform()], ids=["exponential", "uniform"])
def test_averaged_parameters_get_the_batch_statistics_of_their_own_training_rows(average):
    def recipe(h):
        parts = {"loss": losses.cross_entropy, "optimizer": optax.sgd(0.5), "average": average}
        return jreg.Recipe(model=Deep(), **parts)

    weight = np.arange(100) < 80
    run = toys.fit(jreg.population(), recipe, batch_size=20, sample_weight=weight, valid=VALID)
    variables = run.variables(0)
    seen = Deep().apply(variables, X[:80], False, capture_intermediates=True)[1]["intermediates"]
    (hidden,) = seen["Dense_1"]["__call__"]
    statistics = variables["batch_stats"]
    assert_close(statistics["BatchNorm_1"], {"mean": hidden.mean(0), "var": hidden.var(0)}, 1e-4)
    assert_close(statistics["BatchNorm_0"], {"mean": np.zeros(4), "var": np.ones(4)})
    assert run.members.valid_loss[0] == pytest.approx(run.ensemble().score(*VALID)["loss"], 1e-4)


def test_boosting_classes_follows_samme(compilations):
    recipe = linear(losses.cross_entropy)
    jreg.boost(recipe, {}, X, Y, stages=1, epochs=3, batch_size=32)
    compilations.clear()
    boosted = jreg.boost(recipe, {}, X, Y, stages=3, epochs=3, batch_size=32)
    assert not compilations
    weight, votes = np.ones(100), 0
    for seed, alpha in enumerate(boosted.stages.weight):
        members = jreg.population(seeds=[seed])
        labels = toys.fit(members, recipe, sample_weight=weight).predict_members(X)[0].argmax(1)
        error = np.average(labels != Y, weights=weight)
        assert alpha == pytest.approx(np.log((1 - error) / error) + np.log(2), 1e-4)
        weight, votes = weight * np.exp(alpha * (labels != Y)), votes + alpha * np.eye(3)[labels]
    assert len(boosted.ensemble) == 3
    assert_close(boosted.ensemble.predict(X), votes / votes.sum(1, keepdims=True))


def test_boosting_amounts_fits_what_one_small_network_cannot():
    def recipe(h):
        model = models.MLP(hidden=(2,), outputs=1, activation=nn.tanh)
        return jreg.Recipe(model=model, loss=losses.squared, optimizer=optim.adam(0.03))

    def rows(seed):
        x = toys.blobs(400, seed)[0]
        return x, 50 + np.abs(x - 0.6).sum(1)

    train, valid = rows(0), rows(1)
    encoding = Encoding.learn(*train, classify=False)
    options = {"valid": valid, "encoding": encoding, "epochs": 60, "batch_size": 50}
    boosted = jreg.boost(recipe, {}, *train, stages=8, shrinkage=0.8, **options)
    scores = boosted.stages.valid_loss
    assert scores.min() < scores[0] / 3
    error = np.square(boosted.ensemble.predict(valid[0])[:, 0] - valid[1]).mean()
    assert error / train[1].var() == pytest.approx(scores.min(), 1e-3)
