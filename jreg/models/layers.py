"""Dense layers, and what the other modules share."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jreg import checks, losses, parallel


class Dense(nn.Module):
    """x W + b for x [row, in], with the parameters of an `nn.Dense`, and quicker when narrow."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return affine(*affine_parameters(self, x, (x.shape[-1], self.width)))


class TreeOutput(nn.Module):
    """The last layer for `losses.hierarchical`: x Vᵀ + b, from [row, in] to [row, nodes].

    In training it gives a `losses.NodeLogits`, so only the nodes on the labels' paths are computed.
    V is named `embedding`, as it has a row per node. Source: Morin and Bengio 2005.
    """

    nodes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> Any:
        draw = nn.initializers.lecun_normal(in_axis=-1, out_axis=-2)
        vectors = self.param("embedding", draw, (self.nodes, x.shape[-1]), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.nodes,), jnp.float32)
        logits = losses.NodeLogits(*nn.dtypes.promote_dtype(x, vectors, bias))
        return logits if train else jnp.asarray(logits)


def affine(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """x W + b, for x [row, ..., in]."""
    if len(bias) >= parallel.NARROW or x.ndim != 2 or not parallel.use_cpu_kernels():
        return x @ kernel + jnp.expand_dims(bias, range(x.ndim - 1))
    # Computed as [out, row]. The barrier stops the compiler from undoing that.
    transposed = jax.lax.optimization_barrier(kernel.T)
    return (jnp.einsum("oi,ri->or", transposed, x) + bias[:, None]).T


def affine_parameters(module: nn.Module, x: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
    """`x`, and the module's kernel and bias as Flax initialises them, all in one float type."""
    kernel = module.param("kernel", nn.initializers.lecun_normal(), shape, jnp.float32)
    bias = module.param("bias", nn.initializers.zeros, shape[-1:], jnp.float32)
    return nn.dtypes.promote_dtype(x, kernel, bias)


def check_widths(name: str, widths: Sequence[int]) -> None:
    if not isinstance(widths, tuple | list):
        raise ValueError(f"{name} must be a tuple of widths, such as (64, 64), not {widths!r}")
    for width in widths:
        checks.count(f"each width in {name}", width)
