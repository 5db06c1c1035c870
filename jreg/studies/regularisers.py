"""L1, L2, max-norm, activation sparsity and dropout.

Srivastava, Hinton, Krizhevsky, Sutskever and Salakhutdinov 2014, "Dropout", table 9.
"""

from typing import Any

import optax

import jreg
from jreg import losses, models, optim, penalties, schedules
from jreg.reproducing import Writeup, read_images, row_errors

QUICK = {"rows": 5_000, "hidden": (256, 256), "epochs": 20, "seeds": 3}
FULL = {"rows": 50_000, "hidden": (512, 512), "epochs": 25, "seeds": 3}

METHODS: dict[str, dict[str, float]] = {
    "none": {"lr": 0.1},
    "L2": {"lr": 0.1, "l2": 1e-4},
    "L2 + L1": {"lr": 0.1, "l2": 1e-4, "l1": 1e-5},
    "L2 + KL sparsity": {"lr": 0.1, "l2": 1e-4, "sparsity": 1e-4},
    "max-norm": {"lr": 0.1, "max_norm": 1.5},
    "dropout + L2": {"lr": 0.1, "dropout": 0.2, "l2": 1e-5},
    "dropout + max-norm": {"lr": 0.1, "dropout": 0.2, "max_norm": 2.0},
}
PENALTIES: dict[str, Any] = {
    "l2": penalties.l2,
    "l1": penalties.l1,
    "sparsity": penalties.kl_sparsity,
}
PUBLISHED = dict(zip(list(METHODS)[1:], [1.62, 1.60, 1.55, 1.35, 1.25, 1.05], strict=True))


def recipe(h: Any) -> jreg.Recipe:
    rates = {"dropout": h["dropout"], "input_dropout": 0.2} if "dropout" in h else {}
    steps = [optim.nesterov(schedules.cosine(h["lr"], h["total_steps"]))]
    if "max_norm" in h:
        steps.append(optim.max_norm(h["max_norm"]))
    return jreg.Recipe(
        model=models.MLP(hidden=h["hidden"], outputs=h["classes"], **rates),
        loss=losses.cross_entropy,
        optimizer=optax.chain(*steps),
        penalties=[penalty(h[name]) for name, penalty in PENALTIES.items() if name in h],
    )


def study(
    source: str = "mnist", *, rows: int, hidden: tuple[int, ...], epochs: int, seeds: int
) -> Writeup:
    data = read_images(source, rows)
    shared = {"hidden": hidden, "classes": data.classes}
    settings = [{"method": name, **shared, **values} for name, values in METHODS.items()]
    x, y = data.untested  # the strengths are chosen, so the validation rows may train too
    run = jreg.fit(
        recipe, jreg.population(settings, seeds=seeds), x, y, epochs=epochs, batch_size=100
    )

    found = Writeup(
        f"""Networks with hidden layers of {hidden} take {epochs * -(-len(y) // 100):,} Nesterov
        steps on {len(y):,} images. Dropout is 0.2 of the inputs and of the hidden units. The
        strengths are from a pilot with layers of 256, scored on 10,000 of MNIST's training rows.
        The paper has MNIST, layers of (1024, 1024, 2048) and a million steps. It drops 0.5 of the
        hidden units, which did worse in the pilot, and applies L1 only towards the end.""",
        panels=2,
    )
    found.add(
        "Test error, %", row_errors(run, data.test), PUBLISHED, baseline="none", ax=found.axes[0]
    )
    found.axes[1].set(xlabel="epoch", ylabel="training loss", yscale="log")
    for name, curves in run.curves("train_loss", by="method").items():
        found.curve(found.axes[1], curves.columns, curves, name)
    return found
