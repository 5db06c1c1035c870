"""Dropout as pure functions. A rate is the probability of dropping, and may be traced."""

from jreg.dropout.averaging import Means, exact_means, sampled_means
from jreg.dropout.noise import channel, classic, dropconnect, gaussian, inverted, mask, scaled

__all__ = [
    "Means",
    "channel",
    "classic",
    "dropconnect",
    "exact_means",
    "gaussian",
    "inverted",
    "mask",
    "sampled_means",
    "scaled",
]
