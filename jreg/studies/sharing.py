"""Parameter sharing: a CNN against an MLP on shifted digits.

LeCun, Bottou, Bengio and Haffner 1998 (LeNet-5); Simard, Steinkraus and Platt 2003 (the MLP).
"""

from typing import Any

import jax
import numpy as np
from scipy import ndimage

import jreg
from jreg import losses, models, optim, schedules
from jreg.reproducing import Writeup, read_images, row_errors

QUICK = {"rows": 3_000, "epochs": 5, "seeds": 3, "shift": 4}
FULL = {"rows": 50_000, "epochs": 6, "seeds": 3, "shift": 4}

PUBLISHED = {"MLP": 1.6, "CNN": 0.95}


def recipe(h: Any) -> jreg.Recipe:
    shared = models.CNN(channels=(16, 32), hidden=(64,), outputs=h["classes"])
    return jreg.Recipe(
        model=shared if h["method"] == "CNN" else models.MLP(hidden=(800,), outputs=h["classes"]),
        loss=losses.cross_entropy,
        optimizer=optim.adam(schedules.cosine(3e-3, h["total_steps"])),
    )


def shifted(rows: Any, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Each image moved once, by up to `most` whole pixels along each axis."""
    x, y = rows
    offsets = np.random.default_rng(len(y)).integers(-most, most + 1, (len(y), 2))
    return np.array([ndimage.shift(*pair, order=0) for pair in zip(x, offsets, strict=True)]), y


def study(source: str = "mnist", *, rows: int, epochs: int, seeds: int, shift: int) -> Writeup:
    data = read_images(source, rows)
    members = jreg.population(jreg.grid(method=["MLP", "CNN"], classes=[data.classes]), seeds=seeds)
    tests = [shifted(data.test, most) for most in range(shift + 1)]
    scores = {}
    for name, train in {"centred": data.untested, "shifted": shifted(data.untested, shift)}.items():
        run = jreg.fit(recipe, members, *train, epochs=epochs, batch_size=64)
        scores[name] = [row_errors(run, test) for test in tests]

    mlp, cnn = (sum(map(np.size, jax.tree.leaves(run.variables(i)))) for i in (0, seeds))
    found = Writeup(
        f"""An MLP of {mlp:,} parameters and a CNN of {cnn:,} train for {epochs} epochs of Adam on
        {len(train[1]):,} images, as they are or each moved once by up to {shift} pixels. The
        published errors are on MNIST, unshifted, for an MLP of this width and for LeNet-5, whose
        layers differ from this CNN's."""
    )
    found.add("Test error on centred images, %", scores["centred"][0], PUBLISHED, baseline="MLP")
    found.axes[0].set(xlabel="largest shift, pixels", ylabel="test error, %", yscale="log")
    found.axes[0].set_xticks(range(shift + 1))
    for name, each in scores.items():
        found.add(f"Test error on shifted images, trained on {name}, %", each[-1], baseline="MLP")
        for model in PUBLISHED:
            curves = np.stack([point[model] for point in each], 1)
            found.curve(found.axes[0], range(shift + 1), curves, f"{model}, trained on {name}")
    return found
