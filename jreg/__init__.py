"""Train populations of regularised neural networks, and see what really helps.

A recipe describes one model, a population says how its copies differ, and `fit` trains them all.
"""

# Names load on first use, so that the command line starts without JAX.
lazy from jreg import (
    attacks,
    averages,
    defences,
    dropout,
    ensembles,
    estimators,
    gradcheck,
    guards,
    keys,
    losses,
    manifold,
    metrics,
    models,
    optim,
    penalties,
    plots,
    probes,
    report,
    reproducing,
    schedules,
    search,
    sparse,
    subnetworks,
    tables,
    tabular,
    tangent,
)
lazy from jreg.aggregating import aggregate
lazy from jreg.boosting import boost
lazy from jreg.checkpoints import status
lazy from jreg.checks import Notice
lazy from jreg.comparison import compare
lazy from jreg.diagnostics import check, check_gradients
lazy from jreg.ensembles import Ensemble
lazy from jreg.fitting import estimate, fit, fit_shard
lazy from jreg.loading import load
lazy from jreg.refitting import refit
lazy from jreg.robustness import attack
lazy from jreg.run import Run
lazy from jreg.search import tune
lazy from jreg.training.population import grid, population
lazy from jreg.training.recipe import Batch, Context, Recipe
lazy from jreg.training.resampling import Bootstrap, KFold
lazy from jreg.training.tracing import clear_cache

__all__ = [
    "Batch",
    "Bootstrap",
    "Context",
    "Ensemble",
    "KFold",
    "Notice",
    "Recipe",
    "Run",
    "aggregate",
    "attack",
    "attacks",
    "averages",
    "boost",
    "check",
    "check_gradients",
    "clear_cache",
    "compare",
    "defences",
    "dropout",
    "ensembles",
    "estimate",
    "estimators",
    "fit",
    "fit_shard",
    "gradcheck",
    "grid",
    "guards",
    "keys",
    "load",
    "losses",
    "manifold",
    "metrics",
    "models",
    "optim",
    "penalties",
    "plots",
    "population",
    "probes",
    "refit",
    "report",
    "reproducing",
    "schedules",
    "search",
    "sparse",
    "status",
    "subnetworks",
    "tables",
    "tabular",
    "tangent",
    "tune",
]
__version__ = "0.9.0"
