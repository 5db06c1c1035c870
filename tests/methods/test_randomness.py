"""The hashing generator, and the masks and shuffles that it draws. Every seed is fixed."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jreg import dropout, keys


def assert_uncorrelated(a, b):
    assert abs(np.corrcoef(np.ravel(a), np.ravel(b))[0, 1]) < 4.5 / np.sqrt(np.size(a))


@pytest.fixture(scope="module")
def masks():
    """[member, step, layer, row, unit], from consecutive seeds and counters: the hard case."""

    def draw(seed, step, layer):
        key = jax.random.fold_in(jax.random.fold_in(keys.key(seed), step), layer)
        return dropout.mask(key, (32, 64), 0.3)

    places = np.indices((8, 16, 4)).reshape(3, -1)
    return np.asarray(jax.vmap(draw)(*places)).reshape(8, 16, 4, 32, 64)


@pytest.mark.parametrize("rate", [0.001, 0.2, 0.5, 0.95])
@pytest.mark.parametrize("make_key", [keys.key, jax.random.key, jax.random.PRNGKey])
def test_the_rate_is_the_probability_of_dropping(rate, make_key):
    dropped = int((~dropout.mask(make_key(0), (1000, 1000), rate)).sum())
    assert stats.binomtest(dropped, 10**6, rate).pvalue > 1e-4


@pytest.mark.parametrize("axis", range(5), ids=["members", "steps", "layers", "rows", "units"])
def test_masks_are_independent_along_each_axis(masks, axis):
    along = np.moveaxis(masks, axis, 0)
    for lag in (1, 2, 3):
        assert_uncorrelated(along[:-lag], along[lag:])
    # Dependence of a higher order would show in how many are kept.
    spread = along.sum(0).var() / (len(along) * 0.3 * 0.7)
    assert spread == pytest.approx(1, abs=5 * np.sqrt(2 / along[0].size))


def test_no_two_masks_are_related(masks):
    correlations = np.corrcoef(masks.reshape(512, -1))[np.triu_indices(512, 1)] * np.sqrt(32 * 64)
    assert correlations.std() == pytest.approx(1, abs=0.02)
    assert abs(correlations).max() < 5.5


def test_runs_of_eight_units_take_every_pattern_equally_often():
    patterns = np.packbits(np.asarray(dropout.mask(keys.key(1), (2**22,), 0.5)))
    assert 1e-4 < stats.chisquare(np.bincount(patterns)).pvalue < 1 - 1e-4


def test_inverted_dropout_keeps_the_mean_and_a_rate_of_zero_keeps_everything():
    x, key = jnp.full((500, 500), 3.0), keys.key(0)
    dropped = jax.jit(dropout.inverted)(key, x, 0.25)
    assert np.unique(dropped).tolist() == [0, 4]
    assert dropped.mean() == pytest.approx(3, abs=0.02)
    assert len(np.unique(dropped, axis=0)) == len(x)
    assert (jax.jit(dropout.inverted)(key, x, 0.0) == x).all()


@pytest.mark.parametrize("rate", [1.0, -0.1])
def test_rates_out_of_range_are_refused(rate):
    with pytest.raises(ValueError, match="dropout rate must be"):
        dropout.inverted(keys.key(0), jnp.ones(3), rate)


def test_split_keys_draw_independent_normals():
    draws = jax.vmap(lambda key: jax.random.normal(key, (50_000,)))(
        jax.random.split(keys.key(0), 4)
    )
    assert stats.kstest(np.ravel(draws), "norm").pvalue > 1e-4
    for a, b in itertools.combinations(draws, 2):
        assert_uncorrelated(a, b)


@given(st.integers(1, 300), st.integers(0, 2**31 - 1))
def test_a_shuffle_is_a_permutation(size, seed):
    order = jax.jit(keys.shuffle)(keys.key(seed), np.arange(300) % size, size)[:size]
    assert sorted(order.tolist()) == list(range(size))


def test_every_permutation_is_equally_likely():
    many = jax.random.split(keys.key(0), 60_000)
    orders = jax.vmap(lambda key: keys.shuffle(key, jnp.arange(5), 5))(many)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 120
    assert stats.chisquare(counts).pvalue > 1e-4


def test_a_long_shuffle_leaves_no_trace_of_the_order():
    order = np.asarray(keys.shuffle(keys.key(3), jnp.arange(200_000), 200_000), float)
    assert_uncorrelated(order, np.arange(len(order)))
    assert_uncorrelated(order[1:], order[:-1])
