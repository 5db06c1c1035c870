"""Tangent methods: the directions in which an input may move without changing its class.

Images are [row, height, width] or [row, height, width, channel]. Tangents are [row, tangent, ...].
"""

from jreg.tangent.directions import of, orthonormal, singular
from jreg.tangent.distances import distance
from jreg.tangent.images import NAMES, random_affine, vectors, warp
from jreg.tangent.neighbours import Index, nearest
from jreg.tangent.penalty import propagation

__all__ = [
    "NAMES",
    "Index",
    "distance",
    "nearest",
    "of",
    "orthonormal",
    "propagation",
    "random_affine",
    "singular",
    "vectors",
    "warp",
]
