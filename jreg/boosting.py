"""`boost`: an ensemble whose members train in turn, each on what the earlier ones get wrong."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jreg import checks
from jreg.data.encoding import Encoding
from jreg.ensembles import Ensemble, combining
from jreg.ensembles.parts import Part
from jreg.fitting import fit
from jreg.run import Run
from jreg.training import dataset
from jreg.training.population import population
from jreg.training.recipe import RecipeFunction


class Boosted(NamedTuple):
    """What `boost` returns.

    Attributes:
        ensemble: the stages up to the one that validated best, or all of them without `valid`.
        stages: a row for each, with its `weight` and the scores of the ensemble up to it.
        runs: each stage's run, on encoded data.
    """

    ensemble: Ensemble
    stages: pd.DataFrame
    runs: tuple[Run, ...]


def boost(
    recipe: RecipeFunction,
    setting: Mapping[str, Any],
    x: Any,
    y: Any,
    *,
    stages: int,
    shrinkage: float = 1.0,
    seed: int = 0,
    static: Sequence[str] = (),
    valid: tuple[Any, ...] | None = None,
    sample_weight: Any = None,
    encoding: Encoding | None = None,
    **options: Any,
) -> Boosted:
    """Train up to `stages` networks of one setting, each by `fit` with these `options`.

    For labels [row] of K classes this is SAMME. A stage with weighted error e gets the vote
    α = shrinkage · (log((1 - e) / e) + log(K - 1)), and the rows that it got wrong then weigh
    exp(α) times more. It ends early at a stage no better than chance (Zhu et al. 2009; Schwenk
    and Bengio 2000). For amounts, each later stage is fitted to the residuals y - F(x), and
    F ← F + shrinkage · f (Friedman 2001). Stage i has the seed `seed + i`, and all share a program.
    """
    checks.count("stages", stages)
    checks.positive("shrinkage", shrinkage)
    if "out" in options:
        raise ValueError("boost makes a run for each stage: save those of .runs that you want")
    checks.check_row_order(x, y=y, sample_weight=sample_weight)
    encoding = (encoding or Encoding()).named(x, y)
    train = dataset.training_rows(encoding.inputs(x), encoding.targets(y), sample_weight, None)
    rows = {"train": (train.x, train.y)}
    weights = {"train": train.weight}
    if valid is not None:
        batch = encoding.encode_batch(dataset.Schema.of(train), "valid", valid)
        rows["valid"], weights["valid"] = (batch.x, batch.y), batch.weight

    def stage(index: int, targets: Mapping[str, np.ndarray], weight: np.ndarray) -> Run:
        pairs = {name: (rows[name][0], targets[name], weights[name]) for name in rows}
        members = population([setting], seeds=[seed + index], static=static)
        given = {"valid": pairs.get("valid"), "sample_weight": weight / weight.mean()}
        return fit(recipe, members, train.x, targets["train"], **given, **options)

    runs = [stage(0, {name: pair[1] for name, pair in rows.items()}, train.weight)]
    judge = runs[0].trained[0]
    labelled = judge.network.kind in ("classes", "scores") and train.y.ndim == 1
    if not labelled and (judge.network.kind != "amounts" or not judge.network.unlinked):
        raise ValueError("boost needs a class label for each row, or outputs that are amounts")
    booster = (_Reweighting if labelled else _Residuals)(rows, weights, shrinkage)
    table = []
    for index in range(stages):
        run = runs[0] if index == 0 else stage(index, booster.targets, booster.weight)
        predict = run.ensemble().predict
        if (weight := booster.add({name: predict(pair[0]) for name, pair in rows.items()})) is None:
            break
        runs[index:] = [run]
        table.append({"stage": index + 1, "weight": weight, **booster.scores(judge.score)})
    if not table:
        raise ValueError("the first stage is no better than chance, so there is nothing to boost")

    frame, kept = pd.DataFrame(table), len(table)
    if valid is not None:  # the most stages that score best
        score = -frame["valid_accuracy"] if labelled else frame["valid_loss"]
        kept = int(score[::-1].idxmin()) + 1
    parts = tuple(Part(run.trained[0], encoding) for run in runs[:kept])
    votes, combine = tuple(frame["weight"][:kept]), "vote" if labelled else "sum"
    return Boosted(Ensemble(tuple(range(kept)), parts, votes, combine), frame, tuple(runs))


@dataclasses.dataclass
class _Booster:
    """The rows' targets and weights for the next stage, and the sum of the stages so far."""

    rows: Mapping[str, tuple[np.ndarray, np.ndarray]]
    given_weights: Mapping[str, np.ndarray]
    shrinkage: float

    def __post_init__(self) -> None:
        self.targets = {name: y for name, (_, y) in self.rows.items()}
        self.weight = self.given_weights["train"]
        self._sums: dict[str, Any] = dict.fromkeys(self.rows, 0.0)


class _Reweighting(_Booster):
    def add(self, predictions: Mapping[str, np.ndarray]) -> float | None:
        wrong = predictions["train"].argmax(1) != self.targets["train"]
        classes = predictions["train"].shape[1]
        # A network often gets every row right, which must not give it all the say.
        error = max(np.average(wrong, weights=self.weight), 0.5 / len(wrong))
        if error >= 1 - 1 / classes:
            return None
        alpha = self.shrinkage * np.log((1 - error) / error * (classes - 1))
        weight = self.weight * np.exp(alpha * (wrong - 1.0))
        # No weight may round to 0, or the number of rows, and with it the program, would change.
        self.weight = np.maximum(weight / weight.mean(), 1e-30 * (self.given_weights["train"] > 0))
        for name, prediction in predictions.items():
            self._sums[name] += alpha * combining.ballot(prediction).astype(float)
        return float(alpha)

    def scores(self, score: Callable[..., dict[str, float]]) -> dict[str, float]:
        right = {name: votes.argmax(1) == self.targets[name] for name, votes in self._sums.items()}
        return {
            f"{n}_accuracy": np.average(r, weights=self.given_weights[n]) for n, r in right.items()
        }


class _Residuals(_Booster):
    def add(self, predictions: Mapping[str, np.ndarray]) -> float | None:
        weight = self.shrinkage if np.ndim(self._sums["train"]) else 1.0
        for name, (_, y) in self.rows.items():
            self._sums[name] += weight * predictions[name]
            self.targets[name] = y - self._sums[name].reshape(y.shape)
        return weight

    def scores(self, score: Callable[..., dict[str, float]]) -> dict[str, float]:
        return {
            f"{name}_{metric}": value
            for name, (_, y) in self.rows.items()
            for metric, value in score(self._sums[name], y, True, self.given_weights[name]).items()
        }
