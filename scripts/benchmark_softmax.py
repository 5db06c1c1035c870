"""Time the hierarchical softmax beside the full one: loss and gradient, then a step of `fit`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from timing import machine, print_table, race, rounds_option

import jreg
from jreg import losses, models, optim

CALLS = 3
# classes, features, rows in a batch
SHAPES = [(50_000, 128, 256), (50_000, 64, 64), (50_000, 256, 128), (50_000, 512, 1024)]
SHAPES += [(5_000, 128, 256), (500_000, 128, 256)]


def problem(classes: int, features: int, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features, labels as frequent as words are (Zipf's law), and those frequencies."""
    rng, counts = np.random.default_rng(0), 1 / np.arange(1, classes + 1)
    labels = rng.choice(classes, rows, p=counts / counts.sum()).astype(np.int32)
    return rng.standard_normal((rows, features), np.float32), labels, counts


def gradients(layer: Any, loss: Any, x: np.ndarray, y: np.ndarray) -> Callable[[], Any]:
    """The mean loss, with its dense gradient for the layer's parameters and for its inputs."""
    variables, x, y = jax.device_put((layer.init(jax.random.key(0), x), x, y))
    mode = {"train": True} if isinstance(layer, models.TreeOutput) else {}

    def objective(variables: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return loss(layer.apply(variables, x, **mode), y).mean()

    both = jax.jit(jax.value_and_grad(objective, (0, 1)))

    def run() -> None:
        for _ in range(CALLS):
            jax.block_until_ready(both(variables, x, y))

    return run


def training(model: Any, loss: Any, x: np.ndarray, y: np.ndarray) -> Callable[[], Any]:
    def recipe(h: Any) -> jreg.Recipe:
        return jreg.Recipe(model=model, loss=loss, optimizer=optim.adam(1e-3))

    return lambda: jreg.fit(recipe, jreg.population(seeds=2), x, y, epochs=1, batch_size=256)


def main() -> None:
    rounds = rounds_option(__doc__, 3)
    print(machine("optax"), "\n")
    rows = []
    for classes, features, batch in SHAPES:
        x, y, counts = problem(classes, features, batch)
        trees = {"balanced": losses.Tree.balanced(classes), "huffman": losses.Tree.huffman(counts)}
        dense, nodes = models.Dense(classes), models.TreeOutput(classes - 1)
        times = race(
            {
                "jreg": gradients(dense, losses.cross_entropy, x, y),
                "optax": gradients(dense, optax.softmax_cross_entropy_with_integer_labels, x, y),
                **{n: gradients(nodes, losses.hierarchical(t), x, y) for n, t in trees.items()},
            },
            rounds,
        )
        full = min(times["jreg"].warm, times["optax"].warm)
        cells = [f"{times[n].warm / CALLS * 1e3:.1f} ({full / times[n].warm:.1f}x)" for n in trees]
        rows.append([f"{classes:,}", features, batch, f"{full / CALLS * 1e3:.1f}", *cells])
    print_table(["Classes", "Features", "Rows", "Full, ms", "Balanced", "Huffman"], rows)

    x, y, counts = problem(50_000, 128, 256 * 20)
    tree = losses.Tree.huffman(counts)
    flat = models.MLP(hidden=(128,), outputs=tree.classes)
    nested = models.MLP(hidden=(128,), outputs=tree.nodes, head=models.TreeOutput)
    contenders = {
        "full": training(flat, losses.cross_entropy, x, y),
        "huffman": training(nested, losses.hierarchical(tree), x, y),
    }
    times = race(contenders, rounds)
    print_table(
        ["fit: 2 members, 20 steps of Adam", "Warm, s", "Cold, s"],
        [[name, f"{time.warm:.2f}", f"{time.cold:.2f}"] for name, time in times.items()],
    )


if __name__ == "__main__":
    main()
