"""Tangent distance, tangent propagation and the manifold tangent classifier.

Simard, LeCun, Denker and Victorri 1998; LeCun, Bottou, Bengio and Haffner 1998; Rifai, Dauphin,
Vincent, Bengio and Muller 2011, "The manifold tangent classifier".
"""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.neighbors import KNeighborsClassifier

import jreg
from jreg import losses, manifold, models, optim, plots, schedules, tangent
from jreg.reproducing import Writeup, read_images, row_errors

QUICK = {"rows": 5_000, "hidden": (200,), "labels": (100,), "steps": 300, "draws": 3}
FULL = {"rows": 50_000, "hidden": (500, 500), "labels": (100, 1000), "steps": 1000, "draws": 4}

BATCH = 50
PUBLISHED = {
    100: {"plain": 25.8, "manifold tangents": 12.0},
    1000: {"plain": 10.7, "manifold tangents": 3.6},
}


def recipe(h: Any) -> jreg.Recipe:
    return jreg.Recipe(
        model=models.MLP(hidden=h["hidden"], outputs=h["classes"]),
        loss=losses.cross_entropy,
        optimizer=optim.adam(schedules.cosine(h["lr"], h["total_steps"])),
        transforms=[tangent.random_affine()] * (h["method"] == "random affine"),
        penalties=[tangent.propagation(h["strength"], draws=1)] if "strength" in h else [],
    )


def study(
    source: str = "mnist",
    *,
    rows: int,
    hidden: tuple[int, ...],
    labels: tuple[int, ...],
    steps: int,
    draws: int,
) -> Writeup:
    data = read_images(source, rows)
    (x, y), (x_test, y_test) = data.untested, data.test
    found = Writeup(
        f"""The nearest neighbour is sought among {len(y):,} images; the published error is MNIST's,
        at 16×16 pixels. An atlas with hidden layers of {hidden} is learned from them without
        labels. Networks then take {steps:,} steps on a few labelled rows, and each method gets the
        better of two settings on {len(data.valid[1]):,} validation rows. Rifai et al. have MNIST
        and wider layers.""",
        panels=len(labels) + 1,
    )
    euclidean = KNeighborsClassifier(1).fit(x.reshape(len(x), -1), y)
    guesses = {
        "Euclidean": euclidean.predict(x_test.reshape(len(x_test), -1)),
        "tangent distance": y[tangent.nearest(x, x_test)[:, 0]],
    }
    wrong = {name: 100 * (guess != y_test) for name, guess in guesses.items()}
    published = {"tangent distance": 1.1}
    found.add("Nearest neighbour's error, %", wrong, published, baseline="Euclidean", over="rows")

    atlas = manifold.learn(x, hidden=hidden)
    plots.tangents(x_test[:5], atlas.tangents(x_test[:5], 5), found.axes[-1])
    shared: dict[str, Any] = {"hidden": [hidden], "classes": [data.classes]}
    settings = jreg.grid(**shared, method=["plain", "random affine"], lr=[1e-3, 1e-2])
    settings += jreg.grid(**shared, method=["tangent propagation"], lr=[1e-3], strength=[0.1, 1.0])

    def scores(count: int, draw: int) -> pd.DataFrame:
        """A row for each setting, after training on `count` labels, as many of each class."""
        shuffled = pd.Series(data.train[1]).sample(frac=1, random_state=draw)
        chosen = shuffled.groupby(shuffled).head(count // data.classes).index
        few = x[chosen], y[chosen]
        length: dict[str, Any] = {"epochs": -(-steps * BATCH // count), "batch_size": BATCH}
        members = jreg.population(settings, seeds=[draw])
        plain = jreg.fit(recipe, members, *few, encoding=atlas.encoding, **length)
        pretrained = manifold.classify(
            atlas, *few, strength=0, lr=[1e-3, 1e-2], seeds=[draw], **length
        )
        tangents = manifold.classify(atlas, *few, strength=[0.3, 3], seeds=[draw], **length)
        runs = {None: plain, "pretraining": pretrained, "manifold tangents": tangents}
        return pd.concat(
            run.members.assign(
                wrong=list(row_errors(run, data.test, by="seed")[draw]),
                valid=run.score_members(*data.valid)["test_accuracy"],
                method=name or run.members["method"],
            )
            for name, run in runs.items()
        )

    for count, ax in zip(labels, found.axes, strict=False):
        tried = pd.concat(scores(count, draw) for draw in range(draws))
        errors = {}
        for name, method in tried.groupby("method", sort=False):
            best = method[method["setting"] == method.groupby("setting")["valid"].mean().idxmax()]
            errors[name] = np.stack(best["wrong"].tolist())
        title = f"Test error with {count:,} labels, %"
        found.add(title, errors, PUBLISHED.get(count), baseline="plain", over="draws", ax=ax)
    return found
