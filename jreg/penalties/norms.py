"""Penalties on the size of the weights, or of the leaves that `mask` picks."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import checks, weights
from jreg.numerics import magnitude, safe_sqrt
from jreg.penalties.base import Penalty, params_of, scaled


def l2(strength: ArrayLike, *, mask: weights.Mask = None) -> Penalty:
    """strength / 2 · Σ w², over weights of any shape.

    Source: Goodfellow, Bengio and Courville 2016, section 7.1.1.
    """
    return _elementwise("l2", lambda w: jnp.square(w) / 2, strength, mask)


def l1(strength: ArrayLike, *, mask: weights.Mask = None) -> Penalty:
    """strength · Σ |w|, with slope 0 at 0, over weights of any shape.

    Source: Goodfellow, Bengio and Courville 2016, section 7.1.2.
    """
    return _elementwise("l1", magnitude, strength, mask)


def elastic_net(
    strength: ArrayLike, l1_ratio: ArrayLike = 0.5, *, mask: weights.Mask = None
) -> Penalty:
    """strength · Σ (ρ |w| + (1 - ρ) w² / 2), where ρ is `l1_ratio`, over weights of any shape.

    Source: Zou and Hastie 2005.
    """
    checks.share("l1_ratio", l1_ratio)

    def term(w: jax.Array) -> jax.Array:
        return magnitude(w) * l1_ratio + jnp.square(w) / 2 * (1 - l1_ratio)

    return _elementwise("elastic_net", term, strength, mask)


def group_lasso(
    strength: ArrayLike, *, by: Literal["input", "unit"] = "input", mask: weights.Mask = None
) -> Penalty:
    """strength · Σ_g ‖w_g‖₂, with slope 0 where a group is 0.

    In a kernel [..., in, out], a group is all that leaves one input, or all that enters one unit.
    In an embedding [token, feature] it is a token's vector. Source: Yuan and Lin 2006.
    """
    checks.choice("by", by, ("input", "unit"))

    def norms(context: Any) -> Iterator[jax.Array]:
        for path, w in weights.select(params_of(context), mask):
            yield safe_sqrt(jnp.square(w).sum(weights.group_axes(path, w.ndim, by)))

    return scaled("group_lasso", strength, norms)


def _elementwise(
    name: str, term: Callable[[jax.Array], jax.Array], strength: ArrayLike, mask: weights.Mask
) -> Penalty:
    def terms(context: Any) -> Iterator[jax.Array]:
        return (term(w) for _, w in weights.select(params_of(context), mask))

    return scaled(name, strength, terms)
