"""The mean prediction of a Linen model's dropout sub-networks, sampled or all of them.

Both functions take what `model.apply` takes, and give `dropout.Means`. Batch normalisation keeps
its running statistics.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jreg import blocks, checks, dropout, keys, models, parallel
from jreg.closures import Closure
from jreg.dropout import Means, noise
from jreg.metrics import Link
from jreg.models.noise import given_input
from jreg.training import linen

_ROWS = 128  # in a chunk
_ROWS_AT_ONCE = 1024  # over all the sub-networks that share a vmap


def sample(
    key: jax.Array,
    model: nn.Module,
    variables: Any,
    x: Any,
    count: int,
    *,
    link: Link = jax.nn.softmax,
) -> Means:
    """The means over `count` sub-networks, drawn anew for each row of x [row, ...].

    Memory doesn't grow with `count`. Source: Srivastava et al. 2014, section 7.5.
    """
    checks.count("count", count)
    return _by_chunk(functools.partial(_sampled, model, link, count), keys.fast(key), variables, x)


def exact(model: nn.Module, variables: Any, x: Any, *, link: Link = jax.nn.softmax) -> Means:
    """The means over all 2ⁿ sub-networks, for x [row, ...], if at most 24 units can be dropped.

    The units are those of `models.Dropout` and `nn.Dropout` layers. Source: Goodfellow, Bengio and
    Courville 2016, section 7.12.
    """
    return _by_chunk(functools.partial(_enumerated, model, link), keys.key(0), variables, x)


def _sampled(
    model: nn.Module, link: Link, count: int, key: jax.Array, variables: Any, x: jax.Array
) -> Means:
    def apply(key: jax.Array) -> jax.Array:
        with nn.intercept_methods(_rows_first):
            return linen.sample(model, variables, key, x)

    return dropout.sampled_means(key, apply, count, link=link, at_once=_ROWS_AT_ONCE // len(x))


def _rows_first(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Intercept `models.Dense`, whose narrow form is slow when sub-networks share its kernel."""
    if context.method_name != "__call__" or not isinstance(context.module, models.Dense):
        return method(*args, **kwargs)
    x, params = given_input(args, kwargs), context.module.variables["params"]
    if x.shape[-1] != len(params["kernel"]):
        raise ValueError(
            f"{context.module.name} takes {len(params['kernel'])} inputs, but gets {x.shape[-1]}"
        )
    return x @ params["kernel"] + params["bias"]


def _enumerated(model: nn.Module, link: Link, key: jax.Array, variables: Any, x: Any) -> Means:
    def apply(mask_for: Callable[[jax.Array], jax.Array]) -> jax.Array:
        with nn.intercept_methods(functools.partial(_with_given_mask, mask_for)):
            return linen.sample(model, variables, None, x)

    rates: list[jax.Array] = []

    def keep_all(rate: jax.Array) -> jax.Array:
        rates.append(rate)
        return jnp.ones(rate.shape, bool)

    def masked(masks: list[jax.Array]) -> jax.Array:
        in_turn = iter(masks)
        return apply(lambda rate: next(in_turn))

    try:
        apply(keep_all)
    except flax.errors.InvalidRngError:
        raise ValueError(
            "this model draws more than masks of units, such as Gaussian noise or DropConnect, so "
            "its sub-networks cannot be enumerated: sample them instead"
        ) from None
    return dropout.exact_means(masked, rates, link=link, at_once=_ROWS_AT_ONCE // len(x))


def _with_given_mask(
    mask_for: Callable[..., jax.Array], method: Any, args: Any, kwargs: Any, context: Any
) -> Any:
    """Intercept a dropout layer, and give all rows the mask `mask_for(each unit's rate)`."""
    layer = context.module
    if context.method_name == "__call__" and isinstance(layer, models.Dropout | nn.Dropout):
        try:
            return method(*args, **kwargs)  # only a layer that would draw a mask needs a key
        except flax.errors.InvalidRngError:
            if getattr(layer, "kind", None) == "gaussian":
                raise
        x = given_input(args, kwargs)
        kind = getattr(layer, "kind", "inverted")
        shape = np.array(noise.channel_shape(x) if kind == "channel" else x.shape)
        shape[[0, *getattr(layer, "broadcast_dims", ())]] = 1
        kept = mask_for(jnp.full(tuple(shape), layer.rate))
        return noise.thinned(x, kept, 0.0 if kind == "classic" else layer.rate)
    return method(*args, **kwargs)


def _by_chunk(job: Callable[..., Means], key: jax.Array, variables: Any, x: Any) -> Means:
    """`job(key, variables, rows)`, for all the rows of x."""
    x = x if checks.is_traced(x) else np.asarray(x)
    if not x.ndim or not len(x):
        raise ValueError(f"x is empty: its shape is {x.shape}")
    chunks = -(-len(x) // _ROWS)
    size = -(-len(x) // chunks)
    rows = np.minimum(np.arange(chunks * size), len(x) - 1).reshape(chunks, size)

    def one_chunk(key: jax.Array, variables: Any, index: Any, chunk: Any) -> Means:
        return job(jax.random.fold_in(key, index), variables, chunk)

    arguments = key, variables, np.int32(0), x[rows[0]]
    if blocks.tracing(arguments) or blocks.tracing(traced := Closure.trace(one_chunk, *arguments)):
        each = functools.partial(one_chunk, key, variables)
        means = jax.lax.map(lambda chunk: each(*chunk), (jnp.arange(chunks), x[rows]))
    else:  # a chunk per core, with a program that later calls reuse
        compiled = _get_compiled_call(crowded=chunks >= parallel.cores())
        traced, variables = jax.device_put((traced, variables))
        parts = parallel.spread(
            lambda index: jax.device_get(compiled(traced, key, variables, index, x[rows[index]])),
            range(chunks),
        )
        means = jax.tree.map(lambda *leaves: np.stack(leaves), *parts)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: len(x)], means)


@functools.cache
def _get_compiled_call(crowded: bool) -> Any:
    return jax.jit(Closure.__call__, compiler_options=parallel.compiler_options(crowded))
