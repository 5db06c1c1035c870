"""Penalties: `penalty(context)` gives a scalar that is added to the mean data loss.

Outside the engine, call one with what it penalises: `penalties.l2(1e-4)(params)`.
"""

from jreg.penalties.activations import activation_l1, contractive, kl_sparsity
from jreg.penalties.base import Penalty
from jreg.penalties.norms import elastic_net, group_lasso, l1, l2
from jreg.penalties.tying import tie_to, tie_to_start, tie_together

__all__ = [
    "Penalty",
    "activation_l1",
    "contractive",
    "elastic_net",
    "group_lasso",
    "kl_sparsity",
    "l1",
    "l2",
    "tie_to",
    "tie_to_start",
    "tie_together",
]
