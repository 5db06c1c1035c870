"""PNG files of 8 or 16 bits, with all that says how to show their pixels."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np

MOST_PIXELS = 100_000_000
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER_END = 33
_KEPT = (b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP", b"pHYs", b"eXIf", b"tEXt", b"zTXt", b"iTXt")


class Picture(NamedTuple):
    colours: np.ndarray  # [height, width, 1 or 3], of uint8 or uint16
    alpha: np.ndarray  # [height, width, 0 or 1]
    chunks: bytes  # the colour profile, resolution, orientation and text

    def with_colours(self, values: np.ndarray) -> Picture:
        """With `values` on the same scale, rounded and clipped."""
        dtype = self.colours.dtype
        return self._replace(colours=values.round().clip(0, np.iinfo(dtype).max).astype(dtype))

    def encode(self) -> bytes:
        plain = bytes(imagecodecs.png_encode(np.concatenate([self.colours, self.alpha], axis=2)))
        return plain[:_HEADER_END] + self.chunks + plain[_HEADER_END:]


def read(file: Path) -> Picture:
    """Palettes become colours, and fewer than 8 bits become 8."""
    data = file.read_bytes()
    if not data.startswith(_SIGNATURE) or len(data) < _HEADER_END:
        raise ValueError(f"{file} is not a PNG file")
    width, height = struct.unpack_from(">II", data, 16)
    if width * height > MOST_PIXELS:
        raise ValueError(f"{file} has {width}×{height} pixels, and the limit is {MOST_PIXELS:,}")
    chunks = list(_chunks(data))
    if any(chunk[4:8] == b"acTL" for chunk in chunks):
        raise ValueError(f"{file} is an animation: give one frame")
    try:
        pixels = imagecodecs.png_decode(data).reshape(height, width, -1)
    except (imagecodecs.PngError, ValueError) as error:
        raise ValueError(f"{file} is damaged: {error}") from None
    colours, alpha = np.split(pixels, [1 if pixels.shape[2] < 3 else 3], axis=2)
    return Picture(colours, alpha, b"".join(chunk for chunk in chunks if chunk[4:8] in _KEPT))


def _chunks(data: bytes) -> Iterator[bytes]:
    start = len(_SIGNATURE)
    while start < len(data) and data[start + 4 : start + 8] != b"IEND":
        end = start + 12 + int.from_bytes(data[start : start + 4])
        yield data[start:end]
        start = end
