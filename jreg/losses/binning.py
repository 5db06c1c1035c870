"""Regression as classification: cut the targets' range into bins, and predict the bin."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreg import checks
from jreg.losses.base import Loss, paired
from jreg.losses.classification import cross_entropy_with
from jreg.losses.regression import errors
from jreg.numerics import widened


@dataclasses.dataclass(frozen=True)
class Bins:
    """Intervals that cover all numbers. `Bins.fit` makes them.

    Attributes:
        edges: the boundaries, rising. One that is hit belongs to the bin above it.
        values: what each bin stands for; one more than there are edges.
    """

    edges: tuple[float, ...]
    values: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.values) != len(self.edges) + 1 or not (np.diff(self.edges) > 0).all():
            raise ValueError("bins need edges that rise, and one more value than edges")

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def fit(
        cls, y: Any, count: int | None = None, spacing: Literal["quantile", "uniform"] = "quantile"
    ) -> Bins:
        """At most `count` bins for the training targets y [row], of equal rows or equal width.

        A bin stands for the mean of its targets. Equal targets share a bin and none is empty, so
        there may be fewer than `count`. The default is 2 ∛rows, as bins of few rows soon overfit.
        Source: Torgo and Gama 1996.
        """
        checks.choice("spacing", spacing, ("quantile", "uniform"))
        targets = np.asarray(y, np.float32)  # as the loss will see them
        if targets.shape[1:] not in ((), (1,)):
            raise ValueError(f"binning needs one target per row, but y has shape {targets.shape}")
        if not np.isfinite(targets).all():
            raise ValueError("y must be finite to be binned")
        distinct, rows = np.unique(targets, return_counts=True)
        if len(distinct) < 2:
            raise ValueError("y needs at least two different values to be binned")
        distinct = distinct.astype(np.float64)
        if spacing == "quantile":
            places = (np.cumsum(rows) - rows / 2) / rows.sum()
        else:
            places = (distinct - distinct[0]) / (distinct[-1] - distinct[0])
        count = round(2 * len(targets) ** (1 / 3)) if count is None else count
        checks.count("the number of bins", count, least=2)
        bins = np.minimum(np.floor(places * count), count - 1)
        firsts = np.flatnonzero(np.diff(bins, prepend=-1))
        below, above = distinct[firsts[1:] - 1], distinct[firsts[1:]]
        midway = ((below + above) / 2).astype(np.float32)
        means = np.add.reduceat(distinct * rows, firsts) / np.add.reduceat(rows, firsts)
        return cls(tuple(np.where(midway > below, midway, above).tolist()), tuple(means.tolist()))

    def encode(self, y: ArrayLike) -> jax.Array:
        """The bin of each number, shaped as `y`."""
        return jnp.searchsorted(jnp.asarray(self.edges), y, side="right", method="compare_all")

    def decode(self, probabilities: jax.Array) -> jax.Array:
        """Σ_j p_j · value_j, for probabilities [..., bin]; gives [..., 1]."""
        if probabilities.shape[-1:] != (len(self),):
            raise ValueError(
                f"{len(self)} bins need as many outputs, but the outputs have shape "
                f"{probabilities.shape}: give the model outputs=len(bins)"
            )
        values = jnp.broadcast_to(jnp.asarray(self.values), probabilities.shape)
        return (probabilities * values).sum(-1, keepdims=True)


def binned(bins: Bins, *, smoothing: ArrayLike = 0.0) -> Loss:
    """The cross-entropy of logits [row, bin] against the bin of each target [row]; gives [row].

    The link is `bins.decode` of the softmax, so predictions [row, 1] are in the targets' units.
    `smoothing` is that of `cross_entropy_with`. Source: Torgo and Gama 1996.
    """
    classify = cross_entropy_with(smoothing=smoothing)

    def link(outputs: jax.Array) -> jax.Array:
        return bins.decode(jax.nn.softmax(widened(outputs)))

    def loss(outputs: jax.Array, targets: jax.Array) -> jax.Array:
        column = paired(link(outputs), targets)[1][..., 0]
        return jnp.where(jnp.isnan(column), jnp.nan, classify(outputs, bins.encode(column)))

    return Loss(loss, link, metrics=errors(link))
