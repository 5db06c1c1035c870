"""Optimisers and schedules, each tuned: on a ravine, on images, and L-BFGS against minibatches.

Polyak 1964; Kingma and Ba 2015, "Adam"; Bottou and Bousquet 2008, "The tradeoffs of large scale
learning".
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jreg
from jreg import losses, models, optim, schedules
from jreg.reproducing import Writeup, read_images, row_errors
from jreg.search import log_uniform

QUICK = {"rows": 3_000, "width": 64, "epochs": 10, "trials": 6, "seeds": 3}
FULL = {"rows": 50_000, "width": 100, "epochs": 10, "trials": 6, "seeds": 5}

RATES = {
    "sgd": 3.0,
    "momentum": 1.0,
    "nesterov": 1.0,
    "adagrad": 0.3,
    "rmsprop": 0.03,
    "adam": 0.03,
}
"""The top of each optimiser's range of rates, which spans a factor of 100."""
SCHEDULES = {  # each but the cosine ends at a sixteenth of its first rate
    "step": lambda lr, steps: schedules.step(lr, steps / 5),
    "exponential": lambda lr, steps: schedules.exponential(lr, np.log(16) / steps),
    "inverse time": lambda lr, steps: schedules.inverse_time(lr, 15 / steps),
    "cosine": schedules.cosine,
}
CONDITION, GOAL, MOST_STEPS = 50, 1e-6, 400


def ravine(point: Any) -> Any:
    """A quadratic whose floor runs along the diagonal, where per-coordinate rates cannot help."""
    along, across = point[..., 0] + point[..., 1], point[..., 0] - point[..., 1]
    return (along**2 + CONDITION * across**2) / 4


def descend(name: str, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each start's path [start, step, 2] and its steps to the goal, at the best of a grid."""

    def path(setting: Any, start: Any) -> Any:
        optimizer = getattr(optim, name)(*setting)

        def step(carried: Any, _: None) -> Any:
            point, state = carried
            update, state = optimizer.update(jax.grad(ravine)(point), state, point)
            return (point + update, state), point

        return jax.lax.scan(step, (start, optimizer.init(start)), length=MOST_STEPS)[1]

    axes = [np.geomspace(5e-3, 5, 200)]
    if name in ("momentum", "nesterov", "adam"):
        axes.append(np.linspace(0.5, 0.9, 9))
    grid = [axis.ravel() for axis in np.meshgrid(*axes)]
    paths = jax.jit(jax.vmap(jax.vmap(path, (None, 0)), (0, None)))(grid, starts)
    away = ~(ravine(paths) < GOAL * ravine(paths[:, :, :1]))
    steps = np.asarray(jnp.max(away * jnp.arange(1, MOST_STEPS + 1), -1))  # until it stays there
    best = steps.mean(1).argmin()
    return np.asarray(paths[best]), steps[best]


def recipe(h: Any) -> jreg.Recipe:
    name, _, schedule = h["method"].partition(", ")
    rate = [] if name == "lbfgs" else [h["lr"]]
    if schedule:
        rate = [SCHEDULES[schedule](h["lr"], h["total_steps"])]
    return jreg.Recipe(
        model=models.MLP(hidden=(h["width"],), outputs=h["classes"]),
        loss=losses.cross_entropy,
        optimizer=getattr(optim, name)(*rate),
    )


def study(
    source: str = "mnist", *, rows: int, width: int, epochs: int, trials: int, seeds: int
) -> Writeup:
    data = read_images(source, rows)
    found = Writeup(
        f"""The ravine has a condition number of {CONDITION}. Each optimiser gets its best rate and
        momentum from a grid, and at most {MOST_STEPS} steps; the published counts are the
        asymptotic ones of Polyak's analysis. A network with {width} hidden units then trains for
        {epochs} epochs on {data}, with {trials} trials of the rate for each method and fresh seeds
        for the winner. L-BFGS has ten times as many passes, at full batch. The papers give curves
        and no table: Adam falls quickest at first, and minibatches beat the full batch pass for
        pass.""",
        panels=3,
    )
    floor, by_optimiser, by_schedule = found.axes

    starts = np.random.default_rng(0).normal([-4, -1], 0.5, (10, 2))
    descents = {name: descend(name, starts) for name in RATES}
    theory = {
        name: np.log(GOAL) / (2 * np.log((ratio - 1) / (ratio + 1)))
        for name, ratio in {"sgd": CONDITION, "momentum": CONDITION**0.5}.items()
    }
    steps = {name: steps for name, (_, steps) in descents.items()}
    found.add("Steps to a millionth of the ravine's height", steps, theory, over="starts")
    plane = np.stack(np.meshgrid(np.linspace(-5, 2, 99), np.linspace(-5, 2, 99)), -1)
    floor.contour(*plane.T, ravine(plane).T, np.geomspace(0.3, 300, 7), colors="0.85")
    for name in ("sgd", "momentum", "adam"):
        floor.plot(*descents[name][0][0, :30].T, ".-", linewidth=0.8, markersize=3, label=name)
    found.legend(floor)
    floor.set(xlim=(-5, 2), ylim=(-5, 2), xlabel="the first 30 steps")

    shared = {"width": width, "classes": data.classes}
    tops = RATES | {f"momentum, {name}": RATES["momentum"] for name in SCHEDULES}
    methods = {name: shared | {"lr": log_uniform(top / 100, top)} for name, top in tops.items()}
    tuned = jreg.compare(
        recipe, methods, *data.train, valid=data.valid, test=data.test,
        trials=trials, seeds=seeds, epochs=epochs, monitor="accuracy",
    ).run  # fmt: skip
    members = jreg.population([shared | {"method": "lbfgs"}], seeds=tuned.members["seed"].unique())
    batch = jreg.fit(
        recipe, members, *data.train, valid=data.valid,
        epochs=10 * epochs, batch_size=None, monitor="accuracy",
    )  # fmt: skip
    found.add(
        "Test error, %", row_errors(tuned, data.test) | row_errors(batch, data.test), baseline="sgd"
    )
    by_optimiser.set(xlabel="passes", ylabel="training loss", xscale="log", yscale="log")
    by_schedule.set(xlabel="passes", ylabel="training loss", yscale="log")
    for run in (tuned, batch):
        for name, curves in run.curves("train_loss", by="method").items():
            found.curve(by_schedule if "," in name else by_optimiser, curves.columns, curves, name)
    by_optimiser.set_ylim(3e-3, 5)
    return found
