"""Basis pursuit, as a short series of lassos."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreg import blocks, checks
from jreg.numerics import inverse
from jreg.sparse import inputs, l1, rowwise, slots
from jreg.sparse.encoding import Method, encode
from jreg.sparse.problem import Problem, pose, prepare, product, rounding
from jreg.sparse.solution import Solution

_ROUNDS = 40


def basis_pursuit(dictionary: ArrayLike, signals: ArrayLike, *, error: ArrayLike = 0.0) -> Solution:
    """Minimise |c|₁ subject to |x - cD| ≤ `error`, which by default means cD = x.

    This is the lasso whose residual meets the bound, found by regula falsi. A small bound would
    need a strength that is lost in rounding, so there the method of multipliers moves the signal
    instead (Yin, Osher, Goldfarb and Darbon 2008). A row that no code can fit doesn't converge.

    dictionary [atom, feature]; signals [row, feature]; error, a number or [row].
    Chen, Donoho and Saunders (1998).
    """
    dictionary = inputs.dictionary(dictionary)
    exact = not checks.is_traced(error) and not np.any(error)
    options = l1.lasso_method(dictionary.shape).options
    method = Method(_whitened if exact else _search, options, gram=not exact)
    return encode(method, dictionary, signals, error=error)


def _whitened(problem: Problem, move: l1.Move, most: int, max_steps: int, error: jax.Array) -> Any:
    """cD = x holds in any basis, and is best conditioned in the one that makes D's columns even."""
    left, spread, right = jnp.linalg.svd(problem.atoms.unit, full_matrices=False)
    spanned = spread > 30 * jnp.finfo(spread.dtype).eps * spread[0]
    atoms = prepare(False, left * spanned)
    sizes = atoms.lengths * (problem.atoms.lengths > 0)
    atoms = atoms._replace(lengths=sizes * problem.atoms.lengths)
    even = pose(atoms, product(problem.signals, right.T) * inverse(spread * spanned), None)
    indices, values, solved = _search(even, move, most, max_steps, error)
    return indices, values * even.lengths * inverse(sizes)[indices], solved


class _Trial(NamedTuple):
    strength: jax.Array
    miss: jax.Array  # the length of its residual, less the bound


class _Search(NamedTuple):
    low: _Trial
    high: _Trial
    last_miss: jax.Array
    shift: jax.Array  # [row, feature], added to the signal
    stride: jax.Array  # the multiple of the last correction that went into the shift
    indices: jax.Array
    values: jax.Array
    solved: jax.Array
    done: jax.Array


def _search(problem: Problem, move: l1.Move, most: int, max_steps: int, error: jax.Array) -> Any:
    bound = error / problem.lengths
    largest = (abs(problem.start) * problem.atoms.lengths).max(1)  # from here up, the code is 0
    gentle = 8 * jnp.finfo(bound.dtype).eps ** 0.5 * largest
    zero, trivial = jnp.zeros_like(bound), (bound >= 1) | (largest == 0)

    def step(search: _Search) -> tuple[_Search, jax.Array]:
        low, high = search.low, search.high
        between = low.strength + (high.strength - low.strength) * low.miss / (low.miss - high.miss)
        shifting = (high.strength <= gentle / 4) | (bound < gentle / largest / 8)
        strength = jnp.where(shifting, gentle, jnp.maximum(between, gentle / 4))
        target = (problem.signals + search.shift) * ~(search.done | trivial)[:, None]
        indices, values, solved = l1.solve(
            problem._replace(signals=target, start=problem.correlate(target)),
            *(move, most, max_steps),
            strength=strength * problem.lengths,
            tolerance=zero + l1.TOLERANCE,
        )
        residuals = problem.residuals(problem.rows, indices, values)
        miss, noise = jnp.linalg.norm(residuals, axis=1) - bound, 2 * rounding(values)
        met = trivial | (miss <= noise) & (miss >= -1e-4 * bound - noise)

        # The Illinois rule: where one end moves twice running, the other's miss is halved.
        again, new = miss * search.last_miss > 0, _Trial(strength, miss)
        low, high = (end._replace(miss=end.miss / (1 + again)) for end in (low, high))
        ends = blocks.where(miss > 0, (low, new), (new, high))
        low, high = blocks.where(shifting, (search.low, search.high), ends)

        # At the solution, the residual has the length of the bound and the lasso's direction.
        lassos = residuals + search.shift
        reach = jnp.minimum(bound * inverse(jnp.linalg.norm(lassos, axis=1)), 1)
        correction = (residuals - reach[:, None] * lassos) * shifting[:, None]
        # A tiny value takes many equal corrections to enter, so these are taken ever more at once.
        stalled = abs(miss - search.last_miss) < 0.05 * miss
        stride = jnp.where(stalled, jnp.clip(0.01 * inverse(miss), 1, 3 * search.stride), 1)
        shift = search.shift + stride[:, None] * correction
        done = met | jnp.isnan(miss)
        return _Search(
            low, high, miss, shift, stride, indices.T, values.T, solved & met, done
        ), done

    none = jnp.zeros((len(bound), slots.rounded(most)), bound.dtype)
    low, high, never = _Trial(zero, -bound), _Trial(largest, 1 - bound), zero > 0
    start = _Search(
        low, high, zero, 0 * problem.signals, zero + 1, none.astype(jnp.int32), none, never, never
    )
    search, _ = rowwise.iterate(step, start, _ROUNDS)
    return search.indices.T, search.values.T, search.solved
