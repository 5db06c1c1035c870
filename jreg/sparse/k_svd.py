"""K-SVD: greedy codes, then a rank-one fit for each atom in turn."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreg import blocks, checks, parallel
from jreg.numerics import inverse
from jreg.sparse import dictionaries, encoding, inputs
from jreg.sparse.dictionaries import Learned
from jreg.sparse.orthogonal import omp_method
from jreg.sparse.problem import mixed, product
from jreg.sparse.slots import pick

_DUPLICATE = 0.99  # the cosine between atoms
_POWER_STEPS = 200


def ksvd(
    key: jax.Array,
    signals: ArrayLike,
    n_atoms: int,
    n_nonzero: int | None = None,
    iterations: int = 20,
    *,
    error: ArrayLike | None = None,
    exact: bool = False,
    init: ArrayLike | None = None,
) -> Learned:
    """Minimise Σ|x - cD|² over unit atoms, with codes from `omp` to `n_nonzero` or `error`.

    Each atom and its values become the best rank-one fit to what its users lack without it. That
    is the leading singular pair if `exact`, and else one power step towards it (Rubinstein,
    Zibulevsky and Elad 2008). Unused and duplicate atoms are replaced by the worst-fitted signals.

    signals [row, feature]; init [atom, feature], by default signals drawn by `key`. The history is
    the mean of |x - cD|². Aharon, Elad and Bruckstein (2006).
    """
    signals = inputs.matrix("signals", signals, "[row, feature]")
    checks.count("iterations", iterations)
    start = dictionaries.first_dictionary(key, signals, n_atoms, init)
    error = None if error is None else inputs.per_row("error", error, signals.shape[:1])
    method, settings = ksvd_method(start.shape, n_nonzero, error)
    return learn(method, start, signals, settings, iterations, bool(exact))


def ksvd_method(
    shape: tuple[int, ...], n_nonzero: int | None, error: Any
) -> tuple[encoding.Method, dict[str, Any]]:
    """OMP that keeps its residuals, with results of one shape for every iteration."""
    method, settings = omp_method(shape, n_nonzero, error)
    return method._replace(width=method.options[0], keeps_residuals=True), settings


class _Uses(NamedTuple):
    """The values that aren't 0, sorted by their atom."""

    rows: Any
    values: Any
    bounds: Any  # atom k's are from bounds[k] to bounds[k + 1]


def learn(
    method: encoding.Method,
    start: Any,
    signals: Any,
    settings: dict[str, Any],
    iterations: int,
    exact: bool = False,
    usual: int | None = None,
) -> Learned:
    """`ksvd` from unit atoms, with the program that `encoding.code` has for `usual` signals."""
    traced = blocks.tracing(start, signals, settings)
    signals = jax.device_put(signals.astype(start.dtype))

    def iteration(_: Any, dictionary: jax.Array) -> tuple[jax.Array, Any]:
        coded = encoding.code(method, dictionary, signals, settings, usual=usual)
        return _update(exact, dictionary, signals, coded.residuals, _uses(coded, len(start)))

    with parallel.pool(1) as helper:
        if not traced:  # a dry run, so that the update compiles while the coder does
            size = len(signals) * method.options[0]
            none = (size, np.int32), (size, start.dtype), (len(start) + 1, np.int32)
            uses = _Uses(*(blocks.zeros((length,), dtype) for length, dtype in none))
            helper.submit(_update, exact, start, signals, signals, uses)
        dictionary, (history, settled) = blocks.repeat(iterations, iteration, start, traced)
    return Learned(dictionary, history, blocks.last(settled))


def _uses(coded: encoding.Coded, n_atoms: int) -> _Uses:
    """NumPy sorts ten times as fast as XLA on a CPU, and can leave out the empty slots."""
    xp: Any = np if isinstance(coded.values, np.ndarray) else jnp
    values, size = coded.values.ravel(), coded.values.size
    places = np.flatnonzero(values != 0) if xp is np else jnp.arange(size)
    atoms = xp.where(values[places] == 0, n_atoms, coded.indices.ravel()[places])
    order = xp.argsort(atoms.astype(np.min_scalar_type(n_atoms)), stable=True)
    bounds = xp.searchsorted(atoms[order], xp.arange(n_atoms + 1)).astype(np.int32)
    rows = (places[order] // coded.values.shape[1]).astype(np.int32)
    return _Uses(
        blocks.joined(rows, rows=size), blocks.joined(values[places[order]], rows=size), bounds
    )


@blocks.Compiled
def _update(
    exact: bool, dictionary: jax.Array, signals: jax.Array, residuals: jax.Array, uses: _Uses
) -> tuple[jax.Array, Any]:
    at_once = min(len(signals), 128 if parallel.on_cpu() else 4096)
    scale = inverse(abs(uses.values[: len(signals)]).max())  # keeps fourth powers in range

    def refit(residuals: jax.Array, item: Any) -> tuple[jax.Array, jax.Array]:
        atom, first, last = item
        turns = -(-(last - first) // at_once)

        def users(turn: jax.Array, residuals: jax.Array) -> tuple[jax.Array, ...]:
            """Some of the atom's users: their rows, their values, and what they lack without it."""
            places = first + turn * at_once + jnp.arange(at_once)
            real, places = places < last, jnp.minimum(places, last - 1)
            rows, values = pick(uses.rows, places), pick(uses.values, places)
            lack = (pick(residuals, rows) + values[:, None] * atom) * real[:, None]
            return jnp.where(real, rows, len(signals)), values, lack

        def power_step(towards: jax.Array | None) -> jax.Array:
            def add(turn: jax.Array, total: jax.Array) -> jax.Array:
                _, values, lack = users(turn, residuals)
                values = values if towards is None else mixed(towards, lack.T)
                return total + mixed(scale * values, lack)

            new = scale * jax.lax.fori_loop(0, turns, add, jnp.zeros_like(atom))
            energy = (new**2).sum()
            return jnp.where(energy > 0, new * jax.lax.rsqrt(energy), atom)

        new = power_step(None)
        if exact:
            new = jax.lax.while_loop(
                lambda loop: (loop[0] < _POWER_STEPS) & (abs(loop[2] - loop[1]).max() > 1e-6),
                lambda loop: (loop[0] + 1, loop[2], power_step(loop[2])),
                (0, 0 * new, new),
            )[2]

        def subtract(turn: jax.Array, residuals: jax.Array) -> jax.Array:
            rows, _, lack = users(turn, residuals)
            return residuals.at[rows].set(lack - mixed(new, lack.T)[:, None] * new, mode="drop")

        return jax.lax.fori_loop(0, turns, subtract, residuals), new

    residuals, new = jax.lax.scan(refit, residuals, (dictionary, uses.bounds[:-1], uses.bounds[1:]))
    misfits = jnp.linalg.norm(residuals, axis=1)
    copies = (jnp.tril(abs(product(new, new.T)), -1) > _DUPLICATE).any(1)
    new, _ = dictionaries.replaced(new, (jnp.diff(uses.bounds) == 0) | copies, signals, misfits)
    new = jnp.where(jnp.isnan(misfits).any(), jnp.nan, new)
    return new, ((misfits**2).mean(), dictionaries.settled(dictionary, new))
