"""Lowering the learning rate when the objective stops falling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jreg import checks, schedules
from jreg.optim.first_order import Number, Rate


class PlateauState(NamedTuple):
    watch: Any  # Optax's, whose `scale` halves at each plateau
    inner: Any


def reduce_on_plateau(
    optimizer: Callable[[Rate], optax.GradientTransformation],
    lr: Rate,
    *,
    every: Number,
    patience: Number = 5,
    factor: Number = 0.5,
    floor: Number = 0.0,
    threshold: float = 1e-4,
) -> optax.GradientTransformationExtraArgs:
    """`optimizer(lr · max(factor^k, floor))`, where k counts the plateaus so far.

    The `value` that `update` is given is averaged over `every` steps, such as an epoch's. A plateau
    is `patience` such means in a row that are not below best - threshold · |best|. None is counted
    during a `schedules.warmup`, or while `update` is given `warming_up=True`. All that `optimizer`
    builds from its rate follows it, decay included. Source: Bengio 2012, section 3.1.
    """
    if not callable(optimizer):
        raise ValueError("optimizer must be a function of the rate: optim.adam, not optim.adam(lr)")
    schedule = schedules.as_schedule(lr)
    for name, value in {"every": every, "patience": patience, "factor": factor}.items():
        checks.positive(name, value)
    checks.fraction("factor", factor)
    checks.share("floor", floor)
    checks.share("threshold", threshold)
    # Optax needs its own factor in Python, so it only counts the plateaus. Its `rtol` is wrong for
    # negative values, so `update` applies the threshold to the best value.
    watch = optax.contrib.reduce_on_plateau(
        0.5, jnp.ceil(patience), rtol=0.0, atol=1e-37, accumulation_size=jnp.ceil(every)
    )
    with schedules.collect_warmups("built", "evaluated") as warmups:
        if callable(lr):
            jax.eval_shape(lambda: lr(jnp.int32(0)))
        optimizer(lr)

    def inner(halved: jax.Array) -> optax.GradientTransformationExtraArgs:
        plateaus = jnp.minimum(-jnp.round(jnp.log2(halved)), 127)
        scale = jnp.maximum(jnp.power(factor, plateaus), floor)
        rate = (lambda t: scale * schedule(t)) if callable(lr) else scale * lr
        return optax.with_extra_args_support(optimizer(rate))

    def init(params: Any) -> PlateauState:
        warmup_steps = jnp.max(jnp.array([0, *warmups]))
        cooldown = jnp.ceil(warmup_steps / jnp.ceil(every)).astype(jnp.int32)
        state = watch.init(jnp.float32(0))._replace(cooldown_count=cooldown)
        return PlateauState(state, inner(state.scale).init(params))

    def update(
        grads: Any,
        state: PlateauState,
        params: Any = None,
        *,
        value: jax.Array,
        warming_up: Any = False,
        **extras: Any,
    ) -> tuple[Any, PlateauState]:
        extras |= {} if "grad_fn" in extras else {"value": value}  # SAM accepts only `grad_fn`
        updates, new = inner(state.watch.scale).update(grads, state.inner, params, **extras)
        old = state.watch
        waiting = old._replace(cooldown_count=jnp.maximum(old.cooldown_count, warming_up))
        watched = watch.update((), waiting, value=jax.lax.stop_gradient(value))[1]
        best = watched.best_value
        best = jnp.where(best == old.best_value, best, best - threshold * jnp.abs(best))
        return updates, PlateauState(watched._replace(best_value=best), new)

    return optax.GradientTransformationExtraArgs(init, update)
