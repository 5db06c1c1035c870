"""The slope of a function of one number, and how far it can be trusted."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

STEP = 1e-5
# Smaller steps pass between kinks, and larger ones rise above the rounding.
_OTHER_STEPS = (1e-7, 1e-3, 1e-4, 1e-6, 1e-9, 1e-11)
_POINTS = np.arange(-3, 4) / 3
_EPSILON = np.finfo(np.float64).eps


class Slope(NamedTuple):
    value: float
    uncertainty: float
    kink: bool


class _Samples(NamedTuple):
    step: float
    values: np.ndarray  # at step × _POINTS

    @property
    def centred(self) -> float:
        return (self.values[-1] - self.values[0]) / (2 * self.step)

    @property
    def roughness(self) -> float:
        """High differences vanish for a smooth function. What is left is rounding, or a kink."""
        return max(abs(np.diff(self.values, 5)).max(), abs(np.diff(self.values, 6)).max())

    def uncertainty(self, rounding: float) -> float:
        inner = (self.values[4] - self.values[2]) / (2 * self.step / 3)
        total = 2 * abs(self.centred - inner) + (2 * self.roughness + rounding) / self.step
        return total if np.isfinite(total) else np.inf


def slope(
    function: Callable[[float], float], scale: float, size: float, enough: Callable[[float], bool]
) -> Slope:
    """(f(h) - f(-h)) / 2h, for h = 1e-5 · scale if that is `enough`, or else for the surest h.

    `size` is that of the terms whose rounding reaches f. Five points in between show any kink.
    """

    def sample(step: float) -> _Samples:
        return _Samples(step * scale, np.array([function(step * scale * at) for at in _POINTS]))

    with np.errstate(invalid="ignore", over="ignore"):
        usual = sample(STEP)
        rounding = 4 * _EPSILON * (size + np.abs(usual.values[np.isfinite(usual.values)]).max())
        if enough(usual.centred) and usual.roughness <= 64 * rounding:
            return Slope(usual.centred, usual.uncertainty(rounding), False)
        tried = [usual, *map(sample, _OTHER_STEPS)]
        # Rounding is the same at every step, while a kink's trace shrinks with the step.
        finest = [each.roughness for each in tried if each.step < STEP * scale / 1000]
        rounding = np.nanmax([rounding, min(finest) / 4])
        noise = np.nanmax([64 * rounding, 20 * tried[1].roughness])
        surest = min(tried, key=lambda each: each.uncertainty(rounding))
        return Slope(surest.centred, surest.uncertainty(rounding), bool(usual.roughness > noise))
