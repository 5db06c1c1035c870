"""Reading a source: a named set, a folder of IDX or `.npy` files, or an `.npz` file."""

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jreg.data import idx, public
from jreg.training import dataset

Pair = tuple[np.ndarray, np.ndarray]

_ALIASES = {"x": "x_train", "y": "y_train", "x_val": "x_valid", "y_val": "y_valid"}


class Parts(NamedTuple):
    train: Pair
    valid: Pair | None = None
    test: Pair | None = None


def read(source: str) -> Parts:
    """The inputs and targets of each part that the source has."""
    arrays, pairs = _arrays(source), {}
    for part in Parts._fields:
        x, y = f"x_{part}", f"y_{part}"
        if x in arrays and y in arrays:
            # Checked before any split, so that an error gives the row's number in the file.
            inputs, targets = dataset.checked(x, arrays[x]), np.array(arrays[y], ndmin=1)
            if targets.dtype.kind == "f":
                dataset.checked(y, targets)
            pairs[part] = inputs, dataset.same_length(y, targets, inputs)
        elif part == "train" or y in arrays:
            raise ValueError(f"{source} needs arrays {x} and {y}, but has {', '.join(arrays)}")
    return Parts(**pairs)


def read_inputs(source: str) -> np.ndarray:
    """Rows to predict: an `.npy` or IDX file, or a source's test inputs, or else its only ones."""
    path = Path(source)
    if path.is_file() and path.suffix.lower() not in (".npy", ".npz"):
        if "idx" not in path.name:
            raise ValueError(f"{path} is not an .npy, .npz or IDX file")
        return idx.read(path)
    arrays = _arrays(source)
    for name in ("x_test", "x_train", *(arrays if len(arrays) == 1 else ())):
        if name in arrays:
            return arrays[name]
    raise ValueError(f"{source} needs an array x or x_test, but has {', '.join(arrays)}")


def set_aside(pair: Pair, fraction: float, seed: int, stratify: bool) -> tuple[Pair, Pair]:
    """Split off `fraction` of the rows at random, or of each class: (the rest, those rows).

    Every class keeps at least one row in the rest.
    """
    x, y = pair
    order = np.random.default_rng(seed).permutation(len(y))
    classes = y[order].reshape(len(y), -1)[:, 0] if stratify else np.zeros(len(y))
    ranked = np.argsort(classes, kind="stable")
    firsts = np.unique(classes[ranked], return_index=True)[1]
    candidates = np.delete(order[ranked], firsts)
    count = min(round(fraction * len(y)), len(candidates))
    if not count:
        raise ValueError(f"{len(y)} rows are too few to set {fraction:.0%} of them aside")
    aside = np.zeros(len(y), bool)
    aside[candidates[np.arange(count) * len(candidates) // count]] = True
    return (x[~aside], y[~aside]), (x[aside], y[aside])


def _arrays(source: str) -> dict[str, np.ndarray]:
    if source in public.NAMES:
        return public.read(source)
    path = Path(source)
    if path.is_dir() and (any(path.glob("*-ubyte*")) or not any(path.glob("*.npy"))):
        return idx.read_folder(path)
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is no file or folder, nor one of {', '.join(public.NAMES)}"
        )
    if path.is_file() and path.suffix.lower() not in (".npy", ".npz"):
        raise ValueError(f"{path} is not an .npz file, or a folder of IDX or .npy files")
    try:
        if path.is_dir():
            named = {file.stem: np.load(file, "r") for file in sorted(path.glob("[!.]*.npy"))}
        else:
            with path.open("rb") as file:
                content = np.load(file, allow_pickle=False)
                named = {"x": content} if isinstance(content, np.ndarray) else dict(content)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} does not hold plain NumPy arrays: {error}") from None
    arrays = {_ALIASES.get(name.lower(), name.lower()): array for name, array in named.items()}
    if len(arrays) < len(named):
        raise ValueError(f"{path} has two arrays for the same part, among {', '.join(named)}")
    return arrays
