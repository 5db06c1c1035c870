"""Tangent propagation."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import checks
from jreg.numerics import normalized, widened
from jreg.penalties.base import Penalty, extra, row_mean, scaled
from jreg.tangent import images


def propagation(
    strength: ArrayLike,
    tangents: str | Callable[[jax.Array], jax.Array] | None = None,
    *,
    link: Callable[[jax.Array], jax.Array] | None = None,
    draws: int | None = None,
) -> Penalty:
    """strength · mean_rows Σₜ |J t|², where J t is a `jvp` of the outputs, without dropout.

    `tangents` [row, tangent, ...] are an entry of `extras`, by name, or a function of the batch's
    inputs. The default is each image's seven `vectors`, at unit length. With a `link`, such as
    `jax.nn.softmax`, J is that of the linked outputs. So many `draws` of Σ ± t take the place of
    the tangents, for the same mean at less cost. Source: Simard et al. 1992.
    """
    if draws is not None:
        checks.count("draws", draws)
    if not (tangents is None or isinstance(tangents, str) or callable(tangents)):
        raise ValueError("tangents must be a function, or the name of an array in fit's extras")

    def terms(context: Any) -> Iterator[jax.Array]:
        x = widened(context.batch.x)
        if isinstance(tangents, str):
            along = extra(context, tangents)
        else:
            along = (tangents or _unit_vectors)(x)
        if along.shape[:1] + along.shape[2:] != x.shape:
            raise ValueError(
                f"tangents must be [row, tangent, ...], not {along.shape} for {x.shape}"
            )
        along = along.astype(x.dtype)
        if draws:
            signs = jax.random.rademacher(context.key, (len(x), draws, along.shape[1]), x.dtype)
            along = jnp.einsum("rdt,rt...->rd...", signs * draws**-0.5, along)

        def predict(x: jax.Array) -> jax.Array:
            return link(context.apply(x)) if link else context.apply(x)

        changes = jax.vmap(lambda one: jax.jvp(predict, (x,), (one,))[1], 1)(along)
        yield row_mean(context, (widened(changes) ** 2).sum(0))

    return scaled("tangent_propagation", strength, terms)


def _unit_vectors(x: jax.Array) -> jax.Array:
    found = images.vectors(x)
    return normalized(found.reshape(len(x), 7, -1))[0].reshape(found.shape)
