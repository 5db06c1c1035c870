"""Time populations of CNNs: jreg's beside PyTorch, and a user's `nn.Conv` beside a hand loop.

Two 3×3 convolutions with 2×2 pooling, then a linear layer; Adam; batches of 64.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
import timing

import jreg
from jreg import losses, models, optim

BATCH, STEPS, EPOCHS, CLASSES = 64, 50, 2, 10


class Task(NamedTuple):
    image: tuple[int, int, int]
    channels: tuple[int, ...]
    members: int


TASKS = [
    Task((28, 28, 1), (16, 32), members=4),
    Task((28, 28, 1), (16, 32), members=1),
    Task((32, 32, 3), (32, 64), members=2),
]


class OwnCNN(nn.Module):
    """As a user would write it."""

    channels: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels in self.channels:
            x = nn.relu(nn.max_pool(nn.Conv(channels, (3, 3))(x), (2, 2), (2, 2)))
        return nn.Dense(CLASSES)(x.reshape(len(x), -1))


def batches() -> Any:
    rng = np.random.default_rng(0)
    for _ in range(EPOCHS):
        yield from rng.permutation(STEPS * BATCH).reshape(STEPS, BATCH)


def with_jreg(model: nn.Module, members: int, x: Any, y: Any) -> Callable[[], Any]:
    def recipe(h: Any) -> jreg.Recipe:
        return jreg.Recipe(model=model, loss=losses.cross_entropy, optimizer=optim.adam(1e-3))

    population = jreg.population(seeds=members)
    return lambda: jreg.fit(recipe, population, x, y, epochs=EPOCHS, batch_size=BATCH)


def by_hand(model: nn.Module, members: int, x: Any, y: Any) -> Callable[[], Any]:
    """A jitted step, called from Python for one member after another."""
    optimizer, initialize = optax.adam(1e-3), jax.jit(model.init)

    def loss(variables: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(variables, x), y).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(variables: Any, moments: Any, x: jax.Array, y: jax.Array) -> Any:
        updates, moments = optimizer.update(jax.grad(loss)(variables, x, y), moments)
        return optax.apply_updates(variables, updates), moments

    def train() -> None:
        for seed in range(members):
            variables = initialize(jax.random.key(seed), x[:1])
            moments = optimizer.init(variables)
            for rows in batches():
                variables, moments = step(variables, moments, x[rows], y[rows])
            jax.block_until_ready(variables)

    return train


def with_torch(task: Task, x: Any, y: Any) -> Callable[[], Any]:
    """Channels last and fused Adam, one member after another."""
    import torch

    x, y = torch.from_numpy(x), torch.from_numpy(y)
    height, width, depth = task.image
    features = height * width * task.channels[-1] // 4 ** len(task.channels)

    def train() -> None:
        for _ in range(task.members):
            model = torch.nn.Sequential()
            for a, b in itertools.pairwise((depth, *task.channels)):
                model.append(torch.nn.Conv2d(a, b, 3, padding=1))
                model.extend([torch.nn.MaxPool2d(2), torch.nn.ReLU(inplace=True)])
            model.extend([torch.nn.Flatten(), torch.nn.Linear(features, CLASSES)])
            model.to(memory_format=torch.channels_last)
            optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
            for rows in map(torch.from_numpy, batches()):
                optimizer.zero_grad()
                logits = model(x[rows].permute(0, 3, 1, 2))
                torch.nn.functional.cross_entropy(logits, y[rows]).backward()
                optimizer.step()

    return train


def sample(task: Task) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.random((STEPS * BATCH, *task.image), np.float32)
    return x, rng.integers(CLASSES, size=len(x))


def compare(task: Task, rounds: int, torch: bool) -> list[Any]:
    x, y = sample(task)
    ours, own = models.CNN(channels=task.channels, outputs=CLASSES), OwnCNN(task.channels)
    contenders = {
        "ours": with_jreg(ours, task.members, x, y),
        **({"torch": with_torch(task, x, y)} if torch else {}),
        "own": with_jreg(own, task.members, x, y),
        "hand": by_hand(own, task.members, x, y),
    }
    times = timing.race(contenders, rounds)
    ms = {name: t.warm * 1e3 / (task.members * STEPS * EPOCHS) for name, t in times.items()}

    def beside(peer: str, name: str) -> str:
        return f"{ms[peer]:.2f} ({ms[peer] / ms[name]:.2f}x)" if peer in ms else "-"

    shape = f"{'×'.join(map(str, task.image))}, {task.channels}"
    speeds = f"{ms['ours']:.2f}", beside("torch", "ours"), f"{ms['own']:.2f}", beside("hand", "own")
    return [shape, task.members, *speeds, f"{times['ours'].cold:.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jax-only", action="store_true", help="leave out PyTorch")
    options = parser.parse_args()
    print(timing.machine(*(() if options.jax_only else ("torch",))))
    print("Milliseconds per member and step\n")
    header = ["images, channels", "members", "`models.CNN`", "PyTorch", "own `nn.Conv` in `fit`"]
    rows = [compare(task, options.rounds, not options.jax_only) for task in TASKS]
    timing.print_table([*header, "the same by hand", "`models.CNN` cold, s"], rows)
