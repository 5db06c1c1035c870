"""Greedy solvers that fit the chosen atoms by least squares."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg.numerics import inverse
from jreg.sparse import active, inputs
from jreg.sparse.active import ActiveSet
from jreg.sparse.encoding import Method, encode
from jreg.sparse.problem import Problem, least_novelty, product, rounding
from jreg.sparse.slots import entries, pick, strongest
from jreg.sparse.solution import Solution


def omp(
    dictionary: ArrayLike,
    signals: ArrayLike,
    n_nonzero: int | None = None,
    *,
    error: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Solution:
    """Orthogonal matching pursuit: add the atom with the largest |r·d| / |d|, and refit them all.

    A row stops at `n_nonzero` atoms, at |x - cD| ≤ `error`, or when no atom can help it. It has
    converged unless it misses the `error`. With a `mask`, only the features where it is true count.

    dictionary [atom, feature]; signals and mask [row, feature]; error, a number or [row].
    Pati, Rezaiifar and Krishnaprasad (1993), from the Gram matrix as in Rubinstein, Zibulevsky and
    Elad (2008).
    """
    dictionary = inputs.dictionary(dictionary)
    method, settings = omp_method(dictionary.shape, n_nonzero, error)
    return encode(method, dictionary, signals, mask, **settings)


def thresholding(dictionary: ArrayLike, signals: ArrayLike, n_nonzero: int) -> Solution:
    """Take the `n_nonzero` atoms with the largest |x·d| / |d|, and fit them by least squares.

    An atom in the span of stronger ones gets 0. dictionary [atom, feature]; signals [row, feature].
    Elad (2010), Sparse and Redundant Representations, section 3.1.
    """
    dictionary = inputs.dictionary(dictionary)
    count = inputs.n_nonzero(n_nonzero, len(dictionary))
    return encode(Method(_thresholding, (count,), count), dictionary, signals)


def omp_method(
    shape: tuple[int, ...], n_nonzero: int | None, error: Any
) -> tuple[Method, dict[str, Any]]:
    """OMP for a dictionary of this shape, and its settings."""
    if n_nonzero is None and error is None:
        raise ValueError("give n_nonzero, error or both, to say when to stop")
    most = min(shape[1], shape[0] if n_nonzero is None else inputs.n_nonzero(n_nonzero, shape[0]))
    method = Method(_omp, (most,), None if n_nonzero is None else most)
    return method, {} if error is None else {"error": error}


def _omp(problem: Problem, most: int, error: jax.Array | None = None) -> Any:
    energy = (problem.signals**2).sum(1)
    # The energy that is left comes from subtractions, so it must pass the bound by their error.
    slack = 8 * jnp.finfo(energy.dtype).eps
    spare = energy + slack - (0 if error is None else (error / problem.lengths) ** 2)
    if problem.known is not None:
        visible = product(problem.known.astype(energy.dtype), problem.atoms.unit.T**2)
        weights = inverse(jnp.sqrt(visible)) * (visible > least_novelty(energy))

    def step(state: ActiveSet) -> ActiveSet:
        correlations = problem.correlations(state.rows, state.indices, state.values)
        if problem.known is None:
            atom, own = strongest(correlations), 1.0
        else:
            atom = strongest(correlations * pick(weights, state.rows))
            own = visible[state.rows, atom]  # type: ignore[assignment]
        top, slot = entries(correlations, atom), state.vacancy
        new, gain = _fitted(problem, state, jnp.where(state.movable, slot, -1), atom, top, own)
        spare = state.notes - gain * top
        ends = (gain == 0) | (slot + 1 == most) | (spare <= 0) & (error is not None)
        return new._replace(notes=spare, finished=state.finished | state.movable & ends)

    stages, fits = ((), False) if error is None else ((8, 32, 128), spare <= 0)
    return active.pursue(step, problem, spare, most, stages, fits)


def _thresholding(problem: Problem, count: int) -> Any:
    chosen = jax.lax.top_k(abs(problem.start), count)[1]

    def step(state: ActiveSet) -> ActiveSet:
        atom = chosen[state.rows, state.notes]
        overlaps = problem.overlaps(state.rows, state.indices, atom)
        top = problem.start[state.rows, atom] - (overlaps * state.values).sum(0)
        slot = jnp.where(state.movable, state.vacancy, -1)
        new, _ = _fitted(problem, state, slot, atom, top, even_if_useless=True)
        return new._replace(notes=state.notes + 1, finished=state.notes + 1 == count)

    return active.pursue(step, problem, 0 * problem.rows, count)


def _fitted(
    problem: Problem,
    state: ActiveSet,
    slot: jax.Array,
    atom: jax.Array,
    correlation: jax.Array,
    own: Any = 1.0,
    even_if_useless: bool = False,
) -> tuple[ActiveSet, jax.Array]:
    """The least-squares fit with `atom` added, and its value: 0 where it would add nothing."""
    entry = state.entry(slot, problem.overlaps(state.rows, state.indices, atom), own)
    useful = even_if_useless | (abs(correlation) > rounding(state.values))
    joins = (slot >= 0) & useful & (entry.novelty > least_novelty(correlation) * own)
    slot, gain = jnp.where(joins, slot, -1), jnp.where(joins, correlation / entry.novelty, 0)
    state = state._replace(values=state.values + gain * entry.step)
    return state.placed(slot, atom, 1).changed(slot, entry), gain
