import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jreg import gradcheck

RNG = np.random.default_rng(0)
POINT = RNG.standard_normal(50, np.float32)


def planted(function, spoil):
    """`function`, with a gradient that `spoil` has changed."""
    spoilt = jax.custom_vjp(function)
    spoilt.defvjp(lambda x: jax.vjp(function, x), lambda back, grad: (spoil(back(grad)[0]),))
    return spoilt


def test_a_right_gradient_is_good_and_the_settings_stay():
    def function(params, labels, name):
        assert params["w"].dtype == jnp.float64 and name == "text"
        return jnp.tanh(params["w"][labels] * params["scale"]).sum()

    report = gradcheck.check(function, {"w": POINT, "scale": 0.5}, np.arange(50), "text")
    assert report.verdict == "good" and report.error < 1e-7 and not report.kinks
    assert sorted(report.leaves) == ["0/scale", "0/w"] and "0/scale" in repr(report)
    assert not jax.enable_x64.value and jnp.ones(1).dtype == jnp.float32


@pytest.mark.parametrize(
    ("factor", "smooth", "kinked"),
    [
        (1 + 1e-9, "good", "good"),
        (1 + 1e-5, "suspect", "acceptable"),
        (1 + 1e-3, "suspect", "suspect"),
        (1.1, "wrong", "wrong"),
    ],
)
def test_verdicts_follow_the_relative_error(factor, smooth, kinked):
    function = planted(jnp.sin, lambda grad: grad * factor)
    report = gradcheck.check(function, POINT)
    assert report.error == pytest.approx(1 - 1 / factor, rel=1e-2, abs=1e-7)
    assert (report.verdict, gradcheck.check(function, POINT, kinks=True).verdict) == (
        smooth,
        kinked,
    )


@pytest.mark.parametrize(
    "spoil",
    [
        jnp.negative,
        jnp.zeros_like,
        jnp.flip,
        lambda grad: grad.at[37].multiply(-1),
        lambda grad: grad.at[37].set(jnp.nan),
    ],
    ids=["sign", "missing", "order", "one coordinate", "NaN"],
)
@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
def test_planted_faults_are_caught_at_any_scale(spoil, scale):
    function = planted(lambda x: scale * jnp.sum(x**2), spoil)
    report = gradcheck.check(function, POINT, samples=2)
    assert report.verdict == "wrong" and not report


def test_a_small_wrong_leaf_is_not_hidden_by_a_large_right_one():
    def function(params):
        return jnp.sum(params["large"] ** 2) + 1e-4 * planted(jnp.sin, jnp.negative)(params["tiny"])

    leaves = gradcheck.check(function, {"large": POINT, "tiny": 0.3}).leaves
    assert [(name, part.verdict) for name, part in leaves.items()] == [
        ("tiny", "wrong"),
        ("large", "good"),
    ]


@pytest.mark.parametrize("distance", [0, 1e-6, -3e-6, 2e-5 / 3, 9e-6])
def test_a_crossed_kink_is_detected_and_not_blamed(distance):
    report = gradcheck.check(lambda x: jax.nn.relu(x).sum(), np.array([1.0, distance]))
    assert report.ok and report.kinks
    assert [each.coordinate for each in report.comparisons if each.kink] == [(1,)]


def test_kinks_do_not_excuse_a_wrong_gradient():
    function = planted(lambda x: jax.nn.relu(x).sum(), lambda grad: 2 * grad)
    assert gradcheck.check(function, np.array([1e-6, 3e-6])).verdict == "wrong"


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: jnp.sin(1000 * x), POINT[:3]),
        (jnp.log, np.array([1e-6, 1e6])),
        (lambda x: (x + 1e3) - 1e3, POINT[:3]),
        (lambda x: x**2 if x > 0 else -x, 1.5),
    ],
    ids=["sharp", "near an edge", "cancelling", "Python branch"],
)
def test_hard_but_right_functions_pass_without_a_kink(function, x):
    report = gradcheck.check(function, x)
    assert report.verdict == "good" and not report.kinks


@pytest.mark.parametrize("function", [lambda x: 1 + 1e-15 * x, lambda x: x**3])
def test_a_gradient_too_small_to_judge_is_flagged_and_does_not_pass(function):
    report = gradcheck.check(function, 0.0)
    assert report.comparisons[0].too_small and report.verdict == "unjudged" and not report


def test_a_sparse_gradient_is_sampled_where_it_is_not_zero():
    report = gradcheck.check(lambda table: jnp.sin(table[3]).sum(), RNG.random((1000, 4)))
    assert sum(each.judged and each.coordinate is not None for each in report.comparisons) == 4


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (lambda x: jnp.sin(x.astype(jnp.float32)), POINT, "computes in float32"),
        (jax.jit(lambda x: x.astype(jnp.bfloat16).astype(float)), POINT, "computes in bfloat16"),
        (jnp.log, -1.0, "finite"),
        (jnp.sin, np.arange(3), "no real floats"),
    ],
)
def test_what_cannot_be_checked_is_refused(function, x, message):
    with pytest.raises(ValueError, match=message):
        gradcheck.check(function, x)
    assert not jax.enable_x64.value
