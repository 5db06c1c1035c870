"""What a strategy works with: it starts trials, trains them for a while, and prunes them."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jreg.search.spaces import Space
from jreg.trainer import Trainer
from jreg.training.population import Population


class Trials:
    """A trial is a setting, with a member for each seed and fold. They are numbered from 0.

    Attributes:
        space, budget, seed: what to draw from, how many times, and the seed for the draws.
        values, rounds, pruned, seconds: for each trial, what was drawn, the round that it started
            in, whether it was cut short, and the search's age when it last trained.
    """

    def __init__(
        self,
        trainer: Trainer,
        populate: Callable[[list[dict[str, Any]]], Population],
        space: Space,
        budget: int,
        seed: int,
        started: float,
    ) -> None:
        self.trainer, self._populate, self._started = trainer, populate, started
        self.space, self.budget, self.seed = space, budget, seed
        self.values: list[dict[str, Any]] = []
        self.rounds: list[int] = []
        self.pruned: list[bool] = []
        self.seconds: list[float] = []
        self._numbers: dict[str, int] = {}
        self._round = 1

    def start(self, drawn: Iterable[dict[str, Any]]) -> list[int]:
        """The number of each draw's trial. Values that were drawn before are not trained again."""
        numbers, first = [], len(self.values)
        for values in drawn:
            numbers.append(self._numbers.setdefault(repr(values), len(self.values)))
            if numbers[-1] == len(self.values):
                self.values.append(values)
        if new := self.values[first:]:
            self.trainer.enrol(self._populate(list(map(self.space.setting, new))))
            self.rounds += [self._round] * len(new)
            self.pruned += [False] * len(new)
            self.seconds += [0.0] * len(new)
        return numbers

    def train(self, shares: Mapping[int, float]) -> None:
        """One round: take each trial through its share of its epochs, from where it stands."""
        shares = {trial: share for trial, share in shares.items() if not self.ended(trial)}
        self.trainer.train({m: share for t, share in shares.items() for m in self._members(t)})
        self._round += 1
        for trial in shares:
            self.seconds[trial] = time.perf_counter() - self._started

    def score(self, trial: int) -> float:
        """Its members' mean best validation score, signed so that lower is better.

        It is infinite if any of them diverged.
        """
        return float(np.mean(list(map(self.trainer.score, self._members(trial)))))

    def ended(self, trial: int) -> bool:
        return all(map(self.trainer.session.ended, self._members(trial)))

    def prune(self, trial: int) -> None:
        """Leave a trial where it stands."""
        self.pruned[trial] |= not self.ended(trial)
        for member in self._members(trial):
            self.trainer.session.end(member)

    def keep_best(self, trials: Iterable[int], count: int) -> list[int]:
        """Prune all of these trials but the best `count`, and return those, best first."""
        ranked = sorted(set(trials), key=lambda trial: (self.score(trial), trial))
        for trial in ranked[count:]:
            self.prune(trial)
        return ranked[:count]

    def _members(self, trial: int) -> range:
        each = len(self.trainer.population) // len(self.values)
        return range(trial * each, (trial + 1) * each)
