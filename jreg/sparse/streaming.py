"""Online dictionary learning, from an array or from a stream of any length."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreg import arrays, blocks, checks, parallel
from jreg.numerics import inverse
from jreg.sparse import dictionaries, encoding, inputs, l1, moments, problem
from jreg.sparse.dictionaries import Learned
from jreg.sparse.problem import mixed

_LEAST_STEPS = 200
_FORGETTING = 10
_IDLE_SIGNALS = 10  # for each atom: one that so many signals in a row have not used is replaced


class Memory(NamedTuple):
    """The `Moments` of past batches, the older ones faded."""

    codes: jax.Array
    cross: jax.Array
    idle: jax.Array  # [atom]: the signals since each was last used
    steps: jax.Array


def online(
    key: jax.Array,
    signals: ArrayLike | Iterable[ArrayLike],
    n_atoms: int,
    strength: ArrayLike,
    steps: int | None = None,
    *,
    batch_size: int = 512,
    tolerance: ArrayLike = 0.25,
    init: ArrayLike | Learned | None = None,
) -> Learned:
    """Minimise the mean of |x - cD|²/2 + strength·|c|₁ with every |d| ≤ 1, a batch at a time.

    Step t finds a batch's `lasso` codes to a `tolerance`, adds CᵀC to A and CᵀX to B after fading
    them by (1 - 1/t)¹⁰, and moves each atom in turn to d + (b - aD) / A_dd, cut back to length 1.

    `signals` is an array [row, feature], which may be on disk, and is read in a random order for
    `steps`: by default one pass, or 200 steps if that is more. Or it is an iterable of such arrays,
    of any lengths, read as they come until it or `steps` ends. `init` is a dictionary, or a result
    to go on from. The history is each batch's mean objective, before the atoms have seen it.

    Mairal, Bach, Ponce and Sapiro (2010).
    """
    checks.count("batch_size", batch_size)
    checks.count("steps", 1 if steps is None else steps)
    settings = {"strength": strength, "tolerance": tolerance}
    for name, value in settings.items():
        checks.non_negative(name, value)
    stream = _is_stream(signals)
    if stream:
        batches = _rebatched(signals, batch_size)  # type: ignore[arg-type]
        if (sample := next(batches, None)) is None:
            raise ValueError("the stream of signals is empty")
        batches = itertools.islice(itertools.chain([sample], batches), steps)
    else:
        sample = inputs.matrix("signals", signals, "[row, feature]")
        batch_size = min(batch_size, len(sample))
        length = steps or max(-(-len(sample) // batch_size), _LEAST_STEPS)
    start_key, order_key = jax.random.split(key)
    dictionary, memory = (
        (init.dictionary, init.memory) if isinstance(init, Learned) else (init, None)
    )
    dictionary = dictionaries.first_dictionary(start_key, sample, n_atoms, dictionary)
    memory = memory or _no_memory(dictionary)
    method, gram = l1.lasso_method(dictionary.shape), encoding.repays_gram(dictionary, batch_size)
    traced = blocks.tracing(dictionary, memory, sample, settings)
    size = -(-batch_size // (parallel.cores() if parallel.on_cpu() and not traced else 1))
    size = max(size, min(batch_size, 64))

    def learn(batch: Any, state: Any) -> tuple[Any, Any]:
        (dictionary, atoms, memory), whole = state, blocks.padded(batch, batch_size)
        parts = list(moments.of_blocks(method, atoms, whole, settings, size))
        return _update(gram, dictionary, memory, parts, whole, len(batch))

    def learn_next(_: Any, carry: Any) -> tuple[Any, Any]:
        first, state = carry
        places = dictionaries.draw(batch_size, order_key, first, len(sample))
        state, record = learn(dictionaries.rows_at(sample, places), state)
        return ((first + batch_size) % len(sample), state), record

    state = dictionary, encoding.prepare(gram, dictionary), memory
    if stream:
        state, (history, settled) = blocks.scan(learn, state, batches)
    else:
        (_, state), (history, settled) = blocks.repeat(length, learn_next, (0, state), traced)
    return Learned(state[0], history, blocks.last(settled), state[2])


@blocks.Compiled
def _update(
    gram: bool, old: jax.Array, memory: Memory, parts: Any, batch: jax.Array, count: Any
) -> tuple[Any, Any]:
    each, misfits = zip(*parts, strict=True)
    new, size = jax.tree.map(lambda *terms: sum(terms), *each), len(old)
    steps = memory.steps + 1
    fading = (1 - 1 / steps.astype(old.dtype)) ** _FORGETTING
    codes = fading * memory.codes + new.codes[:size, :size]
    cross = fading * memory.cross + new.cross[:size]
    idle = jnp.where(new.codes.diagonal()[:size] > 0, 0, memory.idle + count)
    dictionary, fresh = dictionaries.replaced(
        _descend(old, codes, cross),
        idle > _IDLE_SIGNALS * size,
        batch,
        jnp.concatenate(misfits)[: len(batch)],
    )
    kept = ~fresh[:, None]
    memory = Memory(codes * kept * kept.T, cross * kept, idle * ~fresh, steps)
    state = dictionary, problem.prepare(gram, dictionary), memory
    return state, (new.objective / count, dictionaries.settled(old, dictionary))


def _descend(dictionary: jax.Array, codes: jax.Array, cross: jax.Array) -> jax.Array:
    """One pass of block coordinate descent."""
    rates = inverse(codes.diagonal())[:, None]

    def move(dictionary: jax.Array, item: Any) -> tuple[jax.Array, None]:
        index, atom, mixture, target = item
        atom += target - mixed(mixture, dictionary)
        atom *= jax.lax.rsqrt(jnp.maximum((atom**2).sum(), 1))
        return jax.lax.dynamic_update_index_in_dim(dictionary, atom, index, 0), None

    items = jnp.arange(len(dictionary)), dictionary, rates * codes, rates * cross
    return jax.lax.scan(move, dictionary, items)[0]


def _no_memory(dictionary: jax.Array) -> Memory:
    size, dtype = len(dictionary), dictionary.dtype
    shapes = ((size, size), dtype), (dictionary.shape, dtype), (size, np.int32), ((), np.int32)
    return Memory(*jax.device_put([np.zeros(*shape) for shape in shapes]))


def _is_stream(signals: Any) -> bool:
    if isinstance(signals, list | tuple):
        return bool(signals) and np.ndim(signals[0]) == 2
    return isinstance(signals, Iterable) and not hasattr(signals, "shape")


def _rebatched(chunks: Iterable[Any], size: int) -> Iterator[np.ndarray]:
    """The rows of `chunks`, checked, in batches of `size`, and then what is left."""
    held: list[np.ndarray] = []
    seen, features = 0, None
    for chunk in chunks:
        chunk = np.asarray(arrays.numbers("signals", chunk))
        features = features or chunk.shape[-1:]
        if chunk.ndim != 2 or chunk.shape[1:] != features or not features[0]:
            raise ValueError(
                f"a stream's arrays must all be [row, feature] with the same features, but after "
                f"{seen} rows there is one of shape {chunk.shape}"
            )
        while len(chunk):
            room = size - seen % size
            # Copied, as a reader may fill the same buffer again.
            piece, chunk = chunk[:room].astype(arrays.precision(chunk)), chunk[room:]
            arrays.finite("the signals", piece, numbers=range(seen, seen + len(piece)))
            held.append(piece)
            seen += len(piece)
            if seen % size == 0:
                yield np.concatenate(held)
                held = []
    if held:
        yield np.concatenate(held)
