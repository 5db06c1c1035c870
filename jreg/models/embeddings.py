"""Layers that give each column of a table a vector."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jreg import checks

_START = 0.1  # small, so that a network begins smooth, and learns the detail that the data has


class PiecewiseLinear(nn.Module):
    """e_j = Σ_k w_jk · (2 clip(bins · u_j - k, 0, 1) - 1) / √bins, for each column j.

    Maps ranks u [row, column] in [0, 1] to [row, column, width]. Each w_jk is the slope of the
    column's vector across one bin. Source: Gorishniy, Rubachev and Babenko 2022.
    """

    bins: int
    width: int

    @nn.compact
    def __call__(self, ranks: jax.Array) -> jax.Array:
        checks.count("bins", self.bins)
        shape = ranks.shape[1], self.width, self.bins
        slopes = self.param("embedding", nn.initializers.normal(_START), shape, jnp.float32)
        # With the rows last, every loop runs over a long axis.
        places = self.bins * ranks.T[:, None, :] - jnp.arange(self.bins)[None, :, None]
        ramps = 2 * jnp.clip(places, 0, 1) - 1
        return jnp.einsum("cwb,cbr->cwr", slopes * self.bins**-0.5, ramps).transpose(2, 0, 1)


class Bag(nn.Module):
    """Σ_i v[t_i] / √n, over a row's n tokens t_i ≥ 0. Maps [row, token] to [row, width].

    A token outside the vocabulary gives NaN. Source: Joulin et al. 2017.
    """

    vocabulary: int
    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        shape = self.vocabulary, self.width
        vectors = self.param("embedding", nn.initializers.normal(_START), shape, jnp.float32)
        present = (tokens >= 0)[..., None]
        found = vectors.at[jnp.maximum(tokens, 0).astype(jnp.int32)].get(mode="fill") * present
        return found.sum(1) * jax.lax.rsqrt(jnp.maximum(present.sum(1, jnp.float32), 1))
