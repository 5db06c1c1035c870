"""The Square attack: a random search that needs a model's scores, and no gradient."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreg import checks
from jreg.attacks.ball import Ball
from jreg.attacks.running import Arena, Attacker, Best, Method
from jreg.numerics import normalized, safe_sqrt

_FIRST_AREA = 0.8
_HALVINGS = np.array([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000]) / 10_000  # of the queries


def square(
    key: Any,
    apply: Any,
    x: ArrayLike,
    y: ArrayLike,
    epsilon: ArrayLike,
    queries: int = 1000,
    *,
    bounds: Any,
    loss: Any = "margin",
    **options: Any,
) -> jax.Array:
    """Change a random square, and keep the change if the loss rises. The result is shaped as x.

    In L∞ a square becomes x ± ε. In L2 it takes over another square's share of the radius, as a
    tent-shaped bump. Squares shrink from 80% of the area. Rows that are not images, [height, width]
    or [height, width, channel], get random sets of features. It ends early once all the rows of a
    block are fooled. Source: Andriushchenko et al. 2020.
    """
    checks.count("queries", queries)
    if key is None:
        raise ValueError("a random search needs a key")
    attacker = Attacker(apply, x, y, epsilon, bounds, loss=loss, **options)
    return attacker.examples(for_rows(attacker.threat.shape[1:]), key, queries=queries)


def for_rows(shape: tuple[int, ...]) -> Method:
    image = len(shape) in (2, 3) and min(shape[:2]) > 1
    return Method(_search, ((*shape, 1)[:3] if image else (math.prod(shape),),), gradient=False)


def _search(arena: Arena, shape: tuple[int, ...], queries: Any) -> jax.Array:
    ball = arena.ball

    def unfinished(state: tuple[jax.Array, Best]) -> jax.Array:
        return (state[0] <= queries) & ~state[1].fooled.all()

    def query(state: tuple[jax.Array, Best]) -> tuple[jax.Array, Best]:
        turn, best = state
        area = _FIRST_AREA * 0.5 ** (turn > _HALVINGS * queries).sum()
        point = jax.lax.switch(
            jnp.minimum(turn, 2),
            [
                lambda: ball.center,
                lambda: _striped(ball, shape, arena.keys(turn)),
                lambda: _changed(ball, shape, arena.keys(turn), area, best.point),
            ],
        )
        # A random model's first draws serve throughout, so that luck is not taken for progress.
        return turn + 1, best.updated(point, arena.judge(point))

    return jax.lax.while_loop(unfinished, query, (jnp.int32(0), Best.none(ball)))[1].point


def _striped(ball: Ball, shape: tuple[int, ...], keys: jax.Array) -> jax.Array:
    """Upright stripes, on the edge of the ball."""

    def signs(key: jax.Array) -> jax.Array:
        own = jax.random.rademacher(key, shape[-2:], ball.center.dtype)
        return jnp.broadcast_to(own, shape).ravel()

    size = 1 if ball.norm == "inf" else math.prod(shape) ** -0.5
    return ball.project(ball.center + size * ball.radius * jax.vmap(signs)(keys))


def _changed(
    ball: Ball, shape: tuple[int, ...], keys: jax.Array, area: jax.Array, points: jax.Array
) -> jax.Array:
    def windows(which: int) -> tuple[jax.Array, ...]:
        drawn = jax.vmap(lambda key: _window(jax.random.fold_in(key, which), shape, area))(keys)
        return tuple(part.reshape(points.shape) for part in drawn)

    inside, sign, bump = windows(0)
    if ball.norm == "inf":
        return jnp.where(inside, jnp.where(sign > 0, ball.high, ball.low), points)
    shift = points - ball.center
    kept = jnp.where(inside | windows(1)[0], 0, shift)
    spare = safe_sqrt(jnp.maximum(ball.radius**2 - (kept**2).sum(1, keepdims=True), 0))
    mixed = normalized(sign * bump)[0] + normalized(jnp.where(inside, shift, 0))[0]
    return ball.project(ball.center + kept + spare * normalized(mixed)[0])


def _window(key: jax.Array, shape: tuple[int, ...], area: jax.Array) -> tuple[jax.Array, ...]:
    """Which of a row's elements a random window covers, a sign for each, and a bump within it."""
    place_key, sign_key = jax.random.split(key)
    signs = jnp.broadcast_to(jax.random.rademacher(sign_key, shape[-1:], jnp.float32), shape)
    if len(shape) == 1:
        draws = jax.random.uniform(place_key, shape, jnp.float32)
        inside = draws <= jnp.maximum(area, draws.min())
        return inside, signs, inside.astype(jnp.float32)
    height, width, _ = shape
    side = jnp.clip(jnp.sqrt(area * height * width).round(), 1, min(height, width))
    room = np.array([height, width]) - side + 1
    middle = (jax.random.uniform(place_key, (2,), jnp.float32) * room // 1) + (side - 1) / 2
    down, across = (
        jax.lax.broadcasted_iota(jnp.float32, shape, axis) - middle[axis] for axis in (0, 1)
    )
    tent = jnp.maximum(side / 2 - jnp.maximum(abs(down), abs(across)), 0).astype(jnp.float32)
    return tent > 0, signs, tent
