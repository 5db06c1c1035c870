"""How a recipe starts, whether it can fit a few rows, and how fast its weights move."""

import dataclasses
import math
import warnings
from collections import OrderedDict
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax.traverse_util import flatten_dict
from scipy import optimize

from jreg import checks, keys, models, optim, probes, weights
from jreg.diagnostics import subject
from jreg.fitting import fit
from jreg.models.modes import call_with_flags, set_mode_fields
from jreg.models.noise import given_input
from jreg.numerics import widened
from jreg.optim import line_search
from jreg.training import linen, optimizers
from jreg.training.population import grid, population
from jreg.training.recipe import Batch, Recipe

_OVERFIT_STEPS = 500


class _Quiet(nn.Module):
    """A model with its dropout layers off, and all else, such as batch statistics, as it was."""

    training_model: nn.Module  # with any mode fields set

    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def call(module: nn.Module, *args: Any, **kwargs: Any) -> jax.Array:
            return module(*args, **kwargs)

        with nn.intercept_methods(_without_dropout):
            return call_with_flags(self.training_model, train, x, call)


def _without_dropout(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    kinds = models.Dropout, nn.Dropout, models.DropConnect
    if context.method_name != "__call__" or not isinstance(context.module, kinds):
        return method(*args, **kwargs)
    x = given_input(args, kwargs)
    return method(x, train=False) if isinstance(context.module, models.DropConnect) else x


def start(recipe: Recipe, data: Batch) -> tuple[float, float, pd.DataFrame]:
    """The untrained model's mean loss, that of outputs that are all 0, and a row per layer."""

    def measure(variables: linen.Variables, x: jax.Array, y: jax.Array) -> Any:
        with nn.intercept_methods(_without_dropout):
            outputs, state = linen.apply(
                recipe.model,
                variables,
                keys.key(0),
                x,
                train=True,
                capture_intermediates=lambda module, method: method == "__call__",
            )
        outputs = jnp.asarray(outputs)
        owners = {path[:-1] for path in flatten_dict(variables["params"])}
        layers = OrderedDict(input=_scale(x))  # in the order of the calls
        for path, values in flatten_dict(state["intermediates"]).items():
            own = path[-1] == "__call__"
            if (not own or path[:-1] in owners) and hasattr(values[0], "shape"):
                layers["/".join(path[: -1 if own else None]) or "kernel"] = _scale(values[0])
        return (
            recipe.loss(outputs, y).mean(),
            recipe.loss(jnp.zeros_like(outputs), y).mean(),
            layers,
        )

    variables = subject.initial_variables(recipe, data.x)
    loss, chance, layers = jax.device_get(jax.jit(measure)(variables, data.x, data.y))
    return (
        float(loss),
        float(chance),
        pd.DataFrame.from_dict(layers, "index", float, ["rms", "dead"]),
    )


def _scale(values: Any) -> jax.Array:
    """The root mean square, and the share of units that are 0 for every row."""
    values = jnp.atleast_1d(widened(values))
    return jnp.stack([jnp.sqrt(jnp.square(values).mean()), (values == 0).all(0).mean()])


def overfit(recipe: Recipe, data: Batch) -> float:
    """The lowest loss that Adam reaches at any of three rates, with no regularisation."""

    def bare(h: Any) -> Recipe:
        model, optimizer = _Quiet(set_mode_fields(recipe.model, True)), optim.adam(h["lr"])
        return Recipe(
            model=model, loss=recipe.loss, optimizer=optimizer, metrics={}, check_modes=False
        )

    members = population(grid(lr=[1e-3, 1e-2, 1e-1]))
    try:
        # Notices would be about this sweep of rates, which is not the user's.
        with warnings.catch_warnings(action="ignore", category=checks.Notice):
            run = fit(bare, members, data.x, data.y, epochs=_OVERFIT_STEPS, batch_size=None)
    except FloatingPointError:
        return math.nan
    return run.history["train_loss"].min()


def loss_range(recipe: Recipe, data: Batch) -> tuple[float, float]:
    """The loss of outputs that are all 0, and of the best that there are, but not below 0."""
    shape = _shapes(recipe, data)[1].shape
    total = jax.jit(jax.value_and_grad(lambda flat: recipe.loss(flat.reshape(shape), data.y).sum()))
    found = optimize.minimize(
        lambda flat: [np.asarray(part, np.float64) for part in total(flat)],
        np.zeros(math.prod(shape)),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": 100},
    )
    chance = float(total(np.zeros(math.prod(shape)))[0])
    return chance / len(data.y), float(np.fmax(found.fun / len(data.y), 0))


def searches(recipe: Recipe, data: Batch) -> bool:
    """Whether the optimiser has a line search."""
    params = _shapes(recipe, data)[0]["params"]
    return line_search.searches(optimizers.infer_state_shapes(recipe.optimizer, params))


def _shapes(recipe: Recipe, data: Batch) -> tuple[linen.Variables, jax.ShapeDtypeStruct]:
    def both(key: jax.Array, x: jax.Array) -> tuple[linen.Variables, jax.Array]:
        variables = linen.initialize(recipe.model, key, x)
        return variables, linen.apply(recipe.model, variables, key, x, train=False)[0]

    return jax.eval_shape(both, keys.key(0), data.x)


def update_ratios(recipe: Recipe, data: Batch, batch_size: int | None, steps: int) -> pd.Series:
    """Each layer's mean update-to-weight ratio over about the first `steps`; NaN if it diverges."""
    epochs = max(1, round(steps / math.ceil(len(data.x) / (batch_size or len(data.x)))))

    def probe(before: Any, after: Any) -> dict[str, jax.Array]:
        named = any(map(weights.is_weight, dict(jax.tree.leaves_with_path(before))))
        return probes.update_ratio(before, after, mask=None if named else True)

    probed = dataclasses.replace(recipe, probes=[probe], metrics={}, check_modes=False)
    options: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "extras": data.extras}
    try:
        history = fit(lambda h: probed, population(), data.x, data.y, **options).history
    except FloatingPointError:
        return pd.Series(dtype=float)
    ratios = history.filter(like="update_ratio/").mean()
    return ratios.rename(lambda name: name.removeprefix("update_ratio/"))
