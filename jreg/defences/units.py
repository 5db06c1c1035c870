"""Between the units that users state a radius in, and those that the model sees."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jreg.attacks import inputs
from jreg.numerics import widened


class Units(NamedTuple):
    """The model sees (raw - shift) · factor, where `scale` is (shift, factor) or None."""

    scale: Any

    def raw(self, x: Any) -> Any:
        if self.scale is None:
            return x
        shift, factor = self._pair(x)
        return x * np.divide(1, factor, out=np.zeros_like(factor), where=factor != 0) + shift

    def scaled(self, raw: jax.Array) -> jax.Array:
        if self.scale is None:
            return raw
        shift, factor = self._pair(raw)
        return (widened(raw) - shift) * factor

    def before(self, apply: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
        """`apply`, as a function of raw rows."""
        return lambda raw: apply(self.scaled(raw))

    def check(self, name: str, x: Any, scale: Any, bounds: Any = None) -> None:
        """Refuse rows that `fit` gave another `scale`, or that lie outside the bounds."""
        if scale is not None and not (
            self.scale is not None
            and all(map(np.allclose, self._pair(x), Units(scale)._pair(x), strict=True))
        ):
            raise ValueError(
                f"the encoding scales the inputs, but the radius of {name} is in raw units: "
                "give it scale=encoding.x_scale"
            )
        if bounds is None:
            return
        ends = self.raw(np.stack([x.min(0), x.max(0)])).reshape(2, -1).astype(np.float32)
        low, high = inputs.box(bounds, x.shape[1:], np.float32)
        rounding = 1e-5 * abs(ends).max(0) * (self.scale is not None)
        if (outside := (ends < low - rounding) | (ends > high + rounding)).any():
            end, feature = np.argwhere(outside)[0]
            raise ValueError(
                f"the inputs include {ends[end, feature]:.6g}, which is outside the bounds of "
                f"{name}, {low[feature]:.6g} to {high[feature]:.6g}"
            )

    def _pair(self, x: Any) -> list[np.ndarray]:
        parts = (np.asarray(part, np.float32) for part in self.scale)
        size = math.prod(x.shape[1:])
        return [p.reshape((1, *x.shape[1:]) if p.size == size else [1] * x.ndim) for p in parts]


def checked_by(function: Any, name: str, check: Callable[..., None]) -> Any:
    """The named `function`, which has `fit` show its rows to `check(x, y, scale)` first."""
    function.__name__, function.check_rows = name, check
    return function
