"""Modules in which one kernel serves several purposes."""

from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import checks
from jreg.models.layers import Dense, affine, check_widths
from jreg.models.noise import Dropout


class BatchEnsemble(nn.Module):
    """((x ∘ r_m) W) ∘ s_m + b_m, for members m that share the kernel W.

    Maps [row, in] or [row, member, in] to [row, member, width]. The scales r and s start as random
    signs. Train it with `losses.per_member`. Source: Wen, Tran and Ba 2020.
    """

    width: int
    members: int

    def __post_init__(self) -> None:
        checks.count("members", self.members)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if x.shape[1:-1] not in ((), (self.members,)):
            raise ValueError(f"x must be [row, in] or [row, {self.members}, in], not {x.shape}")
        inputs, outputs = (self.members, x.shape[-1]), (self.members, self.width)
        draw = nn.initializers.lecun_normal()
        kernel = self.param("kernel", draw, (x.shape[-1], self.width), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, outputs, jnp.float32)
        before = self.param("input_scale", jax.random.rademacher, inputs, jnp.float32)
        after = self.param("output_scale", jax.random.rademacher, outputs, jnp.float32)
        scaled = x.reshape(len(x), -1, x.shape[-1]) * before[None]
        return (scaled @ kernel) * after[None] + bias[None]


class TiedDense(nn.Module):
    """x Wᵀ + b, from [row, out] to [row, in], with another layer's kernel W [in, out].

    Call it as `TiedDense()(x, layer)`, once `layer` has been called. Only the bias is its own.
    Source: Vincent et al. 2010.
    """

    @nn.compact
    def __call__(self, x: jax.Array, layer: nn.Module) -> jax.Array:
        if not layer.has_variable("params", "kernel"):
            raise ValueError(f"{layer.name} has no kernel to share: call it before TiedDense")
        kernel = nn.meta.unbox(layer.get_variable("params", "kernel"))
        bias = self.param("bias", nn.initializers.zeros, kernel.shape[:1], jnp.float32)
        return affine(*nn.dtypes.promote_dtype(x, kernel.T, bias))


class Autoencoder(nn.Module, kw_only=True):
    """h ← activation(h W + b) down to the code, then the mirror image, with a linear last layer.

    Maps [row, ...] to the same shape. The encoder's activations are sown as `hidden_<i>`.
    Source: Vincent et al. 2010.

    Attributes:
        hidden: the encoder's widths; the last is the code's.
        tied: whether the decoder's kernels are the encoder's, transposed.
        input_dropout: the rate on the inputs, which makes it a denoising autoencoder.
        activation: an elementwise function.
    """

    hidden: Sequence[int]
    tied: bool = True
    input_dropout: ArrayLike = 0.0
    activation: Callable[[jax.Array], jax.Array] = nn.sigmoid

    def __post_init__(self) -> None:
        check_widths("hidden", self.hidden)
        checks.count("the number of hidden layers", len(self.hidden))
        checks.fraction("input_dropout", self.input_dropout)
        super().__post_init__()

    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        return self._layers(x, train)[1]

    def encode(self, x: jax.Array) -> jax.Array:
        """The code [row, width]: `model.apply(variables, x, method="encode")`."""
        return self._layers(x, False)[0]

    @nn.compact
    def _layers(self, x: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        h, encoder = Dropout(self.input_dropout)(x, train).reshape(len(x), -1), []
        for index, width in enumerate(self.hidden):
            encoder.append((Dense(width), h.shape[-1]))
            h = self.activation(encoder[-1][0](h))
            self.sow("intermediates", f"hidden_{index}", h)
        code = h
        for index, (layer, width) in reversed(list(enumerate(encoder))):
            name = f"Decoder_{index}"
            h = TiedDense(name=name)(h, layer) if self.tied else Dense(width, name=name)(h)
            h = self.activation(h) if index else h
        return code, h.reshape(x.shape)
