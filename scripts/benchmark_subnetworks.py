"""Time the mean prediction of sampled dropout sub-networks, beside loops in PyTorch."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import numpy as np
import torch
from timing import machine, print_table, race, rounds_option

from jreg import models, subnetworks

# widths, input dropout, rows, sub-networks
CASES = [
    ((16, 64, 64, 26), 0.0, 100, 5000),
    ((784, 256, 256, 10), 0.2, 1, 5000),
    ((784, 256, 256, 10), 0.2, 100, 2000),
    ((784, 256, 256, 10), 0.0, 2000, 100),
    ((784, 1024, 1024, 2048, 10), 0.2, 500, 50),
]


def with_jreg(widths: tuple[int, ...], rate: float, x: np.ndarray, count: int) -> Callable[[], Any]:
    model = models.MLP(hidden=widths[1:-1], outputs=widths[-1], dropout=0.5, input_dropout=rate)
    variables = model.init(jax.random.key(0), x)
    return lambda: subnetworks.sample(jax.random.key(1), model, variables, x, count)


def with_torch(
    widths: tuple[int, ...], rate: float, x: np.ndarray, count: int, rows_at_once: int
) -> Callable[[], Any]:
    """A loop over sub-networks, or over as many at a time as make up `rows_at_once` rows."""
    layers: list[torch.nn.Module] = [torch.nn.Dropout(rate)] if rate else []
    for pair in pairwise(widths):
        layers += [torch.nn.Linear(*pair), torch.nn.ReLU(inplace=True), torch.nn.Dropout(0.5)]
    model, copies = torch.nn.Sequential(*layers[:-2]), max(1, rows_at_once // len(x))
    inputs = torch.from_numpy(x).repeat(copies, 1)

    @torch.inference_mode()
    def run() -> torch.Tensor:
        total = torch.zeros(len(inputs), widths[-1])
        for _ in range(count // copies):
            total += model(inputs).softmax(1)
        return total.reshape(copies, len(x), -1).sum(0) / count

    return run


def main() -> None:
    rounds = rounds_option(__doc__, 3)
    print(machine("torch"), "\n")
    rows = []
    for widths, rate, length, count in CASES:
        x = np.random.default_rng(0).standard_normal((length, widths[0]), np.float32)
        contenders = {
            "jreg": with_jreg(widths, rate, x, count),
            "loop": with_torch(widths, rate, x, count, 1),
            "batched": with_torch(widths, rate, x, count, 1000),
        }
        ours, *peers = race(contenders, rounds).values()
        cells = [f"{ours.warm:.2f} s", f"{ours.cold:.2f} s"]
        cells += [f"{peer.warm / ours.warm:.1f}x" for peer in peers]
        rows.append(["-".join(map(str, widths)), rate, f"{length:,} × {count:,}", *cells])
    header = ["Network", "Input dropout", "Rows × sub-networks", "jreg", "Cold", "Loop", "Batched"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
