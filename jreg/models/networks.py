"""A multilayer perceptron and a convolutional network."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreg import checks, parallel
from jreg.models.convolution import convolve_and_pool
from jreg.models.layers import Dense, affine_parameters, check_widths
from jreg.models.modes import get_mode_arguments
from jreg.models.noise import UNIT_KINDS, Dropout


class MLP(nn.Module, kw_only=True):
    """h ← dropout(activation(h W + b)) for each hidden layer, then a linear layer.

    Maps inputs [row, ...], flattened, to outputs [row, outputs]. Each hidden layer's activations
    are sown in `intermediates`. Source: Goodfellow, Bengio and Courville 2016, chapter 6.

    Attributes:
        hidden: the hidden layers' widths; `()` is a linear model.
        outputs: the number of outputs.
        dropout: the rate after each hidden layer: one for all, or a tuple with one for each.
        input_dropout: the rate on the inputs.
        activation: an elementwise function.
        dropout_kind: "inverted", "classic" or "gaussian", for both rates.
        layer: makes a dense layer as `layer(width, name=...)`, such as a `DropConnect`.
        head: makes the last layer, such as a `TreeOutput`. Default: `layer`.
    """

    hidden: Sequence[int] = (256, 256)
    outputs: int
    dropout: ArrayLike | Sequence[ArrayLike] = 0.0
    input_dropout: ArrayLike = 0.0
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    dropout_kind: str = "inverted"
    layer: Callable[..., nn.Module] = Dense
    head: Callable[..., nn.Module] | None = None

    def __post_init__(self) -> None:
        check_widths("hidden", self.hidden)
        checks.count("outputs", self.outputs)
        checks.choice("dropout_kind", self.dropout_kind, UNIT_KINDS)
        for rate in self.rates:
            checks.fraction("dropout", rate)
        checks.fraction("input_dropout", self.input_dropout)
        super().__post_init__()

    @property
    def abstains(self) -> bool:
        """Whether the last output means "no answer", as that of an `RBFOutput` does."""
        return getattr(getattr(self.head, "func", self.head), "abstains", False)

    @property
    def rates(self) -> Sequence[ArrayLike]:
        """The rate after each layer that has dropout."""
        return _one_each(self.dropout, len(self.hidden), "hidden layer")

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def dense(make: Callable[..., nn.Module], width: int, index: int, x: jax.Array) -> Any:
            layer = make(width, name=f"Dense_{index}")  # whatever its kind, so that seeds pair up
            return layer(x, **get_mode_arguments(layer, train))

        x = self.features(Dropout(self.input_dropout, self.dropout_kind)(x, train), train)
        for index, width in enumerate(self.hidden):
            x = self.activation(dense(self.layer, width, index, x))
            self.sow("intermediates", f"hidden_{index}", x)
            x = Dropout(self.rates[index - len(self.hidden)], self.dropout_kind)(x, train)
        return dense(self.head or self.layer, self.outputs, len(self.hidden), x)

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        """What the dense layers see: [row, feature]."""
        return x.reshape(len(x), math.prod(x.shape[1:]))


class CNN(MLP, kw_only=True):
    """Blocks of 3×3 convolution, 2×2 max-pooling and activation, then an `MLP`'s layers.

    Maps images [row, height, width] or [row, height, width, channel] to [row, outputs].
    `dropout` also applies to the last block's output, so a tuple of rates starts with that one.
    Source: LeCun et al. 1998.

    Attributes:
        channels: each block's number of output channels.
        channel_dropout: the rate at which each block's whole channels are dropped.
    """

    channels: Sequence[int] = (16, 32)
    hidden: Sequence[int] = ()
    channel_dropout: ArrayLike = 0.0

    def __post_init__(self) -> None:
        check_widths("channels", self.channels)
        checks.fraction("channel_dropout", self.channel_dropout)
        super().__post_init__()

    @property
    def rates(self) -> Sequence[ArrayLike]:
        return _one_each(
            self.dropout, 1 + len(self.hidden), "hidden layer, after one for the blocks"
        )

    def features(self, x: jax.Array, train: bool) -> jax.Array:
        """The last block's activations, as [row, height × width × channel]."""
        side = 2 ** len(self.channels)
        if x.ndim not in (3, 4) or min(x.shape[1:3]) < side:
            raise ValueError(
                f"this CNN needs images of at least {side}×{side}, as [row, height, width] or "
                f"[row, height, width, channel], but each row has shape {x.shape[1:]}"
            )
        x = x.reshape(*x.shape[:3], -1)
        for block, channels in enumerate(self.channels):
            x = _Block(channels, self.activation, name=f"Conv_{block}")(x)
            self.sow("intermediates", f"conv_{block}", x)
            x = Dropout(self.channel_dropout, "channel", name=f"Channels_{block}")(x, train)
        # The rows stay on the last axis in memory, as the blocks left them.
        columns = x.transpose(1, 2, 3, 0).reshape(-1, len(x))
        kept = Dropout(self.rates[0], self.dropout_kind)(jnp.ones_like(columns.T), train)
        return (columns * kept.T).T


class _Block(nn.Module):
    """Convolution, pooling and activation, with the parameters of an `nn.Conv`."""

    channels: int
    activation: Callable[[jax.Array], jax.Array]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x, kernel, bias = affine_parameters(self, x, (3, 3, x.shape[-1], self.channels))
        if parallel.use_cpu_kernels():
            # The compiler cancels the transposes between one block and the next.
            pooled = convolve_and_pool(x.transpose(1, 2, 3, 0), kernel)
            active = self.activation(pooled + bias[None, None, :, None])
            return jax.lax.optimization_barrier(active).transpose(3, 0, 1, 2)
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
        return self.activation(nn.max_pool(x, (2, 2), (2, 2)) + bias[None, None, None])


def _one_each(rates: Any, count: int, layer: str) -> Sequence[ArrayLike]:
    if not isinstance(rates, tuple | list) and np.ndim(rates) != 1:
        return [rates] * max(count, 1)  # a rate is checked even if no layer uses it
    if len(rates) != count:
        raise ValueError(f"dropout needs a rate per {layer}: {count} of them, not {len(rates)}")
    return rates
