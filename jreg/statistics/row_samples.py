"""What intervals need to know of the scored rows, in memory that does not grow with them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jreg.statistics.intervals import RowDesign, Scores

MAX_BLOCKS, REPLICATE_COUNT = 256, 200
# A held-out row also trains the members that hold out other rows, which correlates their scores.
# This factor on their variance is from scripts/simulate_intervals.py.
HELD_OUT_INFLATION = 2.0


def assign_blocks(weights: np.ndarray, groups: Any = None) -> tuple[np.ndarray, int]:
    """Each row's block, below `MAX_BLOCKS`, and the number of independent units.

    Whole `groups`, or else rows, are dealt out in a fixed random order. Rows of weight 0 do not
    count.
    """
    counted, blocks = weights > 0, np.zeros(len(weights), np.int32)
    units = np.arange(counted.sum()) if groups is None else pd.factorize(groups[counted])[0]
    unit_count = int(units.max()) + 1
    blocks[counted] = np.random.default_rng(0).permutation(unit_count)[units] % MAX_BLOCKS
    return blocks, unit_count


def draw_block_counts(block_count: int) -> np.ndarray:
    """How often each bootstrap replicate draws each block: [replicate, block]."""
    probabilities = np.full(block_count, 1 / block_count)
    return np.random.default_rng(0).multinomial(block_count, probabilities, REPLICATE_COUNT)


def count_degrees_of_freedom(y: np.ndarray, weights: np.ndarray, blocks: np.ndarray) -> float:
    """Those of a dataset metric's variance, which rare classes limit.

    For labels [row] whose classes are in n_c blocks, it is (Σ 1/n_c)² / Σ 1 / (n_c² (n_c - 1))
    (Welch 1947). It is at most the number of blocks less 1.
    """
    y, blocks = y[weights > 0], blocks[weights > 0]
    limit = float(blocks.max())
    if y.size != len(y) or not limit:
        return limit
    pairs = pd.DataFrame({"label": y.ravel().astype(float), "block": blocks}).drop_duplicates()
    counts = pairs["label"].value_counts().to_numpy(float)
    if (pairs["label"] % 1).any() or not (counts := counts[counts > 1]).size:
        return limit
    return min(limit, (1 / counts).sum() ** 2 / (1 / (counts**2 * (counts - 1))).sum())


def merge_blocks(sums: np.ndarray, block_count: int) -> np.ndarray:
    """Sums [..., block, column] over fewer blocks: block b joins b modulo `block_count`."""
    if sums.shape[-2] == block_count:
        return sums
    spare = -sums.shape[-2] % block_count
    padded = np.pad(sums, [*[(0, 0)] * (sums.ndim - 2), (0, spare), (0, 0)])
    return padded.reshape(*sums.shape[:-2], -1, block_count, sums.shape[-1]).sum(-3)


def infer_bounds(values: np.ndarray, high: float = 1.0) -> tuple[float, float]:
    """The bounds of a score that has had these values: [0, `high`], [0, ∞) or none."""
    values = values[np.isfinite(values)]
    if not values.size or values.min() < 0:
        return -np.inf, np.inf
    return 0.0, high if values.max() <= high * (1 + 1e-5) else np.inf


@dataclasses.dataclass(frozen=True, eq=False)
class RowSamples:
    """Members' scores on parts of the rows. It is NaN where a member has none.

    Attributes:
        weights: [member, block], the total weight of the rows that a member scored.
        sums: for each score per row, [member, block]: its weighted sum over those rows.
        replicates: for each dataset metric, [member, replicate]: its value on resampled blocks.
        design: of the rows. Its degrees of freedom are those of the replicates.
        bounds: of those scores that declare them.
    """

    weights: np.ndarray
    sums: Mapping[str, np.ndarray]
    replicates: Mapping[str, np.ndarray]
    design: RowDesign
    bounds: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)

    def __contains__(self, score: str) -> bool:
        return score in self.sums or score in self.replicates

    def take(self, members: Any) -> RowSamples:
        sums, replicates = (
            {name: array[members] for name, array in arrays.items()}
            for arrays in (self.sums, self.replicates)
        )
        return dataclasses.replace(
            self, weights=self.weights[members], sums=sums, replicates=replicates
        )

    @np.errstate(divide="ignore", invalid="ignore")
    def get_deviations(self, score: str, cells: np.ndarray) -> tuple[np.ndarray, RowDesign]:
        """`Scores.deviations` as [member, j]. Members with equal `cells` are folds of one seed."""
        block_count = self.weights.shape[1]
        correction = np.float32(np.sqrt(np.divide(block_count, block_count - 1)))
        if score in self.replicates:
            finite = np.isfinite(values := self.replicates[score])
            count = finite.sum(1, keepdims=True, dtype=np.float32)
            centred = values - values.sum(1, where=finite, keepdims=True) / count
            return np.where(finite, centred, 0) * (correction / np.sqrt(count - 1)), self.design
        total = self.weights.sum(1, keepdims=True)
        terms = self.sums[score] / total
        # Folds are centred together, or a fold of one group would show no spread.
        centres = pd.Series(terms.sum(1)).groupby(cells).transform("mean").to_numpy()
        deviations = (terms - centres[:, None] * (self.weights / total)) * correction
        has_long_tails = self.get_bounds(score)[1] == np.inf
        design = self.design._replace(
            degrees_of_freedom=block_count - 1, has_long_tails=has_long_tails
        )
        return deviations, design

    def get_bounds(self, score: str) -> tuple[float, float]:
        if score in self.bounds:
            return self.bounds[score]
        if score in self.replicates:
            return infer_bounds(self.replicates[score])
        with np.errstate(divide="ignore", invalid="ignore"):
            means = self.sums[score] / self.weights
        return infer_bounds(means, np.inf if score == "loss" else 1.0)

    def get_member(self, member: int) -> dict[str, np.ndarray]:
        """One member's rows of the arrays of `to_stored`."""
        return {name: array[member].copy() for name, array in self.to_stored()[1].items()}

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Its JSON fields and its arrays."""
        kinds = {"sums": self.sums, "replicates": self.replicates}
        arrays = {f"{kind}/{name}": own[name] for kind, own in kinds.items() for name in own}
        return {"design": self.design._asdict(), "bounds": self.bounds}, arrays | {
            "weights": self.weights
        }

    @classmethod
    def from_stored(cls, fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> RowSamples:
        sums, replicates = (
            {name.removeprefix(kind): a for name, a in arrays.items() if name.startswith(kind)}
            for kind in ("sums/", "replicates/")
        )
        bounds = {name: tuple(ends) for name, ends in fields["bounds"].items()}
        return cls(arrays["weights"], sums, replicates, RowDesign(**fields["design"]), bounds)


def score_rows(
    values: Any, bounds: tuple[float, float] | None = None, groups: Any = None
) -> Scores:
    """The `Scores` of values per row, [group, seed, row]. A seed with any NaN is missing."""
    values = np.asarray(values)
    *shape, row_count = values.shape
    blocks, unit_count = assign_blocks(np.ones(row_count), groups)
    order = np.argsort(blocks, kind="stable")
    starts = np.flatnonzero(np.diff(blocks[order], prepend=-1))
    sums = np.add.reduceat(values.reshape(-1, row_count)[:, order], starts, 1, float)
    weights = np.broadcast_to(np.bincount(blocks), sums.shape)
    bounds = bounds or infer_bounds(values)
    samples = RowSamples(weights, {"": sums}, {}, RowDesign(row_count, unit_count, 0), {"": bounds})
    deviations, design = samples.get_deviations("", np.arange(len(sums)))
    means = sums.sum(1).reshape(shape) / row_count
    deviations = np.nan_to_num(deviations).reshape(*shape, -1)
    return Scores(means, deviations, design, bounds)
