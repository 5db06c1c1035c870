"""Greedy solvers that never refit. They hold dense codes, and cost a product or two a step."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import blocks, checks
from jreg.numerics import safe_ratio
from jreg.sparse import inputs, rowwise
from jreg.sparse.encoding import Method, encode
from jreg.sparse.problem import Problem, rounding
from jreg.sparse.slots import entries, pick, strongest
from jreg.sparse.solution import Solution, dense


def matching_pursuit(
    dictionary: ArrayLike,
    signals: ArrayLike,
    steps: int | None = None,
    *,
    error: ArrayLike | None = None,
) -> Solution:
    """Matching pursuit: r ← r - (r·d)d / |d|², for the atom with the largest |r·d| / |d|.

    An atom may be taken again. A row stops after `steps` (by default, 100 for each feature), at
    |x - cD| ≤ `error`, or when no atom can help it. It has converged unless it misses the `error`.

    dictionary [atom, feature]; signals [row, feature]; error, a number or [row].
    Mallat and Zhang (1993).
    """
    return _pursue(dictionary, signals, steps, error)


def weak_matching_pursuit(
    dictionary: ArrayLike,
    signals: ArrayLike,
    steps: int | None = None,
    *,
    error: ArrayLike | None = None,
    weakness: ArrayLike = 0.5,
) -> Solution:
    """`matching_pursuit` that takes the first atom with |r·d| / |d| ≥ weakness·|r|, if any has.

    Here, where all atoms are tried at once, that saves no time. Temlyakov (2000), as in Elad
    (2010), Sparse and Redundant Representations, section 3.1.
    """
    checks.positive("weakness", weakness)
    checks.share("weakness", weakness)
    return _pursue(dictionary, signals, steps, error, weakness=weakness)


def iht(
    dictionary: ArrayLike,
    signals: ArrayLike,
    n_nonzero: int,
    *,
    tolerance: ArrayLike = 1e-4,
    max_steps: int = 1000,
) -> Solution:
    """Iterative hard thresholding: c ← the `n_nonzero` largest of c + μ(x - cD)Dᵀ, for unit atoms.

    μ is the best step on the current atoms, halved until the residual is sure to fall. A row has
    converged when a step moves c by less than `tolerance`·|x|.

    dictionary [atom, feature]; signals [row, feature]. Blumensath and Davies (2010).
    """
    dictionary = inputs.dictionary(dictionary)
    count = inputs.n_nonzero(n_nonzero, len(dictionary))
    checks.count("max_steps", max_steps)
    method = Method(_iht, (count, max_steps), count, gram=False)
    return encode(method, dictionary, signals, tolerance=tolerance)


def _pursue(dictionary: Any, signals: Any, steps: Any, error: Any, **settings: Any) -> Solution:
    dictionary = inputs.dictionary(dictionary)
    if steps is None and error is None:
        raise ValueError("give steps, error or both, to say when to stop")
    checks.count("steps", most := 100 * dictionary.shape[1] if steps is None else steps)
    width = min(most, len(dictionary))
    method = Method(_matching_pursuit, (most, width), steps and width, gram=False)
    settings |= {} if error is None else {"error": error}
    return encode(method, dictionary, signals, **settings)


def _matching_pursuit(
    problem: Problem,
    steps: int,
    width: int,
    error: jax.Array | None = None,
    weakness: jax.Array | None = None,
) -> Any:
    def step(state: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        codes, residuals = state
        correlations, left = problem.correlate(residuals), jnp.linalg.norm(residuals, axis=1)
        atom = strongest(correlations)
        if weakness is not None:
            enough = abs(correlations) >= (weakness * left)[:, None]
            atom = jnp.where(enough.any(1), enough.argmax(1), atom)
        top = entries(correlations, atom)
        done = ~(abs(top) > rounding(top[None]))
        done |= False if error is None else left <= error / problem.lengths
        top = jnp.where(done, 0, top)
        residuals -= top[:, None] * pick(problem.atoms.unit, atom)
        return (codes.at[problem.rows, atom].add(top), residuals), done

    start = jnp.zeros_like(problem.start), problem.signals
    (codes, _), _ = rowwise.iterate(step, start, steps, idle=True)
    return *rowwise.compact(codes, width), True


def _iht(problem: Problem, count: int, max_steps: int, tolerance: jax.Array) -> Any:
    def largest(codes: jax.Array) -> jax.Array:
        indices = jax.lax.top_k(abs(codes), count)[1]
        return dense(indices, jnp.ones(indices.shape, codes.dtype), codes.shape[1])

    def best_step(direction: jax.Array) -> jax.Array:
        return safe_ratio((direction**2).sum(1), (problem.decode(direction) ** 2).sum(1))

    def step(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        codes, support, caution = state
        descent = problem.correlate(problem.signals - problem.decode(codes))
        size = caution * best_step(descent * support)
        proposal = codes + size[:, None] * descent
        change = proposal * (kept := largest(proposal)) - codes
        safe = size <= 1.01 * best_step(change)
        state = blocks.where(safe, (codes + change, kept, 1), (codes, support, caution / 2))
        return state, ~(jnp.linalg.norm(change, axis=1) > tolerance)

    start = jnp.zeros_like(problem.start), largest(problem.start), jnp.ones_like(tolerance)
    (codes, _, _), converged = rowwise.iterate(step, start, max_steps)
    return *rowwise.compact(codes, count), converged
