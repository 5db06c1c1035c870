"""Layers that drop units or weights. They draw from the `dropout` stream."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from jreg import checks, dropout
from jreg.models.layers import affine, affine_parameters

UNIT_KINDS = ("inverted", "classic", "gaussian")  # these draw for each unit


class Dropout(nn.Module):
    """The function of `jreg.dropout` that `kind` names, in training; any shape.

    Call it as `Dropout(rate)(x, train=train)`. Outside training it gives x, or x · (1 - rate) if it
    is "classic". Unlike `nn.Dropout`, it takes a traced rate. Source: Srivastava et al. 2014.
    """

    rate: ArrayLike
    kind: str = "inverted"

    def __post_init__(self) -> None:
        checks.fraction("a dropout rate", self.rate)
        checks.choice("the kind of dropout", self.kind, (*UNIT_KINDS, "channel"))
        super().__post_init__()

    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        if is_off(self.rate):
            return x
        if train:
            return getattr(dropout, self.kind)(self.make_rng("dropout"), x, self.rate)
        return dropout.scaled(x, self.rate) if self.kind == "classic" else x


class DropConnect(nn.Module):
    """A `Dense` layer, from [row, in] to [row, width], with `dropout.dropconnect` in training.

    Source: Wan et al. 2013.
    """

    width: int
    rate: ArrayLike
    shared: bool = False

    def __post_init__(self) -> None:
        checks.fraction("a dropout rate", self.rate)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x, kernel, bias = affine_parameters(self, x, (x.shape[-1], self.width))
        if not train or is_off(self.rate):
            return affine(x, kernel, bias)
        key = self.make_rng("dropout")
        return dropout.dropconnect(key, x, kernel, self.rate, shared=self.shared) + bias[None]


def is_off(rate: ArrayLike) -> bool:
    """Whether a rate is known to be 0 already while tracing."""
    return not checks.is_traced(rate) and bool(rate == 0)


def given_input(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> jax.Array:
    """The input in an intercepted call to one of these layers, or to an `nn.Dropout`."""
    return args[0] if args else kwargs["x" if "x" in kwargs else "inputs"]
