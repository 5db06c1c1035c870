"""What the second-order methods share: a direction for all parameters at once, then a search."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jreg.numerics import widened, with_full_precision

type Objective = Callable[[jax.Array], jax.Array]
type Direction = Callable[[Objective, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]

_HALVINGS = 30
_ROUNDING = 8  # how many roundings of the objective a step may raise it by
_SEARCH_STATES = (optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState)


class State(NamedTuple):
    memory: Any  # the direction's own
    search: optax.ScaleByBacktrackingLinesearchState  # how the last search went


def searched(
    direction: Direction, remember: Callable[[jax.Array], Any] = lambda flat: ()
) -> optax.GradientTransformationExtraArgs:
    """θ ← θ - α d, where α is the first of 1, 1/2, 1/4, ... that meets Armijo's condition.

    `direction(f, θ, g, memory)` gives d and the next memory, and `remember(θ)` the first, all on
    flat vectors of at least float32. Derivatives through a step take α as a constant.
    Source: Nocedal and Wright 2006, algorithm 3.1.
    """
    search = optax.scale_by_backtracking_linesearch(_HALVINGS, decrease_factor=0.5)

    def init(params: Any) -> State:
        flat, _ = _flattened(params)
        return State(remember(flat), search.init(flat))

    @with_full_precision
    def update(
        grads: Any,
        state: State,
        params: Any = None,
        *,
        value: Any = None,
        value_fn: Any = None,
        **unused: Any,
    ) -> tuple[Any, State]:
        if params is None or value_fn is None:
            raise ValueError(
                "a line search needs the objective: call update(grads, state, params, value_fn=f)"
            )
        here, unravel = _flattened(params)
        grad, _ = _flattened(grads)

        def shaped(flat: jax.Array) -> Any:
            return optax.tree.cast_like(unravel(flat), params)

        def objective(flat: jax.Array) -> jax.Array:
            return widened(value_fn(shaped(flat)))

        start = objective(here) if value is None else widened(value)
        ascent, memory = direction(objective, here, grad, state.memory)
        slope = jnp.vdot(ascent, grad)
        step = -jnp.where((slope > 0) & jnp.isfinite(slope), ascent, grad)
        # Without this slack, a member that has converged would halve 30 times in every step.
        bar = start + _ROUNDING * jnp.finfo(start.dtype).eps * jnp.abs(start)
        ended = jax.lax.stop_gradient(
            search.update(step, search.init(here), here, value=bar, grad=grad, value_fn=objective)
        )[1]
        size = jnp.where(ended.info.decrease_error > 0, 0, ended.learning_rate)
        return shaped(size * step), State(memory, ended)

    return optax.GradientTransformationExtraArgs(init, update)


def searches(state: Any) -> bool:
    """Whether an optimiser's state holds that of a line search, one of ours or of Optax's."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _SEARCH_STATES))
    return any(isinstance(node, _SEARCH_STATES) for node in nodes)


def _flattened(tree: Any) -> tuple[jax.Array, Callable[[jax.Array], Any]]:
    return ravel_pytree(jax.tree.map(widened, tree))
