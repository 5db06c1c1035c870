"""What every check starts from: some rows, and a model as it would start."""

import functools
from typing import Any

import jax
import numpy as np

from jreg import keys
from jreg.training import dataset, linen
from jreg.training.recipe import Batch, Recipe


def rows(recipe: Recipe, x: Any, y: Any, extras: Any, count: int) -> Batch:
    """Up to `count` of the rows, checked, in a fixed random order."""
    if not isinstance(recipe, Recipe):
        raise ValueError("this takes one jreg.Recipe: call your function first, as recipe(h)")
    data = dataset.training_rows(x, y, None, extras)
    return take(data, np.random.default_rng(0).permutation(len(data.x))[:count])


def take(data: Batch, which: Any) -> Batch:
    return jax.tree.map(lambda array: array[which], data)


def initial_variables(recipe: Recipe, x: np.ndarray) -> linen.Variables:
    return jax.jit(functools.partial(linen.initialize, recipe.model))(keys.key(0), x)
