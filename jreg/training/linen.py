"""The one way that the engine calls a Linen module."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import unfreeze

from jreg.models.modes import call_with_flags, set_mode_fields

Variables = dict[str, Any]
STATISTICS = "batch_stats"


def initialize(model: nn.Module, key: jax.Array, x: jax.Array) -> Variables:
    """The parameters, and the collections that carry state."""

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return module.init(streams(key), *args, **kwargs)

    variables = without_sown(call_with_flags(set_mode_fields(model, False), False, x, call))
    if not variables.get("params"):
        raise ValueError(f"{type(model).__name__} has no parameters to train")
    return variables


def without_sown(variables: Any) -> Variables:
    """Plain dicts of arrays, without the collections that `sow` fills anew on each call."""

    def sown(collection: Any) -> bool:
        leaves = jax.tree.leaves(collection, is_leaf=lambda node: isinstance(node, tuple))
        return all(type(leaf) is tuple for leaf in leaves)

    plain = nn.meta.unbox(unfreeze(variables))
    return {name: part for name, part in plain.items() if name == "params" or not sown(part)}


def apply(
    model: nn.Module,
    variables: Variables,
    key: jax.Array | None,
    x: jax.Array,
    train: bool,
    **options: Any,
) -> tuple[jax.Array, Variables]:
    """The outputs, and every collection but the parameters as the call left it.

    `options` are those of `Module.apply`.
    """
    options |= {"rngs": streams(key), "mutable": nn.DenyList("params")}

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return module.apply(variables, *args, **kwargs, **options)

    outputs, collections = call_with_flags(set_mode_fields(model, train), train, x, call)
    if getattr(outputs, "shape", ())[:1] != x.shape[:1]:
        found = getattr(outputs, "shape", type(outputs).__name__)
        raise ValueError(f"for {len(x)} rows the model must return one array of as many: {found}")
    return outputs, unfreeze(collections)


def sample(
    model: nn.Module, variables: Variables, key: jax.Array | None, x: jax.Array
) -> jax.Array:
    """The outputs with dropout on, but with batch normalisation on its running statistics."""

    def keep_statistics(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name == "__call__" and isinstance(context.module, nn.BatchNorm):
            # Flax takes the flag from the module or from the call, but not from both.
            object.__setattr__(context.module, "use_running_average", None)
            return method(*args[:1], **{**kwargs, "use_running_average": True})
        return method(*args, **kwargs)

    with nn.intercept_methods(keep_statistics):
        return jnp.asarray(apply(model, variables, key, x, train=True)[0])


def batch_statistics(model: nn.Module, variables: Variables, key: jax.Array, x: jax.Array) -> Any:
    """The statistics of this batch alone, as training meets it. Frozen layers keep theirs."""

    def forget(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name == "__call__" and isinstance(context.module, nn.BatchNorm):
            object.__setattr__(context.module, "momentum", 0.0)
        return method(*args, **kwargs)

    with nn.intercept_methods(forget):
        return apply(model, variables, key, x, train=True)[1][STATISTICS]


def pooled(old: Any, new: Any, share: jax.Array) -> Any:
    """The statistics of two sets of rows together, where the `new` are this share of them all."""
    if not isinstance(old, dict):
        return jax.tree.map(lambda old, new: (1 - share) * old + share * new, old, new)
    both = {name: pooled(old[name], new[name], share) for name in old}
    if set(old) == {"mean", "var"}:
        both["var"] += share * (1 - share) * jnp.square(new["mean"] - old["mean"])
    return both


def streams(key: jax.Array | None) -> dict[str, jax.Array]:
    # Flax serves a stream of any other name from "params".
    return {} if key is None else {"dropout": key, "params": jax.random.fold_in(key, 0)}
