"""Auto-PGD: steps with momentum, whose size halves when a row stops gaining."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreg import blocks, checks
from jreg.attacks.running import Arena, Attacker, Best, Method

_REVIEWS = np.array([22, 41, 57, 70, 80, 87, 93, 99])  # in hundredths of the steps


class _Visit(NamedTuple):
    point: jax.Array
    value: jax.Array
    gradient: jax.Array


class _State(NamedTuple):
    point: jax.Array
    previous: jax.Array
    last_value: jax.Array
    highest: _Visit
    size: jax.Array  # [row, 1]
    gains: jax.Array  # since the last review: steps that raised the loss, less 3/4 of all steps
    to_beat: jax.Array  # the highest loss at that review, or -inf if it halved the step
    best: Best


def auto_pgd(
    key: Any,
    apply: Any,
    x: ArrayLike,
    y: ArrayLike,
    epsilon: ArrayLike,
    steps: int = 100,
    *,
    bounds: Any,
    restarts: int = 1,
    **options: Any,
) -> jax.Array:
    """PGD with no step size to choose: x' ← project(x' + ¾ (z - x') + ¼ (x' - previous)).

    z is a projected step, at first of 2 ε. At eight reviews, a row that gained in under ¾ of its
    steps, or whose highest loss is as it was, halves its step and goes back to that point. A row
    keeps its best point, as in `pgd`, and the result is shaped as x. Source: Croce and Hein 2020.
    """
    checks.count("steps", steps)
    checks.count("restarts", restarts)
    if key is None:
        raise ValueError("a random start needs a key")
    attacker = Attacker(apply, x, y, epsilon, bounds, **options)
    return attacker.examples(AUTOMATIC, key, steps=steps, restarts=restarts)


def _automatic(arena: Arena, steps: Any, restarts: Any) -> jax.Array:
    ball = arena.ball

    def step(restart: jax.Array, turn: jax.Array, old: _State) -> _State:
        verdict = arena.judge(old.point, restart, turn)
        here = _Visit(old.point, verdict.value, verdict.gradient)
        highest = blocks.where(here.value > old.highest.value, here, old.highest)
        gains = old.gains + jnp.where(turn > 0, (here.value > old.last_value) - 0.75, 0)
        review = (turn == -(-_REVIEWS * steps // 100)).any()
        halve = review & ((gains < 0) | (highest.value <= old.to_beat))
        here, previous = blocks.where(halve, (highest, highest.point), (here, old.previous))
        size = jnp.where(halve[:, None], old.size / 2, old.size)
        pull = ball.step(here.point, here.gradient, size) - here.point
        carried = jnp.where(turn > 0, 0.25, 0)
        point = ball.project(here.point + (1 - carried) * pull + carried * (here.point - previous))
        renewed = jnp.where(halve, -jnp.inf, highest.value)
        to_beat = jnp.where(review | (turn == 0), renewed, old.to_beat)
        gains, best = jnp.where(review, 0, gains), old.best.updated(old.point, verdict)
        return _State(point, here.point, here.value, highest, size, gains, to_beat, best)

    def climb(restart: jax.Array, best: Best) -> Best:
        # Round 0 only looks at the clean rows, so that the model is compiled once.
        start = jnp.where(restart > 0, ball.project(ball.random(arena.keys(restart))), ball.center)
        lowest, turns = Best.none(ball).value, jnp.where(restart > 0, steps + 1, 1)
        highest, zeros = _Visit(start, lowest, jnp.zeros_like(start)), jnp.zeros_like(lowest)
        state = _State(start, start, lowest, highest, 2 * ball.radius, zeros, lowest, best)
        return jax.lax.fori_loop(0, turns, lambda turn, old: step(restart, turn, old), state).best

    return jax.lax.fori_loop(0, restarts + 1, climb, Best.none(ball)).point


AUTOMATIC = Method(_automatic)
