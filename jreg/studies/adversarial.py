"""FGSM, adversarial training and transfer.

Goodfellow, Shlens and Szegedy 2015, "Explaining and harnessing adversarial examples"; Wong, Rice
and Kolter 2020, "Fast is better than free".
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

import jreg
from jreg import attacks, defences, losses, models, optim
from jreg.reproducing import Writeup, read_images

QUICK = {"rows": 10_000, "epochs": 5, "seeds": 3, "attacked": 500, "restarts": 0}
FULL = {"rows": 50_000, "epochs": 10, "seeds": 3, "attacked": 1_000, "restarts": 10}

BOUNDS, RADII = (0, 1), (0, 0.05, 0.1, 0.15, 0.2, 0.25)
AS_IN_TORCH = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class Wong(nn.Module):
    """Two 4×4 convolutions at stride 2, then 100 units, from PyTorch's initial weights."""

    classes: int = 10
    head: Callable[..., nn.Module] = functools.partial(nn.Dense, kernel_init=AS_IN_TORCH)
    abstains: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(*x.shape[:3], -1)
        for channels in (16, 32):
            x = nn.relu(nn.Conv(channels, (4, 4), 2, padding=1, kernel_init=AS_IN_TORCH)(x))
        hidden = nn.Dense(100, kernel_init=AS_IN_TORCH, name="hidden")
        return self.head(self.classes)(nn.relu(hidden(x.reshape(len(x), -1))))


def recipe_of(model: nn.Module, **methods: Any) -> Callable[[Any], jreg.Recipe]:
    """Wong's training: Adam, at a rate that rises to 5e-3 in 40% of the steps and falls to 0."""

    def recipe(h: Any) -> jreg.Recipe:
        peak = round(0.4 * h["total_steps"])
        down = optax.linear_schedule(5e-3, 0, h["total_steps"] - peak)
        rate = optax.join_schedules([optax.linear_schedule(0, 5e-3, peak), down], [peak])
        return jreg.Recipe(
            model=model, loss=losses.cross_entropy, optimizer=optim.adam(rate), **methods
        )

    return recipe


def study(
    source: str = "mnist", *, rows: int, epochs: int, seeds: int, attacked: int, restarts: int
) -> Writeup:
    data = read_images(source, rows)
    x, y = (part[:attacked] for part in data.test)

    def trained(model: nn.Module, options: Any = None, **methods: Any) -> list[jreg.Ensemble]:
        recipe, members = recipe_of(model, **methods), jreg.population(seeds=seeds)
        run = jreg.fit(recipe, members, *data.train, epochs=epochs, batch_size=100, **options or {})
        return [run.ensemble([seed]) for seed in range(seeds)]

    def error(model: jreg.Ensemble, inputs: Any, labels: Any = y) -> np.ndarray:
        return 100 * (model.predict(inputs).argmax(1) != labels)

    def under_fgsm(targets: Any, sources: Any, epsilon: float = 0.25) -> list[np.ndarray]:
        pairs = zip(targets, sources, strict=True)
        return [error(t, attacks.fgsm(s, x, y, epsilon, BOUNDS)) for t, s in pairs]

    mlp = models.MLP(hidden=(240, 240), outputs=data.classes, dropout=0.2)
    linear, plain = trained(models.MLP(hidden=(), outputs=data.classes)), trained(mlp)
    hardened = trained(mlp, transforms=[defences.adversarial(0.25, BOUNDS, attack="fgsm")])

    found = Writeup(
        f"""Networks train for {epochs} epochs on {data}, and {len(y):,} test rows are attacked.
        Goodfellow et al. have MNIST and maxout networks, the hardened one with 1,600 units a layer
        and trained for much longer; these have two layers of 240 ReLUs. In the full size,
        Wong's network and training follow that paper, but keep the epoch that is most robust on
        validation rows. PGD takes 50 steps of 0.01 at ε 0.3.""",
        panels=2,
    )
    networks = {"softmax regression": linear, "MLP": plain, "hardened MLP": hardened}
    clean = {name: [error(m, *data.test) for m in each] for name, each in networks.items()}
    found.add("Clean test error, %", clean, {"MLP": 0.94, "hardened MLP": 0.84})
    fooled = {name: under_fgsm(each, each) for name, each in networks.items()}
    fooled["MLP's examples on the hardened"] = under_fgsm(hardened, plain)
    fooled["hardened's examples on the MLP"] = under_fgsm(plain, hardened)
    published = dict(zip(fooled, [99.9, 89.4, 17.9, 19.6, 40.9], strict=True))
    fooled["MLP's examples on another seed"] = under_fgsm(plain, plain[1:] + plain[:1])
    found.add("Error under FGSM at ε 0.25, %", fooled, published, ax=found.axes[0])
    for name, each in networks.items():
        curves = np.stack([under_fgsm(each, each, epsilon) for epsilon in RADII], 1)
        found.curve(found.axes[1], RADII, curves, name)
    found.axes[1].set(xlabel="ε", ylabel="error under FGSM, %", ylim=(0, 102))

    if not restarts:  # in a short training, Wong's network learns to give one answer
        return found
    fast = trained(
        Wong(data.classes),
        {"valid": [part[:1000] for part in data.valid], "monitor": "robust"},
        transforms=[defences.adversarial(0.3, BOUNDS, attack="fast")],
        metrics={"robust": defences.robust_accuracy(0.3, BOUNDS, steps=20)},
    )
    pgd = functools.partial(attacks.pgd, jax.random.key(0), bounds=BOUNDS, restarts=restarts)
    scores = {
        "clean": [error(model, *data.test) for model in fast],
        "under PGD": [error(model, pgd(model, x, y, 0.3, 50, 0.01)) for model in fast],
    }
    found.add("Error of Wong's fast training, %", scores, {"clean": 1.5, "under PGD": 11.2})
    return found
