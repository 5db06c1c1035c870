"""Each plot draws on the Matplotlib `ax` that it is given, or on a new one, and returns it."""

from jreg.plots.attacks import adversarial, robustness, tangents, transfer
from jreg.plots.curves import learning_curves
from jreg.plots.dictionaries import atoms
from jreg.plots.ensembles import calibration, ensemble_curve
from jreg.plots.settings import differences, hyperparameter, ranking

__all__ = [
    "adversarial",
    "atoms",
    "calibration",
    "differences",
    "ensemble_curve",
    "hyperparameter",
    "learning_curves",
    "ranking",
    "robustness",
    "tangents",
    "transfer",
]
