"""`compare`: which of some methods is best, once each has had the same tuning?"""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jreg import checks, conclusions, scoring, tables
from jreg.fitting import fit
from jreg.run import Reporting, Run
from jreg.search import Search, tune
from jreg.search.spaces import Space
from jreg.search.strategies import Strategy
from jreg.trainer import Trainer
from jreg.training.population import population
from jreg.training.recipe import RecipeFunction
from jreg.training.resampling import Bootstrap, KFold


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` returns.

    Attributes:
        run: each method's best setting, on the fresh seeds.
        searches: each method's tuning.
        test, baseline, groups: as they were given.
    """

    run: Run
    searches: Mapping[str, Search]
    test: tuple[Any, ...] = dataclasses.field(repr=False)
    baseline: str
    groups: Any = dataclasses.field(default=None, repr=False)

    def summary(
        self, metric: str | None = None, baseline: str | None = None, **options: Any
    ) -> pd.DataFrame:
        """A row per method, with its test scores and their paired difference from the baseline.

        `options` are `intervals` and `margin`, as for `Run.summary`.
        """
        return self.run.summary(**self._options(metric, baseline), **options)

    def conclusion(
        self, metric: str | None = None, baseline: str | None = None, **options: Any
    ) -> str:
        """That summary in a sentence or two."""
        return self.run.conclusion(**self._options(metric, baseline), **options)

    def report(
        self,
        file: str | os.PathLike[str],
        metric: str | None = None,
        baseline: str | None = None,
        **options: Any,
    ) -> Path:
        """Write the page of `Run.report`, with that summary."""
        return self.run.report(file, **self._options(metric, baseline), **options)

    def _repr_html_(self) -> str:
        summary = self.summary()
        caption = f"{conclusions.describe_summary(summary)} {tables.caption(summary)}"
        return tables.html(summary, caption=caption)

    def _options(self, metric: str | None, baseline: str | None) -> dict[str, Any]:
        against = {"method": baseline or self.baseline}
        return {"test": self.test, "groups": self.groups, "metric": metric, "baseline": against}


def compare(
    recipe: RecipeFunction,
    methods: Mapping[str, Mapping[str, Any]],
    x: Any,
    y: Any,
    *,
    test: tuple[Any, ...],
    groups: Any = None,
    trials: int = 16,
    seeds: int = 10,
    baseline: str | None = None,
    strategy: str | Strategy = "quasi_random",
    tuning_seeds: int = 1,
    seed: int = 0,
    resample: Bootstrap | KFold | None = None,
    static: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    report: bool = True,
    **options: Any,
) -> Comparison:
    """Tune each method on the same budget, then train the winners again on fresh seeds.

    A winner's score in its search is partly luck. New seeds and untouched test rows leave that luck
    behind. Sources: Cawley and Talbot 2010; Bouthillier et al. 2021.

    Args:
        recipe: as for `fit`. `h["method"]` is the method's name.
        methods: each method's name and its space, as for `tune`.
        test: `(x, y)` or `(x, y, weights)`, which nothing trains or validates on.
        groups: a label per test row, as for `Run.summary`.
        trials, strategy, seed: each search's, as for `tune`.
        seeds, tuning_seeds: how many each winner gets, and each trial. None is in both.
        baseline: the method that the others are compared with. Default: the first.
        resample, static, options: as for `tune`.
        out: a folder for the runs: `tuning-1`, `tuning-2`, ... and `final`.
        report: whether each of those gets a `report.html`.
    """
    if (
        not isinstance(methods, Mapping)
        or len(methods) < 2
        or not all(type(n) is str for n in methods)
    ):
        raise ValueError("methods must map two or more names to their search spaces")
    baseline = next(iter(methods)) if baseline is None else baseline
    checks.choice("baseline", baseline, methods)
    checks.count("seeds", seeds)
    checks.count("tuning_seeds", tuning_seeds)
    spaces = {name: {"method": name, **Space(space).setting({})} for name, space in methods.items()}
    if any(space["method"] != name for name, space in spaces.items()):
        raise ValueError('a space cannot set "method", which holds the method\'s name')
    static = (static,) if isinstance(static, str) else static
    _check(Trainer(recipe, x, y, **options), spaces.values(), test)
    scoring.encode_groups("groups", groups, len(test[1]))

    def folder(name: str) -> Path | None:
        return None if out is None else Path(out, name)

    searches = {
        name: tune(
            recipe,
            space,
            x,
            y,
            trials=trials,
            strategy=strategy,
            seed=seed,
            seeds=tuning_seeds,
            resample=resample,
            static=[key for key in static if key in space],
            out=folder(f"tuning-{number}"),
            report=report,
            **options,
        )
        for number, (name, space) in enumerate(spaces.items(), 1)
    }
    fresh = range(tuning_seeds, tuning_seeds + seeds)
    winners = [search.best for search in searches.values()]
    members = population(winners, seeds=fresh, resample=resample, static=static)
    final: Reporting = (
        {"test": test, "groups": groups, "baseline": {"method": baseline}} if report else False
    )
    run = fit(recipe, members, x, y, out=folder("final"), report=final, **options)
    return Comparison(run, searches, test, baseline, groups)


def _check(trainer: Trainer, spaces: Iterable[Mapping[str, Any]], test: Any) -> None:
    """Find a fault in the test rows, or in the last method, before the first is tuned."""
    if origin := trainer.origin("test", test):
        rows = "validation" if origin == "valid" else "training"
        raise ValueError(f"the test rows must be untouched, but these are among the {rows} rows")
    for space in spaces:
        trainer.recipes(population(Space(space).extremes()).settings)
