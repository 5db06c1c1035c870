"""Finding the few columns that give a target away."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jreg.columns.schema import Schema
from jreg.columns.targets import Target
from jreg.reading import cells, numbers
from jreg.reading.blocks import Block, quoted

_ROWS, _LEAST_ROWS = 4000, 50
_MOST_TERMS, _UNEXPLAINED = 5, 1e-4


def find(schema: Schema, block: Block, y: np.ndarray) -> Iterator[str]:
    """A note for each target that is a sum or product of a few columns, or follows from one."""
    if len(block) < _LEAST_ROWS:
        return
    rows = np.random.default_rng(0).permutation(len(block))[:_ROWS]
    block, kinds = block.take(rows), {f.name: f.kind for f in schema.features}
    amounts = {n: numbers.read(block, n) for n, kind in kinds.items() if kind == "number"}
    levels = {
        n: cells.distinct(block, n).codes for n, k in kinds.items() if k in ("category", "boolean")
    }
    for target, values in zip(schema.targets, y[rows].T, strict=True):
        if names := _culprits(target, values, amounts, levels):
            yield (
                f"{target.name!r} is determined by {quoted(names)}. Unless that is known before "
                "the target is, the scores will not hold up: leave it out with --drop."
            )


def _culprits(
    target: Target, y: np.ndarray, amounts: dict[str, np.ndarray], levels: dict[str, np.ndarray]
) -> list[str]:
    if np.ptp(y) == 0:
        return []
    if amounts and not target.classes:
        x = pd.DataFrame(amounts)
        positive = x.loc[:, x.min() > 0]
        if terms := _terms(x, y) or (y.min() > 0 and _terms(np.log(positive), np.log(y))):
            return [name for name in amounts if name in terms]
    columns = {**amounts, **levels}
    return [
        name for name, column in columns.items() if _follows(target, y, column, name in amounts)
    ]


def _terms(table: pd.DataFrame, y: np.ndarray) -> list[str]:
    """Forward selection: the columns of a linear fit that leaves almost nothing, if any does."""
    x = np.nan_to_num((table - table.mean()).to_numpy())
    x = x / np.maximum(np.linalg.norm(x, axis=0), 1e-300)
    left, chosen = (y - y.mean()) / np.linalg.norm(y - y.mean()), []
    for _ in range(min(_MOST_TERMS, x.shape[1])):
        norms = np.linalg.norm(x, axis=0)
        best = int((abs(left @ x) / np.where(norms > 1e-8, norms, np.inf)).argmax())
        unit = x[:, best] / max(norms[best], 1e-8)
        x, left = x - np.outer(unit, unit @ x), left - unit * (unit @ left)
        chosen.append(table.columns[best])
        if left @ left < _UNEXPLAINED:
            return chosen
    return []


def _follows(target: Target, y: np.ndarray, column: np.ndarray, ordered: bool) -> bool:
    """Whether rows that are neighbours in this column have all but the same target."""
    order = np.argsort(column, kind="stable")
    before, after = y[order[:-1]], y[order[1:]]
    if not target.classes:
        monotone = ordered and ((before <= after).all() or (before >= after).all())
        alike = np.diff(column[order]) == 0
        return bool(monotone or (alike.mean() > 0.8 and (before == after)[alike].all()))
    shares = np.bincount(y.astype(int)) / len(y)
    by_chance = len(y) * (1 - shares @ shares)
    # Neighbours must differ once where one class ends, or one level.
    borders = target.classes - 1 if ordered else column.max()
    changes = before != after
    within = changes if ordered else changes & (np.diff(column[order]) == 0)
    excess = within.sum() - borders * ordered
    return bool(by_chance > 10 + 4 * borders and excess <= 0.005 * by_chance)
