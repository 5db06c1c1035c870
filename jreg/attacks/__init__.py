"""Adversarial attacks: each gives inputs within `epsilon` of `x`, and within `bounds`.

They take `apply`, a function from a batch [row, ...] to logits [row, class], or an `Ensemble`;
clean inputs x [row, ...]; and labels y [row]. Each row's logits must depend on that row alone.

    epsilon: the radius, in the units of `x`: one number, or one for each row.
    bounds: (low, high), as numbers or for each feature. They may be infinite.
    norm: "inf" or "2".
    loss: "cross_entropy", "margin", or a function `loss(outputs, y)` to raise, a value per row.
    targeted: whether y is the class to reach, and not the one to leave.
    abstains: whether the last output means "no answer", which is no success for an attack.
    samples: how many draws to average, if `apply` takes a `key`.
"""

from jreg.attacks.automatic import auto_pgd
from jreg.attacks.ball import direction, project
from jreg.attacks.black_box import Transfer, transfer
from jreg.attacks.evaluation import WorstCase, worst_case
from jreg.attacks.gradient import fgsm, iterative, pgd
from jreg.attacks.queries import square
from jreg.attacks.subject import Subject

__all__ = [
    "Subject",
    "Transfer",
    "WorstCase",
    "auto_pgd",
    "direction",
    "fgsm",
    "iterative",
    "pgd",
    "project",
    "square",
    "transfer",
    "worst_case",
]
