"""A block of signals and a dictionary, both of unit length, and their inner products.

Solvers see only this, so no scale of atoms or signals can upset their thresholds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jreg.numerics import normalized
from jreg.sparse import slots
from jreg.sparse.slots import part, pick


class Atoms(NamedTuple):
    unit: jax.Array  # [atom, feature], padded with atoms of length 0
    lengths: jax.Array
    gram: jax.Array | None  # where there are enough signals to repay it


class Problem(NamedTuple):
    atoms: Atoms
    signals: jax.Array  # [row, feature], 0 where unknown
    lengths: jax.Array  # [row], or 1 for a signal of zeros
    finite: jax.Array  # [row]; the other signals have become zeros
    known: jax.Array | None  # [row, feature]
    start: jax.Array  # [row, atom]: the signals' inner products with the atoms

    @property
    def rows(self) -> jax.Array:
        return jnp.arange(len(self.signals), dtype=jnp.int32)

    def residuals(self, rows: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
        """x - cD for these `rows` of the block, [row, feature]."""
        left = subtract(pick(self.signals, rows), self.atoms.unit, indices, values)
        return left if self.known is None else left * pick(self.known, rows)

    def correlations(self, rows: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
        """(x - cD)Dᵀ, [row, atom]. From the Gram matrix, it costs the same for any features."""
        if self.atoms.gram is None:
            return self.correlate(self.residuals(rows, indices, values))
        return subtract(pick(self.start, rows), self.atoms.gram, indices, values)

    def correlate(self, residuals: jax.Array) -> jax.Array:
        return product(residuals, self.atoms.unit.T)

    def decode(self, codes: jax.Array) -> jax.Array:
        return product(codes, self.atoms.unit)

    def overlaps(self, rows: jax.Array, indices: jax.Array, atom: jax.Array) -> jax.Array:
        """The inner products of each row's `atom` with those at its `indices`, [slot, row]."""
        if (gram := self.atoms.gram) is not None:
            return pick(gram.ravel(), atom * len(gram) + indices)
        new = pick(self.atoms.unit, atom)
        new = new if self.known is None else new * pick(self.known, rows)
        return (pick(self.atoms.unit, indices) * new).sum(-1)


def prepare(gram: bool, dictionary: jax.Array) -> Atoms:
    padded = jnp.pad(dictionary, ((0, -len(dictionary) % slots.CHUNKS), (0, 0)))
    unit, lengths = normalized(padded)
    return Atoms(unit, lengths, product(unit, unit.T) if gram else None)


def pose(atoms: Atoms, signals: jax.Array, known: jax.Array | None) -> Problem:
    signals, lengths = normalized(signals if known is None else jnp.where(known, signals, 0))
    finite = jnp.isfinite(lengths)
    signals = jnp.where(finite[:, None], signals, 0)  # or its NaN could reach other rows
    lengths = jnp.where(finite & (lengths > 0), lengths, 1)
    return Problem(atoms, signals, lengths, finite, known, product(signals, atoms.unit.T))


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """A matrix product in full precision, which accelerators don't use unless asked."""
    return jnp.matmul(left, right, precision="highest")


def mixed(weights: jax.Array, rows: jax.Array) -> jax.Array:
    """weights @ rows, for a vector. In a small loop on a CPU, a product is many times slower."""
    return (weights[:, None] * rows).sum(0)


def solve_positive(matrix: jax.Array, right: jax.Array) -> jax.Array:
    """matrix⁻¹ right, for a positive definite matrix."""
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrix), right)


def rounding(values: jax.Array) -> jax.Array:
    """About the largest rounding error in each row's correlations, given `values` [slot, row]."""
    return 2 * jnp.finfo(values.dtype).eps * (2 + abs(values).sum(0))


def least_novelty(values: jax.Array) -> float:
    """The squared distance from the span of other atoms below which an atom is in it."""
    return 16 * float(jnp.finfo(values.dtype).eps)


def subtract(
    start: jax.Array, table: jax.Array, indices: jax.Array, values: jax.Array
) -> jax.Array:
    """start - Σ values · table[indices]. The first turn also serves to copy `start`."""

    def term(slot: jax.Array | int) -> jax.Array:
        return -part(values, slot)[:, None] * pick(table, part(indices, slot))

    start = sum(map(term, range(slots.AT_ONCE)), start)
    return slots.add_up(term, slots.extent(values != 0), start, first=slots.AT_ONCE)
