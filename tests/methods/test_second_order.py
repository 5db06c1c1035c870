import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize

from jreg import optim
from tests.toys import assert_close

METHODS = [optim.newton, optim.newton_cg, optim.bfgs, optim.lbfgs]
START = np.array([-1.2, 1, 0.5, 1.3], np.float32)


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def path(optimizer, objective, start, steps):
    def step(carry, _):
        x, state = carry
        updates, state = optimizer.update(jax.grad(objective)(x), state, x, value_fn=objective)
        return (optax.apply_updates(x, updates), state), (x + updates, state.search.info)

    return jax.lax.scan(step, (start, optimizer.init(start)), length=steps)[1]


def test_curvature_matches_scipy():
    def split(params):
        return rosenbrock(jnp.concatenate([params["a"], params["b"]]))

    x, v = np.random.default_rng(0).standard_normal((2, 40), np.float32)
    params, vector = ({"a": each[:7], "b": each[7:]} for each in (x, v))
    product = jax.jit(lambda p, v: optim.hvp(split, p, v))(params, vector)
    assert_close(np.concatenate([product["a"], product["b"]]), optimize.rosen_hess_prod(x, v), 1e-3)
    assert_close(jax.jit(lambda p: optim.hessian(split, p))(params), optimize.rosen_hess(x), 1e-3)


@pytest.mark.parametrize("make", METHODS)
class TestEveryMethod:
    def test_it_finds_scipys_optimum_going_only_down_and_then_rests(self, make):
        points, searches = path(make(), rosenbrock, START, 150)
        best = optimize.minimize(optimize.rosen, START, jac=optimize.rosen_der, tol=1e-10).x
        assert_close(points[-1], best, 1e-4)
        assert np.diff(optimize.rosen(np.float64(points).T)).max() < 1e-6
        assert searches.num_linesearch_steps[-1] == 1

    def test_it_escapes_hills_cliffs_and_bad_scales(self, make):
        def objective(scale, x):
            hill, cliff = (x[0] ** 2 - 1) ** 2, x[1] - jnp.log(x[1])  # NaN from 0 down
            return scale * (hill + cliff - 5)

        def end(scale, start):
            return path(make(), lambda x: objective(scale, x), start, 60)[0][-1]

        starts = np.float32([[0.01, 30], [0.5, 3], [2, 0.01], [1, 1]])
        ends = jax.vmap(end)(np.float32([1, 1e-4, 1e6, 1]), starts)
        assert_close(abs(ends), np.ones((4, 2)), 5e-3)

    def test_it_needs_the_objective(self, make):
        with pytest.raises(ValueError, match="needs the objective"):
            make().update(START, make().init(START), START)


@pytest.mark.parametrize("make", [optim.bfgs, optim.lbfgs])
def test_what_is_frozen_before_a_quasi_newton_method_stays_put(make):
    def objective(params):
        return (params["free"] - 2 * params["frozen"]) ** 2

    optimizer = optax.chain(optax.freeze({"free": False, "frozen": True}), make())

    def step(carry, _):
        params, state = carry
        grads = jax.grad(objective)(params)
        updates, state = optimizer.update(grads, state, params, value_fn=objective)
        return (optax.apply_updates(params, updates), state), None

    start = {"free": jnp.float32(0), "frozen": jnp.float32(3)}
    end = jax.lax.scan(step, (start, optimizer.init(start)), length=5)[0][0]
    assert end["frozen"] == 3 and end["free"] == pytest.approx(6)


def test_newton_solves_a_quadratic_in_one_step_and_damping_shortens_it():
    matrix, target = np.float32([[3, 1], [1, 2]]), np.float32([1, -4])

    def first(damping):
        quadratic = lambda x: x @ matrix @ x / 2 - target @ x  # noqa: E731
        return path(optim.newton(damping), quadratic, np.zeros(2, np.float32), 1)[0][0]

    expected = [np.linalg.solve(matrix + damping * np.eye(2), target) for damping in (0, 5)]
    assert_close(jax.vmap(first)(np.float32([0, 5])), np.array(expected))


@pytest.mark.parametrize(
    "call", [optim.newton().init, optim.bfgs().init, lambda x: optim.hessian(jnp.sum, x)]
)
def test_a_dense_matrix_that_is_too_large_is_refused(call):
    with pytest.raises(ValueError, match=r"100,000 parameters takes 40\.0 GB.*use lbfgs"):
        jax.eval_shape(call, jax.ShapeDtypeStruct((100_000,), np.float32))
