"""Metrics: scores that are reported and can be monitored, but are never differentiated."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jreg.numerics import safe_ratio, widened

type RowFunction = Callable[[jax.Array, jax.Array], jax.Array]
type Link = Callable[[jax.Array], jax.Array]

_HIGHER = {"accuracy", "acc", "precision", "recall", "f1", "r2", "iou", "dice"}
_LOWER = {"loss", "error", "err", "mse", "mae", "mape", "rmse", "nll", "brier", "entropy", "hinge"}


@dataclasses.dataclass(frozen=True)
class Metric:
    """`function(outputs, targets)` gives a value per row, and this says which way is better.

    With a `link`, the function is given predictions in place of outputs. It can then score an
    ensemble even if that link has no inverse. Its intervals stay within `bounds`, which by default
    are [0, 1] or [0, ∞) if its values are.
    """

    function: RowFunction
    higher_is_better: bool
    link: Link | None = None
    bounds: tuple[float, float] | None = None

    def __call__(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return self.function(self.link(outputs) if self.link else outputs, targets)


@dataclasses.dataclass(frozen=True)
class ModelMetric(Metric):
    """A metric that needs the model itself: `function(key, apply, x, y)` gives a value per row.

    It scores members, and not ensembles. From outputs alone, it is NaN.
    """

    function: Callable[..., jax.Array]

    def __call__(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.full(len(targets), jnp.nan)


@dataclasses.dataclass(frozen=True)
class DatasetMetric(Metric):
    """A metric of all the rows at once: `function(outputs, targets, weights)` gives a scalar.

    `weights` is [row]. If the function reads it, a row of weight 0 must have no effect: such rows
    pad a member's held-out rows, so that all bags and folds share one program.
    """

    function: Callable[..., jax.Array]
    higher_is_better: bool = True

    def __call__(self, outputs: jax.Array, targets: jax.Array, weights: Any = None) -> jax.Array:
        weights = jnp.ones(len(targets), jnp.float32) if weights is None else weights
        return self.function(self.link(outputs) if self.link else outputs, targets, weights)


def of_predictions(
    scores: Mapping[str, RowFunction], link: Link, inverse: Link | None
) -> dict[str, RowFunction]:
    """Those `scores` that can be had from linked outputs, as functions of them."""
    found: dict[str, RowFunction] = {}
    for name, score in scores.items():
        if isinstance(score, ModelMetric):
            continue
        if isinstance(score, DatasetMetric):
            if score.link is link:
                found[name] = dataclasses.replace(score, link=None)
            elif inverse:
                found[name] = DatasetMetric(score, score.higher_is_better, inverse)
        elif isinstance(score, Metric) and score.link is link:
            found[name] = score.function
        elif inverse:
            found[name] = Metric(score, False, inverse)
    return found


def higher_is_better(name: str, metric: RowFunction | None) -> bool:
    """The direction that a `Metric` declares, or that a plain function's `name` makes plain."""
    if isinstance(metric, Metric):
        return metric.higher_is_better
    words = set(re.split(r"[\W_]+", name.lower()))
    higher, lower = bool(words & _HIGHER), bool(words & _LOWER)
    if higher == lower or words & {"neg", "negative"}:
        raise ValueError(
            f"to monitor or compare {name!r}, say which way is better: "
            "jreg.metrics.Metric(function, higher_is_better=...)"
        )
    return higher


