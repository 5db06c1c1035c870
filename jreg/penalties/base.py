"""What every penalty shares."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import checks
from jreg.numerics import safe_ratio

type Penalty = Callable[[Any], jax.Array]


def scaled(name: str, strength: ArrayLike, terms: Callable[[Any], Iterable[jax.Array]]) -> Penalty:
    """The penalty strength · Σ terms, where `terms(context)` gives arrays of any shape."""
    checks.non_negative(f"the strength of {name}", strength)

    def penalty(context: Any) -> jax.Array:
        return jnp.multiply(strength, sum(term.sum() for term in terms(context)))

    penalty.__name__ = name
    return penalty


def params_of(context: Any) -> Any:
    """A context's parameters. Anything else is taken to be the parameters themselves."""
    return getattr(context, "params", context)


def row_mean(context: Any, values: jax.Array) -> jax.Array:
    """The mean of `values` [row, ...] over the batch's rows, under their weights."""
    weight = context.batch.weight
    return safe_ratio(jnp.tensordot(weight, values, 1, precision="highest"), weight.sum())


def extra(context: Any, name: str) -> jax.Array:
    """The entry of `fit`'s `extras` that holds several arrays like its input for each row."""
    extras, x = context.batch.extras, context.batch.x
    if not isinstance(extras, Mapping) or name not in extras:
        raise ValueError(f"a penalty needs an array for each row: pass extras={{{name!r}: ...}}")
    if (found := extras[name]).shape[2:] != x.shape[1:]:
        raise ValueError(
            f"extras[{name!r}] must be [row, count, ...] for rows of shape {x.shape[1:]}, "
            f"but each of its rows has shape {found.shape[1:]}"
        )
    return found
