"""Training a table's members on the engine, within a time budget if there is one."""

import dataclasses
import math
from time import monotonic as now
from typing import NamedTuple

import numpy as np

from jreg import parallel
from jreg.refitting import refit
from jreg.run import Run
from jreg.standard import table_recipe
from jreg.tabular import planning
from jreg.tabular.folds import UNUSED, Folds
from jreg.tabular.planning import Plan
from jreg.tabular.rows import Rows
from jreg.trainer import Progress, Trainer
from jreg.training.population import Member, population

_LEAST_PADDED = 512
_TIMED_STEPS = 100
_SEEDS_IN_TIME = 2  # take the place of folds
_RESERVE = 0.15  # of a budget, for what follows the training


class Outcome(NamedTuple):
    validated: Run
    final: Run  # the same, or in time its members trained again with the latest rows
    folds: Folds


def train(
    rows: Rows, folds: Folds, seed: int, deadline: float | None, progress: Progress | None
) -> Outcome:
    """`deadline` is a time of `time.monotonic`."""
    in_time = rows.times is not None
    if deadline is not None:
        folds = folds.thinned(planning.rows_for(rows.schema, deadline - now()), seed)
    plan = planning.plan(rows.schema, max(len(folds.training(f)) for f in range(folds.folds)))
    folds = dataclasses.replace(folds, size=plan.steps_per_epoch * plan.batch_size)
    arrays = rows.x, rows.schema.encoded(rows.y), rows.weight * (folds.of_row != UNUSED)

    def enrolled(plan: Plan, progress: Progress | None = None) -> Trainer:
        x, y, weight = map(_padded, arrays)
        trainer = Trainer(
            table_recipe,
            x,
            y,
            epochs=plan.epochs,
            batch_size=plan.batch_size,
            patience=plan.patience,
            monitor="error",
            sample_weight=weight,
            progress=progress,
            usual=parallel.cores() if parallel.on_cpu() else None,  # one program, whatever the plan
        )
        settings = plan.hyperparameters(rows.schema, seed)
        members = population(settings, seeds=_SEEDS_IN_TIME if in_time else 1, resample=folds)
        # Members that began alike would err alike, so each has a seed of its own.
        seeds = np.random.default_rng(seed).choice(2**31, len(members), replace=False).tolist()
        own = tuple(Member(m.setting, s, m.fold) for m, s in zip(members, seeds, strict=True))
        trainer.enrol(dataclasses.replace(members, members=own))
        return trainer

    if deadline is not None:
        seconds = _seconds(enrolled(plan), plan) * (2.2 if in_time else 1)
        plan = plan.scaled(max(deadline - now(), 0) * (1 - _RESERVE) / seconds)
    trainer = enrolled(plan, progress)
    trainer.train(dict.fromkeys(range(len(trainer.population)), 1))
    run = trainer.run()
    if not in_time:
        return Outcome(run, run, folds)
    x, y, *_ = trainer.session.data.train
    return Outcome(run, refit(run, x, y, sample_weight=_padded(rows.weight)), folds)


def _seconds(trainer: Trainer, plan: Plan) -> float:
    """How long the plan would take if no member stopped early, from a moment of its training."""
    members = len(trainer.population)
    sample = range(min(members, parallel.cores()) if parallel.on_cpu() else members)
    epochs = min(math.ceil(_TIMED_STEPS / plan.steps_per_epoch), plan.patience - 1)
    trainer.session.train(dict.fromkeys(sample, 1))  # compiles
    start = now()
    trainer.session.train(dict.fromkeys(sample, 1 + epochs))
    return (now() - start) / (epochs * len(sample)) * trainer.session.progress()[1]


def _padded(array: np.ndarray) -> np.ndarray:
    """With one or more rows of zeros, up to a round length, so that like tables share programs."""
    unit = max(_LEAST_PADDED, 2 ** (len(array).bit_length() - 4))
    padded = np.zeros((math.ceil((len(array) + 1) / unit) * unit, *array.shape[1:]), np.float32)
    padded[: len(array)] = array
    return padded
