"""Time PGD beside Foolbox, and adversarial training beside the same loop in PyTorch.

pgd       40 steps in L∞; Foolbox gets the best of two layouts and three batch sizes
training  Adam, batches of 100; PyTorch has channels last and fused Adam
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import foolbox
import jax
import numpy as np
import timing
import torch
from attack_models import Pooled, as_tensor, in_torch

import jreg
from jreg import attacks, defences, losses, models, optim
from jreg.studies.adversarial import Wong

EPSILON, STEPS, STEP_SIZE, BATCH = 0.3, 40, 0.01, 100
NETWORKS = {
    "784-256-256-10": (models.MLP(outputs=10), (28, 28, 1)),
    "Wong's CNN": (Wong(), (28, 28, 1)),
    "3×3 CNN, 32×32×3": (Pooled(), (32, 32, 3)),
}


def sample(model: Any, shape: tuple[int, ...], rows: int) -> tuple[Any, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x, y = rng.random((rows, *shape), np.float32), rng.integers(10, size=rows)
    return jax.jit(model.init)(jax.random.key(0), x[:1]), x, y


def with_foolbox(variables: Any, x: Any, y: Any, last: bool, batch: int) -> Callable[[], Any]:
    network = in_torch(variables, last).eval().requires_grad_(False)
    model = foolbox.PyTorchModel(network, (0, 1))
    attack = foolbox.attacks.LinfPGD(abs_stepsize=STEP_SIZE, steps=STEPS)
    pairs = list(zip(as_tensor(x, last).split(batch), torch.tensor(y).split(batch), strict=True))
    return lambda: [attack.run(model, *pair, epsilon=EPSILON) for pair in pairs]


def attackers(model: Any, variables: Any, x: Any, y: Any) -> timing.Contenders:
    apply, key = functools.partial(model.apply, variables), jax.random.key(0)

    def ours() -> None:
        attacks.pgd(key, apply, x, y, EPSILON, STEPS, STEP_SIZE, bounds=(0, 1)).block_until_ready()

    ways = list(itertools.product((True, False), {min(n, len(x)) for n in (128, 256, 1024)}))
    trials = {way: with_foolbox(variables, x[: way[1]], y[: way[1]], *way) for way in ways}
    best = min(ways, key=lambda way: min(timing.seconds(trials[way]) for _ in "12") / way[1])
    return {"jreg": ours, "Foolbox": with_foolbox(variables, x, y, *best)}


def pgd_row(name: str, rows: int, rounds: int) -> list[Any]:
    model, shape = NETWORKS[name]
    times = timing.race(attackers(model, *sample(model, shape, rows)), rounds)
    return [name, f"{rows:,}", *compared(times)]


def pgd(rounds: int) -> None:
    sizes = zip(NETWORKS, [(100, 1000, 10_000), (100, 1000), (256,)], strict=True)
    rows = [pgd_row(name, n, rounds) for name, counts in sizes for n in counts]
    timing.print_table(["network", "rows", "jreg, s", "Foolbox, s", "ratio", "jreg cold, s"], rows)


def in_a_loop(variables: Any, x: Any, y: Any, radii: list[float], steps: int) -> Callable[[], Any]:
    x, y, loss = as_tensor(x), torch.tensor(y), torch.nn.functional.cross_entropy

    def train() -> None:
        for epsilon in radii:
            model, size = in_torch(variables), epsilon * (1.25 if steps == 1 else 2.5 / steps)
            optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
            for rows in torch.randperm(len(x)).split(BATCH):
                clean, labels = x[rows], y[rows]
                low, high = (clean - epsilon).clamp_(min=0), (clean + epsilon).clamp_(max=1)
                point = torch.empty_like(clean).uniform_(-epsilon, epsilon).add_(clean).clamp_(0, 1)
                for _ in range(steps):
                    (slope,) = torch.autograd.grad(
                        loss(model(point.requires_grad_()), labels), point
                    )
                    point = point.detach().add_(slope.sign_(), alpha=size).clamp_(low, high)
                optimizer.zero_grad()
                loss(model(point), labels).backward()
                optimizer.step()

    return train


def trainers(
    model: Any, variables: Any, x: Any, y: Any, attack: str, members: int
) -> timing.Contenders:
    radii = np.linspace(EPSILON, 0.1, members).tolist()

    def recipe(h: Any) -> jreg.Recipe:
        return jreg.Recipe(
            model=model,
            loss=losses.cross_entropy,
            optimizer=optim.adam(1e-3),
            transforms=[defences.adversarial(h["epsilon"], (0, 1), attack=attack, share=1)],
        )

    def ours() -> None:
        jreg.fit(
            recipe, jreg.population(jreg.grid(epsilon=radii)), x, y, epochs=1, batch_size=BATCH
        )

    return {
        "jreg": ours,
        "PyTorch": in_a_loop(variables, x, y, radii, 1 if attack == "fast" else 7),
    }


def training_row(name: str, attack: str, members: int, rounds: int) -> list[Any]:
    model, shape = NETWORKS[name]
    rows = sample(model, shape, 10_000 if attack == "fast" else 4_000)
    return [
        name,
        attack,
        members,
        *compared(timing.race(trainers(model, *rows, attack, members), rounds)),
    ]


def training(rounds: int) -> None:
    cases = itertools.product(list(NETWORKS)[:2], ("fast", "pgd"), (1, 4))
    header = ["network", "attack", "radii", "jreg, s", "PyTorch, s", "ratio", "jreg cold, s"]
    timing.print_table(header, [training_row(*case, rounds) for case in cases])


def compared(times: dict[str, timing.Timing]) -> list[str]:
    ours, (_, peer) = times.values()
    return [f"{ours.warm:.3g}", f"{peer:.3g}", f"{peer / ours.warm:.2f}x", f"{ours.cold:.1f}"]


if __name__ == "__main__":
    studies = {study.__name__: study for study in (pgd, training)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(timing.machine("torch", "foolbox"), end="\n\n")
    studies[options.study](options.rounds)
