"""Iteratively reweighted least squares."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import checks, parallel
from jreg.numerics import inverse
from jreg.sparse import inputs, rowwise
from jreg.sparse.encoding import Method, encode
from jreg.sparse.problem import Problem, product, solve_positive
from jreg.sparse.solution import Solution


def irls(
    dictionary: ArrayLike,
    signals: ArrayLike,
    strength: ArrayLike = 0.0,
    *,
    p: ArrayLike = 1.0,
    tolerance: ArrayLike = 1e-4,
    max_steps: int = 1000,
) -> Solution:
    """Minimise |x - cD|²/2 + strength·Σ|c|ᵖ/p, by iteratively reweighted least squares.

    A step is c ← x(DᵀWD + strength·I)⁻¹DᵀW, with the diagonal W = (c² + ε²)^(1 - p/2).
    Strength 0 minimises Σ|c|ᵖ subject to cD = x. Below p = 1 the minimum is a local one. ε falls
    whenever c settles, and values of the size of the last ε become 0. A row has converged when a
    step then moves c by less than `tolerance`·|x|. Each step solves a system of features² numbers.

    dictionary [atom, feature]; signals [row, feature]; 0 < p ≤ 1. Gorodnitsky and Rao (1997), with
    the ε of Chartrand and Yin (2008).
    """
    dictionary = inputs.dictionary(dictionary)
    checks.positive("p", p)
    checks.share("p", p)
    checks.count("max_steps", max_steps)
    elements = (len(dictionary) + dictionary.shape[1]) * dictionary.shape[1]
    method = Method(_irls, (max_steps,), elements=elements, gram=False)
    return encode(method, dictionary, signals, strength=strength, p=p, tolerance=tolerance)


def _irls(
    problem: Problem, max_steps: int, strength: jax.Array, p: jax.Array, tolerance: jax.Array
) -> Any:
    unit, eps = problem.atoms.unit, jnp.finfo(strength.dtype).eps
    least, longest = 8 * eps, problem.atoms.lengths.max()
    # With unit atoms and signals, long atoms are cheap.
    cheapness = (problem.atoms.lengths * inverse(longest)) ** p[:, None]
    ridge = strength / problem.lengths ** (2 - p) * inverse(longest) ** p

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        codes, smoothing = state
        weights = cheapness * (codes**2 + smoothing[:, None] ** 2) ** (1 - p[:, None] / 2)
        system = product(unit.T * weights[:, None], unit)
        regular = jnp.maximum(ridge, least * system.diagonal(0, 1, 2).max(1)) + least**4
        system += regular[:, None, None] * jnp.eye(unit.shape[1], dtype=unit.dtype)
        if parallel.on_cpu():  # batches wait for XLA's threads: for ever, if all are waiting too
            dual = jax.lax.map(lambda row: solve_positive(*row), (system, problem.signals))
        else:
            dual = jax.vmap(solve_positive)(system, problem.signals)
        new = weights * problem.correlate(dual)
        change = jnp.linalg.norm(new - codes, axis=1)
        settled = change <= jnp.maximum(smoothing / 10, tolerance)
        ends = settled & (smoothing <= least) | jnp.isnan(change)
        return (new, jnp.where(settled, jnp.maximum(smoothing / 2, least), smoothing)), ends

    start = jnp.zeros_like(problem.start), jnp.ones_like(strength)
    (codes, _), converged = rowwise.iterate(step, start, max_steps)
    codes = jnp.where(abs(codes) < 30 * least, 0, codes)
    return *rowwise.compact(codes, codes.shape[1]), converged
