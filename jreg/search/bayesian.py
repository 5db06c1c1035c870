"""Search by Optuna's ask and tell, and any search as an Optuna study."""

import contextlib
import copy
import dataclasses
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

lazy import optuna
lazy from optuna import logging, pruners
lazy from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from jreg import checks
from jreg.search.spaces import Choice, Dimension
from jreg.search.trials import Trials

_LOOKS = 10  # at a trial, for the pruner, in the course of its epochs


@dataclasses.dataclass(frozen=True)
class Bayesian:
    """Optuna proposes, and `batch` trials at a time train as one population.

    With pruning, the population pauses after each tenth of the epochs. Trials that have ended or
    that lag give their places to new ones, and the rest go on.
    Sources: Bergstra et al. 2011; Li et al. 2020; Akiba et al. 2019.

    Attributes:
        batch: how many train at once.
        prune: whether to cut poor trials short; or the Optuna pruner that says which.
        sampler: an Optuna sampler. Default: its tree-structured Parzen estimator.
        storage: an Optuna storage or its URL, such as "sqlite:///study.db", to watch as it runs.
    """

    name: ClassVar[str] = "bayesian"
    batch: int = 4
    prune: Any = True
    sampler: Any = None
    storage: Any = dataclasses.field(default=None, repr=False, compare=False)  # may have a password

    def __post_init__(self) -> None:
        checks.count("batch", self.batch)

    def usual(self, budget: int) -> int:
        return self.batch

    def run(self, trials: Trials) -> None:
        dimensions, sign = trials.space.dimensions, trials.trainer.sign
        looks = min(_LOOKS, trials.trainer.options.epochs) if self.prune else 1
        study = new_study(
            sign,
            storage=self.storage,
            # Copies leave the state of the user's objects, and so the identity of the call, alone.
            sampler=copy.deepcopy(self.sampler) or optuna.samplers.TPESampler(seed=trials.seed),
            pruner=_pruner(copy.deepcopy(self.prune)),
        )
        wanted, left = distributions(dimensions), trials.budget
        live: list[tuple[Any, int, int]] = []  # Optuna's trial, ours, and the next look at it
        while left or live:
            asked = [study.ask(wanted) for _ in range(min(left, self.batch - len(live)))]
            started = trials.start(_values(dimensions, trial.params) for trial in asked)
            live += [(theirs, ours, 1) for theirs, ours in zip(asked, started, strict=True)]
            trials.train({ours: look / looks for _, ours, look in live[::-1]})
            for theirs, ours, look in live:
                theirs.report(sign * trials.score(ours), look)
            left, looked, live = left - len(asked), live, []
            for theirs, ours, look in sorted(looked, key=lambda each: trials.score(each[1])):
                with quietly():
                    if trials.pruned[ours] or (not trials.ended(ours) and theirs.should_prune()):
                        trials.prune(ours)
                        study.tell(theirs, state=optuna.trial.TrialState.PRUNED)
                    elif trials.ended(ours):
                        study.tell(theirs, sign * trials.score(ours))
                    else:
                        live.append((theirs, ours, look + 1))


def new_study(sign: int, **options: Any) -> Any:
    with quietly():
        direction: Any = "minimize" if sign > 0 else "maximize"
        name = f"jreg-{uuid.uuid4().hex[:8]}"
        return optuna.create_study(direction=direction, study_name=name, **options)


def distributions(dimensions: Mapping[str, Dimension]) -> dict[str, Any]:
    def one(d: Dimension) -> Any:
        if isinstance(d, Choice):
            return CategoricalDistribution([label(option) for option in d.options])
        if d.step:
            return IntDistribution(d.low, d.high, d.log, d.step)
        return FloatDistribution(d.low, d.high, d.log)

    return {name: one(dimension) for name, dimension in dimensions.items()}


def label(value: Any) -> Any:
    """A value as Optuna can store it: a sequence becomes text, the same for a tuple and a list."""
    return (
        f"({', '.join(map(repr, map(label, value)))})" if isinstance(value, tuple | list) else value
    )


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Optuna logs a line for each study and trial."""
    level = logging.get_verbosity()
    logging.set_verbosity(max(level, logging.WARNING))
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _pruner(prune: Any) -> Any:
    if isinstance(prune, pruners.BasePruner):
        return prune
    if not isinstance(prune, bool):
        raise ValueError(f"prune must be True, False or an Optuna pruner, not {prune!r}")
    return pruners.SuccessiveHalvingPruner(1, 2) if prune else pruners.NopPruner()


def _values(dimensions: Mapping[str, Dimension], params: Mapping[str, Any]) -> dict[str, Any]:
    def value(dimension: Dimension, param: Any) -> Any:
        if isinstance(dimension, Choice):
            return next(option for option in dimension.options if label(option) == param)
        return param

    return {name: value(dimension, params[name]) for name, dimension in dimensions.items()}
