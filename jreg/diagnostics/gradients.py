"""The gradient check of a whole recipe, on the very objective that `fit` differentiates."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jreg import checks, gradcheck, keys
from jreg.diagnostics import subject
from jreg.training import linen, step
from jreg.training.recipe import Recipe


def check_gradients(
    recipe: Recipe,
    x: Any,
    y: Any,
    *,
    variables: Any = None,
    extras: Any = None,
    rows: int = 8,
    samples: int = 8,
) -> dict[str, gradcheck.Report]:
    """`gradcheck.check` on the data loss and on each penalty apart, so that none hides another.

    Dropout masks and transforms are drawn once and then frozen. It uses a few `rows` of x and y, as
    more cross more kinks. Without `variables` it checks a little way off the start, where zero
    biases sit on kinks and tying has no slope. Source: Stanford's CS231n notes, "Gradient checks".
    """
    checks.count("rows", rows)
    batch = subject.rows(recipe, x, y, extras, rows)
    given = variables is not None
    variables = (
        linen.without_sown(variables) if given else subject.initial_variables(recipe, batch.x)
    )
    rng = np.random.default_rng(0)

    def widest(leaf: Any) -> jax.Array:
        return jnp.asarray(leaf, np.float64 if jnp.issubdtype(leaf.dtype, jnp.floating) else None)

    def nudged(leaf: jax.Array) -> np.ndarray:
        return np.add(
            leaf, 0.1 * (np.std(np.asarray(leaf)) or 0.1) * rng.standard_normal(leaf.shape)
        )

    with jax.enable_x64(True), nn.intercept_methods(_in_float64):
        variables, batch = jax.tree.map(widest, (variables, batch))
        pair = variables["params"], jax.device_put(jax.tree.map(nudged, variables["params"]))
        params, start = pair if given else pair[::-1]
        words = jax.random.key_data(keys.key(0))
        moment = step.Moment(words, jnp.int32(0), jnp.float32(0.5), batch.weight.sum())
        evaluate = step.evaluator(recipe, variables | {"params": params}, start, batch, moment)
        return {
            name: gradcheck.check(
                jax.jit(lambda params, term=term: evaluate(params).terms[term]),
                params,
                samples=samples,
            )
            for term, name in enumerate(_names(recipe))
        }


def _in_float64(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Intercept a module, and raise the float types that it and the modules it holds declare."""
    for module in (context.module, *vars(context.module).values()):
        if isinstance(module, nn.Module) and module.scope:  # so a copy, and not the user's own
            for name in ("dtype", "param_dtype"):
                declared = getattr(module, name, None)
                if declared is not None and jnp.issubdtype(declared, jnp.floating):
                    object.__setattr__(module, name, jnp.float64)
    return method(*args, **kwargs)


def _names(recipe: Recipe) -> list[str]:
    return ["data loss", *(f"penalty {n}" if n.isdigit() else n for n in recipe.penalty_names)]
