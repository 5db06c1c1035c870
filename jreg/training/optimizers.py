"""Calling any Optax optimiser as its documentation prescribes.

An optimiser's state tells which kinds it contains, however they are chained or wrapped.
"""

import contextlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax import contrib

from jreg import keys
from jreg.optim import line_search
from jreg.optim.plateau import PlateauState
from jreg.weights import path_name

StateLeaves = OrderedDict[str, jax.Array]
"""An optimiser's state as plain arrays, named by their paths."""


class _LookaheadState(NamedTuple):
    slow: Any  # Optax keeps these beside the parameters
    inner: Any


_EVALUATED_ELSEWHERE = _LookaheadState, contrib.ScheduleFreeState, contrib.SAMState


def initialize_state(optimizer: Any, params: Any) -> Any:
    """`optimizer.init(params)`, with the slow weights if it is a lookahead optimiser."""
    with _ignore_lookahead_warning():
        state = optimizer.init(params)
    if _find_states(state, contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            "optimizer needs a gradient per example, as dpsgd does, but fit computes one per "
            "batch: it would clip along the first axis of each weight, and give no privacy"
        )
    return _LookaheadState(params, state) if _find_states(state, optax.LookaheadState) else state


def infer_state_shapes(optimizer: Any, params: Any) -> Any:
    """The shapes and dtypes of `initialize_state`."""
    return jax.eval_shape(lambda params: initialize_state(optimizer, params), params)


def compute_updates(
    optimizer: Any,
    state: Any,
    params: Any,
    objective: Callable[[Any], jax.Array],
    value: jax.Array,
    grad: Any,
    warming_up: jax.Array,
) -> tuple[Any, Any]:
    """The updates and the next state, given the objective's `value` and `grad` at `params`."""
    extras: dict[str, Any] = {"value": value, "grad": grad, "value_fn": objective}
    if _find_states(state, contrib.SAMState):  # which accepts no other keyword
        extras = {"grad_fn": lambda params, step: jax.grad(objective)(params)}
        extras |= {"value": value} if _find_states(state, PlateauState) else {}
    if _find_states(state, contrib.HutchinsonState):
        extras["obj_fn"] = objective
    if _find_states(state, PlateauState):
        extras["warming_up"] = warming_up
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    update = optax.with_extra_args_support(optimizer).update
    try:
        if not isinstance(state, _LookaheadState):
            return update(grad, state, params, **extras)
        both = optax.LookaheadParams(fast=params, slow=state.slow)
        updates, inner = update(grad, state.inner, both, **extras)
        return updates.fast, _LookaheadState(optax.apply_updates(state.slow, updates.slow), inner)
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise ValueError(
            f"optimizer cannot be called with the keywords that fit gives it, {', '.join(extras)}: "
            f"{error}"
        ) from error


def has_evaluation_params(state: Any) -> bool:
    """Whether the optimiser is to be evaluated at other parameters than those that it trains."""
    states = _find_states(state, _EVALUATED_ELSEWHERE)
    return any(
        has_evaluation_params(own.opt_state) if _is_opaque_sam(own) else True for own in states
    )


def get_evaluation_params(state: Any, params: Any) -> Any:
    """Lookahead's slow weights, the schedule-free average, or SAM's unperturbed weights."""
    for own in _find_states(state, _EVALUATED_ELSEWHERE):
        if isinstance(own, _LookaheadState):
            params = own.slow
        elif isinstance(own, contrib.ScheduleFreeState):
            params = _map_unmasked(
                lambda z, y, own=own: contrib.schedule_free_eval_params(own._replace(z=z), y),
                own.z,
                params,
            )
        else:
            if not _is_opaque_sam(own):
                is_synced = own.steps_since_sync == 0
                params = _map_unmasked(
                    lambda old, new, is_synced=is_synced: jnp.where(is_synced, new, old),
                    own.cache,
                    params,
                )
            params = get_evaluation_params(own.opt_state, params)
    return params


def select_precision(state: Any) -> contextlib.AbstractContextManager[Any]:
    """Full-precision products for a line search, which compares objectives to the last bits."""
    is_needed = line_search.searches(state) and jax.default_matmul_precision.value is None
    return jax.default_matmul_precision("highest") if is_needed else contextlib.nullcontext()


def flatten_state(state: Any) -> StateLeaves:
    """The leaves of a state, with random keys as plain data."""
    leaves = StateLeaves()
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(state)):
        leaf, name = jnp.asarray(leaf), path_name(path)
        name = f"{name}#{index}" if name in leaves else name
        leaves[name] = jax.random.key_data(leaf) if keys.is_key(leaf) else leaf
    return leaves


def unflatten_state(template: Any, leaves: StateLeaves) -> Any:
    """The inverse of `flatten_state`, for a state that has the structure of `template`."""
    expected, structure = jax.tree.flatten(template)
    typed = [
        jax.random.wrap_key_data(leaf, dtype=like.dtype) if keys.is_key(like) else leaf
        for like, leaf in zip(expected, leaves.values(), strict=True)
    ]
    return jax.tree.unflatten(structure, typed)


def _find_states(state: Any, types: Any) -> list[Any]:
    """The outermost states of these types in `state`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, types))
    return [node for node in nodes if isinstance(node, types)]


def _is_opaque_sam(state: Any) -> bool:
    return isinstance(state, contrib.SAMState) and state.cache is None


def _map_unmasked(function: Callable[..., Any], stored: Any, params: Any) -> Any:
    """`function(stored leaf, parameter)`, for those parameters that `optax.masked` passed on."""

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    def apply(leaf: Any, param: Any) -> Any:
        if not is_masked(leaf) and jnp.shape(leaf) != getattr(param, "shape", None):
            raise ValueError(
                "optimizer reshapes the parameters around a schedule-free or SAM optimiser, as "
                "optax.flatten does, so the parameters to evaluate cannot be read from its state"
            )
        return param if is_masked(leaf) else function(leaf, param)

    return jax.tree.map(apply, stored, params, is_leaf=is_masked)


@contextlib.contextmanager
def _ignore_lookahead_warning() -> Iterator[None]:
    """`optax.lookahead` logs a warning if it is initialised with the fast weights alone."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "no attribute `fast`" not in record.getMessage()

    logger = logging.getLogger("absl")
    logger.addFilter(is_relevant)
    try:
        yield
    finally:
        logger.removeFilter(is_relevant)
