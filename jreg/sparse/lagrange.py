"""Dictionary learning by exact alternation: the lasso for the codes, and a dual for the atoms."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import arrays, blocks, checks
from jreg.sparse import dictionaries, encoding, inputs, l1, moments
from jreg.sparse.dictionaries import Learned
from jreg.sparse.problem import product, solve_positive

_NEWTON_STEPS = 50


def alternation(
    key: jax.Array,
    signals: Any,
    n_atoms: int,
    strength: ArrayLike,
    iterations: int = 20,
    *,
    init: ArrayLike | None = None,
) -> Learned:
    """Minimise Σ(|x - cD|²/2 + strength·|c|₁) with every |d| ≤ 1, over codes and atoms by turns.

    Each half is solved exactly, so the objective never rises. Unused atoms are replaced by the
    worst-fitted signals.

    signals [row, feature]; init [atom, feature], by default signals drawn by `key`. The history is
    the mean objective before each update of the atoms. Lee, Battle, Raina and Ng (2006).
    """
    signals = inputs.matrix("signals", signals, "[row, feature]")
    checks.count("iterations", iterations)
    checks.non_negative("strength", strength)
    start = dictionaries.first_dictionary(key, signals, n_atoms, init)
    arrays.finite("the signals", signals)
    signals = jax.device_put(signals.astype(start.dtype))
    method = l1.lasso_method(start.shape)
    settings = {"strength": strength, "tolerance": l1.TOLERANCE}
    size = encoding.block_size(method, start.shape, len(signals))

    def iteration(_: Any, dictionary: jax.Array) -> tuple[jax.Array, Any]:
        atoms = encoding.prepare(encoding.repays_gram(start, len(signals)), dictionary)
        total: Any = None
        misfits = []
        for part, own in moments.of_blocks(method, atoms, signals, settings, size):
            total = jax.tree.map(jnp.add, total, part) if total else part
            misfits.append(own)
        return _update(None, dictionary, total, signals, blocks.joined(*misfits))

    traced = blocks.tracing(start, signals, strength)
    dictionary, (history, settled) = blocks.repeat(iterations, iteration, start, traced)
    return Learned(dictionary, history, blocks.last(settled))


@blocks.Compiled
def _update(
    _: None, dictionary: jax.Array, total: moments.Moments, signals: jax.Array, misfits: jax.Array
) -> tuple[jax.Array, Any]:
    codes, cross = total.codes[: len(dictionary), : len(dictionary)], total.cross[: len(dictionary)]
    new = lagrange_dual(codes, cross, dictionary)
    new = dictionaries.replaced(new, codes.diagonal() == 0, signals, misfits[: len(signals)])[0]
    return new, (total.objective / len(signals), dictionaries.settled(dictionary, new))


def lagrange_dual(codes: jax.Array, cross: jax.Array, old: jax.Array) -> jax.Array:
    """The D that minimises |X - CD|² with every |d| ≤ 1, from `codes` CᵀC and `cross` CᵀX.

    D = (CᵀC + diag λ)⁻¹CᵀX, with a multiplier λ ≥ 0 for each atom. Newton's method finds them from
    1/|d| = 1, which is nearly linear. A slight pull to the `old` atoms settles what C leaves open.
    """
    eps, use = jnp.finfo(codes.dtype).eps, codes.diagonal()
    scale = jnp.where(use.max() > 0, use.max(), 1)
    pull = jnp.where(use > 0, 100 * eps * use / scale, 1)
    codes, cross = codes / scale + jnp.diag(pull), cross / scale + pull[:, None] * old
    identity = jnp.eye(len(codes), dtype=codes.dtype)

    def newton(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        steps, multipliers, _, _ = loop
        inverse = solve_positive(codes + jnp.diag(multipliers), identity)
        atoms = product(inverse, cross)
        lengths = jnp.linalg.norm(atoms, axis=1)
        free = (multipliers > 0) | (lengths > 1)  # the others rest at their bound of 0
        curvature = jnp.where(free & free[:, None], product(atoms, atoms.T) * inverse, identity)
        change = solve_positive(curvature, free * (lengths - 1) * lengths**2)
        miss = abs(free * (lengths - 1)).max()
        return steps + 1, jnp.maximum(multipliers + change, 0), atoms, miss

    guess = jnp.maximum(((cross - product(codes, old)) * old).sum(1), 0)
    _, _, atoms, _ = jax.lax.while_loop(
        lambda loop: (loop[0] < _NEWTON_STEPS) & (loop[3] > 100 * eps),
        newton,
        (0, guess, old, jnp.ones_like(scale)),
    )
    return atoms / jnp.maximum(jnp.linalg.norm(atoms, axis=1, keepdims=True), 1)
