"""Ensembles: ways to combine members' predictions, and measures of what that gains."""

from jreg.ensembles.combining import greedy, mean, vote
from jreg.ensembles.diagnosis import Diagnosis
from jreg.ensembles.ensemble import Ensemble
from jreg.ensembles.measures import calibration, entropy, error_moments, expected_error

__all__ = [
    "Diagnosis",
    "Ensemble",
    "calibration",
    "entropy",
    "error_moments",
    "expected_error",
    "greedy",
    "mean",
    "vote",
]
