"""The recipe for tables. Saved runs are rebuilt from it, so what its model computes is fixed.

`h` gives the inputs' layout (`amounts`, `flags`, `levels`, `bags`), and `classes`: the number for
each target, or 0 for an amount. Outputs and predictions are [row, target, slot]. A class target has
a slot for each class. An amount has two: its mean, and the size of error to expect.
"""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jreg import losses, models, optim, weights
from jreg.metrics import Metric
from jreg.models.layers import affine
from jreg.training.recipe import Recipe

_BAG_WIDTH, _LEAK, _PLAIN_GAIN = 8, 0.1, 1.3
_WARM_UP = 20
_HIDDEN = ("first", "rest")
_MATRICES = optax.contrib.MuonDimensionNumbers(-2, -1)


class TableNet(nn.Module, kw_only=True):
    """Embeddings and plain inputs, times a learned gate for each, then leaky ReLU layers."""

    amounts: int
    flags: int
    levels: tuple[int, ...]
    bags: tuple[tuple[int, int], ...]
    classes: tuple[int, ...]
    width: int
    depth: int
    bins: int
    embedding: int
    gain: ArrayLike  # of the embeddings
    dropout: ArrayLike

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x, width = self._features(x), self.width
        classes, slots = np.array(self.classes)[None, :, None], np.arange(max(2, *self.classes))
        # Each leaf adds to the time that compiling takes, so like parameters share one.
        draw, last = nn.initializers.lecun_normal, classes.size * slots.size
        first = self.param("first", draw(), (x.shape[1], width), jnp.float32)
        rest = self.param("rest", draw(batch_axis=0), (self.depth - 1, width, width), jnp.float32)
        head = self.param("head", draw(), (width, last), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.depth * width + last,), jnp.float32)
        *biases, bias = jnp.split(bias, width * np.arange(1, self.depth + 1))
        for kernel, own in zip([first, *jnp.unstack(rest)], biases, strict=True):
            x = models.Dropout(self.dropout)(nn.leaky_relu(affine(x, kernel, own), _LEAK), train)
        outputs = affine(x, head, bias)
        if not classes.all():  # learning the errors' size must not disturb the means
            is_size = ((classes == 0) & (slots == 1)).reshape(1, last)
            outputs = jnp.where(is_size, affine(jax.lax.stop_gradient(x), head, bias), outputs)
        return outputs.reshape(len(x), classes.size, slots.size)

    def _features(self, x: jax.Array) -> jax.Array:
        sizes = [self.amounts, self.amounts + self.flags, len(self.levels)]
        ranks, plain, codes, *bags = jnp.split(
            x, np.cumsum(sizes + [width for width, _ in self.bags])[:-1], axis=1
        )
        if self.levels:
            column = np.repeat(np.arange(len(self.levels)), self.levels)
            level = np.concatenate([np.arange(count) for count in self.levels])
            plain = jnp.hstack([plain, (codes.T[column] == level[:, None]).T])
        gate = self.param("gate", nn.initializers.ones, (plain.shape[1] + len(bags),))[None]
        parts = [_PLAIN_GAIN * gate[:, : plain.shape[1]] * plain]
        if self.amounts:
            vectors = models.PiecewiseLinear(self.bins, self.embedding)(ranks)
            parts += [(self.gain * gate[:, : self.amounts, None] * vectors).reshape(len(x), -1)]
        for place, (tokens, (_, size)) in enumerate(zip(bags, self.bags, strict=True)):
            parts += [self.gain * gate[0, -1 - place] * models.Bag(size, _BAG_WIDTH)(tokens)]
        return jnp.hstack(parts)


def table_recipe(h: Mapping[str, Any]) -> Recipe:
    """A `TableNet`, trained by Muon and Adam at a rate that falls to 0 over `h["steps"]`.

    `lr`, `momentum` and `decay` are the hidden layers'. `embedding_rate` is a multiple of `lr`,
    `sparsity` is the gates' L1 strength, and the mean of the weights spans `averaged` of the steps.
    """
    names = "amounts flags levels bags classes width depth bins embedding gain dropout"
    return Recipe(
        model=TableNet(**{name: h[name] for name in names.split()}),
        loss=_loss(h["classes"]),
        optimizer=_optimizer(h),
        average=1 - 1 / (1 + h["averaged"] * h["steps"]),
    )


