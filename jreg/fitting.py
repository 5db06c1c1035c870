"""`fit`: check everything, train the population, and gather the run."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from jreg import estimating, resuming, sweep_checks
from jreg.checkpoints import Status
from jreg.data.encoding import Encoding
from jreg.run import Reporting, Run
from jreg.trainer import Progress, Trainer
from jreg.training.linen import Variables
from jreg.training.population import Population
from jreg.training.recipe import RecipeFunction


def fit(
    recipe: RecipeFunction,
    members: Population,
    x: Any,
    y: Any,
    *,
    epochs: int,
    batch_size: int | None = 128,
    valid: tuple[Any, ...] | None = None,
    valid_groups: Any = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    min_epochs: int = 0,
    monitor: str = "loss",
    sample_weight: Any = None,
    extras: Any = None,
    init: Variables | Sequence[Variables] | Run | None = None,
    snapshots: int = 0,
    keep: int | None = None,
    out: str | os.PathLike[str] | None = None,
    report: Reporting = True,
    encoding: Encoding | None = None,
    config: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Run:
    """Train every member of a population, each to minimise its weighted mean loss plus penalties.

    Args:
        recipe: a function from one member's hyperparameters to a `Recipe`.
        members: what `population` returns.
        x, y: inputs [row, ...] and targets [row, ...].
        epochs: the most passes over a member's training rows.
        batch_size: rows per step, or None for all of them.
        valid: `(x, y)` or `(x, y, weights)` to validate on. Default: each member's held-out rows,
            if it has any. With validation, a member ends with its best epoch's variables.
        valid_groups: a label per row of `valid`, if rows with one label are not independent.
        patience: stop a member after this many epochs without progress.
        min_delta: progress is an improvement of more than this.
        min_epochs: patience and `optim.reduce_on_plateau` start to count after this many epochs,
            or after a `schedules.warmup` if that is longer. Set it for other warm-up schedules.
        monitor: "loss", or the metric that picks the best epoch and ranks the settings.
        sample_weight: a weight per row. Rows of weight 0 are left out.
        extras: a tree of per-row arrays, which penalties and transforms find in `batch.extras`.
        init: Flax variables to start from: one set for all, a list with a set per member, or a run.
        snapshots: also keep each member's variables at the ends of this many equal parts of its
            epochs. Give its learning rate as many cycles (Huang et al. 2017).
        keep: free the weights of all but so many of the best members, as they end.
        out: a folder to save the run in, and checkpoints on the way. The same call goes on from
            what it holds, as does one with more seeds or settings.
        report: whether that folder gets a `report.html`, or the options of `Run.report` for it.
        encoding: scaling and labels to apply to all data, here and in the run's predictions.
        config: notes to save with the run, in types that JSON has.
        progress: called with the epochs done and their total, over all members.
    """
    ready = work(
        recipe,
        members,
        x,
        y,
        epochs=epochs,
        batch_size=batch_size,
        valid=valid,
        valid_groups=valid_groups,
        patience=patience,
        min_delta=min_delta,
        min_epochs=min_epochs,
        monitor=monitor,
        sample_weight=sample_weight,
        extras=extras,
        init=init,
        snapshots=snapshots,
        keep=keep,
        encoding=encoding,
        config=config,
        progress=progress,
    )
    return resuming.complete(ready, out, report)


def fit_shard(
    recipe: RecipeFunction,
    members: Population,
    x: Any,
    y: Any,
    *,
    shard: tuple[int, int],
    out: str | os.PathLike[str],
    **options: Any,
) -> Status:
    """Train shard i of n: every n-th member, from the i-th. Shard n is shard 0.

    The shards are independent, and may share the folder. `fit` with the same arguments then merges
    them, and trains whatever they have left.
    """
    return resuming.shard(work(recipe, members, x, y, **options), out, *shard)


def estimate(
    recipe: RecipeFunction, members: Population, x: Any, y: Any, **options: Any
) -> estimating.Estimate:
    """What `fit` would take here with these arguments, from a second or so of its training."""
    return estimating.of(work(recipe, members, x, y, **options))


def work(
    recipe: RecipeFunction, members: Population, x: Any, y: Any, **options: Any
) -> resuming.Work:
    """The work of `fit`, checked and traced."""
    if not isinstance(members, Population):
        raise ValueError("members must come from jreg.population(settings, seeds=...)")
    trainer = Trainer(recipe, x, y, **options)
    everyone = dict.fromkeys(trainer.enrol(members), 1)
    unused_keys = sweep_checks.notice_unused_keys(members, trainer.session)

    def finish() -> Run:
        run = trainer.run()
        sweep_checks.notice_ties(run.record, unused_keys)
        return run

    return resuming.Work(
        trainer, lambda: trainer.train(everyone), finish, lambda: trainer, len(members)
    )
