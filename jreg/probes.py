"""Probes: `probe(before, after)` sees the parameters around each step, and gives named scalars.

A run's history holds their means over each epoch.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jreg import weights
from jreg.numerics import safe_ratio, safe_sqrt

type Probe = Callable[[Any, Any], Mapping[str, jax.Array]]


def update_ratio(before: Any, after: Any, *, mask: weights.Mask = None) -> dict[str, jax.Array]:
    """‖w' - w‖₂ / ‖w‖₂ as "update_ratio" for all weights, and "update_ratio/<layer>" for each.

    About 1e-3 is healthy. A step away from 0 counts as 1. Source: Stanford's CS231n notes,
    "Ratio of weights:updates".
    """
    leaves = zip(weights.select(before, mask), weights.select(after, mask), strict=True)
    squares: dict[str, Any] = defaultdict(float)
    for (path, old), (_, new) in leaves:
        layer = weights.path_name(path[:-1] if path[1:] and weights.is_weight(path) else path)
        for name in ("update_ratio", f"update_ratio/{layer}"):
            squares[name] += jnp.stack([jnp.square(new - old).sum(), jnp.square(old).sum()])
    return {
        name: safe_sqrt(safe_ratio(moved, jnp.where(size == 0, moved, size)))
        for name, (moved, size) in squares.items()
    }
