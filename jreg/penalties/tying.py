"""Penalties that pull parameters toward others. They cover biases too, unless `mask` says not."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import weights
from jreg.numerics import widened
from jreg.penalties.base import Penalty, params_of, scaled


def tie_to(strength: ArrayLike, other: Any, *, mask: weights.Mask = True) -> Penalty:
    """strength / 2 · Σ (θ - θ_other)², where `other` is another model's parameters or variables.

    It needs a leaf of the same name and shape for each that is tied.
    Source: Goodfellow, Bengio and Courville 2016, section 7.9.
    """
    return scaled("tie_to", strength, lambda context: _gaps(params_of(context), other, mask))


def tie_to_start(strength: ArrayLike, *, mask: weights.Mask = True) -> Penalty:
    """strength / 2 · Σ (θ - θ₀)², where θ₀ is `context.initial_params`, of the same shapes.

    Source: Li, Grandvalet and Davoine 2018.
    """

    def gaps(context: Any) -> Iterator[jax.Array]:
        if not hasattr(context, "initial_params"):
            raise ValueError("in a loop of your own, use tie_to(strength, initial_params)")
        return _gaps(context.params, context.initial_params, mask)

    return scaled("tie_to_start", strength, gaps)


def tie_together(
    strength: ArrayLike, parts: Sequence[str], *, mask: weights.Mask = True
) -> Penalty:
    """strength / 2 · Σ_{i<j} ‖θ_i - θ_j‖², over parts of one model that have the same shapes.

    A part is named by its path, such as "Dense_1" or "left/Dense_0/kernel". `mask` applies within
    each part. Source: Lasserre, Bishop and Minka 2006.
    """
    if isinstance(parts, str) or len(set(parts)) < max(len(parts), 2):
        raise ValueError(f"parts must name two or more different parts, not {parts!r}")

    def gaps(context: Any) -> Iterator[jax.Array]:
        tied = [weights.subtree(params_of(context), name, "parameters") for name in parts]
        for place, part in enumerate(tied):
            for other in tied[:place]:
                yield from _gaps(part, other, mask)

    return scaled("tie_together", strength, gaps)


def _gaps(params: Any, other: Any, mask: weights.Mask) -> Iterator[jax.Array]:
    """(θ - θ_other)² / 2, for each chosen leaf and its namesake."""
    if isinstance(other, Mapping) and "params" in other and "params" not in params:
        other = other["params"]
    namesakes = {weights.path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(other)}
    for path, leaf in weights.select(params, mask):
        name = weights.path_name(path)
        if name not in namesakes or jnp.shape(namesakes[name]) != leaf.shape:
            found = f"shape {jnp.shape(namesakes[name])}" if name in namesakes else "no such leaf"
            raise ValueError(f"cannot tie {name} of shape {leaf.shape}: the other side has {found}")
        yield jnp.square(leaf - widened(namesakes[name])) / 2
