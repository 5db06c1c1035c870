import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jreg import optim, schedules
from tests.toys import assert_close


def optax_adagrad(lr):
    """Optax's own has eps inside the root; with sums from 0 and a tiny eps they agree."""
    return optax.adagrad(lr, initial_accumulator_value=0.0, eps=1e-14)


REFERENCES = {
    optim.sgd: optax.sgd,
    optim.momentum: lambda lr: optax.sgd(lr, 0.9),
    optim.nesterov: lambda lr: optax.sgd(lr, 0.9, nesterov=True),
    optim.adagrad: optax_adagrad,
    optim.rmsprop: lambda lr: optax.rmsprop(lr, 0.99, 1e-8, eps_in_sqrt=False),
    optim.adam: optax.adam,
}
START = {"kernel": jnp.array([[1.0, -2], [0.5, 3]]), "bias": jnp.array([0.3, -1])}


def descend(optimizer, params=START):
    def loss(params):
        return sum(jnp.sum(jnp.cosh(leaf)) for leaf in jax.tree.leaves(params))

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=25)[0][0]


@pytest.mark.parametrize("make", REFERENCES)
class TestEveryOptimizer:
    @pytest.mark.parametrize("lr", [0.02, schedules.inverse_time(0.02, 0.1)])
    def test_matches_optax(self, make, lr):
        assert_close(descend(make(lr)), descend(REFERENCES[make](lr)))

    def test_rates_sweep_in_one_trace(self, make):
        chex.clear_trace_counter()
        sweep = jax.jit(jax.vmap(chex.assert_max_traces(lambda lr: descend(make(lr)), n=1)))
        sweep(jnp.array([0.1, 0.2]))
        swept = sweep(jnp.array([0.0, 0.02]))
        assert_close(jax.tree.map(lambda leaf: leaf[0], swept), START)
        assert_close(jax.tree.map(lambda leaf: leaf[1], swept), descend(make(0.02)))

    @pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
    def test_a_zero_gradient_leaves_half_precision_weights_alone(self, make, dtype):
        params, optimizer = jnp.ones(3, dtype), make(0.1)
        updates, state = optimizer.update(jnp.zeros(3, dtype), optimizer.init(params))
        chex.assert_trees_all_equal(optax.apply_updates(params, updates), params, strict=True)
        assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(state.sums))

    def test_a_negative_rate_is_refused(self, make):
        with pytest.raises(ValueError, match="lr must be"):
            make(-0.1)


def test_eps_is_outside_the_root():
    for optimizer, root in [(optim.adagrad(1.0, 0.5), 2), (optim.rmsprop(1.0, 0.75, 0.5), 1)]:
        update, _ = optimizer.update(jnp.array(2.0), optimizer.init(jnp.array(0.0)))
        assert update == pytest.approx(-2 / (root + 0.5))


def test_adam_in_bfloat16_still_has_a_second_moment():
    optimizer, gradient = optim.adam(0.5), jnp.array([3.0], jnp.bfloat16)
    assert optimizer.update(gradient, optimizer.init(gradient))[0] == -0.5


def constrained(params, limit=2.0, **options):
    zeros = jax.tree.map(jnp.zeros_like, params)
    return optax.apply_updates(
        params, optim.max_norm(limit, **options).update(zeros, (), params)[0]
    )


def test_max_norm_limits_each_units_incoming_weights():
    kernel, expected = jnp.array([[3.0, 0], [4, 1]]), np.array([[1.2, 0], [1.6, 1]])
    params = {"kernel": kernel, "bias": jnp.array([9.0, 9])}
    assert_close(constrained(params), {"kernel": expected, "bias": params["bias"]})
    assert_close(jax.vmap(constrained)({"kernel": jnp.stack([kernel] * 3)})["kernel"][2], expected)
    convolution = constrained({"kernel": kernel.reshape(2, 1, 1, 2)})["kernel"]
    assert_close(convolution.reshape(2, 2), expected)
    assert_close(constrained({"embedding": kernel.T})["embedding"], expected.T)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_max_norm_is_smooth_at_a_zero_column(differentiate):
    slope = differentiate(lambda k: constrained({"kernel": k})["kernel"].sum())(jnp.zeros((2, 2)))
    assert_close(slope, np.ones((2, 2)))


def test_max_norm_holds_after_the_step():
    params = descend(optax.chain(optim.sgd(0.0), optax.scale(-1), optim.max_norm(0.5)))
    assert_close(jnp.linalg.norm(params["kernel"], axis=0), np.full(2, 0.5))


@pytest.mark.parametrize("lr", [0.02, schedules.cosine(0.05, 25)])
def test_weight_decay_after_adam_is_adamw_on_the_weights_alone(lr):
    ours = optax.chain(optim.adam(lr), optim.weight_decay(0.5, lr))
    theirs = optax.adamw(lr, weight_decay=0.5, mask={"kernel": True, "bias": False})
    assert_close(descend(ours), descend(theirs))


def test_a_frozen_leaf_stays_put_under_momentum_decay_and_shrinking():
    moving = optax.chain(
        optim.momentum(0.1), optim.weight_decay(0.1, 0.1), optim.proximal_l1(0.1, 0.1)
    )
    frozen = {"a": True, "b": False}
    end = descend(optax.selective_transform(moving, freeze_mask=frozen), {"a": START, "b": START})
    chex.assert_trees_all_equal(end["a"], START)
    assert (end["b"]["kernel"] != START["kernel"]).all()


def test_plateaus_cut_the_rate_of_each_member_and_of_its_decay():
    def rates(values, factor):
        def decaying(rate):
            return optax.chain(optim.sgd(rate), optim.weight_decay(1.0, rate))

        optimizer = optim.reduce_on_plateau(
            decaying, 0.5, every=2, patience=2, factor=factor, floor=0.05
        )
        one = {"kernel": jnp.ones(())}

        def step(state, value):
            updates, state = optimizer.update(one, state, one, value=value)
            return state, -updates["kernel"]

        return jax.lax.scan(step, optimizer.init(one), values)[1][::2]

    # The first member's steps are noisy, but its means keep falling.
    values = jnp.stack([20 - jnp.arange(16.0) + jnp.tile(jnp.array([-3, 3]), 8), jnp.ones(16)])
    falling, flat = jax.jit(jax.vmap(rates))(values, jnp.array([0.3, 0.3]))
    assert_close((falling, flat), (np.ones(8), np.array([1, 1, 1, 0.3, 0.3, 0.09, 0.09, 0.05])))


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.adam(0.1, b2=1.0),
        lambda: optim.momentum(0.1, -0.1),
        lambda: optim.rmsprop(0.1, eps=0.0),
        lambda: optim.max_norm(0.0),
        lambda: optim.weight_decay(-0.1, 0.1),
        lambda: optim.proximal_l1(0.1, -0.1),
        lambda: optim.newton(-1.0),
        lambda: optim.lbfgs(0),
        lambda: optim.reduce_on_plateau(optim.sgd, 0.1, every=1, factor=1.0),
        lambda: optim.reduce_on_plateau(optim.sgd(0.1), 0.1, every=1),
    ],
)
def test_arguments_out_of_range_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()
