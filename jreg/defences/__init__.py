"""Training against attacks: transforms, penalties and a metric for a `Recipe`.

A radius is in the inputs' raw units, and may be traced. If `fit` has an `encoding` that scales the
inputs, give its `x_scale` as `scale`.
"""

from jreg.defences.examples import adversarial, noise, robust_accuracy
from jreg.defences.smoothness import dealt, input_gradient, virtual_adversarial

__all__ = [
    "adversarial",
    "dealt",
    "input_gradient",
    "noise",
    "robust_accuracy",
    "virtual_adversarial",
]
