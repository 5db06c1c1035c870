"""First-order optimisers. Each works leaf by leaf, on parameters of any shape.

In the formulas g is the gradient, t counts steps from 1, and running sums start at 0. `lr` is a
number or a schedule. Every number may be traced, and the state is at least float32.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jreg import checks
from jreg.numerics import widened
from jreg.schedules import Schedule, as_schedule

type Number = float | jax.Array
type Rate = Number | Schedule
type Rule = Callable[..., tuple[jax.Array, ...]]


class State(NamedTuple):
    count: Any  # steps taken, under the name that Optax uses
    sums: tuple[Any, ...]  # each is shaped as the parameters


def sgd(lr: Rate) -> optax.GradientTransformation:
    """θ ← θ - lr · g. Source: Robbins and Monro 1951."""
    return _optimizer(lr, lambda t, g: (g,), sums=0)


def momentum(lr: Rate, momentum: Number = 0.9) -> optax.GradientTransformation:
    """v ← μ v + g; θ ← θ - lr · v. Source: Polyak 1964."""
    checks.fraction("momentum", momentum)

    def rule(t: jax.Array, g: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
        v = momentum * v + g
        return v, v

    return _optimizer(lr, rule, sums=1)


def nesterov(lr: Rate, momentum: Number = 0.9) -> optax.GradientTransformation:
    """v ← μ v + g; θ ← θ - lr · (g + μ v). Source: Sutskever et al. 2013."""
    checks.fraction("momentum", momentum)

    def rule(t: jax.Array, g: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
        v = momentum * v + g
        return g + momentum * v, v

    return _optimizer(lr, rule, sums=1)


def adagrad(lr: Rate, eps: Number = 1e-7) -> optax.GradientTransformation:
    """s ← s + g²; θ ← θ - lr · g / (√s + eps). Source: Duchi, Hazan and Singer 2011."""
    checks.positive("eps", eps)

    def rule(t: jax.Array, g: jax.Array, s: jax.Array) -> tuple[jax.Array, ...]:
        s = s + g * g
        return g / (jnp.sqrt(s) + eps), s

    return _optimizer(lr, rule, sums=1)


def rmsprop(lr: Rate, decay: Number = 0.99, eps: Number = 1e-8) -> optax.GradientTransformation:
    """s ← ρ s + (1 - ρ) g²; θ ← θ - lr · g / (√s + eps). Source: Tieleman and Hinton 2012."""
    checks.fraction("decay", decay)
    checks.positive("eps", eps)

    def rule(t: jax.Array, g: jax.Array, s: jax.Array) -> tuple[jax.Array, ...]:
        s = decay * s + (1 - decay) * g * g
        return g / (jnp.sqrt(s) + eps), s

    return _optimizer(lr, rule, sums=1)


def adam(
    lr: Rate, b1: Number = 0.9, b2: Number = 0.999, eps: Number = 1e-8
) -> optax.GradientTransformation:
    """m ← b1 m + (1 - b1) g; v ← b2 v + (1 - b2) g²; θ ← θ - lr · m̂ / (√v̂ + eps).

    m̂ = m / (1 - b1ᵗ) and v̂ = v / (1 - b2ᵗ). Source: Kingma and Ba 2015.
    """
    checks.fraction("b1", b1)
    checks.fraction("b2", b2)
    checks.positive("eps", eps)

    def rule(t: jax.Array, g: jax.Array, m: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g * g
        # The corrections are scalars, which leaves one division per weight.
        return 1 / (1 - b1**t) * m / (jnp.sqrt(v) * jax.lax.rsqrt(1 - b2**t) + eps), m, v

    return _optimizer(lr, rule, sums=2, counts=True)


def _optimizer(
    lr: Rate, rule: Rule, sums: int, counts: bool = False
) -> optax.GradientTransformation:
    """θ ← θ - lr · direction, where `rule(t, g, *sums)` gives `(direction, *sums)` for a leaf.

    Steps are counted only for a schedule, or for a rule that `counts`. Otherwise t is None.
    """
    schedule, counts = as_schedule(lr), counts or callable(lr)

    def init(params: Any) -> State:
        wide = jax.tree.map(widened, params)
        zeros = (jax.tree.map(jnp.zeros_like, wide) for _ in range(sums))
        return State(jnp.zeros((), jnp.int32) if counts else None, tuple(zeros))

    def update(grads: Any, state: State, params: Any = None) -> tuple[Any, State]:
        rate = schedule(state.count)
        count = optax.safe_increment(state.count) if counts else None

        def update_leaf(grad: jax.Array, *old: jax.Array) -> tuple[jax.Array, ...]:
            g = widened(grad)
            direction, *new = rule(None if count is None else count.astype(g.dtype), g, *old)
            return (-rate * direction).astype(jnp.result_type(grad, 1.0)), *new

        results = jax.tree.map(update_leaf, grads, *state.sums)
        updates, *new = (
            jax.tree.map(lambda _, result, i=i: result[i], grads, results) for i in range(sums + 1)
        )
        return updates, State(count, tuple(new))

    return optax.GradientTransformation(init, update)