def _correct(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    outputs, targets = jnp.asarray(outputs), jnp.asarray(targets)
    if outputs.shape[-1:] == (1,) or (outputs.ndim == 1 and targets.shape == outputs.shape):
        logits = outputs[..., 0] if outputs.ndim > 1 else outputs
        if targets.shape in (logits.shape, (*logits.shape, 1)):
            is_correct = (logits > 0) == (targets.reshape(logits.shape) > 0.5)
            return jnp.where(jnp.isnan(logits), jnp.nan, is_correct)
    if targets.shape == outputs.shape:
        targets = targets.argmax(-1)
    if targets.shape != outputs.shape[:-1]:
        raise ValueError(f"targets of shape {targets.shape} do not fit outputs of {outputs.shape}")
    return jnp.where(jnp.isnan(outputs).any(-1), jnp.nan, outputs.argmax(-1) == targets)


def _roc_auc(outputs: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    logits, is_positive, is_multiclass = _get_class_columns(outputs, targets, weights)
    scores = jnp.where(is_multiclass, _compute_log_odds(logits), logits)

    if logits.shape[1] == 2 and jnp.shape(targets) != logits.shape:  # whose two areas are equal
        scores, is_positive = scores[:, 1:], is_positive[:, 1:]

    def compute_column(scores: jax.Array, is_positive: jax.Array) -> jax.Array:
        # The order and the ties do not depend on the weights, so bootstrap replicates share them.
        order = jnp.argsort(scores)
        ties = [jnp.searchsorted(scores[order], scores, side) for side in ("left", "right")]
        positive, negative = (
            jnp.where(m, widened(weights), 0) for m in (is_positive, ~is_positive)
        )
        below = jnp.cumulative_sum(negative[order], include_initial=True)
        ranks = (below[ties[0]] + below[ties[1]]) / (2 * below[-1])
        return (positive * ranks).sum() / positive.sum()  # NaN if either side is empty

    areas = jax.vmap(compute_column, 1)(scores, is_positive)
    return jnp.where(_has_nan(logits, weights), jnp.nan, jnp.nanmean(areas))


def _macro_f1(outputs: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    logits, is_positive, is_multiclass = _get_class_columns(outputs, targets, weights)
    is_largest = logits.argmax(1)[:, None] == jnp.arange(logits.shape[1])[None]
    is_predicted = jnp.where(is_multiclass, is_largest, logits > 0)
    hits, predicted, actual = (
        jnp.where(marks, widened(weights)[:, None], 0).sum(0)
        for marks in (is_predicted & is_positive, is_predicted, is_positive)
    )
    is_counted = (predicted + actual > 0) | ~is_multiclass
    mean = safe_ratio(2 * hits, predicted + actual).mean(where=is_counted)
    return jnp.where(_has_nan(logits, weights), jnp.nan, mean)


def _get_class_columns(
    outputs: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Logits and true labels as [row, class], and whether each row has exactly one class."""
    logits, targets = widened(outputs), jnp.asarray(targets)
    row_count = len(logits)
    if logits.shape[1:] in ((), (1,)) and targets.shape in ((row_count,), (row_count, 1)):
        logits = jnp.pad(logits.reshape(-1, 1), ((0, 0), (1, 0)))
        targets = (targets.ravel() > 0.5).astype(int)
    if logits.ndim != 2 or targets.shape not in (logits.shape, (row_count,)):
        raise ValueError(
            "outputs must be [row] or [row, class], with targets [row] or of the same shape, but "
            f"outputs have shape {jnp.shape(outputs)} and targets {targets.shape}"
        )
    classes = jnp.arange(logits.shape[1])[None]
    if targets.ndim == 1:
        return logits, targets[:, None] == classes, jnp.bool_(True)
    is_multiclass = jnp.all(abs(targets.sum(1) - 1.0) < 0.02, where=jnp.asarray(weights) > 0)
    is_positive = jnp.where(is_multiclass, targets.argmax(1)[:, None] == classes, targets > 0.5)
    return logits, is_positive, is_multiclass


def _compute_log_odds(logits: jax.Array) -> jax.Array:
    """log p / (1 - p) for p = softmax(logits), which ranks rows even where p rounds to 1."""
    is_largest = logits.argmax(1)[:, None] == jnp.arange(logits.shape[1])[None]
    others = jax.nn.logsumexp(logits, 1, where=~is_largest, keepdims=True)
    log_p = jax.nn.log_softmax(logits)
    return jnp.where(is_largest, logits - others, log_p - jnp.log1p(-jnp.exp(log_p)))


def _has_nan(logits: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.any(jnp.isnan(logits).any(1), where=jnp.asarray(weights) > 0)


accuracy = Metric(_correct, higher_is_better=True)
"""1 where the largest of outputs [row, class] is the label [row], else 0; NaN for NaN outputs.

A single logit, [row] or [row, 1], predicts the label 1 if it is above 0.
"""

roc_auc = DatasetMetric(_roc_auc)
"""The probability that a positive row scores above a negative one, with ties counted as half.

Outputs are logits: [row], [row, 1] or [row, class]. Targets are labels [row], or have the outputs'
shape. This is the mean over classes of one against the rest, by softmax probability; or, unless
every row of the targets sums to 1, the mean over labels. A class with no positive or no negative
row is left out. Source: Fawcett 2006.
"""

macro_f1 = DatasetMetric(_macro_f1)
"""The mean over classes of 2 TP / (2 TP + FP + FN), with the shapes of `roc_auc`.

The prediction is the largest logit, or each logit above 0 for several labels per row. A class that
is neither present nor predicted is left out, and such a label scores 0, as in scikit-learn.
"""
