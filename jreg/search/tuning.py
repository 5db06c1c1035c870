"""`tune`: a strategy's rounds, gathered into one run."""

import dataclasses
import functools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

lazy from optuna.storages import RDBStorage

from jreg import checks, files, grouping, resuming, storage, sweep_checks
from jreg.results import edge_notes
from jreg.run import Reporting, Run
from jreg.search.bayesian import Bayesian
from jreg.search.found import Search
from jreg.search.spaces import Range, Space
from jreg.search.strategies import CoarseToFine, Halving, QuasiRandom, Random, Strategy
from jreg.search.trials import Trials
from jreg.trainer import Trainer
from jreg.training.population import Population, check_size, population
from jreg.training.recipe import RecipeFunction
from jreg.training.resampling import Bootstrap, KFold

_MANY_STRUCTURES = 16
STRATEGIES: Mapping[str, Any] = {
    strategy.name: strategy for strategy in (Random, QuasiRandom, CoarseToFine, Halving, Bayesian)
}


def tune(
    recipe: RecipeFunction,
    space: Mapping[str, Any],
    x: Any,
    y: Any,
    *,
    trials: int,
    strategy: str | Strategy = "quasi_random",
    seed: int = 0,
    seeds: int | Iterable[int] = 1,
    resample: Bootstrap | KFold | None = None,
    static: Sequence[str] = (),
    derive: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    out: str | os.PathLike[str] | None = None,
    report: Reporting = True,
    **options: Any,
) -> Search:
    """Look for the setting with the best mean validation score.

    Args:
        recipe, x, y, out, report, options: as for `fit`. Give `valid`, or else `resample`.
        space: for each hyperparameter, a dimension such as `log_uniform(1e-4, 0.1)`, or a value.
        trials: how many settings to draw. One that is drawn twice trains once.
        strategy: "random", "quasi_random", "coarse_to_fine", "halving" or "bayesian"; or one of
            their classes' objects, with its options.
        seed: for the draws.
        seeds, resample, static: as for `population`. Every trial has the same seeds and folds.
        derive: from a drawn setting to the one that is trained and recorded.
    """
    draws: Any = {"trials": trials, "strategy": strategy, "seed": seed, "derive": derive}
    members: Any = {"seeds": seeds, "resample": resample, "static": static}
    run = resuming.complete(work(recipe, space, x, y, **draws, **members, **options), out, report)
    for note in edge_notes(run.record):
        checks.notice(note)
    return Search(run)


def work(
    recipe: RecipeFunction,
    space: Mapping[str, Any],
    x: Any,
    y: Any,
    *,
    trials: int,
    strategy: str | Strategy,
    seed: int,
    seeds: int | Iterable[int],
    resample: Bootstrap | KFold | None,
    static: Sequence[str],
    derive: Callable[[dict[str, Any]], Mapping[str, Any]] | None,
    **options: Any,
) -> resuming.Work:
    """The work of `tune`, checked."""
    started = time.perf_counter()
    checks.count("trials", trials)
    checks.count("seed", seed, least=0)
    if not isinstance(strategy, tuple(STRATEGIES.values())):
        checks.choice("strategy", strategy, STRATEGIES)
    chosen: Any = STRATEGIES[strategy]() if isinstance(strategy, str) else strategy
    if options.get("valid") is None and resample is None:
        raise ValueError("a search needs rows to validate on: give valid=(x, y) or resample=")
    if not isinstance(options.get("init"), Mapping | None):
        raise ValueError("the init of a search must be one set of variables, for every trial")
    seeds, region = list(seeds) if isinstance(seeds, Iterable) else seeds, Space(space)

    def populate(settings: Sequence[dict[str, Any]]) -> Population:
        derived = map(derive, settings) if derive else settings
        return population(derived, seeds=seeds, resample=resample, static=static)

    extremes = populate(region.extremes())
    each = len(extremes) // len(extremes.settings)
    check_size(trials * each)
    described = {name: dimension.described() for name, dimension in region.dimensions.items()}

    @functools.cache
    def probe() -> Trainer:
        made = Trainer(recipe, x, y, **options)
        made.enrol(extremes)
        return made

    def enroll_trials(saved: Run) -> Trainer:
        assert saved.record.search is not None
        made = Trainer(recipe, x, y, **options)
        drawn = (
            {n: grouping.as_tuples(v) for n, v in values.items()}
            for values in saved.record.search["values"]
        )
        made.enrol(populate(list(map(region.setting, drawn))))
        return made

    def finish() -> Run:
        run = _gathered(tried, chosen.name, described)
        swept = list(region.dimensions)
        derived = swept if derive else ()  # which may act through the keys that `derive` adds
        unused = sweep_checks.notice_unused_keys(
            trainer.population, trainer.session, swept, derived
        )
        sweep_checks.notice_ties(run.record, unused)
        return run

    trainer = Trainer(recipe, x, y, usual=chosen.usual(trials) * each, **options)
    trainer.planned = trials * each * trainer.options.epochs
    # Building the extremes also shows up a range that the recipe refuses, before any training.
    trainer.rank_by(trainer.recipes(extremes.settings))
    _check_structures(region, extremes.static, trials)
    tried = Trials(trainer, populate, region, trials, seed, started)
    return resuming.Work(
        trainer,
        lambda: chosen.run(tried),
        finish,
        probe,
        trials * each,
        search=(described, trials, chosen, seed),
        divisible=isinstance(chosen, Random),
        annex=_save_study if isinstance(chosen, Bayesian) else lambda run, folder: None,
        enroll_trials=enroll_trials,
    )


def _gathered(tried: Trials, strategy: str, described: Mapping[str, Any]) -> Run:
    run, region = tried.trainer.run(), tried.space
    best = tried.values[run.ranking[0]]
    edges = {name: dimension.edge(best[name]) for name, dimension in region.dimensions.items()}
    about = {
        "strategy": strategy,
        "space": described,
        "edges": {name: edge for name, edge in edges.items() if edge},
        "values": tried.values,
        "round": tried.rounds,
        "pruned": tried.pruned,
        "seconds": tried.seconds,
    }
    record = dataclasses.replace(run.record, search=json.loads(json.dumps(about)))
    return dataclasses.replace(run, record=record)


def _check_structures(space: Space, static: Sequence[str], trials: int) -> None:
    for name, dimension in space.dimensions.items():
        if isinstance(dimension, Range) and name not in ("epochs", "patience", "min_epochs"):
            count = trials if name in static else 1
            count = (
                (dimension.high - dimension.low) // dimension.step + 1 if dimension.step else count
            )
            if min(count, trials) > _MANY_STRUCTURES:
                checks.notice(
                    f"{name} is structure, so each of its many values may compile for seconds: "
                    "give it a step, or a short choice"
                )


def _save_study(run: Run, folder: Path) -> None:
    if not (folder / storage.STUDY).exists():
        # SQLite needs locks, and a database URL gives meaning to characters that a path may have.
        with tempfile.TemporaryDirectory() as directory:
            database = RDBStorage(f"sqlite:///{Path(directory, storage.STUDY)}")
            Search(run).study(database)
            database.engine.dispose()
            with files.replacing(folder / storage.STUDY) as file:
                file.write(Path(directory, storage.STUDY).read_bytes())
