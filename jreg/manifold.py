"""The manifold tangent classifier: tangents that are learned without labels, then propagated.

Source: Rifai, Dauphin, Vincent, Bengio and Muller 2011.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jreg import checks, keys, losses, models, optim, penalties, schedules, tangent
from jreg.data.encoding import Encoding
from jreg.fitting import fit
from jreg.models.layers import affine, check_widths
from jreg.run import Run
from jreg.training.population import grid, population
from jreg.training.recipe import Recipe


@dataclasses.dataclass(frozen=True, eq=False)
class Atlas:
    """A stack of contractive encoders.

    Attributes:
        runs: each layer's training.
        encoding: takes raw rows to [0, 1].
    """

    runs: tuple[Run, ...]
    encoding: Encoding

    @property
    def layers(self) -> list[dict[str, Any]]:
        """Each encoder's `kernel` and `bias`."""
        return [run.trained[0].variables["params"]["encoder"] for run in self.runs]

    def encode(self, x: Any) -> jax.Array:
        """The last layer's code for raw rows, [row, unit], as a pure function."""
        return _encoded(self.layers, self.encoding.traced_inputs(jax.numpy.asarray(x)))

    def tangents(self, x: Any, count: int = 10) -> jax.Array:
        """The `count` directions that change each row's code most: [row, count, ...]."""
        rows = self.encoding.inputs(x)
        return tangent.singular(
            keys.key(0), lambda u: _encoded(self.layers, u), rows, count
        ).vectors


def learn(
    x: Any,
    hidden: Sequence[int] = (500, 500),
    *,
    contraction: float = 1.5,
    epochs: int = 15,
    lr: float = 3e-3,
    seed: int = 0,
    **options: Any,
) -> Atlas:
    """Train a `ContractiveAutoencoder` on the rows x [row, ...], and each next one on its codes.

    Each lowers the cross-entropy of its reconstruction plus `contraction` · |∂h/∂x|². The inputs'
    whole range is mapped onto [0, 1]. `options` are those of `fit`.
    """
    check_widths("hidden", hidden)
    checks.count("the number of hidden layers", len(hidden))
    encoding = Encoding.learn(x, None, classify=False, scaling="range")
    rows = encoding.inputs(x).reshape(len(x), -1).clip(0, 1)
    runs: list[Run] = []
    for width in hidden:
        if runs:
            rows = np.asarray(_encoded(Atlas(tuple(runs), encoding).layers[-1:], rows))
        setting = {"hidden": width, "contraction": float(contraction), "lr": float(lr)}
        members = population([setting], seeds=[seed])
        runs.append(fit(autoencoder, members, rows, rows, epochs=epochs, **options))
    return Atlas(tuple(runs), encoding)


def classify(
    atlas: Atlas,
    x: Any,
    y: Any,
    *,
    strength: float | Sequence[float] = 1.0,
    count: int = 10,
    lr: float | Sequence[float] = 1e-3,
    epochs: int = 100,
    batch_size: int | None = 50,
    seeds: Any = 1,
    resample: Any = None,
    **options: Any,
) -> Run:
    """Put a softmax layer on the atlas's encoders, and train all of it with tangent propagation.

    Each labelled row has `count` tangents. Several values of `strength` or `lr` make a sweep, in
    which a strength of 0 shows what the pretraining does alone. `options` are those of `fit`.
    """
    classes = Encoding.learn(x, y, classify=True, scaling="none").classes
    layers = atlas.layers
    swept = {
        name: np.ravel(v).astype(float).tolist() for name, v in (("strength", strength), ("lr", lr))
    }
    hidden = tuple(len(layer["bias"]) for layer in layers)
    settings = grid(hidden=[hidden], outputs=[len(classes)], **swept)
    last = {"kernel": np.zeros((hidden[-1], len(classes))), "bias": np.zeros(len(classes))}
    return fit(
        classifier,
        population(settings, seeds=seeds, resample=resample),
        x,
        y,
        epochs=epochs,
        batch_size=batch_size,
        extras={"tangents": np.asarray(atlas.tangents(x, count))},
        init={"params": {f"Dense_{at}": layer for at, layer in enumerate([*layers, last])}},
        encoding=dataclasses.replace(atlas.encoding, classes=classes),
        **options,
    )


def autoencoder(h: Mapping[str, Any]) -> Recipe:
    """The recipe of `learn`'s runs."""
    return Recipe(
        model=models.ContractiveAutoencoder(hidden=h["hidden"]),
        loss=losses.logistic,
        optimizer=optim.adam(schedules.cosine(h["lr"], h["total_steps"])),
        penalties=[penalties.contractive(h["contraction"])],
        metrics={},
    )


def classifier(h: Mapping[str, Any]) -> Recipe:
    """The recipe of `classify`'s run, which `jreg.load` needs."""
    return Recipe(
        model=models.MLP(hidden=h["hidden"], outputs=h["outputs"], activation=nn.sigmoid),
        loss=losses.cross_entropy,
        optimizer=optim.adam(schedules.cosine(h["lr"], h["total_steps"])),
        penalties=[tangent.propagation(h["strength"], "tangents", draws=1)],
    )


@jax.jit
def _encoded(layers: Sequence[Mapping[str, Any]], rows: jax.Array) -> jax.Array:
    rows = rows.reshape(len(rows), -1)
    for layer in layers:
        rows = nn.sigmoid(affine(rows, layer["kernel"], layer["bias"]))
    return rows
