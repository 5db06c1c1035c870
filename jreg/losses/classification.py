"""Losses for one class out of several, with an output per class."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jreg import checks, parallel
from jreg.losses.base import Loss, surprise
from jreg.metrics import Metric, accuracy
from jreg.numerics import safe_log, widened


def _cross_entropy(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """-Σ_j t_j log softmax(z)_j, for logits z [row, class]; gives [row].

    The targets are labels [row], or probabilities t [row, class]. Its link is the softmax.
    Source: Goodfellow, Bengio and Courville 2016, section 6.2.2.
    """
    if np.shape(targets) == np.shape(outputs):
        return _against(outputs, _shares(outputs, targets))
    logits, _, right, axis = _by_class(outputs, targets)
    top = jax.lax.stop_gradient(logits.max(axis, keepdims=True))
    return (jnp.log(jnp.exp(logits - top).sum(axis, keepdims=True)) + (top - right)).squeeze(axis)


def cross_entropy_with(*, smoothing: ArrayLike = 0.0, class_weights: Any = None) -> Loss:
    """-Σ_j w_j t̃_j log softmax(z)_j, where t̃ = (1 - smoothing) · t + smoothing / classes.

    The shapes are those of `cross_entropy`. The weights w are [class], or a dict or pandas Series
    indexed by label. The metric `log_loss` is the plain cross-entropy, which compares across
    strengths. Source: Szegedy et al. 2016.
    """
    checks.fraction("label smoothing", smoothing)
    if hasattr(class_weights, "keys") and len(class_weights) > 1:
        class_weights = checks.order_by_label("class_weights", class_weights)
    if not isinstance(class_weights, list | tuple | None) and np.ndim(class_weights) != 1:
        raise ValueError(f"class_weights must be a number per class, not {class_weights!r}")
    if class_weights is not None and not checks.is_traced(class_weights):
        for weight in class_weights:
            checks.non_negative("each class weight", weight)

    def loss(outputs: jax.Array, targets: jax.Array) -> jax.Array:
        shares = optax.smooth_labels(_shares(outputs, targets), smoothing)
        if class_weights is None:
            return _against(outputs, shares)
        if len(class_weights) != shares.shape[-1]:
            raise ValueError(
                f"there are {len(class_weights)} class weights for {shares.shape[-1]} classes"
            )
        weights = jnp.broadcast_to(jnp.asarray(class_weights), shares.shape)
        return _against(outputs, weights * shares)

    scores = {"accuracy": accuracy, "log_loss": Metric(_cross_entropy, higher_is_better=False)}
    return Loss(loss, jax.nn.softmax, safe_log, scores)


def _hinge(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Σ_{j≠y} max(0, 1 + s_j - s_y), for scores s [row, class] and labels y [row]; gives [row].

    Source: Weston and Watkins 1999.
    """
    violations, axis = _violations(outputs, targets)
    return violations.sum(axis)


def _squared_hinge(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Σ_{j≠y} max(0, 1 + s_j - s_y)², with the shapes of `hinge`. Source: Tang 2013."""
    violations, axis = _violations(outputs, targets)
    return jnp.square(violations).sum(axis)


def _violations(outputs: jax.Array, labels: jax.Array) -> tuple[jax.Array, int]:
    scores, is_right, right, axis = _by_class(outputs, labels)
    return jnp.where(is_right, 0, jax.nn.relu(1 + scores - right)), axis


def _against(outputs: jax.Array, shares: jax.Array) -> jax.Array:
    axis = _class_axis(shares.shape)
    logits, shares = (jnp.moveaxis(a, -1, axis) for a in (widened(outputs), shares))
    return surprise(shares, jax.nn.log_softmax(logits, axis)).sum(axis)


def _shares(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Labels or probabilities as probabilities [row, class]. A label out of range gives NaN."""
    if np.shape(targets) == np.shape(outputs):
        _class_axis(np.shape(outputs))
        checks.probabilities(targets, sum_to_one=True)
        return widened(targets)
    scores, is_right, _, axis = _by_class(outputs, targets)
    shares = jnp.where(is_right.any(axis, keepdims=True), is_right.astype(scores.dtype), jnp.nan)
    return jnp.moveaxis(shares, axis, -1)


def _class_axis(shape: tuple[int, ...]) -> int:
    """Few classes go on the first axis, so that it is the rows that fill the vector registers."""
    if not shape or shape[-1] < 2:
        raise ValueError("classification needs an output per class, so at least 2, not 1")
    return 0 if shape[-1] < parallel.NARROW else len(shape) - 1


def _by_class(outputs: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, int]:
    """The scores, the one-hot labels, each label's score (NaN if out of range), and the axis."""
    scores, column = widened(outputs), jnp.asarray(labels)
    checks.label_per_row(scores.shape, column.shape)
    classes, axis = scores.shape[-1], _class_axis(scores.shape)
    checks.labels(labels, classes)
    scores, column = jnp.moveaxis(scores, -1, axis), jnp.expand_dims(column.astype(jnp.int32), axis)
    is_right = column == jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis)
    right = jnp.where(is_right, scores, 0).sum(axis, keepdims=True)
    return scores, is_right, jnp.where((column >= 0) & (column < classes), right, jnp.nan), axis


cross_entropy = Loss(_cross_entropy, jax.nn.softmax, safe_log, {"accuracy": accuracy})
hinge = Loss(_hinge, metrics={"accuracy": accuracy})
squared_hinge = Loss(_squared_hinge, metrics={"accuracy": accuracy})
