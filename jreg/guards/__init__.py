"""A second network in front of a classifier, which stays as it is.

Each gives a model that attacks take, and differentiate right through.
"""

from jreg.guards.detection import Detected, detector
from jreg.guards.purification import Purified, purifier

__all__ = ["Detected", "Purified", "detector", "purifier"]
