"""Checking a gradient against centred differences, in float64."""

from jreg.gradcheck.checking import PrecisionError, check
from jreg.gradcheck.report import Comparison, Report

__all__ = ["Comparison", "PrecisionError", "Report", "check"]
