"""The methods in `fit`, with their strengths swept, against closed forms and other solvers."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special
from sklearn.linear_model import ElasticNet

import jreg
from jreg import losses, models, optim, parallel, penalties, probes
from jreg.training import plan
from tests import toys
from tests.toys import VALID, X, Y, assert_close

LINEAR, LINE = models.MLP(hidden=(), outputs=3), models.MLP(hidden=(), outputs=1)
AMOUNTS = X[:, 0] * 2 - X[:, 1] + 5


def sweep(parts, strengths, x=X, y=Y, **options):
    """A member per strength, at full batch, with the parts of a recipe that `parts` gives."""

    def recipe(h):
        usual = {"model": LINEAR, "loss": losses.cross_entropy, "optimizer": optim.adam(0.03)}
        return jreg.Recipe(**usual | parts(h["strength"]))

    members = jreg.population(jreg.grid(strength=strengths))
    return jreg.fit(recipe, members, x, y, **{"epochs": 100, "batch_size": None} | options)


def layer(run, member):
    return run.variables(member)["params"]["Dense_0"]


@pytest.mark.parametrize("make", [optim.newton, optim.newton_cg, optim.bfgs, optim.lbfgs])
def test_second_order_populations_reach_scipys_optima(make):
    def objective(flat, strength):
        logits = X @ flat[:12].reshape(4, 3) + flat[12:]
        return toys.cross_entropy(logits, Y).mean() + strength / 2 * flat[:12] @ flat[:12]

    strengths = [0.003, 0.03, 0.3, 3.0]
    run = sweep(lambda s: {"optimizer": make(), "penalties": [penalties.l2(s)]}, strengths)
    for member, strength in enumerate(strengths):
        best = optimize.minimize(objective, np.zeros(15), (strength,), tol=1e-9).x
        assert_close(layer(run, member)["kernel"].ravel(), best[:12], 1e-3)


@pytest.mark.parametrize(
    "optimizer", [optim.newton(), optax.lbfgs(), optax.chain(optax.clip(1.0), optim.bfgs())]
)
def test_a_line_search_on_minibatches_is_refused_before_compiling(optimizer, compilations):
    with pytest.raises(ValueError, match=r"needs the full batch: .* noise.*batch_size=None"):
        sweep(lambda s: {"optimizer": optimizer}, [0.0], batch_size=32)
    assert not compilations


def test_proximal_l1_finds_scikit_learns_elastic_net_with_its_exact_zeros():
    def parts(strength):
        return {
            "model": LINE,
            "loss": losses.squared,
            "optimizer": optax.chain(optim.sgd(0.1), optim.proximal_l1(strength, 0.1)),
            "penalties": [penalties.l2(strength)],
        }

    run = sweep(parts, [0.3, 3.0], y=AMOUNTS, epochs=300)
    for member, strength in enumerate([0.3, 3.0]):
        expected = ElasticNet(strength, tol=1e-8).fit(X, AMOUNTS).coef_
        found = layer(run, member)["kernel"][:, 0]
        assert_close(found, expected, 1e-4)
        assert (found == 0).tolist() == (expected == 0).tolist() and (found == 0).any()


def test_tying_to_the_start_is_a_ridge_around_it():
    start = {"params": {"Dense_0": {"bias": np.ones(1), "kernel": np.ones((4, 1))}}}

    def parts(strength):
        tying = [penalties.tie_to_start(strength)]
        return {
            "model": LINE,
            "loss": losses.squared,
            "optimizer": optim.sgd(0.1),
            "penalties": tying,
        }

    run = sweep(parts, [0.5, 5.0], y=AMOUNTS, epochs=300, init=start)
    inputs = np.c_[X, np.ones(100)]
    for member, strength in enumerate([0.5, 5.0]):
        matrix = inputs.T @ inputs / 50 + strength * np.eye(5)
        expected = np.linalg.solve(matrix, inputs.T @ AMOUNTS / 50 + strength)
        assert_close(layer(run, member)["kernel"][:, 0], expected[:4], 1e-4)


def test_the_kl_penalty_brings_a_tied_autoencoders_units_to_their_target():
    model = models.Autoencoder(hidden=(6,))

    def parts(target):
        sparsity = [penalties.kl_sparsity(30.0, target)]
        return {"model": model, "loss": losses.squared, "penalties": sparsity}

    run = sweep(parts, [0.1, 0.3], y=X, epochs=600)
    for member, target in enumerate([0.1, 0.3]):
        assert_close(model.apply(run.variables(member), X, method="encode").mean(0), target, 0.02)


def test_a_hierarchical_softmax_trains_predicts_and_scores_its_ensemble():
    loss = losses.hierarchical(losses.Tree.huffman(np.bincount(Y)))

    def parts(rate):
        model = models.MLP(hidden=(8,), outputs=2, dropout=rate, head=models.TreeOutput)
        return {"model": model, "loss": loss}

    run = sweep(parts, [0.1], epochs=40)
    probabilities, best = run.ensemble().predict(VALID[0]), run.summary(test=VALID).iloc[0]
    assert best.test_accuracy == pytest.approx((probabilities.argmax(1) == VALID[1]).mean())
    expected = toys.cross_entropy(np.log(probabilities), VALID[1]).mean()
    assert_close([best.test_loss, best.ensemble_test_loss], [expected, expected])
    assert best.test_accuracy > 0.75
    assert run.predict_members(X, key=jax.random.key(0)).shape == (1, 100, 2)


def test_a_batch_ensemble_of_gaussians_is_scored_by_its_mean_prediction():
    def parts(_):
        model = models.MLP(
            hidden=(8,), outputs=2, layer=functools.partial(models.BatchEnsemble, members=3)
        )
        return {"model": model, "loss": losses.per_member(losses.gaussian, 3)}

    noisy = AMOUNTS + np.random.default_rng(0).normal(0, 0.5, 100)
    run = sweep(parts, [0.0], y=noisy, epochs=200)
    means, variances = losses.gaussian_moments(run.predict_members(X)[0])
    assert 0.1 < variances.mean() < 0.4
    assert_close(run.ensemble().predict(X), means.mean(1))
    with pytest.warns(jreg.Notice, match="are the run's training rows"):
        summary = run.summary(test=(X, noisy))
    assert_close(summary.ensemble_test_mse[0], np.mean((means.mean(1)[:, 0] - noisy) ** 2))
    assert "ensemble_test_loss" not in summary


def test_strengths_of_smoothing_rank_by_a_metric_and_not_by_their_own_losses():
    def parts(smoothing):
        return {"loss": losses.cross_entropy_with(smoothing=smoothing)}

    run = sweep(parts, [0.0, 0.5], valid=VALID)
    assert run.ranked_by == "valid_accuracy"
    confidence = special.softmax(run.predict_members(X), -1).max(-1).mean(1)
    assert confidence[1] < 2 / 3 < confidence[0]


class Counter(nn.Module):
    """Its one weight has a gradient of 1. It has state, so its last batch is short."""

    @nn.compact
    def __call__(self, x):
        self.variable("state", "unused", lambda: 0.0)
        return x[:, :1] * 0 + self.param("kernel", lambda key: np.float32([10]))


def test_each_member_has_its_own_plateaus():
    def parts(wall):  # the objective falls with the weight, down to the wall
        def loss(outputs, y):
            return jax.lax.stop_gradient(jnp.maximum(outputs, wall) - outputs)[:, 0] + outputs[:, 0]

        optimizer = optim.reduce_on_plateau(optim.sgd, 1.0, every=1, patience=1)
        return {"model": Counter(), "loss": loss, "optimizer": optimizer}

    run = sweep(parts, [0.0, 9.0], epochs=5)
    ends = [run.variables(member)["params"]["kernel"] for member in (0, 1)]
    assert_close(np.ravel(ends), np.array([5, 10 - 3 - 0.5 - 0.25]))


def test_the_update_ratio_is_recorded_as_each_epochs_mean():
    def parts(lr):
        falling = {"loss": lambda outputs, y: outputs[:, 0], "optimizer": optim.sgd(lr)}
        return {"model": Counter(), "probes": [probes.update_ratio], **falling}

    run = sweep(parts, [0.5, 1.0], epochs=2, batch_size=40)
    expected = [(lr / (10 - lr * np.arange(6))).reshape(2, 3).mean(1) for lr in (0.5, 1.0)]
    assert_close(run.history["update_ratio"].values, np.ravel(expected))
    assert run.history["update_ratio/kernel"].equals(run.history["update_ratio"])
    assert "update_ratio" not in {*run.members, *run.summary()}


def test_a_probe_cannot_take_a_scores_name():
    with pytest.raises(ValueError, match="names of their own, unlike 'valid_loss'"):
        sweep(lambda _: {"probes": [lambda before, after: {"valid_loss": 0.0}]}, [0.0])


def test_factorisations_are_not_batched_on_a_cpu_where_tiles_would_wait_for_ever(monkeypatch):
    class Planned(Exception):
        pass

    def choose(*arguments, choose=plan.choose):
        raise Planned(choose(*arguments).widths)

    monkeypatch.setattr(plan, "choose", choose)
    monkeypatch.setattr(parallel, "on_cpu", lambda: True)
    recipe = jreg.Recipe(model=LINEAR, loss=losses.cross_entropy, optimizer=optim.newton())
    with pytest.raises(Planned) as planned:
        jreg.fit(lambda h: recipe, jreg.population(seeds=64), X, Y, epochs=1, batch_size=None)
    assert planned.value.args == ((1,),)
