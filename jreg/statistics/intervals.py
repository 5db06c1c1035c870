"""The mean of scores over seeds and rows, and its uncertainty from both.

The model is score = mean + seed effect + row effect + interaction, with independent random effects.
Sources: Searle, Casella and McCulloch 1992; Sellam et al. 2022.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy import special

ALPHA = 0.05
UNBOUNDED = -np.inf, np.inf
_BISECTION_STEPS = 32
_POWER = 0.8  # of the larger experiment that `get_required_growth` describes


def wilson(share: Any, count: Any, quantile: Any = None) -> tuple[Any, Any]:
    """The ends of a 95% interval for a `share` of so many independent rows. Source: Wilson 1927."""
    shrinkage = np.square(special.ndtri(1 - ALPHA / 2) if quantile is None else quantile) / count
    middle, half_width = (
        share + shrinkage / 2,
        np.sqrt(shrinkage * share * (1 - share) + shrinkage**2 / 4),
    )
    return (middle - half_width) / (1 + shrinkage), (middle + half_width) / (1 + shrinkage)


class RowDesign(NamedTuple):
    """How the rows of a score were sampled.

    Attributes:
        row_count, unit_count: the rows, and the independent units: groups, or else rows.
        degrees_of_freedom: of the row variance.
        has_long_tails: whether the kurtosis of the blocks may lower that, as for a loss.
        inflation: a factor on the row variance, for rows that also trained other members.
    """

    row_count: int
    unit_count: int
    degrees_of_freedom: float
    has_long_tails: bool = False
    inflation: float = 1.0


@dataclasses.dataclass(frozen=True)
class Scores:
    """One score, for each of several groups and seeds. Differences and means of these are paired.

    Attributes:
        values: [group, seed], with NaN for a seed that is missing.
        deviations: [group, seed, j], whose sum of squares over j is a value's variance over rows.
            Index j is a block of rows or a bootstrap replicate. None covers the seeds alone.
        design: of those rows.
        bounds: the score's lowest and highest possible value.
    """

    values: np.ndarray
    deviations: np.ndarray | None = None
    design: RowDesign | None = None
    bounds: tuple[float, float] = UNBOUNDED

    def __getitem__(self, groups: Any) -> Scores:
        deviations = None if self.deviations is None else self.deviations[groups]
        return dataclasses.replace(self, values=self.values[groups], deviations=deviations)

    def __sub__(self, other: Scores) -> Scores:
        has_rows = self.deviations is not None and other.deviations is not None
        deviations = self.deviations - other.deviations if has_rows else None  # type: ignore[operator]
        return Scores(self.values - other.values, deviations, self.design)

    def combine(self, weights: np.ndarray) -> Scores:
        """Linear combinations [result, group] of the groups. Each needs all that it weighs."""
        values = weights @ np.nan_to_num(self.values)
        values[(weights != 0) @ np.isnan(self.values)] = np.nan
        if self.deviations is None:
            return Scores(values)
        return Scores(values, np.tensordot(weights, self.deviations, 1), self.design)

    @np.errstate(divide="ignore", invalid="ignore")
    def estimate(self) -> Estimate:
        """Each group's mean over its seeds, and the components of that mean's variance."""
        present = ~np.isnan(self.values)
        count = present.sum(1)
        mean = np.where(present, self.values, 0).sum(1) / count
        pairs = count * (count - 1.0)
        between_seeds = np.square(self.values - mean[:, None]).sum(1, where=present) / pairs
        if self.deviations is None or self.design is None:
            zero = np.zeros_like(mean)
            return Estimate(mean, count, between_seeds, zero, zero, zero + 1, self.bounds)
        deviations = np.where(present[..., None], self.deviations, 0)
        by_row = deviations.sum(1, dtype=float) / count[:, None]
        between_rows = np.square(by_row).sum(1)
        squares = np.einsum("gsj,gsj->g", deviations, deviations, dtype=float)
        # Both of the spreads above include the interaction, which is to count once.
        interaction = np.clip((squares - count * between_rows) / pairs, 0, between_rows)
        seeds = np.maximum(between_seeds - interaction, 0)
        rows = (between_rows - interaction) * self.design.inflation
        freedom = np.full_like(mean, self.design.degrees_of_freedom)
        if self.design.has_long_tails:
            freedom = np.fmin(freedom, _count_effective_blocks(by_row))
        return Estimate(mean, count, seeds, rows, interaction, freedom, self.bounds, self.design)


class Estimate(NamedTuple):
    """Means [group], and what each source adds to their variance. It is NaN for a single seed."""

    mean: np.ndarray
    seed_count: np.ndarray
    seed_variance: np.ndarray  # falls with more seeds
    row_variance: np.ndarray  # falls with more rows
    interaction: np.ndarray  # falls with more of either
    row_freedom: np.ndarray  # the degrees of freedom of the last two
    bounds: tuple[float, float] = UNBOUNDED
    design: RowDesign | None = None

    @property
    def standard_error(self) -> np.ndarray:
        return np.sqrt(self.seed_variance + self.row_variance + self.interaction)

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def compute_interval(self, test_count: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """95% intervals that hold together, if there are `test_count` of them (Dunn 1961).

        This is mean ± t · error. Over rows, a score with two bounds gets Wilson's form, and one
        with a lower bound gets it on a log scale, as their errors vary with their means.
        """
        (low, high), error = self.bounds, self.standard_error
        t = self._compute_quantile(ALPHA / test_count)
        if self.design is None or low == -np.inf:
            ends = self.mean - t * error, self.mean + t * error
        elif high == np.inf:
            factor = np.exp(np.where(error == 0, 0, t * error / (self.mean - low)))
            ends = low + (self.mean - low) / factor, low + (self.mean - low) * factor
        else:
            share = np.clip((self.mean - low) / (high - low), 0, 1)
            is_extreme = (share * (1 - share) < 1e-7) & ~np.isnan(error)
            count = share * (1 - share) / np.square(error / (high - low))
            lower, upper = wilson(share, np.where(is_extreme, self.design.unit_count, count), t)
            ends = low + (high - low) * lower, low + (high - low) * upper
        return np.clip(ends[0], low, self.mean), np.clip(ends[1], self.mean, high)

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_p_value(self) -> np.ndarray:
        """Two-sided, for a mean of 0: the level at which mean ± t · error reaches 0."""
        statistic = abs(self.mean / self.standard_error)
        ends = [2 * special.stdtr(f, -statistic) for f in (self.seed_count - 1.0, self.row_freedom)]
        if self.design is None:
            return ends[0]
        low, high = np.log(np.sort(ends, 0).clip(1e-300))
        for _ in range(_BISECTION_STEPS):
            is_below = self._compute_quantile(np.exp(middle := (low + high) / 2)) > statistic
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        return np.exp(high)

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def _compute_quantile(self, alpha: Any) -> np.ndarray:
        """t² is the mean of each source's squared Student quantile, weighted by its variance.

        With few seeds this keeps its coverage, where Satterthwaite's rule does not (Banerjee 1961).
        """
        seeds, rows = (
            special.stdtrit(f, alpha / 2) for f in (self.seed_count - 1.0, self.row_freedom)
        )
        if self.design is None:
            return abs(seeds)
        total = self.seed_variance + self.row_variance + self.interaction
        share = np.nan_to_num(self.seed_variance / total)
        return np.hypot(np.where(share > 0, np.sqrt(share) * seeds, 0), np.sqrt(1 - share) * rows)

    @np.errstate(divide="ignore", invalid="ignore")
    def get_required_growth(self, test_count: int = 1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The factors on the seeds alone, the rows alone, or both, that would detect this mean.

        That is with 80% power, if the mean is the true one. Infinity means that none would.
        """
        quantile = special.ndtri(1 - ALPHA / 2 / test_count) + special.ndtri(_POWER)
        target, total = np.square(self.mean / quantile), np.square(self.standard_error)
        by_seeds, by_rows = (
            np.where(target <= fixed, np.inf, (total - fixed) / (target - fixed))
            for fixed in (self.row_variance, self.seed_variance)
        )
        main = self.seed_variance + self.row_variance
        by_both = (main + np.sqrt(main**2 + 4 * target * self.interaction)) / (2 * target)
        return by_seeds, by_rows, by_both


@np.errstate(divide="ignore", invalid="ignore")
def estimate_ensembles(ensembles: Scores, members: Estimate) -> Estimate:
    """For ensembles [group, 1], each of the seeds that gave an estimate of its `members`.

    To first order, an ensemble varies with its seeds as the mean of its members does.
    """
    if ensembles.deviations is None or ensembles.design is None:
        return members._replace(mean=ensembles.values[:, 0], bounds=ensembles.bounds)
    twice = dataclasses.replace(
        ensembles,
        values=ensembles.values.repeat(2, 1),
        deviations=ensembles.deviations.repeat(2, 1),
    )
    return twice.estimate()._replace(
        seed_count=members.seed_count, seed_variance=members.seed_variance
    )


def _count_effective_blocks(deviations: np.ndarray) -> np.ndarray:
    """2 B / (κ - 1) for B blocks of kurtosis κ: the χ² that matches their variance's moments."""
    count = deviations.shape[1]
    kurtosis = count * np.sum(deviations**4, 1) / np.square(np.sum(deviations**2, 1))
    return 2 * count / np.maximum(kurtosis - 1, 1e-9)
