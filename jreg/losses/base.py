"""What a loss is, and the arithmetic that several share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jreg import checks, metrics
from jreg.metrics import Metric, RowFunction
from jreg.numerics import widened


def identity(outputs: jax.Array) -> jax.Array:
    """The link of a loss whose outputs are its predictions."""
    return outputs


@dataclasses.dataclass(frozen=True, eq=False)
class Loss:
    """A loss function, with what goes with it. A plain function is a loss too.

    Attributes:
        function: `(outputs, targets)` to a value per row.
        link: outputs to predictions, which are what an ensemble averages.
        inverse_link: predictions back to outputs, so that an ensemble has a loss too.
        metrics: what a recipe reports when it names no metrics of its own.
    """

    function: RowFunction
    link: Callable[[jax.Array], jax.Array] = identity
    inverse_link: Callable[[jax.Array], jax.Array] | None = None
    metrics: Mapping[str, RowFunction] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "__doc__", self.function.__doc__)

    def __call__(self, outputs: Any, targets: Any) -> jax.Array:
        return self.function(outputs, targets)


def per_member(loss: RowFunction, members: int) -> Loss:
    """1/k · Σ_m loss(z_m, y), for the outputs z [row, member, ...] of k members in one model.

    Each member learns alone, and the link is the mean of their predictions. The metrics score that
    mean, and so does `combined_loss`. Source: Wen, Tran and Ba 2020.
    """
    checks.count("members", members)
    single = loss if isinstance(loss, Loss) else Loss(loss)

    def mean(function: Callable[[jax.Array], jax.Array], outputs: jax.Array) -> jax.Array:
        outputs = jnp.asarray(outputs)
        if outputs.ndim < 3 or outputs.shape[1] != members:
            raise ValueError(
                f"outputs must have shape [row, {members} members, ...], not {outputs.shape}"
            )
        return jax.vmap(function, in_axes=1)(outputs).mean(0)

    def link(outputs: jax.Array) -> jax.Array:
        return mean(single.link, outputs)

    inverse = identity if single.link is identity else single.inverse_link
    scores: dict[str, RowFunction] = {
        **single.metrics,
        "combined_loss": Metric(single, higher_is_better=False),
    }

    def of_the_mean(score: RowFunction, function: RowFunction) -> RowFunction:
        if isinstance(score, metrics.DatasetMetric):
            return metrics.DatasetMetric(function, score.higher_is_better, link)
        if isinstance(score, Metric):
            return Metric(function, score.higher_is_better, link)
        return lambda outputs, targets: function(link(outputs), targets)

    linked = metrics.of_predictions(scores, single.link, inverse)
    combined = {name: of_the_mean(scores[name], function) for name, function in linked.items()}

    def repeated(predictions: jax.Array) -> jax.Array:
        assert inverse is not None
        return jnp.repeat(inverse(predictions)[:, None], members, axis=1)

    return Loss(
        lambda outputs, targets: mean(lambda one: single(one, targets), outputs),
        link,
        repeated if inverse else None,
        combined,
    )


def surprise(shares: jax.Array, log_probabilities: jax.Array) -> jax.Array:
    """-t · log p, which is 0 where t and p are both 0."""
    return -shares * jnp.where((shares == 0) & jnp.isinf(log_probabilities), 0, log_probabilities)


def paired(outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Outputs and targets of one shape, as floats [row, output]. [row] counts as [row, 1]."""
    outputs, targets = widened(outputs), widened(targets)
    flat = targets.shape[:-1] if targets.shape[-1:] == (1,) else targets.shape
    if outputs.shape not in (targets.shape, (*targets.shape, 1), flat):
        raise ValueError(f"targets of shape {targets.shape} do not fit outputs of {outputs.shape}")
    return outputs.reshape(*outputs.shape[:1], -1), targets.reshape(*outputs.shape[:1], -1)
