"""Sampled dropout sub-networks against weight scaling, and against bagging.

Srivastava et al. 2014, "Dropout", section 7.5; Breiman 1996, "Bagging predictors".
"""

from typing import Any

import jax
import numpy as np
from scipy.special import softmax

import jreg
from jreg import losses, models, optim, schedules
from jreg.reproducing import Writeup, read_images, row_errors

QUICK = {"rows": 5_000, "hidden": (256, 256), "epochs": 30, "seeds": 3, "samples": 50, "bags": 4}
FULL = {"rows": 50_000, "hidden": (256, 256), "epochs": 40, "seeds": 4, "samples": 100, "bags": 4}


def recipe(h: Any) -> jreg.Recipe:
    rates = {"dropout": h["dropout"], "input_dropout": 0.4 * h["dropout"]}
    return jreg.Recipe(
        model=models.MLP(hidden=h["hidden"], outputs=h["classes"], **rates),
        loss=losses.cross_entropy,
        optimizer=optim.adam(schedules.cosine(2e-3, h["total_steps"])),
    )


def study(
    source: str = "mnist",
    *,
    rows: int,
    hidden: tuple[int, ...],
    epochs: int,
    seeds: int,
    samples: int,
    bags: int,
) -> Writeup:
    data = read_images(source, rows)
    x, y = data.test

    def trained(dropout: float, epochs: int, **options: Any) -> jreg.Run:
        settings = jreg.grid(dropout=[dropout], hidden=[hidden], classes=[data.classes])
        members = jreg.population(settings, **options)
        return jreg.fit(recipe, members, *data.train, epochs=epochs, valid=data.valid)

    def growing(logits: Any) -> np.ndarray:
        """From logits [k, seed, row, class], the errors [seed, k, row] of the first k's mean."""
        votes = softmax(np.asarray(logits), axis=-1).cumsum(0)
        return 100.0 * (votes.argmax(-1) != y).swapaxes(0, 1)

    dropped = trained(0.5, epochs, seeds=seeds)
    scaled = row_errors(dropped, data.test, by="setting")[0]
    keys = jax.random.split(jreg.keys.key(0), samples)
    sampled = growing([dropped.predict_members(x, key) for key in keys])
    short = max(1, epochs // bags)
    bagged = trained(0.0, short, seeds=seeds * bags, resample=jreg.Bootstrap())
    voted = growing(bagged.predict_members(x).reshape(bags, seeds, len(x), -1))

    found = Writeup(
        f"""Networks with hidden layers of {hidden} train on {data}: for {epochs} epochs with
        dropout, or on a bag for {short} without, so that {bags} bags cost as much as one dropout
        network. The paper has MNIST and a larger network. It finds that the mean of about 50
        sampled sub-networks is as good as weight scaling, and that more gain very little; it
        doesn't try bagging."""
    )
    counts = sorted({min(count, samples) for count in (1, 10, 50, samples)})
    scores = {"weight scaling": scaled} | {f"{k} sampled": sampled[:, k - 1] for k in counts}
    scores |= {"1 bag": voted[:, 0], f"{bags} bags": voted[:, -1]}
    found.add("Test error, %", scores, baseline="weight scaling")
    (ax,) = found.axes
    ax.set(xlabel="networks averaged", ylabel="test error, %", xscale="log")
    found.curve(ax, np.arange(samples) + 1, sampled, "sampled sub-networks")
    found.curve(ax, np.arange(bags) + 1, voted, "bags")
    found.curve(ax, [1, samples], np.stack([scaled, scaled], 1), "weight scaling")
    return found
