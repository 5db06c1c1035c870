"""Steps of a fixed size along the gradient. `jreg.attacks` explains the arguments they share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import checks
from jreg.attacks import inputs
from jreg.attacks.running import Arena, Attacker, Best, Method

REACH = 2.5  # radii that the steps add up to by default: enough to cross the ball


def fgsm(
    apply: Any,
    x: ArrayLike,
    y: ArrayLike,
    epsilon: ArrayLike,
    bounds: Any,
    *,
    key: Any = None,
    random_start: bool = False,
    step_size: ArrayLike | None = None,
    **options: Any,
) -> jax.Array:
    """The fast gradient sign method: x + ε sign(∇ₓ loss), or x + ε ∇ / |∇| in L2. Shaped as x.

    With a `random_start` in the ball, which needs a `key`, the step is 1.25 ε and is projected.
    Sources: Goodfellow, Shlens and Szegedy 2015; Wong, Rice and Kolter 2020.
    """
    if random_start and key is None:
        raise ValueError("a random start needs a key")
    attacker = Attacker(apply, x, y, epsilon, bounds, **options)
    size = _size(attacker, step_size, 1.25 if random_start else 1)
    return attacker.examples(Method(_walk, (random_start, 1)), key, size=size)


def iterative(
    apply: Any,
    x: ArrayLike,
    y: ArrayLike,
    epsilon: ArrayLike,
    steps: int = 40,
    step_size: ArrayLike | None = None,
    *,
    bounds: Any,
    key: Any = None,
    **options: Any,
) -> jax.Array:
    """`pgd` from x itself. Source: Kurakin, Goodfellow and Bengio 2017."""
    return pgd(
        key, apply, x, y, epsilon, steps, step_size, bounds=bounds, random_start=False, **options
    )


def pgd(
    key: Any,
    apply: Any,
    x: ArrayLike,
    y: ArrayLike,
    epsilon: ArrayLike,
    steps: int = 40,
    step_size: ArrayLike | None = None,
    *,
    bounds: Any,
    restarts: int = 1,
    random_start: bool = True,
    keep_best: bool = True,
    **options: Any,
) -> jax.Array:
    """Projected gradient descent: x' ← project(x' + step_size · direction(∇ loss)). Shaped as x.

    Each of the `restarts` begins at a uniform draw from the ball. A row keeps its best point, x
    included: one that fools the model if any does, and then the largest loss. Without `keep_best`
    it gets the last. The default step is 2.5 ε / steps. Source: Madry et al. 2018.
    """
    checks.count("steps", steps)
    checks.count("restarts", restarts)
    if restarts > 1 and not (random_start and keep_best):
        raise ValueError("restarts need random_start and keep_best")
    if random_start and key is None:
        raise ValueError("a random start needs a key")
    attacker = Attacker(apply, x, y, epsilon, bounds, **options)
    size = _size(attacker, step_size, REACH / steps)
    if not keep_best:
        return attacker.examples(Method(_walk, (random_start, steps)), key, size=size)
    settings = {"steps": steps, "restarts": restarts, "random_start": random_start}
    return attacker.examples(SEARCH, key, size=size, **settings)


def _size(attacker: Attacker, given: Any, radii: float) -> Any:
    threat = attacker.threat
    return radii * threat.radius if given is None else inputs.lengths("step_size", given, threat.x)


def _walk(arena: Arena, random_start: bool, steps: int, size: jax.Array) -> jax.Array:
    ball = arena.ball

    def step(turn: Any, point: jax.Array) -> jax.Array:
        return ball.step(point, arena.judge(point, 1, turn).gradient, size)

    start = ball.random(arena.keys(1)) if random_start else ball.center
    if steps > 1:
        return jax.lax.fori_loop(0, steps, step, ball.project(start))
    # From a clipped start, an input that lies on a bound would always end at a corner of its ball.
    # Training on such points teaches a model to resist nothing else.
    return ball.step(start, arena.judge(ball.project(start), 1).gradient, size)


def _search(
    arena: Arena, size: jax.Array, steps: Any, restarts: Any, random_start: Any
) -> jax.Array:
    ball = arena.ball

    def climb(restart: jax.Array, best: Best) -> Best:
        def step(turn: jax.Array, state: tuple[jax.Array, Best]) -> tuple[jax.Array, Best]:
            point, best = state
            verdict = arena.judge(point, restart, turn)
            return ball.step(point, verdict.gradient, size), best.updated(point, verdict)

        # Round 0 only looks at the clean rows, so that the model is compiled once.
        start = jnp.where(
            (restart > 0) & random_start,
            ball.project(ball.random(arena.keys(restart))),
            ball.center,
        )
        return jax.lax.fori_loop(0, jnp.where(restart > 0, steps + 1, 1), step, (start, best))[1]

    return jax.lax.fori_loop(0, restarts + 1, climb, Best.none(ball)).point


SEARCH = Method(_search)
