"""Attacks against closed forms: on a linear model, the worst point in a ball is known."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.extend import core

from jreg import attacks, rewriting
from tests.toys import assert_close

RNG, KEY, FREE = np.random.default_rng(0), jax.random.key(0), (-np.inf, np.inf)
W = RNG.standard_normal((16, 3), np.float32)
X = RNG.random((40, 4, 4), np.float32)
Y = (X.reshape(40, 16) @ W).argmax(1)


def linear(x):
    return x.reshape(len(x), -1) @ W


def least_radius(norm):
    """The distance from each row to the nearest boundary of the linear model."""
    logits, dual = linear(X), 1 if norm == "inf" else 2
    gaps = logits[np.arange(40), Y][:, None] - logits
    slopes = np.linalg.norm(W.T[Y][:, None] - W.T, dual, axis=2)
    return np.where(slopes > 0, gaps / slopes.clip(1e-9), np.inf).min(1)


def fooled(points):
    return np.asarray(linear(points)).argmax(1) != Y


def attack(name, epsilon, bounds, apply=linear, x=X, y=Y, **options):
    if name in ("fgsm", "fast"):
        start = {"key": KEY, "random_start": name == "fast"}
        return attacks.fgsm(apply, x, y, epsilon, bounds, **start, **options)
    if name == "iterative":
        return attacks.iterative(apply, x, y, epsilon, bounds=bounds, **options)
    return getattr(attacks, name)(KEY, apply, x, y, epsilon, bounds=bounds, **options)


@pytest.mark.parametrize("norm", ["inf", "2"])
@pytest.mark.parametrize("name", ["fgsm", "fast", "iterative", "pgd", "auto_pgd", "square"])
@given(
    epsilon=st.sampled_from([0, 1e-7, 0.1]) | st.floats(0, 3),
    low=st.sampled_from([0, -1, 1000]),
    span=st.sampled_from([1, 255, 1e-3]),
)
def test_no_result_leaves_the_ball_or_the_bounds(name, norm, epsilon, low, span):
    bounds, radius = np.float32([low, low + span]), np.float32(epsilon * span)
    x = (low + span * X.round(1)).clip(*bounds)
    few = {"queries": 30} if name == "square" else {} if name[0] == "f" else {"steps": 5}
    found = np.asarray(attack(name, radius, bounds, x=x, norm=norm, **few))
    assert bounds[0] <= found.min() and found.max() <= bounds[1]
    moved = np.linalg.norm((found.astype(float) - x).reshape(40, -1), float(norm), axis=1)
    assert moved.max() <= radius * (1 + 1e-6)  # so a radius of 0 gives the input


def test_from_a_half_no_start_or_number_of_steps_passes_six_tenths():
    x = np.full_like(X, 0.5)
    for steps in (1, 200):
        found = attack("pgd", 0.1, (0, 1), x=x, steps=steps, step_size=0.07, restarts=3)
        assert np.asarray(found, float).max() == pytest.approx(0.6) and found.max() <= 0.6


def test_steps_of_tiny_gradients_and_projections():
    step = 0.5 * attacks.direction(np.array([[0, 0], [3e-9, 4e-9], [3e-30, 4e-30]]), "2")
    assert_close(step, np.array([[0, 0], [0.3, 0.4], [0.3, 0.4]]))
    points, zero = np.float32([[0.1, 0.2], [3, 4]]), np.zeros((2, 2))
    for norm, far in (("2", [0.3, 0.4]), ("inf", [0.5, 0.5])):
        found = attacks.project(points, zero, 0.5, FREE, norm)
        np.testing.assert_array_equal(found[0], points[0])
        assert_close(found[1], np.array(far))


@pytest.mark.parametrize("targeted", [False, True])
def test_fgsm_follows_the_sign_of_the_cross_entropy(targeted):
    y = (Y + targeted) % 3
    slope = jax.grad(lambda x: optax.softmax_cross_entropy_with_integer_labels(linear(x), y).sum())
    expected = (X + (-0.1 if targeted else 0.1) * np.sign(slope(X))).clip(0, 1)
    assert_close(attack("fgsm", 0.1, (0, 1), y=y, targeted=targeted), expected)


def test_a_fast_step_from_a_bound_does_not_always_end_at_a_corner():
    found = np.asarray(attack("fast", 0.3, (0, 1), x=0 * X))
    assert np.mean(found[found > 0] < 0.29) == pytest.approx(0.36, abs=0.08)


def test_a_radius_is_in_raw_units_even_for_bytes():
    raw = (255 * X).astype(np.uint8)
    found = attack("fgsm", 8, (0, 255), lambda x: linear(x / 255), raw)
    assert_close(found / 255, attack("fgsm", 8 / 255, (0, 1), x=raw / 255))


@pytest.mark.parametrize("norm", ["inf", "2"])
def test_each_attack_finds_the_nearest_boundary(norm):
    for name, slack in {"pgd": 1.1, "auto_pgd": 1.1, "square": 1.5}.items():
        assert fooled(attack(name, slack * least_radius(norm), FREE, norm=norm)).mean() >= 0.95


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("norm", ["inf", "2"])
def test_the_worst_case_is_exact_however_large_the_logits(norm, scale):
    least = least_radius(norm)
    radii = np.quantile(least, [0.2, 0.5, 0.8])
    worst = attack("worst_case", radii, FREE, lambda x: scale * linear(x), norm=norm, queries=30)
    np.testing.assert_array_equal(
        worst.fooled_at, np.append(radii, np.inf)[radii.searchsorted(least)]
    )
    np.testing.assert_array_equal(fooled(worst.examples), ~worst.robust)
    assert not worst.notes


def test_saturated_logits_do_not_stop_the_gradient_attacks():
    for name in ("fgsm", "pgd"):
        assert fooled(attack(name, 0.5, (0, 1), lambda x: 1000 * linear(x))).all()


def test_masked_gradients_are_seen_through_and_reported():
    worst = attack("worst_case", 0.3, (0, 1), lambda x: linear(jnp.round(64 * x) / 64), steps=5)
    assert worst.accuracy <= 0.1 and "square" in worst.fooled_by
    assert "black-box" in worst.notes[0]
    blind = attack("worst_case", 0.01, (0, 1), lambda x: linear(jnp.round(x * 64)), queries=0)
    assert "whole range" in blind.notes[0]
    stuck = attack("worst_case", 0.01, (0, 1), lambda x: 0 * linear(x), steps=1, queries=0)
    assert len(stuck.notes) == 1 and "same answer" in stuck.notes[0]


def test_pgd_keeps_each_rows_best_point():
    def bump(x):  # the loss peaks at 0.53, and steps of 0.02 from 0.5 swing around it
        return jnp.column_stack([jnp.ones(len(x)), -abs(x[:, 0] - 0.535)])

    rows = {"apply": bump, "x": np.full((1, 1), 0.5), "y": [0], "steps": 3, "step_size": 0.02}
    assert attack("iterative", 0.1, (0, 1), **rows).item() == pytest.approx(0.54)
    assert attack("iterative", 0.1, (0, 1), **rows, keep_best=False).item() == pytest.approx(0.52)


def test_a_target_is_reached_under_either_loss():
    for loss in ("cross_entropy", "margin"):
        found = attack("pgd", 1.0, (0, 1), y=(Y + 1) % 3, targeted=True, loss=loss)
        np.testing.assert_array_equal(linear(found).argmax(1), (Y + 1) % 3)


def test_a_random_model_is_attacked_in_expectation():
    def noisy(x, key):
        return x.reshape(len(x), -1) @ (W + 3 * jax.random.normal(key, W.shape))

    def margin(outputs, y):
        return outputs[:, 0] - outputs[:, 1]

    def agreement(samples):
        found = attack("fgsm", 0.1, FREE, noisy, loss=margin, samples=samples)
        return np.mean(np.sign(found - X).reshape(40, -1) == np.sign(W[:, 0] - W[:, 1]))

    assert agreement(1) < 0.8 < 0.9 < agreement(4000)
    with pytest.raises(ValueError, match="needs one too"):
        attacks.fgsm(noisy, X, Y, 0.1, FREE)


def test_abstaining_is_no_success_for_the_attack():
    def wary(x):
        return jnp.column_stack([linear(x), 1e3 * abs(x - X).max((1, 2)) - 10])

    assert attack("worst_case", 0.1, FREE, wary, queries=0).accuracy == 0
    kept = attack("worst_case", 0.1, FREE, wary, queries=0, abstains=True).robust
    assert kept[least_radius("inf") > 0.02].all()


def test_transfer_counts_only_rows_that_both_had_right_and_that_fool_the_source():
    other = W + 0.5 * np.roll(W, 1)
    found = attacks.transfer(
        KEY, linear, lambda x: x.reshape(len(x), -1) @ other, X, Y, 0.1, bounds=FREE
    )
    before, after = ((np.reshape(x, (40, -1)) @ other).argmax(1) for x in (X, found.examples))
    eligible = (before == Y) & fooled(found.examples)
    np.testing.assert_array_equal(found.eligible, eligible)
    assert 0 < found.rate == pytest.approx((after != Y)[eligible].mean())


def test_a_traced_radius_gives_what_a_plain_one_does_in_any_blocks(monkeypatch):
    swept = jax.jit(jax.vmap(lambda e: attack("pgd", e, (0, 1), steps=3)))(jnp.array([0.1, 0.2]))
    monkeypatch.setattr(attacks.running, "_MOST_ROWS", 16)
    assert_close(swept[1], attack("pgd", 0.2, (0, 1), steps=3))


def test_new_weights_compile_nothing_and_new_code_is_noticed(compilations):
    def step(apply):
        return np.sign(attacks.fgsm(apply, X, Y, 0.1, FREE) - X)

    @jax.custom_jvp
    def contrary(x):
        return x

    contrary.defjvp(lambda x, tangent: (x[0], -tangent[0]))
    first = step(lambda x: x.reshape(len(x), -1) @ W)
    compilations.clear()
    assert (step(lambda x: x.reshape(len(x), -1) @ W[::-1]) != first).any() and not compilations
    np.testing.assert_array_equal(step(lambda x: linear(contrary(x))), -first)
    plus, minus = (step(lambda x, s=s: s * linear(x)) for s in (1.0, -1.0))
    assert (plus != minus).mean() > 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": 2 * X}, "row 0 of x has 1.* not a number within the bounds"),
        ({"x": np.where(X > 0.9, np.nan, X)}, "has nan"),
        ({"bounds": None}, "bounds must be"),
        ({"bounds": (1, 0)}, "low at most high"),
        ({"epsilon": -1}, "epsilon must be"),
        ({"y": Y + 1}, "from 0 to 2"),
        ({"y": Y[:5]}, "x has 40 rows"),
        ({"norm": 1}, "norm must be"),
        ({"loss": "hinge"}, "loss must be one of"),
        ({"steps": 0}, "steps must be"),
        ({"apply": lambda x: x}, r"logits \[row, class\]"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        attack("pgd", **{"epsilon": 0.1, "bounds": (0, 1)} | change)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv(5, (4, 4), 2, 1), (8, 8, 1)),
        (nn.Conv(2, (3, 2), (2, 3), "VALID"), (8, 9, 20)),
        (nn.Conv(20, (3, 3), 2), (7, 6, 9)),
        (nn.Conv(3, (1, 1), 2), (5, 4, 2)),
        (nn.Conv(2, (3, 3), kernel_dilation=2), (7, 7, 3)),
        (nn.Conv(2, (3,), 2, ((3, 0),)), (9, 3)),
        (nn.ConvTranspose(2, (3, 3), (2, 2)), (3, 4, 3)),
        (nn.Conv(4, (3, 3), feature_group_count=2), (4, 4, 2)),
    ],
)
def test_rewritten_convolutions_and_their_gradients_keep_their_values(layer, shape):
    x = RNG.standard_normal((2, *shape), np.float32)
    variables = jax.tree.map(
        lambda leaf: RNG.standard_normal(leaf.shape, np.float32), jax.eval_shape(layer.init, KEY, x)
    )

    @jax.jit
    def gradients(variables, x):
        def slope(variables):
            return lax.sin(jax.grad(lambda x: lax.sin(layer.apply(variables, x) / 4).sum())(x))

        outputs, pull = jax.vjp(layer.apply, variables, x)
        return outputs, pull(lax.sin(outputs)), jax.grad(lambda v: slope(v).sum())(variables)

    traced = jax.make_jaxpr(gradients)(variables, x)
    rewritten = rewriting.for_cpu(traced)
    assert (rewritten is traced) == (getattr(layer, "feature_group_count", 1) > 1)
    assert rewriting.for_cpu(rewritten) is rewritten
    found = jax.jit(core.jaxpr_as_fun(rewritten))(*jax.tree.leaves((variables, x)))
    assert_close(list(found), jax.tree.leaves(gradients(variables, x)), 2e-4)
