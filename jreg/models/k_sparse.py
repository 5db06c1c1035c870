"""An autoencoder whose only nonlinearity is to choose a few units."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jreg import checks
from jreg.models.layers import Dense
from jreg.models.sharing import TiedDense


class KSparseAutoencoder(nn.Module, kw_only=True):
    """z = the k largest of x W + b, with the rest at 0, and then z Wᵀ + c.

    Maps [row, ...] to the same shape, and sows z as `hidden_0`. The atoms are the columns of W, the
    parameter `encoder/kernel`. Source: Makhzani and Frey 2014.

    Attributes:
        hidden: the number of units.
        k: how many of them each row keeps.
    """

    hidden: int
    k: int

    def __post_init__(self) -> None:
        checks.count("hidden", self.hidden)
        checks.count("k", self.k)
        if self.k > self.hidden:
            raise ValueError(f"k is {self.k}, but there are only {self.hidden} hidden units")
        super().__post_init__()

    def setup(self) -> None:
        self.encoder, self.decoder = Dense(self.hidden), TiedDense()

    def __call__(self, x: jax.Array) -> jax.Array:
        code = self.encode(x)
        self.sow("intermediates", "hidden_0", code)
        return self.decoder(code, self.encoder).reshape(x.shape)

    def encode(self, x: jax.Array) -> jax.Array:
        """The code [row, hidden]: `model.apply(variables, x, method="encode")`."""
        units = self.encoder(x.reshape(len(x), -1))
        largest = jax.lax.top_k(jax.lax.stop_gradient(units), self.k)[1]
        return units * jnp.put_along_axis(jnp.zeros_like(units), largest, 1, 1, inplace=False)
