"""Users' own Linen modules."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core

import jreg
from jreg import losses, optim, rewriting
from jreg.training import resampling
from tests import toys
from tests.toys import Normalized, X, assert_close


def normalized(h):
    model = Normalized(h["p"], h.get("momentum", 0.9))
    return jreg.Recipe(model=model, loss=losses.cross_entropy, optimizer=optim.adam(0.02))


@pytest.fixture(scope="module")
def run():
    members = jreg.population([{"p": 0.25}], seeds=6, static=("p",))
    return toys.fit(members, normalized, epochs=30, valid=toys.VALID, patience=3)


def test_stock_dropout_with_a_traced_rate_names_the_key_and_the_remedy():
    with pytest.raises(ValueError, match=r"value of 'p' in Python.*static=\('p',\)"):
        toys.fit(jreg.population([{"p": 0.25, "momentum": 0.9}]), normalized)


def test_batch_statistics_are_restored_with_the_best_parameters(run):
    assert (run.members.best_epoch < run.history.groupby("member").size()).any()
    for member, row in run.members.iterrows():
        logits = Normalized().apply(run.variables(member), toys.VALID[0], train=False)
        assert toys.cross_entropy(logits, toys.VALID[1]).mean() == pytest.approx(
            row.valid_loss, 1e-4
        )
        assert row.valid_accuracy > 0.7


def test_a_stateful_member_alone_matches_itself(run):
    members = jreg.population([{"p": 0.25}], seeds=[4], static=("p",))
    alone = toys.fit(members, normalized, epochs=30, valid=toys.VALID, patience=3)
    assert_close(alone.variables(0), run.variables(4), 1e-3)


def test_sampling_draws_sub_networks_but_keeps_the_running_statistics(run):
    same = np.repeat(X[:1], 4000, 0)  # whose batch variance is 0
    samples = run.predict_members(same, key=jax.random.key(0))
    assert_close(samples.mean(1), run.predict_members(X[:1])[:, 0], 0.15)
    assert samples.std(1).min() > 0.1
    assert (samples == run.predict_members(same, key=jax.random.key(0))).all()
    assert (samples != run.predict_members(same, key=jax.random.key(1))).any()


class Tally(nn.Module):
    """Adds up the rows that it is trained on."""

    @nn.compact
    def __call__(self, x, train):
        total = self.variable("tally", "total", jnp.zeros, x.shape[1])
        if train:
            total.value += x.sum(0)
        self.sow("intermediates", "x", x)
        return nn.Dense(3)(x)


@pytest.mark.parametrize("resample", [jreg.Bootstrap(), jreg.KFold(3)], ids=str)
def test_only_a_members_own_rows_reach_its_collections(resample):
    def recipe(h):
        return jreg.Recipe(model=Tally(), loss=losses.cross_entropy, optimizer=optim.sgd(0.1))

    x, y, weight = np.eye(20, dtype=np.float32), np.arange(20) % 3, np.arange(20) > 0
    members = jreg.population(resample=resample)
    run = jreg.fit(recipe, members, x, y, epochs=1, batch_size=8, sample_weight=weight)
    splits = resampling.Splits(resample, set(), y, weight)
    for index, (_, seed, fold) in enumerate(members):
        assert set(run.variables(index)) == {"params", "tally"}
        total = run.variables(index)["tally"]["total"]
        assert total.tolist() == np.bincount(splits.training(seed, fold), minlength=20).tolist()
        assert total[0] == 0


@pytest.mark.parametrize(
    ("window", "strides", "padding", "rewritten"),
    [
        ((2, 2), (2, 2), "VALID", True),
        ((3, 1), (3, 1), "VALID", True),
        ((2, 2), (1, 1), "VALID", False),
        ((2, 2), (2, 2), "SAME", False),
    ],
)
def test_rewriting_a_pooling_gradient_changes_no_value(window, strides, padding, rewritten):
    x = np.random.default_rng(0).integers(3, size=(2, 7, 5, 3)).astype(np.float32)  # many ties

    def gradient(x):
        pooled, pull_back = jax.vjp(lambda x: nn.max_pool(x, window, strides, padding), x)
        return pull_back(jnp.arange(1.0, pooled.size + 1).reshape(pooled.shape))[0]

    jaxpr = rewriting.for_cpu(jax.make_jaxpr(gradient)(x))
    assert ("select_and_scatter" not in str(jaxpr)) == rewritten
    np.testing.assert_array_equal(core.jaxpr_as_fun(jaxpr)(x)[0], gradient(x))


def test_integer_tokens_reach_an_embedding():
    model = nn.Sequential([nn.Embed(3, 4), nn.Dense(3)])
    run = toys.fit_one(toys.Y, toys.Y, {"epochs": 30}, model=model)
    assert run.ensemble().predict([0, 1, 2]).argmax(1).tolist() == [0, 1, 2]


def test_float64_is_kept_when_it_is_turned_on():
    jax.config.update("jax_enable_x64", True)
    try:
        model = nn.Dense(1, param_dtype=jnp.float64)
        x, y = np.zeros((4, 1)), np.full(4, 1 + 1e-12)
        run = toys.fit_one(x, y, {"epochs": 200}, model=model, loss=losses.squared)
        assert abs(run.ensemble().predict(x)[0, 0] - y[0]) < 1e-14
    finally:
        jax.config.update("jax_enable_x64", False)
