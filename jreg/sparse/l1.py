"""The lasso, by two active-set methods. Both end at its exact solution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import checks
from jreg.sparse import active, inputs
from jreg.sparse.active import ActiveSet, Entry
from jreg.sparse.encoding import Method, encode
from jreg.sparse.problem import Problem, least_novelty, rounding
from jreg.sparse.slots import entries, pick, strongest
from jreg.sparse.solution import Solution

TOLERANCE = 1e-5
_STAGES = (8, 16, 32, 96, 256)


def lasso(
    dictionary: ArrayLike,
    signals: ArrayLike,
    strength: ArrayLike,
    *,
    tolerance: ArrayLike = TOLERANCE,
    max_steps: int | None = None,
) -> Solution:
    """Minimise |x - cD|²/2 + strength·|c|₁, to a duality gap of `tolerance` times that objective.

    The atom that most exceeds |r·d| ≤ strength enters, while the others keep their correlations,
    and any whose value reaches 0 leaves. A row has converged once the gap is met, up to rounding.
    `max_steps` defaults to 20 for each atom that a row could use.

    dictionary [atom, feature]; signals [row, feature]; strength, a number or [row]. Goldfarb and
    Idnani's (1983) method, on the lasso's dual (Osborne, Presnell and Turlach 2000).
    """
    dictionary = inputs.dictionary(dictionary)
    method = lasso_method(dictionary.shape, max_steps)
    return encode(method, dictionary, signals, strength=strength, tolerance=tolerance)


def feature_sign(
    dictionary: ArrayLike,
    signals: ArrayLike,
    strength: ArrayLike,
    *,
    tolerance: ArrayLike = TOLERANCE,
    max_steps: int | None = None,
) -> Solution:
    """Feature-sign search: the problem, arguments and result of `lasso`, by another path.

    It guesses the signs s, aims at c = G⁻¹(Dx - strength·s), and stops at the best point on the way
    where a value changes sign. Lee, Battle, Raina and Ng (2006), algorithm 1.
    """
    dictionary = inputs.dictionary(dictionary)
    method = lasso_method(dictionary.shape, max_steps, search_signs)
    return encode(method, dictionary, signals, strength=strength, tolerance=tolerance)


class Notes(NamedTuple):
    pending: jax.Array  # the slot of an atom that has started to enter, or -1
    steps: jax.Array
    converged: jax.Array


class Survey(NamedTuple):
    """How far a set is from optimal. With unit atoms, each has its own price: strength / |d|.

    The set's `signs` hold the signed prices, which the correlations of its atoms must equal.
    """

    errors: jax.Array  # [slot, row]: correlation less signed price
    settled: jax.Array  # whether they are all small enough
    atom: jax.Array  # the next to enter
    price: jax.Array  # signed as its correlation
    excess: jax.Array  # of its correlation over that


Move = Callable[[Problem, ActiveSet, Survey, jax.Array], ActiveSet]


def enter_one(problem: Problem, state: ActiveSet, survey: Survey, moves: jax.Array) -> ActiveSet:
    """Raise one atom until its excess is gone or another's value is. Or else, mend the errors.

    The atom joins the factor only at the end, so the Gram matrix is never singular.
    """
    pending = state.notes.pending
    enters = moves & ((pending >= 0) | (survey.excess > 2 * abs(survey.errors).max(0)))
    slot = jnp.where(enters, jnp.where(pending >= 0, pending, state.vacancy), -1)
    overlaps = problem.overlaps(state.rows, state.indices, survey.atom)
    entry = _regular(state.entry(slot, jnp.where(enters, overlaps, survey.errors)))
    state = state.placed(jnp.where(pending >= 0, -1, slot), survey.atom, survey.price)
    gain = jnp.sign(survey.price) * survey.excess / entry.novelty
    direction = entry.step * jnp.where(enters, gain, -moves.astype(gain.dtype))
    crossings = _crossings(state, direction)
    distance = crossings.min(0)
    leaves = _slot_at(state, crossings, distance)
    pending = jnp.where(moves, jnp.where((leaves < 0) | (leaves == slot), -1, slot), pending)
    state = state._replace(
        values=state.values + distance * direction, notes=state.notes._replace(pending=pending)
    )
    return state.changed(jnp.where(leaves < 0, slot, -1), entry, leaves)


def search_signs(problem: Problem, state: ActiveSet, survey: Survey, moves: jax.Array) -> ActiveSet:
    """Add an atom if the others are settled, and search the line to the best fit for the signs."""
    slot = jnp.where(moves & survey.settled, state.vacancy, -1)
    entry = _regular(state.entry(slot, problem.overlaps(state.rows, state.indices, survey.atom)))
    state = state.placed(slot, survey.atom, survey.price).changed(slot, entry)
    own_error = jnp.sign(survey.price) * survey.excess
    errors = jnp.where(state.slots == slot, own_error, survey.errors) * moves
    direction, curvature = state.solve(errors)
    crossings = _crossings(state, direction)
    # The objective falls as it would if the signs held, plus twice the price of those that don't.
    wrong = jnp.maximum(-state.signs * (state.values + crossings[:, None] * direction), 0)
    change = (crossings**2 / 2 - crossings) * curvature + 2 * wrong.sum(1)
    distance = jnp.where(change == change.min(0), crossings, 1).min(0)
    values = state.values + distance * direction
    signs = jnp.where(values == 0, state.signs, jnp.copysign(state.signs, values))
    leaves = _slot_at(state, crossings, distance)
    return state._replace(values=values, signs=signs).changed(
        jnp.full_like(slot, -1), entry, leaves
    )


def lasso_method(
    shape: tuple[int, ...], max_steps: int | None = None, move: Move = enter_one
) -> Method:
    """The lasso for a dictionary of this shape. Its settings are `strength` and `tolerance`."""
    most = min(shape) + 2  # room for an atom that is entering, and a vacancy
    checks.count("max_steps", max_steps := 20 * most if max_steps is None else max_steps)
    return Method(solve, (move, most, max_steps))


def solve(
    problem: Problem,
    move: Move,
    most: int,
    max_steps: int,
    strength: jax.Array,
    tolerance: jax.Array,
) -> Any:
    """If every correlation is within a share t of its price, the duality gap is within 2t."""
    lengths, tiny = problem.atoms.lengths, jnp.finfo(strength.dtype).tiny
    strength = strength / problem.lengths

    def step(state: ActiveSet) -> ActiveSet:
        correlations = problem.correlations(state.rows, state.indices, state.values)
        noise, share = rounding(state.values), pick(tolerance, state.rows) / 2
        errors = (state.signs != 0) * (entries(correlations, state.indices) - state.signs)
        settled = ~((abs(errors) - share * abs(state.signs)).max(0) > noise)
        atom = jnp.where(
            state.notes.pending < 0,
            strongest(jnp.maximum(abs(correlations) - noise[:, None], 0) * lengths),
            entries(state.indices.T, jnp.maximum(state.notes.pending, 0)),
        )
        top = entries(correlations, atom)
        price = jnp.maximum(pick(strength, state.rows) / pick(lengths, atom), tiny)
        excess = abs(top) - price
        feasible = ~(excess > share * price + noise)
        # The atom of an entry that is all but done tells nothing of the others.
        optimal = settled & feasible & (state.notes.pending < 0)
        ends = optimal | (state.notes.steps == max_steps)
        converged = jnp.where(state.finished, state.notes.converged, optimal)
        state = state._replace(finished=state.finished | ends)
        moves = state.movable
        state = state._replace(
            notes=Notes(state.notes.pending, state.notes.steps + moves, converged)
        )
        survey = Survey(errors, settled, atom, jnp.copysign(price, top), excess)
        return move(problem, state, survey, moves)

    none = 0 * problem.rows
    notes = Notes(none - 1, none, none > 0)
    return active.pursue(step, problem, notes, most, _STAGES, False, lambda s: s.notes.converged)


def _regular(entry: Entry) -> Entry:
    """An atom in the span of the others gets a very long step, which another's zero cuts short."""
    return entry._replace(novelty=jnp.maximum(entry.novelty, least_novelty(entry.step)))


def _crossings(state: ActiveSet, direction: jax.Array) -> jax.Array:
    """The share of `direction` after which each value would change sign, or 1, [slot, row]."""
    falling = direction * jnp.sign(state.signs) < 0
    return jnp.where(falling, jnp.clip(-state.values / direction, 0, 1), 1)


def _slot_at(state: ActiveSet, crossings: jax.Array, distance: jax.Array) -> jax.Array:
    return jnp.where((crossings == distance) & (distance < 1), state.slots, -1).max(0)
