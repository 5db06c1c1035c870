"""What every solver returns."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreg import blocks, parallel
from jreg.sparse import slots
from jreg.sparse.problem import subtract

_ROWS_AT_ONCE = 8192


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution:
    """Sparse codes in compact form. A pytree: under `vmap`, each field gains leading axes.

    Attributes:
        indices: the atoms that each row uses, [row, slot], in no order.
        values: their coefficients, [row, slot]. A slot with the value 0 is empty.
        residual: the length of each row's residual, |x - cD|, [row].
        converged: whether each row met its solver's condition, [row].
        n_atoms: the size of the dictionary.
    """

    indices: jax.Array
    values: jax.Array
    residual: jax.Array
    converged: jax.Array
    n_atoms: int = dataclasses.field(metadata={"static": True})

    @property
    def codes(self) -> jax.Array:
        """The dense codes, [row, atom]. They are built anew each time."""
        shape = (*self.residual.shape, self.n_atoms)
        if blocks.tracing(self) or not parallel.on_cpu():
            return dense(*self._flat(), self.n_atoms).reshape(shape)
        indices, values = jax.tree.map(np.asarray, self)._flat()
        codes = blocks.zeros((len(values), self.n_atoms), values.dtype)

        def fill(first: int) -> None:
            some = slice(first, first + _ROWS_AT_ONCE)
            starts = self.n_atoms * np.arange(len(values[some]))[:, None]
            np.add.at(codes[some].ravel(), (starts + indices[some]).ravel(), values[some].ravel())

        list(parallel.spread(fill, range(0, len(values), _ROWS_AT_ONCE)))
        return jax.device_put(codes.reshape(shape))

    @jax.jit
    def decode(self, dictionary: jax.Array) -> jax.Array:
        """The approximations cD, [row, feature], without building the dense codes."""
        if dictionary.ndim != 2 or len(dictionary) != self.n_atoms:
            raise ValueError(
                f"these codes are for {self.n_atoms} atoms, but the dictionary has shape "
                f"{dictionary.shape}"
            )
        dictionary, features = dictionary.astype(self.values.dtype), dictionary.shape[1]

        def add_up(block: tuple[jax.Array, jax.Array]) -> jax.Array:
            indices, values = (blocks.padded(part.T, slots.AT_ONCE) for part in block)
            return subtract(jnp.zeros((128, features), values.dtype), dictionary, indices, -values)

        rows = jax.lax.map(add_up, blocks.stacked(self._flat(), 128)).reshape(-1, features)
        return rows[: self.residual.size].reshape(*self.residual.shape, features)

    def _flat(self) -> tuple[Any, ...]:
        return tuple(part.reshape(-1, part.shape[-1]) for part in (self.indices, self.values))


@functools.partial(jax.jit, static_argnums=2)
def dense(indices: jax.Array, values: jax.Array, n_atoms: int) -> jax.Array:
    """Codes [row, atom] from their compact form."""
    codes = jnp.zeros((len(values), n_atoms), values.dtype)
    return codes.at[jnp.arange(len(values))[:, None], indices].add(values)
