"""Losses: `loss(outputs, targets)` gives a value per row, and never broadcasts."""

from jreg.losses.base import Loss, identity, per_member
from jreg.losses.binning import Bins, binned
from jreg.losses.classification import cross_entropy, cross_entropy_with, hinge, squared_hinge
from jreg.losses.hierarchy import NodeLogits, hierarchical
from jreg.losses.multilabel import logistic
from jreg.losses.regression import absolute, gaussian, gaussian_moments, huber, squared
from jreg.losses.trees import Tree

__all__ = [
    "Bins",
    "Loss",
    "NodeLogits",
    "Tree",
    "absolute",
    "binned",
    "cross_entropy",
    "cross_entropy_with",
    "gaussian",
    "gaussian_moments",
    "hierarchical",
    "hinge",
    "huber",
    "identity",
    "logistic",
    "per_member",
    "squared",
    "squared_hinge",
]
