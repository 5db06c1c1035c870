"""Ensembles of seeds, bags, top models and checkpoints, and averaged parameters.

Goodfellow, Bengio and Courville 2016, "Deep Learning", section 7.11; Huang et al. 2017, "Snapshot
ensembles"; Polyak and Juditsky 1992.
"""

from collections import defaultdict
from typing import Any

import numpy as np

import jreg
from jreg import averages, losses, models, optim, schedules
from jreg.reproducing import Writeup, read_images
from jreg.search import log_uniform, uniform

QUICK = {"rows": 5_000, "width": 100, "epochs": 15, "size": 5, "repeats": 4}
FULL = {"rows": 50_000, "width": 100, "epochs": 15, "size": 5, "repeats": 4}


def recipe(h: Any) -> jreg.Recipe:
    return jreg.Recipe(
        model=models.MLP(hidden=(h["width"],), outputs=h["classes"], dropout=h["dropout"]),
        loss=losses.cross_entropy,
        optimizer=optim.adam(schedules.cyclic(h["lr"], h["total_steps"] / h["cycles"], h["floor"])),
        average=averages.uniform(h["total_steps"] / 2) if "averaged" in h else None,
    )


def study(
    source: str = "mnist", *, rows: int, width: int, epochs: int, size: int, repeats: int
) -> Writeup:
    data = read_images(source, rows)
    base = {"width": width, "classes": data.classes, "lr": 5e-3, "dropout": 0.1}
    base |= {"cycles": 1.0, "floor": 0.0}
    space = base | {"lr": log_uniform(1e-3, 3e-2), "dropout": uniform(0, 0.5)}
    options: dict[str, Any] = {"valid": data.valid, "epochs": epochs, "monitor": "accuracy"}

    def trained(seeds: Any, resample: Any = None, snapshots: int = 0, **changed: Any) -> jreg.Run:
        members = jreg.population([base | changed], seeds=seeds, resample=resample)
        return jreg.fit(recipe, members, *data.train, snapshots=snapshots, **options)

    scores, curves = defaultdict(list), defaultdict(list)
    for repeat in range(repeats):
        seeds = range(repeat * size, (repeat + 1) * size)
        plain = trained(seeds)
        searched = jreg.tune(
            recipe, space, *data.train, trials=2 * size, seed=repeat, seeds=seeds[:1], **options
        )
        cycled = trained(seeds[:1], snapshots=size, cycles=float(size))
        teams = {
            "one network": plain.ensemble([0]),
            "seeds": plain.ensemble(),
            "bags": trained(seeds, jreg.Bootstrap()).ensemble(),
            "top models": searched.run.ensemble(top=size),
            "checkpoints": cycled.ensemble(snapshots=True),
            "constant rate": trained(seeds[:1], floor=1.0).ensemble(),
            "constant rate, averaged": trained(seeds[:1], floor=1.0, averaged=True).ensemble(),
        }
        for name, team in teams.items():
            scores[name].append(100 * (team.predict(data.test[0]).argmax(1) != data.test[1]))
            if len(team) == size:
                diagnosis = team.diagnose(*data.test)
                curves[name].append((diagnosis.curve, diagnosis.correlation))

    found = Writeup(
        f"""Each ensemble has {size} networks of {width} hidden units, trained for {epochs}
        epochs on {data}. The top models are the better half of a search. Checkpoints, from a cyclic
        rate, and averaged parameters cost one training. The sources have no figure for this task.
        The book shows that k members whose errors have the variance v and the covariance c have a
        squared error of v/k + (k − 1)c/k, so all that can be gained is the share 1 − c/v.""",
        panels=2,
    )
    found.add("Test error, %", scores, baseline="one network", over="repeats", ax=found.axes[0])
    correlations = {name: [c for _, c in each] for name, each in curves.items()}
    found.add("Correlation of the members' errors, c/v", correlations, over="repeats")
    for name, each in curves.items():
        squared = np.array([curve["squared_error"] for curve, _ in each])
        found.curve(found.axes[1], each[0][0]["size"], squared, name)
    found.axes[1].set(xlabel="members", ylabel="squared error", xticks=range(1, size + 1))
    return found
