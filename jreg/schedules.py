"""Schedules: functions from the number of steps taken, t, to a learning rate.

Each takes a scalar or an array of steps and returns the same shape. Every number may be traced.
The source of the first three is Stanford's CS231n notes, "Annealing the learning rate".
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jreg import checks
from jreg.numerics import safe_ratio

type Schedule = Callable[[ArrayLike], jax.Array]

_warmups = contextvars.ContextVar[tuple[tuple[Any, list[ArrayLike]], ...]]("warmups", default=())


def step(lr: ArrayLike, every: ArrayLike, factor: ArrayLike = 0.5) -> Schedule:
    """lr · factor^⌊t / every⌋."""
    checks.non_negative("lr", lr)
    checks.positive("every", every)
    checks.non_negative("factor", factor)
    return lambda t: jnp.multiply(lr, jnp.power(factor, jnp.floor_divide(t, every).astype(float)))


def exponential(lr: ArrayLike, k: ArrayLike) -> Schedule:
    """lr · exp(-k t)."""
    checks.non_negative("lr", lr)
    checks.non_negative("k", k)
    return lambda t: jnp.exp(-jnp.asarray(t, float) * k) * lr


def inverse_time(lr: ArrayLike, k: ArrayLike) -> Schedule:
    """lr / (1 + k t)."""
    checks.non_negative("lr", lr)
    checks.non_negative("k", k)
    return lambda t: jnp.divide(lr, 1 + jnp.asarray(t, float) * k)


def warmup(lr: ArrayLike | Schedule, steps: ArrayLike) -> Schedule:
    """lr(0) · t / steps while t < steps, then lr(t - steps). `lr` is a number or a schedule.

    With no steps it is `lr` itself. Early stopping and `optim.reduce_on_plateau` wait for it to
    end. Source: Goyal et al. 2017.
    """
    after = as_schedule(lr)
    checks.non_negative("the warm-up", steps)
    _record_warmup("built", steps)

    def rate(t: ArrayLike) -> jax.Array:
        _record_warmup("evaluated", steps)
        t = jnp.asarray(t, float)
        share = jnp.where(t < steps, safe_ratio(t, jnp.asarray(steps)), 1)
        return share * after(jnp.maximum(t - steps, 0))

    return rate


def cosine(lr: ArrayLike, steps: ArrayLike, floor: ArrayLike = 0.0) -> Schedule:
    """lr · (floor + (1 - floor) · (1 + cos(π t / steps)) / 2), and lr · floor after `steps`.

    Source: Loshchilov and Hutter 2017.
    """
    checks.non_negative("lr", lr)
    checks.positive("the number of steps", steps)
    checks.share("floor", floor)
    # Optax needs its own length in Python, so it is given the share of ours that has passed.
    shape = optax.cosine_decay_schedule(lr, 1, floor)
    return lambda t: shape(jnp.asarray(t, float) / jnp.maximum(steps, 1))


def cyclic(
    lr: ArrayLike,
    period: ArrayLike,
    floor: ArrayLike = 0.0,
    shape: Literal["cosine", "triangular"] = "cosine",
) -> Schedule:
    """Between lr and lr · floor, again and again, with u = (t mod period) / period.

    "cosine" falls as `cosine` does and jumps back (Loshchilov and Hutter 2017). "triangular" is
    lr · (1 - (1 - floor) · |2u - 1|), which starts low (Smith 2017).
    """
    checks.choice("shape", shape, ("cosine", "triangular"))
    checks.positive("the period", period)
    falling = cosine(lr, period, floor)

    def rate(t: ArrayLike) -> jax.Array:
        t = jnp.asarray(t, float) % period
        if shape == "cosine":
            return falling(t)
        return (1 - jnp.abs(2 * t / period - 1) * (1 - floor)) * lr

    return rate


def as_schedule(lr: ArrayLike | Schedule) -> Schedule:
    """`lr` if it is a schedule, or else the schedule that is always `lr`."""
    if callable(lr):
        return lr
    checks.non_negative("lr", lr)
    return lambda t: jnp.asarray(lr)


@contextlib.contextmanager
def collect_warmups(*events: Literal["built", "evaluated"]) -> Iterator[list[ArrayLike]]:
    """Collect the `steps` of each `warmup` schedule that is built or evaluated in the block."""
    lengths: list[ArrayLike] = []
    token = _warmups.set((*_warmups.get(), (events, lengths)))
    try:
        yield lengths
    finally:
        _warmups.reset(token)


def _record_warmup(event: str, steps: ArrayLike) -> None:
    for events, lengths in _warmups.get():
        if event in events:
            lengths.append(steps)
