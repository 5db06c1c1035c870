"""Second derivatives of a scalar function of a pytree."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jreg import parallel

MAX_DENSE = 10_000  # parameters; their matrix takes 400 MB, and a step needs a few such
_COLUMNS_AT_ONCE = 32  # each holds a set of activations


def hvp(function: Callable[[Any], jax.Array], params: Any, vector: Any) -> Any:
    """H v = d/dε ∇f(θ + ε v), without forming H. `vector` and the result are shaped as `params`.

    Source: Pearlmutter 1994.
    """
    return jax.jvp(jax.grad(function), (params,), (vector,))[1]


def hessian(function: Callable[[Any], jax.Array], params: Any) -> jax.Array:
    """H_ij = ∂²f / ∂θ_i ∂θ_j, as [n, n] for the n parameters in the order of `ravel_pytree`.

    It is built from `hvp`s in turn. Source: Nocedal and Wright 2006, section 8.2.
    """
    flat, unravel = ravel_pytree(params)
    check_dense("a dense Hessian", flat)
    product = jax.linearize(jax.grad(lambda flat: function(unravel(flat))), flat)[1]
    return jax.lax.map(
        lambda column: product(jax.nn.one_hot(column, flat.size, dtype=flat.dtype)),
        jnp.arange(flat.size),
        # On CPU, a vmap over columns spends most of its time on transposes.
        batch_size=None if parallel.use_cpu_kernels() else _COLUMNS_AT_ONCE,
    )


def check_dense(what: str, flat: jax.Array) -> None:
    """Refuse a matrix with a row and a column per element of `flat`, if they are too many."""
    if flat.size > MAX_DENSE:
        gigabytes = flat.size**2 * flat.dtype.itemsize / 1e9
        raise ValueError(
            f"{what} of {flat.size:,} parameters takes {gigabytes:,.1f} GB, and the limit is "
            f"{MAX_DENSE:,} parameters: use lbfgs, newton_cg or hvp, which hold no matrix"
        )
