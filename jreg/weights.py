"""Naming and choosing parameters, for penalties and constraints."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jreg.numerics import widened

type Path = tuple[Any, ...]
type Mask = Any | Callable[[Any], Any]
"""Bools in a tree that is a prefix of the parameters, or a function from parameters to one."""


def path_name(path: Path) -> str:
    """A path through a tree as text, such as "Dense_0/kernel"."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def subtree(tree: Any, path: str, what: str) -> Any:
    """The part of nested dicts that a name such as "encoder/Dense_0" leads to."""
    for step in path.split("/"):
        if not isinstance(tree, Mapping) or step not in tree:
            known = f": choose from {', '.join(tree)}" if isinstance(tree, Mapping) else ""
            raise ValueError(f"the {what} have no {step!r}{known}")
        tree = tree[step]
    return tree


def is_weight(path: Path) -> bool:
    """Whether a leaf is named `kernel` or `embedding`."""
    return _kind(path) in ("kernel", "embedding")


def chosen(params: Any, mask: Mask = None) -> Any:
    """A bool per leaf of `params`: as `mask` says, or else true for the weights."""
    if mask is not None:
        return jax.tree.broadcast(mask(params) if callable(mask) else mask, params)
    named = jax.tree.map_with_path(lambda path, _: is_weight(path), params)
    if not any(jax.tree.leaves(named)):
        raise ValueError("no parameter is named kernel or embedding: choose the weights with mask=")
    return named


def select(params: Any, mask: Mask = None) -> list[tuple[Path, jax.Array]]:
    """The paths and leaves of `params` that `chosen` marks, in at least float32."""
    marks = jax.tree.leaves(chosen(params, mask))
    leaves = zip(jax.tree.leaves_with_path(params), marks, strict=True)
    return [(path, widened(leaf)) for (path, leaf), mark in leaves if mark]


def group_axes(path: Path, rank: int, by: str) -> tuple[int, ...]:
    """The axes along which the weights of one "input" or one "unit" lie.

    A kernel is [..., in, out]. An embedding is [token, feature], and either way a token is a group.
    """
    if _kind(path) == "embedding":
        return (-1,)
    apart = rank - 1 if by == "unit" else max(rank - 2, 0)
    return tuple(axis for axis in range(rank) if axis != apart)


def _kind(path: Path) -> str | None:
    """The last dictionary key on the way to a leaf."""
    return next((step.key for step in path[::-1] if hasattr(step, "key")), None)
