"""Sparse coding and dictionary learning.

A dictionary is [atom, feature], signals are [row, feature], and codes are [row, atom]. Solvers and
learners use every core when they are called, and also work under `jit` and `vmap`.
"""

from jreg.sparse.constrained import basis_pursuit
from jreg.sparse.denoising import denoise
from jreg.sparse.dictionaries import Learned, dct
from jreg.sparse.greedy import iht, matching_pursuit, weak_matching_pursuit
from jreg.sparse.inpainting import inpaint
from jreg.sparse.k_svd import ksvd
from jreg.sparse.l1 import feature_sign, lasso
from jreg.sparse.lagrange import alternation
from jreg.sparse.noise import noise_level
from jreg.sparse.orthogonal import omp, thresholding
from jreg.sparse.reweighting import irls
from jreg.sparse.solution import Solution
from jreg.sparse.streaming import online

__all__ = [
    "Learned",
    "Solution",
    "alternation",
    "basis_pursuit",
    "dct",
    "denoise",
    "feature_sign",
    "iht",
    "inpaint",
    "irls",
    "ksvd",
    "lasso",
    "matching_pursuit",
    "noise_level",
    "omp",
    "online",
    "thresholding",
    "weak_matching_pursuit",
]
