"""Active sets: the atoms that each row uses, with a factor of their inverse Gram matrix.

Rows step together, and most need few atoms. So all start with few slots, and those that go on are
packed into smaller tiles with more. Every shape is fixed, so the whole of it compiles.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jreg import parallel
from jreg.numerics import inverse
from jreg.sparse import slots
from jreg.sparse.problem import Problem

_PACKED_SLOTS = 32  # narrower stages pass their last few rows on, rather than wait for them
_CPU_TILE_ELEMENTS = 100_000
_ACCELERATOR_TILE_ELEMENTS = 2**27
_FEWEST_ROWS = 8


class Entry(NamedTuple):
    """What adding an atom to each row's set would do."""

    step: jax.Array  # [slot, row]: the change of values that adds 1 of it and keeps the others' fit
    novelty: jax.Array  # its squared distance from the span of the others


class ActiveSet(NamedTuple):
    """In every array, rows come last. A slot of -1 stands for none."""

    rows: jax.Array  # of the problem
    indices: jax.Array  # [slot, row]
    values: jax.Array
    signs: jax.Array  # 0 in an empty slot
    factor: jax.Array  # W [slot, slot, row], with WᵀW the inverse of the joined atoms' Gram matrix
    notes: Any  # the solver's own, each [row]
    finished: jax.Array

    @property
    def slots(self) -> jax.Array:
        return jnp.arange(len(self.values), dtype=jnp.int32)[:, None]

    @property
    def vacancy(self) -> jax.Array:
        """The first empty slot, or the number of slots if there is none."""
        return jnp.where(self.signs == 0, self.slots, len(self.values)).min(0)

    @property
    def movable(self) -> jax.Array:
        return ~self.finished & (self.vacancy < len(self.values))

    def solve(self, right: jax.Array) -> tuple[jax.Array, jax.Array]:
        """G⁻¹b and bᵀG⁻¹b, for the Gram matrix G of the atoms that have joined."""
        half = self._contract(right * (self.signs != 0), 1)
        return self._contract(half, 0) * (self.signs != 0), (half**2).sum(0)

    def entry(self, slot: jax.Array, overlaps: jax.Array, own: jax.Array | float = 1) -> Entry:
        """For an atom in `slot` with these `overlaps`, and `own` for its squared length."""
        projection, explained = self.solve(overlaps)
        return Entry(jnp.where(self.slots == slot, 1, -projection), own - explained)

    def placed(self, slot: jax.Array, atom: jax.Array, sign: jax.Array | float) -> ActiveSet:
        """With `atom` in `slot`. It has yet to join the factor."""
        here = self.slots == slot
        indices, signs = jnp.where(here, atom, self.indices), jnp.where(here, sign, self.signs)
        return self._replace(indices=indices, signs=signs)

    def changed(self, joins: jax.Array, entry: Entry, leaves: jax.Array | None = None) -> ActiveSet:
        """With the slot `joins` in the factor, or the slot `leaves` emptied: one pass does either.

        Joining adds a row, as in Cholesky's method. To leave, a Householder reflection, which keeps
        WᵀW, gathers the slot's column into its own row, and that row is struck out.
        """
        joining = joins >= 0
        left = (self.slots == joins) * jax.lax.rsqrt(jnp.where(joining, entry.novelty, 1))
        if leaves is None:
            return self._updated(None, left, entry.step)
        leaving = (self.slots == leaves).astype(left.dtype)
        column = self._column(leaves) * (leaves >= 0)
        normal = column + leaving * jnp.copysign(jnp.linalg.norm(column, axis=0), column)
        left -= 2 * inverse((normal**2).sum(0)) * normal * (1 - leaving)
        right = self._contract(normal, 0) + joining * entry.step
        return self._updated(1 - leaving, left, right)._replace(
            values=self.values * (1 - leaving), signs=self.signs * (1 - leaving)
        )

    def _column(self, slot: jax.Array) -> jax.Array:
        width, rows = self.values.shape
        places = (self.slots * width + jnp.maximum(slot, 0)) * rows + jnp.arange(rows)
        return slots.pick(self.factor.ravel(), places)

    def _contract(self, vector: jax.Array, axis: int) -> jax.Array:
        """Wv, or for `axis` 0, Wᵀv."""
        return slots.add_up(
            lambda slot: slots.part(self.factor, slot, axis) * slots.part(vector, slot),
            slots.extent(self.signs != 0),
            jnp.zeros_like(vector),
        )

    def _updated(self, kept: jax.Array | None, left: jax.Array, right: jax.Array) -> ActiveSet:
        """With diag(kept) W + left rightᵀ, as far as the slots are in use."""

        def update(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            first, factor = carry

            def some(array: jax.Array) -> jax.Array:
                return jax.lax.dynamic_slice_in_dim(array, first, slots.AT_ONCE, **options)

            old = some(factor) if kept is None else some(kept)[:, None] * some(factor)
            new = old + some(left)[:, None] * right
            factor = jax.lax.dynamic_update_slice_in_dim(factor, new, first, **options)
            return first + slots.AT_ONCE, factor

        options: Any = {"axis": 0, "allow_negative_indices": False}
        extent, start = slots.extent(self.signs != 0), (jnp.int32(0), self.factor)
        return self._replace(factor=jax.lax.while_loop(lambda c: c[0] < extent, update, start)[1])


class Outcome(NamedTuple):
    indices: jax.Array
    values: jax.Array
    converged: jax.Array


def pursue(
    step: Callable[[ActiveSet], ActiveSet],
    problem: Problem,
    notes: Any,
    most: int,
    stages: tuple[int, ...] = (),
    finished: Any = False,
    converged: Callable[[ActiveSet], jax.Array] = lambda state: state.finished,
) -> Outcome:
    """Apply `step` until every row of the problem has finished, or has filled `most` slots.

    `step` must not move a row that isn't `movable`. `stages` are the numbers of slots on the way to
    `most`: each saves steps on empty slots, and adds to the time that compiling takes.
    """
    widths = [width for width in stages if 1.25 * width < most]
    widths.append(slots.rounded(most))

    count = len(problem.signals)
    # Without a Gram matrix, a step is a matrix product, which wants many rows whatever the cache.
    atoms = 0 if problem.atoms.gram is None else len(problem.atoms.gram)
    finished = jnp.broadcast_to(finished, count)

    def run(tile: ActiveSet, real: Any, outcome: Outcome, wider: list[int]) -> Outcome:
        """Take a tile through its stage, and what is left of it through the `wider` ones."""
        width, size = tile.values.shape
        stragglers = size // 4 if wider and width < _PACKED_SLOTS else 0
        tile = jax.lax.while_loop(lambda tile: tile.movable.sum() > stragglers, step, tile)
        rows = jnp.where(real, tile.rows, count)
        outcome = jax.tree.map(
            lambda whole, new: whole.at[rows, *map(slice, new.shape[:-1])].set(new.T, mode="drop"),
            outcome,
            Outcome(tile.indices, tile.values, converged(tile)),
        )
        if not wider:
            return outcome
        fewer = _tile_rows(atoms, wider[0], size)
        order = jax.lax.top_k((~tile.finished).astype(jnp.float32), size)[1]

        def run_next(turn: jax.Array, outcome: Outcome) -> Outcome:
            places = jax.lax.dynamic_slice_in_dim(order, turn * fewer, fewer)
            packed = jax.tree.map(lambda leaf: slots.pick(leaf, (..., places)), tile)
            return run(_widened(packed, wider[0]), ~packed.finished, outcome, wider[1:])

        turns = -(-(~tile.finished).sum() // fewer)
        if fewer == size:  # from a loop of one turn, XLA would hoist the widening, needed or not
            return jax.lax.cond(turns > 0, run_next, lambda _, same: same, 0, outcome)
        return jax.lax.fori_loop(0, turns, run_next, outcome)

    size = _tile_rows(atoms, widths[0], count)

    def run_first(turn: jax.Array, outcome: Outcome) -> Outcome:
        rows, own, done = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, turn * size, size),
            (problem.rows, notes, finished),
        )
        none = jnp.zeros((widths[0], size), problem.start.dtype)
        factor = jnp.zeros((widths[0], *none.shape), none.dtype)
        tile = ActiveSet(rows, none.astype(jnp.int32), none, none, factor, own, done)
        return run(tile, True, outcome, widths[1:])

    none = jnp.zeros((count, widths[-1]), problem.start.dtype)
    outcome = Outcome(none.astype(jnp.int32), none, finished)
    outcome = jax.lax.fori_loop(0, -(-count // size), run_first, outcome)
    return Outcome(outcome.indices.T, outcome.values.T, outcome.converged)


def _tile_rows(atoms: int, width: int, most: int) -> int:
    """How many rows step together: a power of two that stays in cache, or fills a device."""
    elements = _CPU_TILE_ELEMENTS if parallel.on_cpu() else _ACCELERATOR_TILE_ELEMENTS
    fitting = max(elements // (atoms + 2 * width**2), _FEWEST_ROWS)
    return 1 << min(fitting, most).bit_length() - 1


def _widened(state: ActiveSet, width: int) -> ActiveSet:
    def pad(leaf: jax.Array) -> jax.Array:
        return jnp.pad(leaf, [(0, width - len(leaf))] * (leaf.ndim - 1) + [(0, 0)])

    names = ("indices", "values", "signs", "factor")
    return state._replace(**{name: pad(getattr(state, name)) for name in names})
