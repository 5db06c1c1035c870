"""What a table's report shows, from its held-out rows, in types that JSON has."""

from typing import Any

import numpy as np

from jreg import ensembles
from jreg.columns.targets import Classes, Target
from jreg.tabular import baselines, calibrating, scores
from jreg.tabular.held_out import HeldOut
from jreg.tabular.model import Model
from jreg.tabular.scores import Forecast

_PLOTTED_ROWS = 1500
_SHUFFLED_ROWS, _SHUFFLED_CELLS = 2000, 25_000  # the second is rows × columns
_CELLS_AT_ONCE = 4_000_000


def find(model: Model, held: HeldOut) -> dict[str, Any]:
    rows, index = held.rows, held.order
    weight, importances = rows.weight[index], _importances(model, held)
    forecasts, found = model.calibrated(held.pooled(model.weights), model.level), []
    for at, (target, forecast) in enumerate(zip(model.schema.targets, forecasts, strict=True)):
        y = rows.y[index, at]
        rivals = {"linear": baselines.linear(held, at), "constant": baselines.constant(held, at)}
        each = {"jreg": forecast, **{name: Forecast(values) for name, values in rivals.items()}}
        table = {name: scores.scores(scores.condensed(f, y), weight) for name, f in each.items()}
        own = {"name": target.name, "scores": table, "importance": importances[at]}
        found.append(own | _plotted(target, forecast, y, weight))
    return {
        "rows": len(rows.y),
        "held_out_rows": len(index),
        "held_out": held.folds.held_out,
        "members": int(np.count_nonzero(model.weights)) * held.folds.folds,
        "level": model.level,
        "targets": found,
    }


def _plotted(
    target: Target, forecast: Forecast, y: np.ndarray, weight: np.ndarray
) -> dict[str, Any]:
    """Bins of probabilities, or some of the residuals. No cell of the inputs is kept."""
    values, lower, upper = forecast
    if isinstance(target, Classes):
        pair = (values[:, 1], y) if target.classes == 2 else (values, y.astype(int))
        table, _ = ensembles.calibration(*pair, int(np.clip(len(y) // 50, 3, 15)), weight)
        second = target.labels[1][:40] if target.classes == 2 else None
        return {"calibration": table.to_dict("list"), "of": second}
    some = np.random.default_rng(0).permutation(len(y))[:_PLOTTED_ROWS]
    columns = {"predicted": values, "residual": y - values, "outside": (y < lower) | (y > upper)}
    return {"residuals": {k: [float(f"{v:.6g}") for v in c[some]] for k, c in columns.items()}}


def _importances(model: Model, held: HeldOut) -> list[dict[str, list[float]]]:
    """For each target and column: how much worse the score is with that column shuffled among the
    held-out rows, and the standard error of that over the rows. Source: Breiman 2001."""
    rows, slots, random = held.rows, held.rows.slots, np.random.default_rng(0)
    most = int(np.clip(_SHUFFLED_CELLS // len(slots), 100, _SHUFFLED_ROWS)) // held.folds.folds
    changes, weights = [], []
    for fold, picked in enumerate(held.picked):
        x, y = rows.x[picked[:most]], rows.y[picked[:most]]
        donors = rows.x[random.choice(picked, len(x))]
        shuffles, errors = [[], *slots.values()], []
        step = max(1, _CELLS_AT_ONCE // (len(x) * max(x.shape[1], held.each[0][:, 0].size)))
        for start in range(0, len(shuffles), step):
            copies = np.stack([x] * len(shuffles[start : start + step]))
            for copy, places in zip(copies, shuffles[start:], strict=False):
                copy[:, places] = donors[:, places]
            each = held.predict(fold, np.concatenate(copies))
            forecasts = model.calibrated(calibrating.pool([(each, model.weights)]), model.level)
            repeated = np.tile(y, (len(copies), 1)).T
            own = [scores.errors(f.values, t) for f, t in zip(forecasts, repeated, strict=True)]
            errors.append(np.reshape(own, (len(own), len(copies), len(x))))
        changes.append(np.concatenate(errors, 1))
        weights.append(rows.weight[picked[:most]])

    shares, found = np.concatenate(weights) / np.concatenate(weights).sum(), []
    for target, each in zip(model.schema.targets, np.concatenate(changes, 2), strict=True):
        means, rises = each @ shares, each[1:] - each[0]
        noise = np.sqrt(np.square(rises - (rises @ shares)[:, None]) @ np.square(shares))
        shown = scores.headline(np.stack([means[1:], means[1:] + noise]), target.classes > 0)
        base = scores.headline(means[0], target.classes > 0)
        pairs = np.stack([shown[0] - base, shown[1] - shown[0]], 1).tolist()
        found.append(dict(sorted(zip(slots, pairs, strict=True), key=lambda item: -item[1][0])))
    return found
