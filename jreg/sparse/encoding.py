"""From a method for a block of unit signals to a `Solution` for any signals."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jreg import arrays, blocks, parallel
from jreg.numerics import inverse
from jreg.sparse import inputs, problem, slots
from jreg.sparse.solution import Solution

_MOST_GRAM_ATOMS = 8192


class Method(NamedTuple):
    """`solve(problem, *options, **settings)` gives indices, values [slot, row] and convergence.

    Settings are [row], and traced. With one named `error`, a row must also meet that bound.
    """

    solve: Callable[..., tuple[jax.Array, jax.Array, Any]]
    options: tuple[Any, ...] = ()
    width: int | None = None  # of the result; None: as many slots as are needed
    elements: int = 0  # that it holds for each row, if many more than the signal and its code
    gram: bool = True
    keeps_residuals: bool = False


class Coded(NamedTuple):
    """The fields of a `Solution`, and more. Concrete ones from a CPU are NumPy arrays."""

    indices: Any
    values: Any
    residual: Any
    converged: Any
    residuals: Any = None  # [row, feature], if the method keeps them
    extent: Any = None  # the number of slots that a block uses


prepare = blocks.Compiled(problem.prepare)


def encode(
    method: Method, dictionary: Any, signals: Any, known: Any = None, **settings: Any
) -> Solution:
    """Check `signals` [..., feature] and the rest, and solve. The `dictionary` has been checked."""
    signals = inputs.signals(signals, dictionary.shape)
    shape, dtype = signals.shape[:-1], arrays.precision(dictionary, signals)
    settings = {name: inputs.per_row(name, value, shape) for name, value in settings.items()}
    flat = math.prod(shape), signals.shape[-1]
    if known is not None:
        if (known := arrays.numbers("mask", known)).shape != signals.shape:
            raise ValueError(f"mask has shape {known.shape}, but signals have {signals.shape}")
        known = known.reshape(flat) != 0
    if signals.size:
        coded = code(method, arrays.cast(dictionary, dtype), signals.reshape(flat), settings, known)
    else:
        none = np.zeros((0, method.width or 1), dtype)
        coded = Coded(none.astype(np.int32), none, none[:, 0], none[:, 0] > 0)
    indices, values, residual, converged = jax.device_put(
        [leaf.reshape(shape + leaf.shape[1:]) for leaf in coded[:4]]
    )
    return Solution(indices, values, residual, converged, len(dictionary))


def code(
    method: Method,
    dictionary: Any,
    signals: Any,
    settings: Mapping[str, Any],
    known: Any = None,
    usual: int | None = None,
) -> Coded:
    """Solve for `signals` [row, feature]. The program is the one for a `usual` number of them."""
    traced, count = blocks.tracing(dictionary, signals, known, settings), len(signals)
    xp: Any = jnp if traced or not parallel.on_cpu() else np
    each = {
        name: xp.broadcast_to(xp.asarray(value, dictionary.dtype).ravel(), count)
        for name, value in settings.items()
    }
    gram = method.gram and known is None and repays_gram(dictionary, usual or count)
    atoms = prepare(gram, dictionary)

    def solve(block: Any) -> Coded:
        return solve_block(method, atoms, arrays.cast(block[0], dictionary.dtype), *block[1:])

    rows, size = (signals, known, each), block_size(method, dictionary.shape, usual or count)
    if traced:
        rows = arrays.cast(signals, dictionary.dtype), known, each
        stacked = jax.lax.map(solve, blocks.stacked(rows, size))._replace(extent=None)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], stacked)
    parts = _checked(blocks.each(solve, rows, size), signals, method.width is None, xp)
    return jax.tree.map(blocks.joined, *parts)


def block_size(method: Method, shape: tuple[int, ...], signals: int) -> int:
    """Wide signals get more than fit in cache, or their products would be slow."""
    return blocks.rows_in_block(signals, method.elements + min(shape[0] + 4 * shape[1], 2048))


def repays_gram(dictionary: Any, signals: int) -> bool:
    return len(dictionary) <= min(32 * max(signals, 32), _MOST_GRAM_ATOMS)


@blocks.Compiled
def solve_block(
    method: Method,
    atoms: problem.Atoms,
    signals: jax.Array,
    known: Any,
    settings: Mapping[str, Any],
) -> Coded:
    """Solve, and undo the scaling. A row that isn't finite comes out as NaN."""
    posed = problem.pose(atoms, signals, known)
    indices, values, converged = method.solve(posed, *method.options, **settings)
    residuals = posed.residuals(posed.rows, indices, values)
    residual, extent = jnp.linalg.norm(residuals, axis=1), slots.extent(values != 0)
    if "error" in settings:
        converged &= residual <= settings["error"] / posed.lengths + 8 * problem.rounding(values)
    valid = posed.finite & jnp.isfinite(atoms.lengths.max() + 0 * sum(settings.values()))
    lengths = jnp.where(valid, posed.lengths, jnp.nan)
    indices, values = indices[: method.width].T, values[: method.width].T
    values = values * slots.pick(inverse(atoms.lengths), indices) * lengths[:, None]
    kept = residuals * lengths[:, None] if method.keeps_residuals else None
    indices = jnp.where(abs(values) > 0, indices, 0)  # a NaN may lie on an atom of padding
    return Coded(indices, values, residual * lengths, converged & valid, kept, extent)


def _checked(results: Iterable[Coded], signals: Any, trim: bool, xp: Any) -> Iterator[Coded]:
    """Each block's result without its padding and, to `trim`, without slots that no row uses."""
    first = 0
    for result in results:
        real = slice(len(signals) - first)
        coded = Coded(*(leaf if leaf is None else xp.asarray(leaf)[real] for leaf in result[:-1]))
        if (bad := xp.isnan(coded.residual)).any():
            raise arrays.not_finite("the signals", "row", first + int(bad.argmax()))
        if trim:
            used = 8 * max(math.ceil(int(result.extent) / 8), 1)  # few shapes make few programs
            indices, values = (leaf[:, :used].copy() for leaf in coded[:2])
            coded = coded._replace(indices=indices, values=values)
        first += len(coded.residual)
        yield coded
