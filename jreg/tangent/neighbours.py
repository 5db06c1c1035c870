"""Nearest neighbours by tangent distance, from inner products alone.

Six of an image's tangents are linear in it. So their products with a query's vectors are the
image's own products with those vectors under the adjoint maps, and the tangents are never stored.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import blocks, checks, parallel
from jreg.numerics import inverse, safe_sqrt, with_full_precision
from jreg.tangent import images
from jreg.tangent.directions import orthonormal
from jreg.tangent.distances import check_sides

_NOVEL = 2e-5  # the least share of a tangent's squared length that must be new


class Neighbours(NamedTuple):
    """Both are [query, k], nearest first."""

    distances: jax.Array
    indices: jax.Array


class _Frame(NamedTuple):
    """Images are held as (image - shift) / unit, so that no product overflows or cancels."""

    shift: Any
    unit: Any


class _Stored(NamedTuple):
    smooth: Any  # [row, pixel]
    thickness: Any
    gram: Any  # [row, 8, 8], of the seven tangents and then the image


class Index:
    """Images [row, height, width], with or without channels, made ready to be searched.

    It holds two floats for each of their pixels. Source: Simard et al. 1998.
    """

    def __init__(self, train_images: ArrayLike, smoothing: float = images.SMOOTHING) -> None:
        given = images.checked("the training images", train_images)
        if not len(given):
            raise ValueError("there are no training images")
        self.shape, self.smoothing = given.shape[1:], images.radius(smoothing)
        sample, spread = given[:: -(-len(given) // 1024)], given.max() - given.min()
        self._frame = _Frame(sample.mean(), spread + (spread == 0))
        size = min(blocks.rows_in_block(len(given), 8 * given[0].size), _rounded(len(given)))

        def store(block: Any) -> _Stored:
            return _store(self.smoothing, self._frame, block)

        self._stored = jax.device_put(blocks.mapped(store, given, size))

    def __len__(self) -> int:
        return len(self._stored.smooth)

    def search(
        self, test_images: ArrayLike, k: int = 1, *, sides: int = 2, candidates: int | None = 100
    ) -> Neighbours:
        """The k nearest by `distance`, among the `candidates` that are nearest without tangents.

        With None, all are candidates. With one of the `sides`, only the test image slides.
        """
        given = images.checked("the test images", test_images)
        if given.shape[1:] != self.shape:
            raise ValueError(f"test images are {given.shape[1:]}, but training ones {self.shape}")
        checks.count("k", k)
        checks.count("candidates", len(self) if candidates is None else candidates)
        check_sides(sides)
        if k > len(self):
            raise ValueError(f"k is {k}, but there are only {len(self)} training images")
        if not len(given):
            return Neighbours(jnp.zeros((0, k)), jnp.zeros((0, k), jnp.int32))
        count = min(max(candidates or len(self), k), len(self)) if sides else k
        budget = 2**23 if parallel.on_cpu() else 2**28
        elements = max(len(self), 256 * count, 64 * math.prod(self.shape))
        size = min(_rounded(budget // elements + 2) // 2, _rounded(len(given)))
        settings = self.smoothing, k, sides, count

        def search(block: Any) -> Neighbours:
            return _search(settings, self._frame, self._stored, block)

        return jax.device_put(blocks.mapped(search, given, size, self._stored))


def nearest(
    train_images: ArrayLike,
    test_images: ArrayLike,
    k: int = 1,
    *,
    sides: int = 2,
    smoothing: float = images.SMOOTHING,
    candidates: int | None = 100,
) -> jax.Array:
    """The indices [test, k] of the training images that are nearest by tangent `distance`.

    This is `Index.search`, which explains the rest. Source: Simard, LeCun and Denker 1993.
    """
    index = Index(train_images, smoothing)
    return index.search(test_images, k, sides=sides, candidates=candidates).indices


def _rounded(count: int) -> int:
    """The next power of 2. Few sizes make few programs."""
    return 1 << (count - 1).bit_length()


def _vectors(smoothing: float, frame: _Frame, block: jax.Array) -> jax.Array:
    """The seven tangents and then the smoothed image: [row, 8, ...]."""
    smooth = images.smoothed((block - frame.shift) / frame.unit, smoothing)
    return jnp.concatenate([images.vectors(smooth, 0), smooth[:, None]], 1)


@blocks.Compiled
@with_full_precision
def _store(smoothing: float, frame: _Frame, block: jax.Array) -> _Stored:
    flat = _vectors(smoothing, frame, block).reshape(len(block), 8, -1)
    return _Stored(flat[:, 7], flat[:, 6], flat @ flat.mT)


@blocks.Compiled
@with_full_precision
def _search(settings: Any, frame: _Frame, stored: _Stored, block: jax.Array) -> Neighbours:
    smoothing, k, sides, count = settings
    own = _vectors(smoothing, frame, block).astype(stored.smooth.dtype)
    flat = own[:, 7].reshape(len(block), -1)
    closeness = 2 * jnp.inner(flat, stored.smooth) - stored.gram[None, :, 7, 7]
    chosen = jax.lax.top_k(closeness, count)[1]
    own = own.at[:, :7].set(orthonormal(own[:, :7]) if sides else 0)

    def products(query: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return _products(stored, *query)

    across, gaps = jax.lax.map(products, (own, chosen), batch_size=None if parallel.on_cpu() else 0)
    mine = jnp.einsum("qvp,qp->vq", own.reshape(len(block), 8, -1), flat)[..., None]
    gram = stored.gram[chosen].transpose(2, 3, 0, 1)
    squares = _remainders(across.transpose(1, 2, 0, 3), gram, mine, gaps, sides)
    least, places = jax.lax.top_k(-squares, k)
    distances = safe_sqrt(jnp.maximum(-least, 0)) * frame.unit
    return Neighbours(distances, jnp.take_along_axis(chosen, places, 1))


def _products(stored: _Stored, own: jax.Array, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For one query: [a candidate's 8 vectors, its own 8, candidate], and the squared gaps."""
    flat, smooth = own.reshape(8, -1), stored.smooth[chosen]
    adjoints = jnp.concatenate([images.adjoint(own).reshape(48, -1), flat])
    linear, thick = jnp.inner(adjoints, smooth), jnp.inner(flat, stored.thickness[chosen])
    affine = linear[:48].reshape(8, 6, -1).swapaxes(0, 1)
    return jnp.concatenate([affine, thick[None], linear[None, 48:]]), (
        (smooth - flat[7:]) ** 2
    ).sum(1)


def _remainders(
    across: jax.Array, gram: jax.Array, mine: jax.Array, gaps: jax.Array, sides: int
) -> jax.Array:
    """Squared distances, by eliminating each tangent from the Gram matrix of T_b and d = a - b.

    The query a has orthonormal tangents Q, and `mine` are its vectors' products with it. The last
    two axes are [query, candidate].
    """
    on_own = jnp.concatenate([across[:7, :7], (mine[:7] - across[7, :7])[None]])  # with Q
    if sides < 2:
        return gaps - (on_own[7] ** 2).sum(0)
    edge = across[:7, 7] - gram[:7, 7]
    matrix = gram.at[:7, 7].set(edge).at[7, :7].set(edge).at[7, 7].set(gaps)
    matrix -= sum(on_own[:, None, at] * on_own[None, :, at] for at in range(7))
    for at in range(7):
        weight = inverse(jnp.where(matrix[0, 0] > _NOVEL * gram[at, at], matrix[0, 0], 0))
        rest = matrix[1:, 1:] - matrix[1:, :1] * matrix[:1, 1:] * weight[None, None]
        matrix = jax.lax.optimization_barrier(rest)
    return matrix[0, 0]