def _loss(classes: tuple[int, ...]) -> losses.Loss:
    """Cross-entropy for classes. For an amount, r² + |r| / s + log s, with r fixed in the last two.

    The metric `error` picks the best epoch. It is the squared error, also of probabilities: the
    log loss would stop at the first overconfidence, which calibration removes anyway.
    """
    count = np.array(classes)[None]
    slots = np.arange(max(2, *classes))[None, None]
    is_amount, is_class = count == 0, slots < np.maximum(count, 1)[..., None]

    def log_probabilities(outputs: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(jnp.where(is_class, outputs, -1e30))

    def log_sizes(outputs: jax.Array) -> jax.Array:
        return outputs[..., 1] - 1

    def mixed(for_amounts: jax.Array, for_classes: jax.Array) -> jax.Array:
        if is_amount.all() or not is_amount.any():  # so that the other is not compiled
            return (for_amounts if is_amount.all() else for_classes).mean(1)
        return jnp.where(is_amount, for_amounts, for_classes).mean(1)

    def error(outputs: jax.Array, y: jax.Array) -> jax.Array:
        misses = jnp.exp(log_probabilities(outputs)) - (slots == y[..., None])
        return mixed(jnp.square(outputs[..., 0] - y), jnp.square(misses).sum(-1))

    def loss(outputs: jax.Array, y: jax.Array) -> jax.Array:
        miss, log_size = outputs[..., 0] - y, jnp.where(is_amount, log_sizes(outputs), 0)
        sizing = (jax.lax.stop_gradient(abs(miss)) + 1e-3) * jnp.exp(-log_size) + log_size
        surprise = -jnp.where(slots == y[..., None], log_probabilities(outputs), 0).sum(-1)
        return mixed(jnp.square(miss) + sizing, surprise)

    def link(outputs: jax.Array) -> jax.Array:
        sizes = jnp.exp(jnp.minimum(log_sizes(outputs), 5))[..., None]
        amounts = jnp.where(slots == 1, sizes, outputs)
        return jnp.where(is_amount[..., None], amounts, jnp.exp(log_probabilities(outputs)))

    return losses.Loss(loss, link, metrics={"error": Metric(error, higher_is_better=False)})


def _optimizer(h: Mapping[str, Any]) -> optax.GradientTransformation:
    """Muon for the hidden kernels (Jordan et al. 2024), and Adam for the rest."""

    peak, steps = h["lr"], h["steps"]

    def rate(step: ArrayLike) -> jax.Array:
        return peak * jnp.clip(1 - step / steps, 0, (step + 1) / _WARM_UP)

    # For each name of a leaf, its rate as a multiple of `rate`, and its weight decay.
    rules = {
        **dict.fromkeys(_HIDDEN, (1, h["decay"])),
        "head": (0.3, 0.3 * h["decay"]),
        "bias": (0.5, 0.5),
        "embedding": (h["embedding_rate"], h["embedding_decay"]),
        "gate": (2, 0),
    }

    def named(*names: str) -> weights.Mask:
        return functools.partial(jax.tree.map_with_path, lambda path, _: path[-1].key in names)

    def step(path: weights.Path, direction: jax.Array, w: jax.Array) -> jax.Array:
        multiple, decay = rules[path[-1].key]
        size = 0.3 * max(w.shape) ** 0.5 if path[-1].key in _HIDDEN else 1  # Muon's, as Adam's
        return -multiple * (size * direction + decay * w)

    muon = optax.contrib.scale_by_muon(
        ns_steps=3,
        beta=h["momentum"],
        eps=1e-16,  # the norm of a smaller gradient underflows
        preconditioning="schatten",
        weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: _MATRICES, tree),
    )
    return optax.chain(
        optax.masked(muon, named(*_HIDDEN)),
        optax.masked(
            optax.scale_by_adam(h["momentum"], 0.99), named(*sorted(rules.keys() - _HIDDEN))
        ),
        optax.stateless(functools.partial(jax.tree.map_with_path, step)),
        optax.scale_by_schedule(rate),
        optim.proximal_l1(h["sparsity"], rate, mask=named("gate")),
    )
