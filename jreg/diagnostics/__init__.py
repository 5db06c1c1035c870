"""Checks on one recipe, worth making before a population of it is trained."""

from jreg.diagnostics.checkup import Checkup, Finding, check
from jreg.diagnostics.gradients import check_gradients

__all__ = ["Checkup", "Finding", "check", "check_gradients"]
