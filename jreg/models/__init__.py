"""Linen modules whose rates may be traced, so that they sweep without recompiling."""

from jreg.models.contractive import ContractiveAutoencoder
from jreg.models.embeddings import Bag, PiecewiseLinear
from jreg.models.k_sparse import KSparseAutoencoder
from jreg.models.layers import Dense, TreeOutput
from jreg.models.networks import CNN, MLP
from jreg.models.noise import DropConnect, Dropout
from jreg.models.radial import RBFOutput
from jreg.models.sharing import Autoencoder, BatchEnsemble, TiedDense

__all__ = [
    "CNN",
    "MLP",
    "Autoencoder",
    "Bag",
    "BatchEnsemble",
    "ContractiveAutoencoder",
    "Dense",
    "DropConnect",
    "Dropout",
    "KSparseAutoencoder",
    "PiecewiseLinear",
    "RBFOutput",
    "TiedDense",
    "TreeOutput",
]
