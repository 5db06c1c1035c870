"""Random against grid against Bayesian search, at equal budget.

Bergstra and Bengio 2012, "Random search for hyper-parameter optimization".
"""

from collections import defaultdict
from typing import Any

import numpy as np

import jreg
from jreg import losses, models, optim, penalties, search
from jreg.reproducing import Writeup, read_images, row_errors

QUICK = {"rows": 3_000, "epochs": 6, "levels": 2, "repeats": 8}
FULL = {"rows": 10_000, "epochs": 6, "levels": 3, "repeats": 8}

RANGES = {"lr": (1e-4, 10), "l2": (1e-7, 1e-1), "dropout": (1e-2, 0.8), "anneal": (1e-4, 1)}
STRATEGIES: dict[str, Any] = {"random": "random", "Bayesian": search.Bayesian(prune=False)}


def recipe(h: Any) -> jreg.Recipe:
    return jreg.Recipe(
        model=models.MLP(hidden=(64,), outputs=h["classes"], dropout=h["dropout"]),
        loss=losses.cross_entropy,
        optimizer=optim.sgd(jreg.schedules.inverse_time(h["lr"], h["anneal"])),
        penalties=[penalties.l2(h["l2"])],
    )


def study(source: str = "mnist", *, rows: int, epochs: int, levels: int, repeats: int) -> Writeup:
    data = read_images(source, rows)
    trials, curves = levels ** len(RANGES), defaultdict(list)
    space = {name: search.log_uniform(*ends) for name, ends in RANGES.items()}
    options: dict[str, Any] = {"valid": data.valid, "epochs": epochs, "monitor": "accuracy"}
    for seed in range(repeats):
        # Each repeat lays the grid at a new offset, so that no one lucky grid decides.
        rng = np.random.default_rng(seed)
        axes = {
            name: low * (high / low) ** ((np.arange(levels) + rng.random()) / levels)
            for name, (low, high) in RANGES.items()
        }
        grid = jreg.grid(**axes, classes=[data.classes])
        rng.shuffle(grid)
        runs = {
            "grid": jreg.fit(recipe, jreg.population(grid, seeds=[seed]), *data.train, **options)
        }
        for name, how in STRATEGIES.items():
            runs[name] = jreg.tune(
                recipe, space | {"classes": data.classes}, *data.train,
                trials=trials, strategy=how, seed=seed, seeds=[seed], **options,
            ).run  # fmt: skip
        for name, run in runs.items():
            valid = run.members["valid_accuracy"].where(run.members["status"] != "diverged", 0)
            test = np.concatenate(list(row_errors(run, data.test, by="setting").values()))
            curves[name].append([test[valid[: k + 1].argmax()] for k in range(trials)])

    found = Writeup(
        f"""Each search has {trials} trials of four hyperparameters, and none is pruned. A
        network of 64 hidden units trains for {epochs} epochs on {data}. A search's score is the
        test error of its best trial by validation. The paper has seven hyperparameters and eight
        data sets, and finds that 8 random trials match a grid of about 100."""
    )
    scores = {f"{name}, {trials} trials": np.array(curves[name])[:, -1] for name in curves}
    scores["random, first 8 trials"] = np.array(curves["random"])[:, :8][:, -1]
    found.add("Test error, %", scores, baseline=next(iter(scores)), over="repeats")
    (ax,) = found.axes
    ax.set(xlabel="trials", ylabel="test error of the best so far, %", xscale="log")
    for name, values in curves.items():
        found.curve(ax, np.arange(trials) + 1, values, name)
    ends = [np.nanmean(values) for values in scores.values()]
    ax.set_ylim(0.7 * min(ends), 2 * max(ends))
    return found
