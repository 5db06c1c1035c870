"""Early stopping as L2 on a quadratic, and the two ways of retraining.

Goodfellow, Bengio and Courville 2016, "Deep Learning", section 7.8.
"""

from typing import Any

import flax.linen as nn
import numpy as np

import jreg
from jreg import losses, models, optim
from jreg.reproducing import Writeup, read_images, row_errors

QUICK = {"rows": 5_000, "width": 128, "epochs": 40, "seeds": 10}
FULL = {"rows": 50_000, "width": 128, "epochs": 30, "seeds": 10}

RATE, STEPS = 0.01, (1, 3, 10, 30, 100, 300, 1000)


def linear(h: Any) -> jreg.Recipe:
    model = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)
    return jreg.Recipe(model=model, loss=losses.squared, optimizer=optim.sgd(RATE))


def nearest_ridge(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of `STEPS`: the λ whose solution is nearest to the weights, and how far that is."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((200, 50)) * np.geomspace(1, 0.01, 50)
    y = x @ rng.standard_normal(50) + 0.3 * rng.standard_normal(200)
    members = jreg.population(jreg.grid(epochs=STEPS))
    run = jreg.fit(linear, members, x, y, epochs=1, batch_size=None)
    stopped = np.array([run.variables(i)["params"]["kernel"][:, 0] for i in range(len(run))])
    strengths = np.geomspace(1e-3, 1e3, 1000)
    hessians = 2 * x.T @ x / len(x) + strengths[:, None, None] * np.eye(50)
    ridge = np.linalg.solve(hessians, 2 * x.T @ y / len(x))
    gaps = np.linalg.norm(stopped[:, None] - ridge, axis=2)
    return strengths[gaps.argmin(1)], gaps.min(1) / np.linalg.norm(stopped, axis=1)


def network(h: Any) -> jreg.Recipe:
    model = models.MLP(hidden=(h["width"],), outputs=h["classes"])
    return jreg.Recipe(model=model, loss=losses.cross_entropy, optimizer=optim.adam(1e-3))


def study(source: str = "mnist", *, rows: int, width: int, epochs: int, seeds: int) -> Writeup:
    data = read_images(source, rows)
    strengths, gaps = np.swapaxes([nearest_ridge(seed) for seed in range(seeds)], 0, 1)
    members = jreg.population([{"width": width, "classes": data.classes}], seeds=seeds)
    stopped = jreg.fit(network, members, *data.train, epochs=epochs, valid=data.valid, patience=5)
    runs = {
        "early stopping": stopped,
        "restart on all rows": jreg.refit(stopped, *data.untested, strategy="restart"),
        "continue on all rows": jreg.refit(stopped, *data.untested, strategy="continue"),
    }

    found = Writeup(
        f"""Gradient descent from 0 on a least-squares problem is compared with every L2 solution,
        and the nearest is within {gaps.mean(0).max():.0%} of it. The book derives λ ≈ 1 / (rate ×
        steps) only for curvatures that are small beside λ, so the product drifts from 1 as the
        steps grow. Then a network of {width} hidden units stops early on {data}, and is retrained
        in the book's two ways, for which it gives no figures.""",
        panels=2,
    )
    products = {f"steps = {n:,}": RATE * n * s for n, s in zip(STEPS, strengths.T, strict=True)}
    found.add("λ × rate × steps", products, dict.fromkeys(products, 1), over="problems")
    quadratic, retrained = found.axes
    quadratic.set(xlabel="steps", ylabel="λ", xscale="log", yscale="log")
    found.curve(quadratic, STEPS, strengths, "the nearest L2 solution")
    found.curve(quadratic, STEPS, [1 / (RATE * np.array(STEPS))], "1 / (rate × steps)")
    scores = {name: row_errors(run, data.test, by="setting")[0] for name, run in runs.items()}
    found.add("Test error, %", scores, baseline="early stopping", ax=retrained)
    return found
