"""What a gradient check found, and its verdicts."""

import dataclasses
import math
from typing import NamedTuple

GOOD, ACCEPTABLE, WRONG = 1e-7, 1e-4, 1e-2  # relative errors
_WORST_FIRST = ("wrong", "suspect", "acceptable", "good", "unjudged")


class Comparison(NamedTuple):
    """The slope along one coordinate, or along a random direction through a whole leaf."""

    leaf: str
    coordinate: tuple[int, ...] | None  # None for the direction
    analytic: float
    numeric: float
    uncertainty: float  # of `numeric`, from rounding, curvature and kinks
    kink: bool  # whether the usual step crossed one

    @property
    def error(self) -> float:
        """|a - n| / max(|a|, |n|); 0 if both are 0, and infinite if either is not finite."""
        if not (math.isfinite(self.analytic) and math.isfinite(self.numeric)):
            return math.inf
        size = max(abs(self.analytic), abs(self.numeric))
        return abs(self.analytic - self.numeric) / size if size else 0.0

    @property
    def judged(self) -> bool:
        """Whether it counts: the two agree and aren't 0, or differ by more than the uncertainty."""
        if self.error <= GOOD:
            return self.analytic != 0
        return not abs(self.analytic - self.numeric) <= self.uncertainty

    @property
    def too_small(self) -> bool:
        """Whether the gradient is too small for differences to measure to within 1e-7."""
        return not self.judged and not self.kink


@dataclasses.dataclass(frozen=True)
class Report:
    """`print` it for a table. `assert report` holds if it is `ok`.

    Attributes:
        comparisons: all that were made.
        kinks: whether the function has kinks, as the caller said or as a step showed.
    """

    comparisons: tuple[Comparison, ...]
    kinks: bool

    @property
    def error(self) -> float:
        """The largest relative error that was judged, or NaN if none was."""
        return max((each.error for each in self.comparisons if each.judged), default=math.nan)

    @property
    def verdict(self) -> str:
        """By `error`: "good" to 1e-7, "suspect" to 1e-2, then "wrong"; "unjudged" if there is none.

        With kinks, an error of up to 1e-4 is "acceptable".
        """
        error = self.error
        if math.isnan(error):
            return "unjudged"
        if error <= GOOD:
            return "good"
        if error <= ACCEPTABLE and self.kinks:
            return "acceptable"
        return "suspect" if error <= WRONG else "wrong"

    @property
    def ok(self) -> bool:
        return self.verdict in ("good", "acceptable")

    @property
    def leaves(self) -> dict[str, Report]:
        """A report for each leaf, worst first."""
        found: dict[str, list[Comparison]] = {}
        for each in self.comparisons:
            found.setdefault(each.leaf, []).append(each)
        reports = {name: Report(tuple(own), self.kinks) for name, own in found.items()}
        order = sorted(reports, key=lambda name: _WORST_FIRST.index(reports[name].verdict))
        return {name: reports[name] for name in order}

    @property
    def counts(self) -> dict[str, int]:
        """How many comparisons were judged, crossed a kink, and were too small to judge."""
        flags = {"judged": "judged", "kinks": "kink", "too small": "too_small"}
        return {
            name: sum(getattr(each, flag) for each in self.comparisons)
            for name, flag in flags.items()
        }

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows = [("leaf", "verdict", "error", *self.counts)]
        for name, part in [*self.leaves.items(), ("all", self)]:
            error = "-" if math.isnan(part.error) else f"{part.error:.1e}"
            rows.append((name, part.verdict, error, *map(str, part.counts.values())))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows
        )
