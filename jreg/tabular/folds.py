"""Which rows each member of a table's ensemble holds out."""

import dataclasses
import math
from typing import Self

import numpy as np

from jreg.tabular.rows import Rows
from jreg.training.resampling import KFold, Sampler

_LATEST = 0.2  # the share of rows that are held out in time
TRAINS, UNUSED = -1, -2


@dataclasses.dataclass(frozen=True, eq=False)
class Folds:
    """A resampling with given folds, the same for every seed, so that settings can be compared.

    Attributes:
        of_row: the fold that holds each row out, or `TRAINS` if none does, or `UNUSED`.
        size: each member's training rows are made up to this many with a row of weight 0, which
            follows the real ones. All members then take as many steps, and share one program.
    """

    of_row: np.ndarray = dataclasses.field(repr=False)
    held_out: str  # in words
    size: int = 0

    @classmethod
    def of(cls, rows: Rows, most: int, seed: int) -> Self:
        random = np.random.default_rng(seed)
        if rows.times is not None:
            return cls(_latest(rows.times, rows.groups, random), "the latest rows")
        count = len(rows.y)
        of_row = np.empty(count, int)
        if rows.groups is None:
            # Dealing in the target's order balances the folds, however rare a class is.
            k, shuffled = min(most, count), random.permutation(count)
            order = shuffled[np.argsort(rows.y[shuffled, 0], kind="stable")]
            rounds = random.permuted(np.tile(np.arange(k), (math.ceil(count / k), 1)), axis=1)
            of_row[order] = rounds.ravel()[:count]
            return cls(of_row, f"{k} folds")
        k, each = min(most, rows.groups.max() + 1), np.arange(count)
        if k < 2:
            raise ValueError("all the rows are in one group, so none can be held out")
        sample = KFold(int(k), groups=rows.groups).sampler(each, rows.y)
        for fold in range(k):
            of_row[np.setdiff1d(each, sample(seed, fold), assume_unique=True)] = fold
        return cls(of_row, f"{k} folds of whole groups")

    @property
    def folds(self) -> int:
        return int(self.of_row.max()) + 1

    def thinned(self, most: int, seed: int) -> Self:
        """These folds, with about the `most` rows in use, and some in each."""
        if (share := most / len(self.of_row)) >= 1:
            return self
        random, of_row = np.random.default_rng(seed), self.of_row.copy()
        for fold in range(TRAINS, self.folds):
            own = random.permutation(np.flatnonzero(of_row == fold))
            of_row[own[math.ceil(share * len(own)) :]] = UNUSED
        return dataclasses.replace(self, of_row=of_row)

    def training(self, fold: int) -> np.ndarray:
        return np.flatnonzero((self.of_row != fold) & (self.of_row != UNUSED))

    def sampler(self, rows: np.ndarray, y: np.ndarray) -> Sampler:
        def sample(seed: int, fold: int) -> np.ndarray:
            own = self.training(fold)
            return np.pad(own, (0, self.size - len(own)), constant_values=len(self.of_row))

        return sample


def _latest(
    times: np.ndarray, groups: np.ndarray | None, random: np.random.Generator
) -> np.ndarray:
    """One fold of the latest rows. A group on both sides of the cut keeps only one side's rows."""
    if times.min() == times.max():
        raise ValueError("all the rows have the same time, so no later ones can be held out")
    cut = np.quantile(times, 1 - _LATEST, method="higher")
    late = times >= max(cut, times[times > times.min()].min())
    of_row = np.where(late, 0, TRAINS)
    if groups is not None:
        both = random.permutation(np.intersect1d(groups[late], groups[~late]))
        # Groups that begin late may be enough to hold out.
        needed = (late & ~np.isin(groups, both)).sum() < late.sum() / 3
        held = both[: math.ceil(len(both) / 3) * needed]
        of_row[np.isin(groups, both) & (np.isin(groups, held) != late)] = UNUSED
        if not (of_row == TRAINS).any():
            raise ValueError("no group is left to train on before the latest rows: drop --group")
    return of_row
