"""The loss for rows that may have several labels at once."""

import jax
import jax.numpy as jnp

from jreg import checks
from jreg.losses.base import Loss, paired, surprise
from jreg.metrics import Metric
from jreg.numerics import safe_log


def _logistic(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """-Σ_j t_j log σ(z_j) + (1 - t_j) log σ(-z_j), for z and t [row, attribute]; gives [row].

    Each t is 0, 1 or a probability, and the link is the sigmoid σ. [row, 1] and [row] count as one
    shape. Source: Stanford's CS231n notes, "Attribute classification".
    """
    logits, present = paired(outputs, targets)
    checks.probabilities(targets, sum_to_one=False)
    yes, no = jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)
    return (surprise(present, yes) + surprise(1 - present, no)).sum(-1)


def _logit(probabilities: jax.Array) -> jax.Array:
    # Just below 1, floats are too far apart to tell a smaller chance from none.
    absent = jnp.maximum(1 - probabilities, jnp.finfo(probabilities.dtype).epsneg / 2)
    return safe_log(probabilities) - jnp.log(absent)


def _correct(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    logits, present = paired(outputs, targets)
    return jnp.where(jnp.isnan(logits), jnp.nan, (logits > 0) == (present > 0.5))


logistic = Loss(
    _logistic,
    jax.nn.sigmoid,
    _logit,
    {
        "accuracy": Metric(lambda z, t: _correct(z, t).mean(-1), higher_is_better=True),
        "exact_match": Metric(lambda z, t: _correct(z, t).prod(-1), higher_is_better=True),
    },
)
