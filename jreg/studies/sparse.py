"""Greedy against relaxed sparse solvers; K-SVD's recovery of atoms, and its denoising.

Elad 2010, "Sparse and Redundant Representations", chapter 3; Aharon, Elad and Bruckstein 2006,
"K-SVD"; Elad and Aharon 2006, "Image denoising via sparse and redundant representations".
"""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_sample_image

from jreg import png, sparse
from jreg.reproducing import Writeup

QUICK = {"dictionaries": 3, "signals": 50, "trials": 10, "draws": 2}
FULL = {"dictionaries": 10, "signals": 100, "trials": 50, "draws": 5}

SOLVERS: dict[str, Any] = {  # none is told how many atoms a signal has
    "weak matching pursuit": partial(sparse.weak_matching_pursuit, steps=500, error=1e-2),
    "matching pursuit": partial(sparse.matching_pursuit, steps=500, error=1e-2),
    "OMP": partial(sparse.omp, n_nonzero=30, error=1e-2),
    "IRLS": sparse.irls,
    "basis pursuit": sparse.basis_pursuit,
}
COUNTS, SIGMA = np.arange(1, 16), 20
PUBLISHED = {"barbara, K-SVD": 30.83, "house, K-SVD": 33.2}


def unit(atoms: np.ndarray) -> np.ndarray:
    return atoms / np.linalg.norm(atoms, axis=1, keepdims=True)


def planted(rng: np.random.Generator, counts: np.ndarray, sizes: tuple[int, int]) -> np.ndarray:
    """Codes [row, 50] with so many entries each, of either sign."""
    used = rng.random((len(counts), 50)).argsort(1) < counts[:, None]
    return used * rng.uniform(*sizes, used.shape) * rng.choice([-1, 1], used.shape)


def solved(seed: int, signals: int) -> dict[str, np.ndarray]:
    """For each solver and count of atoms, the percentage of codes that it finds to within 5%."""
    rng = np.random.default_rng(seed)
    atoms, codes = unit(rng.standard_normal((50, 30))), planted(rng, COUNTS.repeat(signals), (1, 2))
    gaps = {name: solve(atoms, codes @ atoms).codes - codes for name, solve in SOLVERS.items()}
    near = 0.05 * np.linalg.norm(codes, axis=1)
    hits = {name: np.linalg.norm(gap, axis=1) < near for name, gap in gaps.items()}
    return {name: 100 * hit.reshape(-1, signals).mean(1) for name, hit in hits.items()}


def recovered(seed: int, exact: bool) -> int:
    """How many of 50 atoms K-SVD finds, from 1,500 signals of 3 atoms at 20 dB."""
    rng = np.random.default_rng(seed)
    atoms = unit(rng.uniform(-1, 1, (50, 20)))
    signals = planted(rng, np.full(1500, 3), (0, 1)) @ atoms
    signals += 0.1 * signals.std() * rng.standard_normal(signals.shape)
    learned = sparse.ksvd(jax.random.key(seed), signals, 50, 3, 80, exact=exact).dictionary
    return int((abs(atoms @ np.asarray(learned).T).max(1) > 0.99).sum())


def pictures(source: str | None) -> dict[str, np.ndarray]:
    """A PNG file or a folder of them, on a scale of 255; by default, scikit-learn's photograph."""
    if source is None:
        return {"china": load_sample_image("china.jpg")[100:356, 100:356].mean(2)}
    path = Path(source)
    if not (files := [path] if path.is_file() else sorted(path.glob("[!.]*.[pP][nN][gG]"))):
        raise ValueError(f"this study needs a PNG file or a folder of them, which {source} is not")
    read = {file.stem.lower(): png.read(file).colours for file in files}
    return {name: 255 * (pixels / np.iinfo(pixels.dtype).max) for name, pixels in read.items()}


def study(
    source: str | None = None, *, dictionaries: int, signals: int, trials: int, draws: int
) -> Writeup:
    images = pictures(source)
    found = Writeup(
        f"""As in the book, solvers get random dictionaries of 50 atoms and 30 features; it plots
        errors and not recoveries, and finds the relaxed solvers ahead of OMP, and OMP ahead of
        matching pursuit. K-SVD's recovery follows its paper, whose figure is a plot. Denoising
        follows its paper too: noise of σ = {SIGMA} and 10 iterations. The published PSNRs are shown
        for images named barbara or house.""",
        panels=3,
    )
    rates = [solved(seed, signals) for seed in range(dictionaries)]
    curves = {name: np.array([each[name] for each in rates]) for name in SOLVERS}
    at_ten = {name: curve[:, 9] for name, curve in curves.items()}
    found.add("Codes of 10 atoms recovered, %", at_ten, baseline="OMP", over="dictionaries")
    for name, curve in curves.items():
        found.curve(found.axes[0], COUNTS, curve, name)
    found.axes[0].set(xlabel="atoms in a signal", ylabel="codes recovered, %", ylim=(-2, 102))

    ways = {"K-SVD": True, "with one power step": False}
    counts = {name: [recovered(seed, way) for seed in range(trials)] for name, way in ways.items()}
    found.add("Atoms recovered, of 50", counts, over="trials")

    ratios: dict[str, list[float]] = {}
    for name, clean in images.items():
        for draw in range(draws):
            noisy = clean + SIGMA * np.random.default_rng(draw).standard_normal(clean.shape)
            for method, iterations in {"DCT": 0, "K-SVD": 10}.items():
                restored = sparse.denoise(noisy, SIGMA, iterations=iterations)
                ratio = 10 * np.log10(255**2 / np.mean((restored - clean) ** 2))
                ratios.setdefault(f"{name}, {method}", []).append(ratio)
    found.add("PSNR, dB", ratios, PUBLISHED, over="draws of the noise")
    for ax, title, image in zip(found.axes[1:], ("noisy", "K-SVD"), (noisy, restored), strict=True):
        ax.imshow(image.clip(0, 255) / 255, "gray", vmin=0, vmax=1)
        ax.set_title(title)
        ax.axis("off")
    return found
