"""An output layer that has no confidence far from the data."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import checks
from jreg.models.layers import affine, affine_parameters


class RBFOutput(nn.Module):
    """A logit r - mean((x A꜀ + b꜀)²) for each class c, and a last one of 0, which is to abstain.

    Maps [row, in] to [row, classes + 1]. So the layer answers only within a learned ellipsoid
    around some class. Train it with cross-entropy. Sources: Goodfellow, Shlens and Szegedy 2015;
    Zadeh, Hosseini and Sra 2018.

    Attributes:
        classes: their number.
        rank: the number of axes of each ellipsoid.
        reach: r, the mean square at which it abstains.
    """

    classes: int
    rank: int = 16
    reach: ArrayLike = 4.0
    abstains: ClassVar[bool] = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        checks.count("rank", self.rank)
        checks.positive("reach", self.reach)
        gaps = affine(*affine_parameters(self, x, (x.shape[-1], self.classes * self.rank)))
        squares = (gaps.reshape(len(x), self.classes, self.rank) ** 2).mean(2)
        return jnp.pad(self.reach - squares, ((0, 0), (0, 1)))
