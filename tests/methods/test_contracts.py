"""What every method of a family promises. Each is made from one strength, which may be traced."""

from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jreg import dropout, gradcheck, keys, losses, optim, penalties, schedules
from tests.toys import assert_close

RNG = np.random.default_rng(0)
STRENGTHS = np.array([0.1, 0.4], np.float32)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def swept(function):
    """`function(strength)` for all strengths in one program, checked against plain numbers."""
    together = jax.jit(jax.vmap(function))(STRENGTHS)
    alone = jax.jit(lambda: function(float(STRENGTHS[1])))()
    assert_close(jax.tree.map(lambda leaf: leaf[1], together), alone)
    chex.assert_tree_all_finite(together)
    return together


def family(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


LABELS, AMOUNTS = np.array([0, 2, 1, 2, 0]), normal(5, 3)
SHARES = RNG.dirichlet(np.ones(3), 5).astype(np.float32)
BINS = losses.Bins.fit(AMOUNTS[:, 0], 3)
# how to make it, the shape of a row's outputs, and targets
LOSSES = {
    "cross_entropy": (lambda s: losses.cross_entropy, (3,), LABELS),
    "soft targets": (lambda s: losses.cross_entropy, (3,), SHARES),
    "smoothing": (lambda s: losses.cross_entropy_with(smoothing=s), (3,), LABELS),
    "class weights": (lambda s: losses.cross_entropy_with(class_weights=[1, s, 2]), (3,), SHARES),
    "hinge": (lambda s: losses.hinge, (3,), LABELS),
    "squared_hinge": (lambda s: losses.squared_hinge, (3,), LABELS),
    "hierarchical": (lambda s: losses.hierarchical(losses.Tree.balanced(3)), (2,), LABELS),
    "logistic": (lambda s: losses.logistic, (3,), AMOUNTS > 0),
    "squared": (lambda s: losses.squared, (3,), AMOUNTS),
    "absolute": (lambda s: losses.absolute, (3,), AMOUNTS),
    "huber": (losses.huber, (3,), AMOUNTS),
    "gaussian": (lambda s: losses.gaussian, (6,), AMOUNTS),
    "binned": (lambda s: losses.binned(BINS, smoothing=s), (3,), AMOUNTS[:, 0]),
    "per_member": (lambda s: losses.per_member(losses.cross_entropy, 2), (2, 3), LABELS),
}


@family(LOSSES)
class TestLosses:
    def test_rows_are_independent_and_scores_survive_the_link(self, case):
        make, shape, targets = case
        outputs = normal(5, *shape)

        def scores(strength):
            loss = make(strength)
            values = {n: f(outputs, targets) for n, f in {"loss": loss, **loss.metrics}.items()}
            linked = loss.link(outputs)
            again = loss.link(loss.inverse_link(linked)) if loss.inverse_link else linked
            return values, loss(outputs[3:], targets[3:]), linked, again

        values, last, linked, again = swept(scores)
        chex.assert_shape(list(values.values()), (2, 5))
        assert_close((last, again), (values["loss"][:, 3:], linked))

    def test_the_gradient_is_right(self, case):
        make, shape, targets = case
        assert gradcheck.check(jax.jit(lambda z: make(0.3)(z, targets)), normal(5, *shape))

    def test_half_precision_is_widened_and_nothing_broadcasts(self, case):
        make, shape, targets = case
        outputs = jax.ShapeDtypeStruct((5, *shape), jnp.bfloat16)
        assert jax.eval_shape(make(0.3), outputs, targets).dtype == jnp.float32
        for wrong in (targets[:1], targets[:4], targets[0], np.zeros((5, 7))):
            with pytest.raises(ValueError, match="shape"):
                jax.eval_shape(make(0.3), outputs, wrong)


def layers():
    return {name: {"kernel": normal(3, 3), "bias": normal(3)} for name in "ab"}


PARAMS, OTHER = layers(), layers()
PENALTIES = {
    "l1": penalties.l1,
    "l2": penalties.l2,
    "elastic_net": penalties.elastic_net,
    "group_lasso": penalties.group_lasso,
    "activation_l1": penalties.activation_l1,
    "kl_sparsity": penalties.kl_sparsity,
    "tie_to": lambda s: penalties.tie_to(s, OTHER),
    "tie_to_start": penalties.tie_to_start,
    "tie_together": lambda s: penalties.tie_together(s, ["a", "b"]),
}


def context(params, rows=AMOUNTS, weight=(1.0,) * 5):
    activations = {"hidden": (jnp.tanh(rows @ params["a"]["kernel"]),)}
    batch = SimpleNamespace(weight=jnp.array(weight))
    return SimpleNamespace(
        params=params, initial_params=OTHER, activations=activations, batch=batch
    )


@family(PENALTIES)
class TestPenalties:
    def test_it_is_in_proportion_to_its_strength_whatever_the_rows(self, case):
        doubled_and_padded = np.vstack([AMOUNTS, AMOUNTS, normal(1, 3)]), (1.0,) * 10 + (0.0,)
        plain, more = swept(
            lambda s: (case(s)(context(PARAMS)), case(s)(context(PARAMS, *doubled_and_padded)))
        )
        assert plain.shape == (2,) and plain[0] > 0
        assert_close((plain[1], more), (4 * plain[0], plain))

    def test_the_gradient_is_right_and_finite_at_zero(self, case):
        penalty = jax.jit(lambda params: case(0.3)(context(params)))
        assert gradcheck.check(penalty, PARAMS)
        both = jax.jit(lambda p: (jax.jacfwd(penalty)(p), jax.jacrev(penalty)(p)))
        chex.assert_tree_all_finite(both(jax.tree.map(np.zeros_like, PARAMS)))

    @pytest.mark.parametrize("strength", [-1.0, np.nan, np.inf, "1"])
    def test_a_bad_strength_is_refused(self, case, strength):
        with pytest.raises(ValueError, match="strength"):
            case(strength)


KERNEL = normal(4, 3)
# the noisy function, and its expected value
DROPOUTS = {
    "inverted": (dropout.inverted, lambda x, rate: x),
    "classic": (dropout.classic, dropout.scaled),
    "channel": (dropout.channel, lambda x, rate: x),
    "gaussian": (dropout.gaussian, lambda x, rate: x),
    "dropconnect": (lambda k, x, r: dropout.dropconnect(k, x, KERNEL, r), lambda x, r: x @ KERNEL),
}


@family(DROPOUTS)
class TestDropouts:
    def test_rows_differ_and_average_to_the_expected_value(self, case):
        noisy, expected = case
        x = np.tile(np.float32([1, -2, 3, 0.5]), (20_000, 1))
        drawn, mean = map(np.asarray, swept(lambda r: (noisy(keys.key(0), x, r), expected(x, r))))
        error = drawn.std(1) / np.sqrt(len(x))
        assert (error > 1e-3).all() and (abs(drawn.mean(1) - mean[:, 0]) < 4 * error).all()

    def test_a_rate_of_zero_changes_nothing_and_has_finite_gradients(self, case):
        noisy, expected = case
        x = normal(5, 4)
        total = jax.jit(jax.value_and_grad(lambda x, r: noisy(keys.key(0), x, r).sum(), (0, 1)))
        value, grads = total(x, 0.0)
        assert_close(value, expected(x, 0.0).sum())
        chex.assert_tree_all_finite(grads)
        # Not jitted, or the function and its gradient could round the float32 noise differently.
        assert gradcheck.check(lambda x: noisy(keys.key(0), x, 0.5), x)

    @pytest.mark.parametrize("rate", [1, -0.1, np.nan])
    def test_a_bad_rate_is_refused(self, case, rate):
        with pytest.raises(ValueError, match="rate must be at least 0 and below 1"):
            case[0](keys.key(0), normal(5, 4), rate)


def after_sgd(make):
    return lambda s: optax.chain(optim.sgd(0.1), make(s))


OPTIMIZERS = {
    **{n: getattr(optim, n) for n in ("sgd", "momentum", "nesterov", "adagrad", "adam")},
    "rmsprop": lambda s: optim.rmsprop(s / 10),
    "weight_decay": after_sgd(lambda s: optim.weight_decay(s, 0.1)),
    "proximal_l1": after_sgd(lambda s: optim.proximal_l1(s, schedules.inverse_time(0.1, 0.1))),
    "max_norm": after_sgd(optim.max_norm),
    "plateau": lambda s: optim.reduce_on_plateau(optim.sgd, s, every=2, factor=s),
    "newton": optim.newton,
    "newton_cg": optim.newton_cg,
    "bfgs": lambda s: optim.bfgs(),
    "lbfgs": lambda s: optim.lbfgs(),
}


def bowl(params, pull=1.0):
    return sum(jnp.log(jnp.cosh(leaf - pull / 9)).sum() for leaf in jax.tree.leaves(params))


def advance(optimizer, objective, params, state):
    value, grad = jax.value_and_grad(objective)(params)
    updates, state = optax.with_extra_args_support(optimizer).update(
        grad, state, params, value=value, grad=grad, value_fn=objective
    )
    return optax.apply_updates(params, updates), state


@family(OPTIMIZERS)
class TestOptimizers:
    def test_it_descends_in_a_sweep_and_can_be_differentiated(self, case):
        def final(strength, pull):
            optimizer, objective = case(strength), lambda params: bowl(params, pull)
            start = PARAMS["a"], optimizer.init(PARAMS["a"])
            step = lambda carry, _: (advance(optimizer, objective, *carry), None)  # noqa: E731
            return bowl(jax.lax.scan(step, start, length=3)[0][0])

        run = jax.jit(jax.vmap(jax.value_and_grad(final, 1)))
        values, slopes = run(np.full(3, 0.1, np.float32), np.float32([1.2, 1.19, 1.21]))
        assert values[0] < bowl(PARAMS["a"])
        np.testing.assert_allclose(slopes[0], (values[2] - values[1]) / 0.02, rtol=0.05, atol=1e-4)

    @pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
    def test_types_are_stable_and_the_state_is_wide(self, case, dtype):
        params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), PARAMS["a"])
        state = jax.eval_shape(case(0.1).init, params)
        after = jax.eval_shape(lambda *both: advance(case(0.1), bowl, *both), params, state)
        chex.assert_trees_all_equal_shapes_and_dtypes(after, (params, state))
        assert all(leaf.dtype.itemsize >= 4 for leaf in jax.tree.leaves(state))


SCHEDULES = {
    "step": lambda lr: schedules.step(lr, 3),
    "exponential": lambda lr: schedules.exponential(lr, 0.1),
    "inverse_time": lambda lr: schedules.inverse_time(lr, 0.1),
    "warmup": lambda lr: schedules.warmup(lr, 4),
    "cosine": lambda lr: schedules.cosine(lr, 10, 0.1),
    "cyclic": lambda lr: schedules.cyclic(lr, 4),
    "triangular": lambda lr: schedules.cyclic(lr, 4, 0.1, "triangular"),
}


@family(SCHEDULES)
def test_a_schedule_peaks_at_its_swept_rate(case):
    def rates(lr):
        return case(lr)(jnp.arange(20)), jax.grad(lambda lr: case(lr)(2))(lr)

    values, slopes = swept(rates)
    assert values.shape == (2, 20) and values.min() >= 0
    assert_close((values.max(1), slopes * STRENGTHS), (STRENGTHS, values[:, 2]))
    with pytest.raises(ValueError, match="lr must be"):
        case(-1.0)
