"""Choosing the score that ranks a population's settings."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from jreg import keys, metrics
from jreg.training import linen, tracing
from jreg.training.casting import Cast
from jreg.training.dataset import Schema
from jreg.training.recipe import Recipe


def choose_score(recipes: Iterable[Recipe], monitor: str, schema: Schema) -> tuple[str, int]:
    """The score's name, and the sign that makes lower better.

    It is `monitor`, but losses that are different computations give way to a shared metric.
    """
    first, *others = recipes
    if monitor not in first.scores:
        raise ValueError(f"monitor must be one of {', '.join(first.scores)}, not {monitor!r}")
    if monitor == "loss":
        declared = (n for n, score in first.scores.items() if isinstance(score, metrics.Metric))
        shared = next((n for n in declared if all(n in other.scores for other in others)), "loss")
        monitor = (
            shared if shared != "loss" and _have_different_losses(first, others, schema) else "loss"
        )
    is_higher_better = monitor != "loss" and metrics.higher_is_better(
        monitor, first.scores[monitor]
    )
    return monitor, -1 if is_higher_better else 1


def build_distinct_recipes(casts: Sequence[Cast]) -> Iterator[Recipe]:
    """A recipe with plain numbers for each structure, and each value of a float in its scores."""
    seen = set()
    networks = dict.fromkeys(cast.network for cast in casts)
    used_floats = {n: n.score(n.schema.y_dtype).used_arguments[0] for n in networks}
    for cast in casts:
        network, used = cast.network, used_floats[cast.network]
        scored = {name: float(value) for name, value in cast.floats.items() if used[name]}
        if (key := (network, *scored.values())) not in seen:
            seen.add(key)
            yield network.structure.build({**network.structure.values, **scored})


def _have_different_losses(first: Recipe, others: Sequence[Recipe], schema: Schema) -> bool:
    x = jax.ShapeDtypeStruct((2, *schema.x_shape), schema.x_dtype)
    y = jax.ShapeDtypeStruct((2, *schema.y_shape), schema.y_dtype)

    def hash_loss(recipe: Recipe) -> Any:
        def compute_outputs(x: jax.Array) -> jax.Array:
            variables = linen.initialize(recipe.model, keys.key(0), x)
            return linen.apply(recipe.model, variables, keys.key(0), x, train=False)[0]

        outputs = jax.eval_shape(compute_outputs, x)
        return tracing.Frozen(lambda *rows: recipe.loss(*rows), outputs, y).digest

    if not (others := [other for other in others if other.loss is not first.loss]):
        return False
    expected = hash_loss(first)
    return any(hash_loss(other) != expected for other in others)
