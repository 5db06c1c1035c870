"""Hyperparameter search: rounds of populations, on programs that are compiled once."""

from jreg.search.bayesian import Bayesian
from jreg.search.found import Search
from jreg.search.spaces import choice, integer, log_uniform, uniform
from jreg.search.strategies import CoarseToFine, Halving, QuasiRandom, Random
from jreg.search.tuning import tune

__all__ = [
    "Bayesian",
    "CoarseToFine",
    "Halving",
    "QuasiRandom",
    "Random",
    "Search",
    "choice",
    "integer",
    "log_uniform",
    "tune",
    "uniform",
]
