"""Running averages of the parameters, for `Recipe(average=...)`.

After each step, θ̄ ← θ̄ + s(t) · (θ - θ̄). An average is the function s. As for a schedule, t is the
number of steps before that one, and may be an array.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jreg import checks

type Average = Callable[[jax.Array], jax.Array]


def exponential(decay: ArrayLike) -> Average:
    """s = (1 - decay) / (1 - decayᵗ⁺¹), so that the parameters of k steps ago weigh decayᵏ.

    The divisor corrects for the start, as in Adam. Source: Kingma and Ba 2015, section 7.2.
    """
    checks.fraction("average", decay)
    return lambda t: (1 - decay) / (1 - jnp.power(decay, t + 1.0))


def uniform(start: ArrayLike = 0) -> Average:
    """s = 1 / max(t + 1 - start, 1): the plain mean over all steps after the first `start`.

    Until then it follows the parameters. Source: Polyak and Juditsky 1992; Izmailov et al. 2018.
    """
    checks.non_negative("the average's start", start)
    return lambda t: 1 / jnp.maximum(t + 1 - jnp.floor(start), 1)
