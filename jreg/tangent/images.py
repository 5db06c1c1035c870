"""Small changes to images: their tangents, and the affine changes themselves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jreg import arrays, checks
from jreg.numerics import widened

NAMES = ("shift across", "shift down", "rotation", "scale", "stretch", "skew", "thickness")
SMOOTHING = 0.5


def vectors(images: ArrayLike, smoothing: float = SMOOTHING) -> jax.Array:
    """The seven tangents in `NAMES`, [row, 7, ...], of images after Gaussian `smoothing` in pixels.

    With slopes p across and q down, at x, y from the centre, they are p, q, x q - y p, x p + y q,
    x p - y q, y p + x q and p² + q². The first six are the derivatives of `warp`. Beyond its edges,
    an image repeats them. Source: Simard et al. 1998.
    """
    return _vectors(checked("images", images), radius(smoothing))


def warp(images: ArrayLike, parameters: ArrayLike) -> jax.Array:
    """Images read at A (x, y) + shift, from their centres, by bilinear interpolation.

    `parameters`, [6] or [row, 6], are the first six of `NAMES`: shifts in pixels, an angle in
    radians, a log scale s, a stretch a and a skew b. A = eˢ rotation [[1 + a, b], [b, 1 - a]].
    """
    images, parameters = checked("images", images), widened(parameters)
    if parameters.shape not in ((6,), (len(images), 6)):
        raise ValueError(f"parameters must be [6] or [{len(images)}, 6], not {parameters.shape}")
    return _warp(images, jnp.broadcast_to(parameters, (len(images), 6)))


def random_affine(
    amount: ArrayLike = 1.0,
    *,
    shift: ArrayLike = 0.07,
    rotation: ArrayLike = 0.2,
    scale: ArrayLike = 0.1,
    shear: ArrayLike = 0.1,
) -> Callable[[jax.Array, Any, Any], Any]:
    """The transform that gives each image a `warp`, uniform within ± `amount` times these limits.

    The `shift` is a share of the image's side. Source: Simard, Steinkraus and Platt 2003.
    """
    limits = {"amount": amount, "shift": shift, "rotation": rotation, "scale": scale}
    for name, limit in (limits | {"shear": shear}).items():
        checks.non_negative(name, limit)

    def random_affine(key: jax.Array, apply: Any, batch: Any) -> Any:
        rows, height, width = checked("the inputs of random_affine", batch.x).shape[:3]
        most = amount * jnp.array([[shift * width, shift * height, rotation, scale, shear, shear]])
        draws = jax.random.uniform(key, (rows, 6), minval=-1, maxval=1)
        return batch._replace(x=warp(batch.x, most * draws))

    return random_affine


def checked(name: str, images: Any) -> Any:
    images = arrays.floats(name, images)
    if images.ndim not in (3, 4) or 0 in images.shape[1:]:
        raise ValueError(
            f"{name} must be [row, height, width] or [row, height, width, channel], "
            f"not shape {images.shape}"
        )
    arrays.finite(name, images)
    return images


def radius(smoothing: float) -> float:
    checks.non_negative("smoothing", smoothing)
    return float(smoothing)


def smoothed(images: jax.Array, smoothing: float) -> jax.Array:
    """Images after a Gaussian blur with this standard deviation."""
    reach = np.arange(1, int(4 * smoothing + 0.5) + 1)
    taps = np.exp(-0.5 * (reach / (smoothing or 1)) ** 2)
    taps /= 1 + 2 * taps.sum()
    for axis in (1, 2) if reach.size else ():
        # Each pixel takes in the steps between its neighbours, so what is flat stays exactly so.
        size = images.shape[axis]
        apart: Any = np.arange(size - 1) - np.arange(size)[:, None]
        tails = np.append(np.cumsum(taps[::-1])[::-1], np.zeros(size))
        shares = np.where(apart < 0, -tails[abs(apart + 1)], tails[abs(apart)])
        images = images + _along(shares, jnp.diff(images, axis=axis), axis)
    return images


def slopes(images: jax.Array) -> list[jax.Array]:
    """Central differences across and down."""

    def difference(size: int) -> np.ndarray:
        edged = np.eye(size)[np.arange(-1, size + 1).clip(0, size - 1)]
        return (edged[2:] - edged[:-2]) / 2

    return [_along(difference(images.shape[axis]), images, axis) for axis in (2, 1)]


def adjoint(planes: jax.Array) -> jax.Array:
    """The transposes of the six linear maps from an image to its affine tangents, on `planes`.

    Those are shaped as images, and the result is [row, 6, ...].
    """
    flows = [(planes[:, None] * flow).reshape(-1, *planes.shape[1:]) for flow in _flows(planes)]
    (found,) = jax.linear_transpose(slopes, flows[0])(flows)
    return found.reshape(len(planes), 6, *planes.shape[1:])


@functools.partial(jax.jit, static_argnums=1)
def _vectors(images: jax.Array, smoothing: float) -> jax.Array:
    p, q = (slope[:, None] for slope in slopes(smoothed(images, smoothing)))
    across, down = _flows(images)
    return jnp.concatenate([across * p + down * q, p**2 + q**2], 1)


def _along(matrix: np.ndarray, images: jax.Array, axis: int) -> jax.Array:
    product = jnp.tensordot(images, matrix.astype(images.dtype), (axis, 1), precision="highest")
    return jnp.moveaxis(product, -1, axis)


def _places(images: jax.Array) -> list[np.ndarray]:
    """Each pixel's y and x, from the centre."""
    shape = (1, *images.shape[1:3], *[1] * (images.ndim - 3))
    return [np.indices(shape, images.dtype)[axis] - (shape[axis] - 1) / 2 for axis in (1, 2)]


def _flows(images: jax.Array) -> list[np.ndarray]:
    """How far each of the six affine changes moves a pixel, across and down: [1, 6, ...]."""
    y, x = _places(images)
    one, zero = np.ones_like(x), np.zeros_like(x)
    return [np.stack([one, zero, -y, x, x, y], 1), np.stack([zero, one, x, y, -y, x], 1)]


@jax.jit
def _warp(images: jax.Array, parameters: jax.Array) -> jax.Array:
    planes = images.reshape(*images.shape[:3], -1)
    _, height, width, _ = planes.shape
    row, column = _places(planes[..., 0])
    across, down, angle, scale, stretch, skew = parameters.T[..., None, None]
    x, y = (1 + stretch) * column + skew * row, skew * column + (1 - stretch) * row
    cos, sin = jnp.exp(scale) * jnp.cos(angle), jnp.exp(scale) * jnp.sin(angle)
    at = sin * x + cos * y + down + (height - 1) / 2, cos * x - sin * y + across + (width - 1) / 2
    read = functools.partial(jax.scipy.ndimage.map_coordinates, order=1, mode="nearest")
    return jax.vmap(jax.vmap(read, (2, None), 2))(planes, at).reshape(images.shape)
