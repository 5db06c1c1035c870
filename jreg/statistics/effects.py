"""Main effects and interactions of a grid's hyperparameters, as contrasts of its settings.

Source: Box, Hunter and Hunter 2005, "Statistics for experimenters", chapter 5.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Contrast(NamedTuple):
    """The effect of changing `keys` from their `references` to `values`: one key, or two."""

    keys: tuple[str, ...]
    values: tuple[Any, ...]
    references: tuple[Any, ...]
    weights: np.ndarray  # [setting]

    @property
    def label(self) -> tuple[str, Any, Any]:
        """Its key, value and reference; for an interaction, "a × b" and pairs."""
        if len(self.keys) == 1:
            return self.keys[0], self.values[0], self.references[0]
        return " × ".join(self.keys), self.values, self.references


def find_factors(settings: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> list[str] | None:
    """Those `keys` of which the settings have every combination once, if there are such.

    A key that follows from the others, such as one that a config derives, is left out.
    """

    def count_combinations(names: Sequence[str]) -> int:
        return len({tuple(map(setting.get, names)) for setting in settings})

    factors = list(keys)
    for key in reversed(keys):
        if count_combinations(others := [k for k in factors if k != key]) == len(settings):
            factors = others
    level_counts = [count_combinations([key]) for key in factors]
    is_grid = math.prod(level_counts) == count_combinations(factors) == len(settings)
    return factors if factors and is_grid else None


def count_contrasts(
    settings: Sequence[Mapping[str, Any]], factors: Sequence[str], orders: Sequence[int]
) -> int:
    """How many `build_contrasts` would give for these orders."""
    counts = [len({setting.get(key) for setting in settings}) - 1 for key in factors]
    return sum(math.prod(own) for order in orders for own in itertools.combinations(counts, order))


def build_contrasts(
    settings: Sequence[Mapping[str, Any]], factors: Sequence[str], reference: int, order: int
) -> list[Contrast]:
    """Main effects (`order` 1) or interactions (2), from the values of the `reference` setting.

    A main effect is the mean score at a value less that at the reference value, over all values of
    the other keys. An interaction is how much one key's effect changes with the other's value.
    """
    base, signs = settings[reference], {}
    for key in factors:
        levels = {value: i for i, value in enumerate(dict.fromkeys(s.get(key) for s in settings))}
        codes = np.array([levels[setting.get(key)] for setting in settings])
        is_base = codes == codes[reference]
        signs[key] = {
            v: (codes == i) - 1.0 * is_base for v, i in levels.items() if i != codes[reference]
        }
    contrasts = []
    for keys in itertools.combinations(factors, order):
        for values in itertools.product(*(signs[key] for key in keys)):
            weights = math.prod(signs[key][value] for key, value in zip(keys, values, strict=True))
            weights = weights * 2**order / np.count_nonzero(weights)
            contrasts.append(Contrast(keys, values, tuple(map(base.get, keys)), weights))
    return contrasts
