"""An autoencoder that knows how sensitive its code is."""

import flax.linen as nn
import jax

from jreg import checks
from jreg.models.layers import Dense
from jreg.models.sharing import TiedDense


class ContractiveAutoencoder(nn.Module, kw_only=True):
    """h = σ(x W + b), and then the logits h Wᵀ + c. Maps [row, ...] to the same shape.

    For `penalties.contractive`, it sows each row's |∂h/∂x|² = Σⱼ (hⱼ (1 - hⱼ))² |Wⱼ|² as
    `contraction`. Train it with `losses.logistic` on inputs in [0, 1]. Source: Rifai et al. 2011.

    Attributes:
        hidden: the number of units.
    """

    hidden: int

    def __post_init__(self) -> None:
        checks.count("hidden", self.hidden)
        super().__post_init__()

    def setup(self) -> None:
        self.encoder, self.decoder = Dense(self.hidden), TiedDense()

    def __call__(self, x: jax.Array) -> jax.Array:
        code = self.encode(x)
        squares = (self.encoder.get_variable("params", "kernel") ** 2).sum(0)
        self.sow("intermediates", "contraction", (code * (1 - code)) ** 2 @ squares)
        return self.decoder(code, self.encoder).reshape(x.shape)

    def encode(self, x: jax.Array) -> jax.Array:
        """The code [row, hidden]: `model.apply(variables, x, method="encode")`."""
        return nn.sigmoid(self.encoder(x.reshape(len(x), -1)))
