"""What `jreg.attack` found."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jreg import checks
from jreg.plots import style

_DASHES = "-", "--", ":"


def robustness(found: Any, ax: Axes | None = None, *, top: int = 12) -> Axes:
    """Accuracy against ε for the first `top` models, with 95% bands."""
    ax, curves = style.axes(ax), list(found.curve.groupby("model", sort=False))[:top]
    for index, (name, curve) in enumerate(curves):
        dashes, colour = divmod(index, len(style.COLOURS))
        look: Any = {"color": style.COLOURS[colour], "linestyle": _DASHES[dashes % len(_DASHES)]}
        ax.plot("epsilon", "accuracy", data=curve, marker=".", label=style.literal(name), **look)
        band = "epsilon", "accuracy_low", "accuracy_high"
        ax.fill_between(*map(curve.get, band), color=look["color"], alpha=0.15, lw=0)
    norm = "∞" if found.norm == "inf" else found.norm
    ax.set(xlabel=f"ε, in L{norm}", ylabel="accuracy under attack", ylim=(-0.02, 1.02))
    style.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def transfer(found: Any, ax: Axes | None = None) -> Axes:
    """The transfer matrix. A cell has its rate, over the counts that it comes from."""
    table, ax = found.transfer, style.axes(ax)
    if not len(table):
        raise ValueError("there is no transfer without a second model")
    names = [style.literal(name, 24) for name in table["source"].unique()]
    rates = table["rate"].to_numpy(float).reshape(len(names), -1)
    ax.imshow(rates, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (down, across), cell in zip(np.ndindex(rates.shape), table.itertuples(), strict=True):
        rate = f"{cell.rate:.0%}" if cell.eligible else "-"
        text, colour = f"{rate}\n{cell.fooled}/{cell.eligible}", "w" if cell.rate > 0.6 else "k"
        ax.text(across, down, text, ha="center", va="center", color=colour, fontsize="small")
    ax.set_xticks(range(len(names)), names, rotation=30, ha="right")
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel="tried on", ylabel="made on")
    ax.grid(False)
    return ax


def adversarial(found: Any, ax: Axes | None = None, *, model: str | None = None) -> Axes:
    """Some clean rows, what was added to them, and the examples, for a `model`, or else the first.

    Rows that are not images, nor flat squares of 8×8 or more, are drawn as curves.
    """
    model = next(iter(found.samples)) if model is None else model
    checks.choice("model", model, found.samples)
    sample, ax = found.samples[model], style.axes(ax)
    if not len(sample.clean):
        raise ValueError(f"no example fooled {model}")
    both = np.stack([sample.clean, sample.attacked]).astype(float)
    both = (both - both.min()) / (np.ptp(both) or 1)
    change = (both[1] - both[0]).reshape(len(both[0]), -1)
    change = 0.5 + change / (2.5 * abs(change).max(1, keepdims=True).clip(1e-30))
    cells = np.stack([both[0], change.reshape(both[0].shape), both[1]])
    style.mosaic(ax, cells, _picture_shape(cells.shape[2:]))
    texts = zip(sample.labels, sample.predictions, sample.epsilons, strict=True)
    captions = [
        f"{style.literal(f'{old} → {new}', 14)}\nε = {size:.3g}" for old, new, size in texts
    ]
    ax.set_xticks(np.arange(len(captions)) + 0.5, captions)
    ax.set_yticks([0.5, 1.5, 2.5], ["clean", "change", "attacked"])
    return ax


def tangents(images: Any, directions: Any, ax: Axes | None = None, *, names: Any = ()) -> Axes:
    """Each of the images [row, ...], then its tangents [row, tangent, ...], with grey for 0.

    `names` label the tangents, as `tangent.NAMES` does.
    """
    images, directions = np.asarray(images, float), np.asarray(directions, float)
    if directions.shape[:1] + directions.shape[2:] != images.shape or not directions.size:
        raise ValueError(f"tangents of shape {directions.shape} do not fit rows of {images.shape}")
    peaks = abs(directions).max(tuple(range(2, directions.ndim)), keepdims=True)
    plain = (images - images.min()) / (np.ptp(images) or 1)
    cells = np.concatenate([plain[:, None], 0.5 + directions / (2 * peaks.clip(1e-30))], 1)
    style.mosaic(ax := style.axes(ax), cells, _picture_shape(images.shape[1:]))
    labels = ["input", *(names or range(1, directions.shape[1] + 1))]
    ax.set_xticks(np.arange(len(labels)) + 0.5, [style.literal(str(n), 9) for n in labels])
    ax.set_yticks([])
    return ax


def _picture_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    size, side = math.prod(shape), math.isqrt(math.prod(shape))
    if len(shape) > 1 and shape[2:] in ((), (1,), (3,)):
        return shape
    return (side, side) if len(shape) == 1 and side**2 == size >= 64 else (size,)
