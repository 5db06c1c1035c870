"""What the learners share: their result, their first dictionary, and replacing idle atoms."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jreg import arrays, blocks, checks, keys
from jreg.numerics import normalized
from jreg.sparse import inputs


class Learned(NamedTuple):
    """A learned dictionary. A pytree: under `vmap`, each field gains leading axes.

    Attributes:
        dictionary: [atom, feature].
        history: the objective's mean over the signals, at each iteration.
        converged: whether the last iteration moved the atoms by under 0.01, in root mean square.
        memory: what `online` needs to go on.
    """

    dictionary: jax.Array
    history: jax.Array
    converged: jax.Array
    memory: Any = None


def dct(shape: int | tuple[int, ...], n_atoms: int) -> jax.Array:
    """An overcomplete DCT, [atom, feature], for signals or flattened patches of this `shape`.

    Along an axis with m frequencies, atom k is cos(πk(i + 1/2)/m), less its mean if k > 0. The
    atoms are the products over the axes with the lowest frequencies, at unit length. As many atoms
    as features give the orthonormal DCT-II. Aharon, Elad and Bruckstein (2006).
    """
    shape = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)
    checks.count("n_atoms", n_atoms)
    for length in shape:
        checks.count("shape", length)
    axes = sum(length > 1 for length in shape)
    excess = max(n_atoms / math.prod(shape), 1) ** (1 / max(axes, 1))
    waves, heights = [], []
    for length in shape:
        count = math.ceil(length * excess - 1e-9) if length > 1 or not axes else 1
        frequencies = np.arange(count) / count
        wave = np.cos(np.pi * np.outer(frequencies, np.arange(length) + 0.5))
        wave[1:] -= wave[1:].mean(1, keepdims=True) * (length > 1)
        waves.append(wave / np.linalg.norm(wave, axis=1, keepdims=True))
        heights.append(frequencies)
    order = functools.reduce(np.add.outer, heights).ravel().argsort(kind="stable")
    return jax.device_put(functools.reduce(np.kron, waves)[np.sort(order[:n_atoms])])


def first_dictionary(key: jax.Array, signals: Any, n_atoms: int, init: Any) -> jax.Array:
    """`init`, or else signals drawn without replacement, at unit length.

    Random directions stand in for zeros, and for signals that there are too few of.
    """
    checks.count("n_atoms", n_atoms)
    shape = n_atoms, signals.shape[1]
    if init is not None:
        init = inputs.dictionary(init, "init")
        if init.shape != shape:
            raise ValueError(f"init must be [n_atoms, feature], {shape}, not {init.shape}")
    else:
        init = rows_at(signals, draw(min(n_atoms, len(signals)), key, 0, len(signals)))
    return _filled(n_atoms, key, init.astype(arrays.precision(signals)))


@blocks.Compiled
def draw(count: int, key: jax.Array, first: Any, size: Any) -> jax.Array:
    """`count` places from `first` on, going round a random order of `size` rows."""
    return keys.shuffle(keys.fast(key), (first + jnp.arange(count)) % size, size)


def rows_at(signals: Any, places: Any) -> Any:
    """signals[places], checked. Of an array on disk, only these rows are read."""
    if blocks.tracing(signals, places):
        return jnp.asarray(signals, arrays.precision(signals))[places]
    rows = arrays.cast(np.asarray(signals)[np.asarray(places)], arrays.precision(signals))
    arrays.finite("the signals", rows, numbers=places)
    return rows


def replaced(
    dictionary: jax.Array, idle: jax.Array, signals: jax.Array, misfits: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The dictionary with each `idle` atom replaced by another of the worst-fitted signals.

    Also gives which were replaced: signals that fit already are not used.
    """

    def replace() -> tuple[jax.Array, jax.Array]:
        worst, rows = jax.lax.top_k(misfits, min(len(dictionary), len(misfits)))
        rank = jnp.cumsum(idle) - 1
        atoms, lengths = normalized(signals[rows[rank]].astype(dictionary.dtype))
        changed = idle & (rank < len(rows)) & (worst[rank] > 1e-5 * lengths) & (lengths > 0)
        return jnp.where(changed[:, None], atoms, dictionary), changed

    return jax.lax.cond(idle.any(), replace, lambda: (dictionary, idle))


def settled(old: jax.Array, new: jax.Array) -> jax.Array:
    return ((new - old) ** 2).sum(1).mean() < 1e-4


@blocks.Compiled
def _filled(n_atoms: int, key: jax.Array, atoms: jax.Array) -> jax.Array:
    atoms = jnp.pad(atoms, ((0, n_atoms - len(atoms)), (0, 0)))
    random = jax.random.uniform(keys.fast(key), atoms.shape, atoms.dtype, -1, 1)
    return normalized(jnp.where((atoms == 0).all(1, keepdims=True), random, atoms))[0]
