"""The kinds of dropout, and the sub-networks that they make."""

import functools
import itertools

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy import special, stats

from jreg import dropout, keys, models, subnetworks
from tests.toys import Normalized, X, assert_close

KEY = keys.key(0)


def initialized(model, x=X):
    return jax.jit(lambda: model.init(KEY, x, train=False))()


def test_channel_dropout_drops_whole_channels_for_each_row():
    dropped = np.asarray(dropout.channel(KEY, np.ones((200, 3, 3, 50)), 0.25))
    assert (dropped == dropped[:, :1, :1]).all()
    assert_close(np.unique(dropped), np.array([0, 4 / 3]))
    assert stats.binomtest(int((dropped[:, 0, 0] == 0).sum()), 10_000, 0.25).pvalue > 1e-3


def test_gaussian_dropout_has_the_variance_of_a_mask():
    drawn = dropout.gaussian(KEY, np.ones(50_000), 0.2)
    assert stats.kstest(drawn, stats.norm(1, 0.5).cdf).pvalue > 1e-3


def test_dropconnect_draws_for_every_row_and_weight():
    ones = np.ones((4000, 10), np.float32), np.ones((10, 2), np.float32)
    kept = np.asarray(dropout.dropconnect(KEY, *ones, 0.5)) / 2
    expected = 4000 * stats.binom.pmf(np.arange(11), 10, 0.5)
    assert (
        stats.chisquare(np.bincount(kept[:, 0].astype(int), minlength=11), expected).pvalue > 1e-3
    )
    assert abs(np.corrcoef(kept.T)[0, 1]) < 0.06
    assert np.ptp(dropout.dropconnect(KEY, *ones, 0.5, shared=True), axis=0).max() == 0


def test_each_layer_has_its_own_rate():
    model = models.MLP(hidden=(500,) * 3, outputs=1, dropout=(0.1, 0, 0.6), activation=nn.sigmoid)

    @jax.jit
    def dropped(variables):
        options = {"rngs": {"dropout": KEY}, "capture_intermediates": True}
        seen = model.apply(variables, X, train=True, **options)[1]["intermediates"]
        return [(seen[f"Dropout_{layer}"]["__call__"][0] == 0).mean() for layer in (1, 2, 3)]

    assert dropped(initialized(model)) == pytest.approx([0.1, 0, 0.6], abs=0.01)
    with pytest.raises(ValueError, match="a rate per hidden layer: 2 of them, not 1"):
        models.MLP(outputs=1, dropout=[0.5])


@pytest.mark.parametrize("kind", ["classic", "inverted"])
@pytest.mark.parametrize("rate", [0.5, 0.2])
def test_weight_scaling_is_the_geometric_mean_for_softmax_regression(kind, rate):
    with jax.enable_x64(True):
        model = models.MLP(hidden=(), outputs=3, input_dropout=rate, dropout_kind=kind)
        x = X[:5].astype(np.float64)
        variables = initialized(model)
        means, scaled = subnetworks.exact(model, variables, x), model.apply(variables, x)

    kernel = np.asarray(variables["params"]["Dense_0"]["kernel"], np.float64)
    masks = np.array(list(itertools.product([0, 1], repeat=4)))
    chances = np.where(masks, 1 - rate, rate).prod(1)
    logits = (masks[:, None] * x) @ kernel / (1 if kind == "classic" else 1 - rate)
    each = special.softmax(logits, -1)
    geometric = (each ** chances[:, None, None]).prod(0)
    geometric /= geometric.sum(1, keepdims=True)
    arithmetic = np.average(each, 0, chances)
    std = np.sqrt(np.average((each - arithmetic) ** 2, 0, chances))
    np.testing.assert_allclose(special.softmax(scaled, 1), geometric, rtol=1e-12)
    np.testing.assert_allclose(means, [arithmetic, geometric, std], rtol=1e-10)
    assert abs(arithmetic - geometric).max() > 1e-3


@pytest.mark.parametrize(
    "model",
    [models.MLP(hidden=(5, 4), outputs=3, dropout=(0.3, 0.5)), Normalized(0.4)],
    ids=["ours", "stock Flax"],
)
def test_sampling_tends_to_the_enumeration(model):
    x, variables = np.vstack([X, X[:31]]), initialized(model)  # two chunks, and a row of padding
    exact, sampled = (
        subnetworks.exact(model, variables, x),
        subnetworks.sample(jax.random.key(0), model, variables, x, 3001),
    )
    assert sampled.arithmetic.shape == (131, 3)
    assert (abs(sampled.arithmetic - exact.arithmetic) <= 5 * exact.std / 3001**0.5 + 1e-6).all()
    assert_close(sampled, exact, 0.04)
    assert not np.allclose(sampled.arithmetic[100:], sampled.arithmetic[:31], atol=1e-5)


def test_sampling_works_under_jit_and_vmap_and_compiles_once(compilations):
    def sample(rate, variables):
        model = models.MLP(hidden=(5,), outputs=3, dropout=rate)
        return subnetworks.sample(KEY, model, variables, X, 20)

    variables = initialized(models.MLP(hidden=(5,), outputs=3))
    swept = jax.jit(jax.vmap(sample, (0, None)))(np.float32([0, 0.5]), variables)
    assert_close(jax.tree.map(lambda leaf: leaf[1], swept), sample(0.5, variables))
    assert swept.std[0].max() < 1e-6
    compilations.clear()
    sample(0.5, variables)
    assert not compilations


def test_a_lone_output_needs_its_link():
    with pytest.raises(ValueError, match="always 1"):
        dropout.sampled_means(KEY, lambda key: X[:, :1], 10)


def test_memory_does_not_grow_with_the_count():
    def temporary_bytes(count):
        apply = functools.partial(dropout.inverted, x=X, rate=0.5)
        means = jax.jit(lambda key: dropout.sampled_means(key, apply, count))
        return means.lower(KEY).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(1_600_000) <= 1.1 * temporary_bytes(160)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": (25,), "dropout": 0.5}, "25 units have too many"),
        ({"hidden": (2,), "dropout": 0.5, "dropout_kind": "gaussian"}, "cannot be enumerated"),
        ({"hidden": (), "layer": functools.partial(models.DropConnect, rate=0.5)}, "cannot be"),
    ],
)
def test_what_cannot_be_enumerated_is_refused(options, message):
    model = models.MLP(outputs=3, **options)
    with pytest.raises(ValueError, match=message):
        subnetworks.exact(model, initialized(model), X)
