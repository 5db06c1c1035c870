"""Time jreg's optimisers beside Optax's: an update and its application, on given gradients."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import numpy as np
import optax
from timing import machine, print_table, race, rounds_option

from jreg import optim

PAIRS = {
    "sgd": (optim.sgd(1e-3), optax.sgd(1e-3)),
    "momentum": (optim.momentum(1e-3), optax.sgd(1e-3, 0.9)),
    "nesterov": (optim.nesterov(1e-3), optax.sgd(1e-3, 0.9, nesterov=True)),
    "adagrad": (optim.adagrad(1e-3), optax.adagrad(1e-3)),
    "rmsprop": (optim.rmsprop(1e-3), optax.rmsprop(1e-3, 0.99, eps_in_sqrt=False)),
    "adam": (optim.adam(1e-3), optax.adam(1e-3)),
    "adam, weight_decay": (
        optax.chain(optim.adam(1e-3), optim.weight_decay(1e-4, 1e-3, mask=True)),
        optax.adamw(1e-3),
    ),
    "Optax's adam twice, for the noise": (optax.adam(1e-3), optax.adam(1e-3)),
}
NETWORKS = [(16, 64, 64, 26), (784, 256, 256, 10), (300, 1024, 1024, 1024, 5)]


def steps(optimizer: optax.GradientTransformation, widths: tuple[int, ...]) -> Callable[[], Any]:
    """About 0.2 s of steps in one compiled loop, with two gradients taking turns."""
    rng = np.random.default_rng(0)

    def draw(*lead: int) -> list[dict[str, jax.Array]]:
        shapes = [{"kernel": (i, o), "bias": (o,)} for i, o in pairwise(widths)]
        layers = [
            {k: rng.standard_normal((*lead, *s), np.float32) for k, s in one.items()}
            for one in shapes
        ]
        return jax.device_put(layers)

    params, grads = draw(), draw(2)
    count = int(4e8 / optax.tree.size(params))

    def step(grads: Any, index: jax.Array, carry: Any) -> Any:
        grad = jax.tree.map(lambda both: both[index % 2], grads)
        updates, state = optimizer.update(grad, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    @jax.jit
    def loop(params: Any, grads: Any) -> Any:
        start = params, optimizer.init(params)
        return jax.lax.fori_loop(0, count, functools.partial(step, grads), start)

    return lambda: jax.block_until_ready(loop(params, grads))


def main() -> None:
    rounds = rounds_option(__doc__, 7)
    print(machine("optax"), "\n")
    rows = []
    for name, (ours, theirs) in PAIRS.items():
        races = (
            race({"jreg": steps(ours, w), "optax": steps(theirs, w)}, rounds) for w in NETWORKS
        )
        rows.append([name, *(f"{t['optax'].warm / t['jreg'].warm:.2f}x" for t in races)])
    print_table(["Optax's time over jreg's", *("-".join(map(str, w)) for w in NETWORKS)], rows)


if __name__ == "__main__":
    main()
