import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jreg import penalties
from tests.toys import assert_close

PARAMS = {
    "dense": {"kernel": jnp.array([[1.0, -2.0]]), "bias": jnp.array([7.0, 7.0])},
    "tokens": {"embedding": jnp.array([[3.0]])},
    "norm": {"scale": jnp.full((2, 2), 5.0)},
}


def test_weights_are_chosen_by_name_and_not_by_rank():
    assert penalties.l2(0.1)(PARAMS) == pytest.approx(0.1 / 2 * 14)
    assert penalties.l1(0.1)(PARAMS) == pytest.approx(0.1 * 6)


def test_a_mask_is_a_prefix_tree_or_a_function():
    mask = {"dense": False, "tokens": False, "norm": True}
    assert penalties.l1(1.0, mask=mask)(PARAMS) == 20
    assert penalties.l1(1.0, mask=lambda p: jax.tree.map(lambda w: w.ndim == 1, p))(PARAMS) == 14


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_l1_has_slope_zero_at_zero(differentiate):
    slope = differentiate(penalties.l1(0.1))({"kernel": jnp.array([-2.0, 0, 3])})
    assert_close(slope["kernel"], np.array([-0.1, 0, 0.1]))


def test_half_precision_weights_do_not_overflow():
    assert penalties.l2(2.0)({"kernel": jnp.full(4, 512, jnp.float16)}) == 4 * 512**2


def test_a_penalty_that_would_do_nothing_is_an_error():
    with pytest.raises(ValueError, match="no parameter is named kernel"):
        penalties.l2(1.0)({"w": jnp.ones(3)})


def test_the_elastic_net_mixes_l1_and_l2():
    assert penalties.elastic_net(0.1, 0.25)(PARAMS) == pytest.approx(0.1 * (6 / 4 + 14 * 3 / 8))


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_the_group_lasso_has_slope_zero_at_a_zero_group(differentiate):
    params = {"kernel": jnp.array([[0.0, 0], [3, 4]])}
    assert penalties.group_lasso(1.0)(params) == 5
    slope = differentiate(penalties.group_lasso(1.0))(params)["kernel"]
    assert_close(slope, np.array([[0, 0], [0.6, 0.8]]))


def test_groups_in_a_convolution_are_whole_channels():
    kernel = np.random.default_rng(0).standard_normal((3, 3, 2, 4))
    for by, axis in [("input", 2), ("unit", 3)]:
        expected = sum(map(np.linalg.norm, np.moveaxis(kernel, axis, 0)))
        assert_close(penalties.group_lasso(1.0, by=by)({"kernel": kernel}), expected)


def test_activation_penalties_follow_their_formulas():
    first = np.random.default_rng(0).random((8, 3))
    sown = {"first": (first,), "inner": {"second": (np.array([[-2.0, 0], [4, 0]]),)}}
    assert_close(penalties.activation_l1(0.5)(sown), 0.5 * (first.mean(0).sum() + 3))
    assert penalties.activation_l1(1.0, layers=["inner/second"])(sown) == 3
    on = first.mean(0)
    expected = (special.rel_entr(0.1, on) + special.rel_entr(0.9, 1 - on)).sum()
    assert_close(penalties.kl_sparsity(1.0, 0.1, layers=["first"])(sown), expected)
    assert np.isfinite(penalties.kl_sparsity(1.0)(sown))  # one unit always on, and one never


def test_tying_follows_its_formula():
    shifted = jax.tree.map(lambda leaf: leaf + 2, PARAMS)
    assert penalties.tie_to(0.5, {"params": shifted})(PARAMS) == 9
    only_dense = {"dense": True, "tokens": False, "norm": False}
    assert penalties.tie_to(0.5, {"dense": shifted["dense"]}, mask=only_dense)(PARAMS) == 4
    three = {
        name: {"kernel": jnp.array([value])} for name, value in {"a": 0, "b": 1, "c": 3}.items()
    }
    assert penalties.tie_together(2.0, ["a", "b", "c"])(three) == 1 + 9 + 4
    assert penalties.tie_together(2.0, ["a/kernel", "c/kernel"])(three) == 9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: penalties.elastic_net(1.0, 1.5), "l1_ratio must be"),
        (lambda: penalties.group_lasso(1.0, by="row"), "one of input, unit"),
        (lambda: penalties.kl_sparsity(1.0, 0.0), "target must be"),
        (lambda: penalties.activation_l1(1.0)({}), "sows no activations"),
        (lambda: penalties.activation_l1(1.0, layers=["b"])({"a": 1.0}), "choose from a"),
        (lambda: penalties.tie_to(1.0, {"w": jnp.ones(1)})({"w": jnp.ones(3)}), r"shape \(1,\)"),
        (lambda: penalties.tie_to(1.0, {})(PARAMS), "dense/bias .* no such leaf"),
        (lambda: penalties.tie_to_start(1.0)(PARAMS), "use tie_to"),
        (lambda: penalties.tie_together(1.0, ["dense", "dense"]), "two or more different"),
        (lambda: penalties.tie_together(1.0, ["dense", "other"])(PARAMS), "no 'other'"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
