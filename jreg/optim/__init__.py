"""Optimisers and constraints, as Optax gradient transformations."""

from jreg.optim.constraints import max_norm, proximal_l1, weight_decay
from jreg.optim.curvature import hessian, hvp
from jreg.optim.first_order import adagrad, adam, momentum, nesterov, rmsprop, sgd
from jreg.optim.newton_methods import newton, newton_cg
from jreg.optim.plateau import reduce_on_plateau
from jreg.optim.quasi_newton import bfgs, lbfgs

__all__ = [
    "adagrad",
    "adam",
    "bfgs",
    "hessian",
    "hvp",
    "lbfgs",
    "max_norm",
    "momentum",
    "nesterov",
    "newton",
    "newton_cg",
    "proximal_l1",
    "reduce_on_plateau",
    "rmsprop",
    "sgd",
    "weight_decay",
]
