"""Which rows a member trains on. It holds out the rest."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
lazy from sklearn import model_selection

from jreg import checks, hashing

type Sampler = Callable[[int, int], np.ndarray]
"""From a seed and a fold to the training rows, with repeats."""


@runtime_checkable
class Resampling(Protocol):
    """A way to choose each member's training rows."""

    @property
    def folds(self) -> int: ...

    def sampler(self, rows: np.ndarray, y: np.ndarray) -> Sampler: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bootstrap:
    """Each seed draws n of the n rows with replacement, once, and holds out about 36.8% of them.

    Source: Breiman 1996, "Bagging predictors".

    Attributes:
        groups: a label per row. Whole groups are then drawn, in place of rows.
    """

    folds: ClassVar[int] = 1
    groups: Any = dataclasses.field(default=None, repr=False, compare=False)

    def sampler(self, rows: np.ndarray, y: np.ndarray) -> Sampler:
        """Draws from `rows`, which index the targets `y`."""
        if self.groups is None:
            return lambda seed, fold: np.random.default_rng(seed).choice(rows, len(rows))
        labels, codes = np.unique(_select_groups(self.groups, rows, y), return_inverse=True)

        def sample(seed: int, fold: int) -> np.ndarray:
            drawn = np.random.default_rng(seed).integers(len(labels), size=len(labels))
            return np.repeat(rows, np.bincount(drawn, minlength=len(labels))[codes])

        return sample


@dataclasses.dataclass(frozen=True, eq=False)
class KFold:
    """Each seed deals the rows into k folds at random; a member holds out one of them.

    Attributes:
        k: the number of folds.
        stratify: keep the classes' shares alike in every fold.
        groups: a label per row; rows with the same label stay in one fold.
    """

    k: int
    _: dataclasses.KW_ONLY
    stratify: bool = False
    groups: Any = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        checks.count("KFold's k", self.k, least=2)

    @property
    def folds(self) -> int:
        return self.k

    def sampler(self, rows: np.ndarray, y: np.ndarray) -> Sampler:
        """Deals out `rows`, which index the targets `y`."""
        groups = None if self.groups is None else _select_groups(self.groups, rows, y)
        if self.stratify and (y.ndim > 1 or (y % 1).any()):
            raise ValueError("stratify=True needs one class label per row")
        units, name = (len(rows), "rows") if groups is None else (len(set(groups)), "groups")
        if units < self.k:
            raise ValueError(f"{self.k} folds need at least {self.k} {name}, but there are {units}")
        splitter = {
            (False, False): model_selection.KFold,
            (True, False): model_selection.StratifiedKFold,
            (False, True): model_selection.GroupKFold,
            (True, True): model_selection.StratifiedGroupKFold,
        }[bool(self.stratify), groups is not None]
        dealt: dict[int, np.ndarray] = {}

        def sample(seed: int, fold: int) -> np.ndarray:
            if seed not in dealt:
                dealt[seed] = np.empty(len(rows), np.min_scalar_type(self.k))
                splits = splitter(self.k, shuffle=True, random_state=seed)
                for index, (_, held) in enumerate(splits.split(rows, y[rows], groups)):
                    dealt[seed][held] = index
                if groups is not None:
                    _fill_empty_folds(dealt[seed], groups, self.k)
            return rows[dealt[seed] != fold]

        return sample


def _select_groups(groups: Any, rows: np.ndarray, y: np.ndarray) -> np.ndarray:
    if np.shape(groups) != (len(y),):
        raise ValueError(f"groups has shape {np.shape(groups)}, for {len(y)} rows")
    return np.asarray(groups)[rows]


def _fill_empty_folds(folds: np.ndarray, groups: np.ndarray, fold_count: int) -> None:
    """Stratifying may leave a fold empty. It gets the smallest group of the fold that has most."""
    for empty in np.flatnonzero(np.bincount(folds, minlength=fold_count) == 0):
        labels, first_rows, sizes = np.unique(groups, return_index=True, return_counts=True)
        fullest = np.bincount(folds[first_rows]).argmax()
        smallest = np.where(folds[first_rows] == fullest, sizes, len(folds) + 1).argmin()
        folds[groups == labels[smallest]] = empty


class Splits:
    """The training and held-out rows of each (seed, fold), at one bit per row for each.

    Attributes:
        digests: of each pair's training rows, in their order.
    """

    def __init__(
        self,
        resample: Resampling | None,
        pairs: set[tuple[int, int]],
        y: np.ndarray,
        weight: np.ndarray,
    ) -> None:
        # Rows of weight 0 are in no batch, so they cannot reach batch statistics either.
        usable = np.flatnonzero(weight).astype(np.int32)
        self.training: Sampler = resample.sampler(usable, y) if resample else lambda *_: usable
        self.sizes = dict.fromkeys(pairs, len(usable))
        self.held_out: dict[tuple[int, int], np.ndarray] = {}
        self.digests: dict[tuple[int, int], str] = {}
        for pair in sorted(pairs) if resample else ():
            rows = self.training(*pair)
            self.digests[pair] = hashing.hash_array(np.asarray(rows, np.int32))
            held = weight > 0
            held[rows] = False
            if not held.any() or not len(rows):
                raise ValueError(f"too few rows to resample: seed {pair[0]} cannot split them")
            self.sizes[pair], self.held_out[pair] = len(rows), np.packbits(held)


def unpack(bits: np.ndarray) -> np.ndarray:
    """The row numbers in one entry of `Splits.held_out`."""
    return np.flatnonzero(np.unpackbits(bits).view(bool))
