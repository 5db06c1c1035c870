"""Penalties on what a model sows in `intermediates`: arrays [row, ...], each element a unit.

`layers` picks some by name, such as "hidden_0" or "encoder/code". Means over rows are weighted.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import checks, weights
from jreg.numerics import magnitude, widened
from jreg.penalties.base import Penalty, scaled

_MARGIN = 1e-6  # keeps the logarithms finite for a unit that is always off or always on


def activation_l1(strength: ArrayLike, *, layers: Sequence[str] | None = None) -> Penalty:
    """strength · Σ_units mean_rows |a|, with slope 0 at 0.

    Source: Glorot, Bordes and Bengio 2011.
    """
    return scaled(
        "activation_l1", strength, lambda context: _mean_activity(context, layers, jnp.inf)
    )


def kl_sparsity(
    strength: ArrayLike, target: ArrayLike = 0.05, *, layers: Sequence[str] | None = None
) -> Penalty:
    """strength · Σ_units ρ log(ρ / ρ̂) + (1 - ρ) log((1 - ρ) / (1 - ρ̂)), where ρ is the target.

    ρ̂ is a unit's mean of min(|a|, 1) over the batch: for a sigmoid, its mean activation.
    Source: Ng 2011, "Sparse autoencoder".
    """
    checks.positive("the sparsity target", target)
    checks.fraction("the sparsity target", target)

    def divergences(context: Any) -> Iterator[jax.Array]:
        for activity in _mean_activity(context, layers, 1):
            on = jnp.clip(activity, _MARGIN, 1 - _MARGIN)
            yield target * jnp.log(target / on) + (1 - target) * jnp.log((1 - target) / (1 - on))

    return scaled("kl_sparsity", strength, divergences)


def contractive(strength: ArrayLike) -> Penalty:
    """strength · mean_rows |∂h/∂x|², as a `models.ContractiveAutoencoder` sows it.

    Source: Rifai et al. 2011.
    """
    return scaled(
        "contractive", strength, lambda context: _mean_activity(context, ["contraction"], jnp.inf)
    )


def _mean_activity(context: Any, layers: Sequence[str] | None, cap: float) -> Iterator[jax.Array]:
    """For each layer, its units' means of min(|a|, cap)."""
    sown = getattr(context, "activations", context)
    weight = context.batch.weight if hasattr(context, "batch") else None
    if not jax.tree.leaves(sown):
        raise ValueError("the model sows no activations: call self.sow('intermediates', name, x)")
    if layers is not None:
        names = [layers] if isinstance(layers, str) else layers
        sown = [weights.subtree(sown, name, "sown activations") for name in names]
    for layer in map(widened, jax.tree.leaves(sown)):
        if not layer.ndim or (weight is not None and len(layer) != len(weight)):
            raise ValueError(
                f"activations need a row per example, but one has shape {layer.shape}: "
                "choose others with layers="
            )
        yield jnp.average(jnp.minimum(magnitude(layer), cap), axis=0, weights=weight)
