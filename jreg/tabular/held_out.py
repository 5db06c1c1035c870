"""A table's rows as predicted by the members that held them out, and what is chosen by that."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jreg.columns.targets import Amount
from jreg.run import Run
from jreg.tabular import calibrating
from jreg.tabular.calibrating import Conformal, Pooled, Tempering
from jreg.tabular.folds import Folds
from jreg.tabular.rows import Rows
from jreg.training import prediction

_MOST_ROWS, _MOST_ELEMENTS = 50_000, 40_000_000  # of all the settings' predictions


class HeldOut(NamedTuple):
    """`picked[k]` are rows that fold k holds out: all of them, or a sample of a large table."""

    rows: Rows
    folds: Folds
    run: Run
    picked: list[np.ndarray]
    each: list[np.ndarray]  # for each fold, its members' predictions [member, row, target, slot]

    @classmethod
    def of(cls, rows: Rows, folds: Folds, run: Run) -> Self:
        size = np.prod(run.trained[0].network.predictions.shape[1:]) * len(run) // folds.folds
        most = min(_MOST_ROWS, max(_MOST_ELEMENTS // size, 2000)) // folds.folds
        random = np.random.default_rng(0)
        own = (np.flatnonzero(folds.of_row == fold) for fold in range(folds.folds))
        held = cls(rows, folds, run, [random.permutation(some)[:most] for some in own], [])
        held.each.extend(held.predict(k, rows.x[some]) for k, some in enumerate(held.picked))
        return held

    @property
    def order(self) -> np.ndarray:
        """All the picked rows, fold after fold."""
        return np.concatenate(self.picked)

    def team(self, fold: int) -> list[int]:
        """A fold's members, in the order of their settings and seeds."""
        return [m for m, member in enumerate(self.run.record.population) if member.fold == fold]

    def predict(self, fold: int, x: np.ndarray) -> np.ndarray:
        team = [self.run.trained[member] for member in self.team(fold)]
        return np.stack(list(prediction.outputs(team, x, linked=True)))

    def weights(self) -> np.ndarray:
        """A weight for each place in a team."""
        return calibrating.blend(
            np.concatenate(self.each, 1),
            self.rows.schema.encoded(self.rows.y[self.order]),
            self.rows.weight[self.order],
            [target.classes for target in self.rows.schema.targets],
        )

    def pooled(self, weights: Sequence[float]) -> Pooled:
        parts = [calibrating.pool([(each, weights)]) for each in self.each]
        return Pooled(*map(np.concatenate, zip(*parts, strict=True)))

    def calibrations(self, weights: Sequence[float]) -> list[Tempering | Conformal]:
        (mean, spread), rows = self.pooled(weights), self.rows
        found: list[Tempering | Conformal] = []
        for at, target in enumerate(rows.schema.targets):
            y, weight = target.encode(rows.y[self.order, at]), rows.weight[self.order]
            if isinstance(target, Amount):
                found.append(
                    Conformal.of(mean[:, at, 1], spread[:, at], y - mean[:, at, 0], weight)
                )
            else:
                prior = np.bincount(rows.y[:, at].astype(int), rows.weight) / rows.weight.sum()
                found.append(Tempering.of(mean[:, at], y, weight, prior))
        return found
