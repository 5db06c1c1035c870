"""Attacking one model with examples that were made for another."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg.attacks.gradient import pgd
from jreg.attacks.running import Arena, Attacker, Method
from jreg.attacks.subject import by_class


class Look(NamedTuple):
    """What a model makes of some points."""

    point: Any  # [row, feature], within the ball
    fooled: Any
    right: Any  # whether it gives the label; a row that it abstains on is neither
    logits: Any


class Transfer(NamedTuple):
    """`examples` are shaped as x, and the masks are [row].

    A row is `eligible` if both models had it right, and its example fools the source.
    """

    examples: Any
    fooled: Any  # those of the eligible rows on which the target is fooled too
    eligible: Any

    @property
    def rate(self) -> Any:
        """The share of the eligible rows that carry over, or NaN if there are none."""
        return jnp.sum(self.fooled) / jnp.sum(self.eligible)


def transfer(
    key: Any,
    source: Any,
    target: Any,
    x: ArrayLike,
    y: ArrayLike,
    epsilon: ArrayLike,
    *,
    bounds: Any,
    norm: Any = "inf",
    **options: Any,
) -> Transfer:
    """`pgd` on the `source` with these `options`, tried on the `target` without its gradient.

    Source: Papernot, McDaniel and Goodfellow 2016.
    """
    making, judging = jax.random.split(key)
    examples = pgd(making, source, x, y, epsilon, bounds=bounds, norm=norm, **options)
    goal = {name: options[name] for name in ("targeted", "abstains", "samples") if name in options}
    looks = []
    for model in (source, target):
        attacker = Attacker(model, x, y, epsilon, bounds, norm=norm, **goal)
        clean = attacker.run(LOOK, judging, points=attacker.threat.x)
        after = attacker.run(LOOK, judging, points=examples.reshape(attacker.threat.x.shape))
        looks.append((~clean.fooled if attacker.goal.targeted else clean.right, after.fooled))
    return carried_over(examples, *looks)


def carried_over(examples: Any, source: tuple[Any, Any], target: tuple[Any, Any]) -> Transfer:
    """From each model's pair of masks: right on the clean rows, and fooled by the examples."""
    eligible = source[0] & target[0] & source[1]
    return Transfer(examples, eligible & target[1], eligible)


def _look(arena: Arena, points: jax.Array) -> Look:
    points = arena.ball.project(points)
    verdict = arena.judge(points)
    logits = by_class(verdict.outputs, len(points))
    right = (logits.argmax(1) == arena.aim.y) & ~verdict.fooled
    return Look(points, verdict.fooled, right, logits)


LOOK = Method(_look, gradient=False)
