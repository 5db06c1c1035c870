"""How well trained models stand up to attacks, with intervals, pictures and a report."""

from jreg.robustness.attacking import attack
from jreg.robustness.outcome import Robustness

__all__ = ["Robustness", "attack"]
