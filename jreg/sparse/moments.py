"""All that a dictionary's least-squares update needs to know of the lasso's codes."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jreg import blocks
from jreg.sparse import encoding
from jreg.sparse.problem import Atoms, product
from jreg.sparse.solution import dense


class Moments(NamedTuple):
    """Sums over signals X with codes C."""

    codes: jax.Array  # CᵀC, [atom, atom]
    cross: jax.Array  # CᵀX, [atom, feature]
    objective: jax.Array


def of_blocks(
    method: encoding.Method,
    atoms: Atoms,
    signals: Any,
    settings: dict[str, Any],
    size: int,
) -> Any:
    """Yields the `Moments` of each block of `size` signals, and the lengths of its residuals."""
    measure = functools.partial(_measure, method, atoms, settings)
    if not blocks.tracing(atoms, signals, settings):
        return blocks.each(measure, signals, size)

    def add(total: Moments, block: jax.Array) -> tuple[Moments, jax.Array]:
        moments, misfits = measure(block)
        return jax.tree.map(jnp.add, total, moments), misfits

    stacked = blocks.stacked(signals, size)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(measure, stacked[0])[0])
    total, misfits = jax.lax.scan(add, zeros, stacked)
    return [(total, misfits.ravel())]


@blocks.Compiled
def _measure(
    method: encoding.Method, atoms: Atoms, settings: dict[str, Any], signals: jax.Array
) -> tuple[Moments, jax.Array]:
    signals = signals.astype(atoms.unit.dtype)
    each = {name: jnp.full(len(signals), value, signals.dtype) for name, value in settings.items()}
    coded = encoding.solve_block(method, atoms, signals, None, each)
    codes = dense(coded.indices, coded.values, len(atoms.unit))
    objective = (coded.residual**2).sum() / 2 + settings["strength"] * abs(coded.values).sum()
    return Moments(product(codes.T, codes), product(codes.T, signals), objective), coded.residual
