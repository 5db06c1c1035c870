"""Ways to spend a budget of trials.

A short run is the start of a full one: its schedule still spans all the epochs. So every round runs
the same programs, and a trial that goes on ends just as if it had never paused.
"""

import dataclasses
import math
import warnings
from typing import ClassVar, Protocol

import numpy as np
lazy from scipy.stats import qmc

from jreg import checks
from jreg.search.spaces import Choice
from jreg.search.trials import Trials


class Strategy(Protocol):
    name: ClassVar[str]

    def usual(self, budget: int) -> int:
        """How many trials to plan the tiles for: about as many as its smaller rounds train."""

    def run(self, trials: Trials) -> None:
        """Start and train trials, until each has ended or is pruned."""


@dataclasses.dataclass(frozen=True)
class Random:
    """Independent draws, each trained to the end. Source: Bergstra and Bengio 2012."""

    name: ClassVar[str] = "random"

    def usual(self, budget: int) -> int:
        return budget

    def run(self, trials: Trials) -> None:
        started = trials.start(map(trials.space.at, self.points(trials, trials.budget)))
        trials.train(dict.fromkeys(started, 1))

    def points(self, trials: Trials, count: int) -> np.ndarray:
        return np.random.default_rng(trials.seed).random((count, len(trials.space.dimensions)))


@dataclasses.dataclass(frozen=True)
class QuasiRandom(Random):
    """Scrambled Sobol points, which leave fewer gaps than random ones. Source: Owen 1998."""

    name: ClassVar[str] = "quasi_random"

    def points(self, trials: Trials, count: int) -> np.ndarray:
        sobol = qmc.Sobol(len(trials.space.dimensions), seed=trials.seed)
        with warnings.catch_warnings(action="ignore"):  # they are most even at a power of 2
            return sobol.random(count)


@dataclasses.dataclass(frozen=True)
class Halving:
    """Train all trials briefly, then one in `factor` of them `factor` times as far, and so on.

    Survivors go on from where they were. There are as many rounds as leave the first at least
    `min_epochs`, and the last at least two trials. Source: Jamieson and Talwalkar 2016.
    """

    name: ClassVar[str] = "halving"
    factor: int = 3
    min_epochs: int = 1

    def __post_init__(self) -> None:
        checks.count("factor", self.factor, least=2)
        checks.count("min_epochs", self.min_epochs)

    def usual(self, budget: int) -> int:
        return math.ceil(budget / self.factor**2)

    def run(self, trials: Trials) -> None:
        alive = trials.start(map(trials.space.at, QuasiRandom().points(trials, trials.budget)))
        room = min(trials.trainer.options.epochs / self.min_epochs, len(set(alive)) / 2)
        for cuts in range(int(math.log(max(room, 1), self.factor) + 1e-9), 0, -1):
            trials.train(dict.fromkeys(alive, self.factor**-cuts))
            alive = trials.keep_best(alive, math.ceil(len(set(alive)) / self.factor))
        trials.train(dict.fromkeys(alive, 1))


@dataclasses.dataclass(frozen=True)
class CoarseToFine:
    """Rounds of equally many trials, each round `factor` times as long, and the last in full.

    After a round, every range shrinks to `shrink` of its width around the best trial, and a choice
    keeps the options of the best quarter. That trial goes on beside the next round's.
    Source: Stanford's CS231n notes, "Hyperparameter optimization".
    """

    name: ClassVar[str] = "coarse_to_fine"
    rounds: int = 3
    factor: int = 3
    shrink: float = 0.5

    def __post_init__(self) -> None:
        checks.count("rounds", self.rounds)
        checks.count("factor", self.factor)
        checks.positive("shrink", self.shrink)
        checks.share("shrink", self.shrink)

    def usual(self, budget: int) -> int:
        return math.ceil(budget / self.rounds)

    def run(self, trials: Trials) -> None:
        dimensions, rounds = dict(trials.space.dimensions), min(self.rounds, trials.budget)
        low, width = dict.fromkeys(dimensions, 0.0), 1.0
        best: list[int] = []
        batches = np.array_split(QuasiRandom().points(trials, trials.budget), rounds)
        for left, points in zip(range(rounds - 1, -1, -1), batches, strict=True):
            drawn = [
                {
                    name: dimension.at(
                        u if isinstance(dimension, Choice) else low[name] + width * u
                    )
                    for (name, dimension), u in zip(dimensions.items(), point, strict=True)
                }
                for point in points
            ]
            alive = sorted({*best, *trials.start(drawn)})
            trials.train(dict.fromkeys(alive, self.factor**-left))
            good = sorted(alive, key=trials.score)[: math.ceil(len(alive) / 4)]
            best, width = trials.keep_best(alive, 1), width * self.shrink
            for name, dimension in dimensions.items():
                values = [trials.values[trial][name] for trial in good]
                if isinstance(dimension, Choice):
                    dimensions[name] = Choice(tuple(o for o in dimension.options if o in values))
                else:
                    low[name] = min(max(dimension.place(values[0]) - width / 2, 0), 1 - width)
