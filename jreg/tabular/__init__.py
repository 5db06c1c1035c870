"""A table in, a calibrated ensemble out. The command line and the estimators both call this."""

from jreg.tabular.fitting import fit
from jreg.tabular.model import Model, load

__all__ = ["Model", "fit", "load"]
