"""A user's image, checked and put on a standard scale, and the way back."""

from typing import Any

import numpy as np

from jreg import arrays, checks
from jreg.sparse.dictionaries import dct


class Image:
    """An array [height, width] or [height, width, channel], known where the `mask` is true.

    Attributes:
        pixels: [height, width, channel], from 0 to 1.
        known: [height, width].
        scale: what 1 stands for.
    """

    def __init__(self, image: Any, mask: Any = None) -> None:
        if checks.is_traced(image) or checks.is_traced(mask):
            raise ValueError("images are restored on the host: call this outside jit and vmap")
        image = np.asarray(arrays.numbers("the image", image))
        if not image.size or image.ndim not in (2, 3) or image.shape[2:] > (4,):
            raise ValueError(
                "the image must be [height, width], or [height, width, channel] with up to 4 "
                f"channels, not of shape {image.shape}"
            )
        self._shape, self._masked = image.shape, mask is not None
        self.known = _known(mask, image.shape[:2])
        dtype = np.result_type(image, np.float32)
        self._given = pixels = image.reshape(*image.shape[:2], -1).astype(dtype)
        pixels[~self.known] = pixels[np.unravel_index(self.known.argmax(), self.known.shape)]
        arrays.finite("the image", pixels.reshape(len(pixels), -1))
        if (pixels == pixels[..., :1]).all():  # grey, saved as colour: its noise is in one plane
            pixels = pixels[..., :1]
        self._low, self.scale = pixels.min(), float(np.ptp(pixels)) or 1.0
        self.pixels = ((pixels - self._low) / self.scale).astype(np.float32, copy=False)
        self._rotation = np.asarray(dct(pixels.shape[2], pixels.shape[2]), np.float32)

    def planes(self) -> np.ndarray:
        """The brightness, then differences of colour. The rotation leaves white noise as it is."""
        return np.einsum("hwc,pc->phw", self.pixels, self._rotation, order="C")

    def merged(self, planes: list[np.ndarray]) -> np.ndarray:
        """The pixels that have these `planes`."""
        return np.stack(planes, axis=2) @ self._rotation

    def restored(self, pixels: np.ndarray | None = None) -> np.ndarray:
        """The image in its own shape and scale, with new `pixels` except where a mask knew them."""
        result = self._given.copy()
        if pixels is not None:
            new = pixels.astype(result.dtype) * self.scale + self._low
            np.copyto(result, new, where=~self.known[..., None] if self._masked else True)
        return result.reshape(self._shape)


def _known(mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    if mask is None:
        return np.ones(shape, bool)
    mask = np.asarray(arrays.numbers("mask", mask))
    if mask.shape != shape:
        raise ValueError(f"mask must have the image's shape, {shape}, not {mask.shape}")
    if not mask.any():
        raise ValueError("mask is true where a pixel is known, but no pixel is")
    return mask != 0
