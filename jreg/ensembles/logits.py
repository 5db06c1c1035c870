"""An ensemble's classes on a log scale, where no probability rounds to 0, for attacks."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jreg import losses
from jreg.ensembles import parts
from jreg.ensembles.parts import Part
from jreg.numerics import safe_log, widened
from jreg.training.network import Network


def classifies(part: Part) -> bool:
    """Whether it gives each row one class."""
    network = part.trained.network
    if network.kind == "attributes":
        return network.predictions.size == network.chunk
    return network.kind != "amounts" and network.predictions.ndim == 2


def of_members(members: Sequence[Part], x: Any, key: Any) -> jax.Array:
    """Each classifier's log-probabilities, or its scores if it has none: [member, row, class]."""

    def finish(network: Network, outputs: jax.Array, predictions: jax.Array) -> jax.Array:
        link, kind = network.link, network.kind
        if link is losses.cross_entropy.link:
            return jax.nn.log_softmax(widened(outputs))
        if link is losses.logistic.link:
            odds = widened(outputs).reshape(-1, 1)
            return jax.nn.log_sigmoid(jnp.hstack([-odds, odds]))
        linked = widened(predictions)
        if kind == "attributes":
            linked = jnp.hstack([1 - linked.reshape(-1, 1), linked.reshape(-1, 1)])
        return linked if kind == "scores" else safe_log(linked)

    return parts.traced(members, [part.trained.variables for part in members], x, finish, key)
