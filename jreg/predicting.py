"""A run's members with their weights: what they predict, alone and as ensembles."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from jreg import checks
from jreg.ensembles import Ensemble
from jreg.ensembles.ensemble import checked_weights, selection
from jreg.ensembles.parts import Part
from jreg.held_out import HeldOut
from jreg.record import Record
from jreg.results import Results
from jreg.source import Source
from jreg.training import prediction
from jreg.training.linen import Variables
from jreg.training.prediction import Trained
from jreg.training.result import Result


@dataclasses.dataclass(repr=False, eq=False)
class Predictors(Results):
    """The part of a `Run` that predicts."""

    record: Record
    trained: Sequence[Trained]
    source: Source
    _snapshots: Mapping[int, Mapping[int, Variables]] = dataclasses.field(default_factory=dict)
    _held_out_predictions: np.ndarray | None = None  # from a folder

    def variables(self, member: int) -> Variables:
        """A copy of a member's Flax variables, for `model.apply`."""
        prediction.check_kept([self.trained[member]])
        return jax.tree.map(jax.numpy.array, self.trained[member].variables)

    def snapshots(self, member: int) -> dict[int, Variables]:
        """Copies of the variables that `fit(snapshots=...)` kept of a member, by epoch."""
        return jax.tree.map(
            jax.numpy.array, dict(self._snapshots.get(range(len(self))[member], {}))
        )

    def result(self, member: int, columns: Sequence[str]) -> Result:
        """A member as the engine left it, with these `columns` of its history."""
        record = self.record
        history = record.history[self._ends[member] - record.epochs[member] : self._ends[member]]
        records = np.full((len(history), len(columns)), np.nan, np.float32)
        for index, name in enumerate(columns):
            if name in record.scores:  # format 3 has no penalties
                records[:, index] = history[:, record.scores.index(name)]
        outcome = str(record.status[member]), int(record.best_epoch[member]), records
        snapshots = self._snapshots.get(member, {})
        variables, samples = self.trained[member].variables, record.valid_samples
        own = samples.get_member(member) if samples and variables is None else None
        return Result(variables, *outcome, snapshots=snapshots, samples=own)

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.record.epochs)

    def predict_members(self, x: Any, key: jax.Array | None = None) -> np.ndarray:
        """Raw outputs [member, row, output]. A key samples dropout sub-networks, one per row."""
        x = self.record.schema.inputs(self.record.encoding.inputs(x))
        outputs = prediction.outputs(self.trained, x, linked=False, key=key)
        # Only outputs that are predictions are in the targets' units; logits are not.
        decoded = (
            self.record.encoding.decode(output) if trained.network.unlinked else output
            for trained, output in zip(self.trained, outputs, strict=True)
        )
        first = next(decoded)
        stacked = np.empty((len(self), *first.shape), first.dtype)
        stacked[0] = first
        for member, output in enumerate(decoded, 1):
            stacked[member] = output
        return stacked

    def ensemble(
        self,
        members: Any = None,
        *,
        top: int | None = None,
        snapshots: bool = False,
        weights: Any = None,
        combine: str = "mean",
    ) -> Ensemble:
        """Some members as one model: by default, those of the best setting that didn't diverge.

        Args:
            members: a list of their numbers, a mask, or some rows of `run.members`.
            top: take the members of this many of the best settings.
            snapshots: put each member's snapshots in its place, if it lasted long enough for any.
            weights: a number for each of the members, or a dict or Series indexed by member.
            combine: "mean" or "vote".
        """
        chosen, encoding = self._choose(members, top), self.record.encoding
        prediction.check_kept([self.trained[member] for member in chosen])
        if snapshots and not self.record.snapshots:
            raise ValueError("this run has no snapshots: pass snapshots= to jreg.fit")
        if hasattr(weights, "keys"):
            weights = checks.order_by_label("weights", weights, chosen)
        given = [1.0] * len(chosen) if weights is None else checked_weights(weights, len(chosen))
        rows = []
        for member, weight in zip(chosen, given, strict=True):
            trained = self.trained[member]
            kept = list(self._snapshots.get(member, {}).values()) if snapshots else []
            for variables in kept or [trained.variables]:
                part = Part(trained._replace(variables=variables), encoding)
                rows.append((member, part, weight / max(len(kept), 1)))
        numbers, held, shares = zip(*rows, strict=True)
        return Ensemble(numbers, held, shares if len(set(shares)) > 1 else None, combine)

    def select(self, *, top: int = 50, metric: str = "loss", steps: int = 32) -> Ensemble:
        """The weighted ensemble that `greedy` picks from the `top` settings on the validation rows.

        With `valid=` rows it picks among members. Otherwise it picks among whole settings, by their
        out-of-bag or out-of-fold predictions.
        """
        teams = self.teams(top, alike=True)
        pool = self.ensemble([member for team in teams for member in team])
        judge = pool.parts[0].trained
        if valid := self.validation_rows():
            each = prediction.outputs([part.trained for part in pool.parts], valid.x, linked=True)
            return pool.weighted(selection(list(each), judge, valid.y, valid.weight, metric, steps))
        data = self._held_out(teams[0]).data
        means = [self._held_out(team).predict() for team in teams]
        known = np.logical_and.reduce([_known(mean) for mean in means])
        means = [mean[known] for mean in means]
        weights = selection(means, judge, data.y[known], data.weight[known], metric, steps)
        sizes = list(map(len, teams))
        return pool.weighted(np.repeat(weights / sizes, sizes))

    def predict_held_out(self, members: Any = None, *, top: int | None = None) -> np.ndarray:
        """Out-of-bag or out-of-fold predictions for the training rows: [row, output].

        Each is the mean of the linked outputs of those members (chosen as for `ensemble`) that
        held the row out, and NaN if none did.
        """
        if members is None and top is None and self._held_out_predictions is not None:
            return self._held_out_predictions.copy()
        return self.record.encoding.decode(self._held_out(self._choose(members, top)).predict())

    def score_held_out(self, members: Any = None, *, top: int | None = None) -> dict[str, float]:
        """The scores of `predict_held_out`, the `rows` scored and `left_out`, and `coverage`."""
        held = self._held_out(self._choose(members, top))
        predictions, data = held.predict(), held.data
        known = _known(predictions)
        scores = held.trained[0].score(predictions[known], data.y[known], True, data.weight[known])
        counts = {"rows": int(known.sum()), "left_out": int((~known).sum())}
        return {**scores, **counts, "coverage": float(known[data.weight > 0].mean())}

    def validation_rows(self) -> Any:
        """The encoded rows of `fit`'s `valid`, or None if it had none."""
        if self.record.valid_rows and not self.source.valid:
            raise ValueError("this needs the validation rows: pass valid=(x, y) to jreg.load")
        return self.source.valid

    def teams(self, top: int, alike: bool = False) -> list[list[int]]:
        """The members that didn't diverge, for each of the best settings.

        If `alike`, those whose predictions have no mean with the very best's are left out.
        """
        checks.count("top", top)
        healthy = self._healthy()
        teams = [healthy[s] for s in self.ranking if s in healthy][:top]
        if not alike:
            return teams
        networks = [self.trained[team[0]].network for team in teams]
        kinds = [(network.kind, network.predictions.shape) for network in networks]
        return [team for team, kind in zip(teams, kinds, strict=True) if kind == kinds[0]]

    def _healthy(self) -> dict[int, list[int]]:
        """The members that didn't diverge and have weights, by setting."""
        teams: dict[int, list[int]] = {}
        for number, member in enumerate(self.record.population.members):
            kept = self.trained[number].variables is not None
            if kept and self.record.status[number] != "diverged":
                teams.setdefault(member.setting, []).append(number)
        return teams

    def _choose(self, members: Any, top: int | None) -> list[int]:
        if members is None:
            return [member for team in self.teams(1 if top is None else top) for member in team]
        if top is not None:
            raise ValueError("give members or top, not both")
        if isinstance(members, pd.Series) and members.dtype == bool:
            members = members[members].index
        chosen = np.atleast_1d(members.index if isinstance(members, pd.DataFrame) else members)
        if chosen.dtype == bool and chosen.shape == (len(self),):
            chosen = np.flatnonzero(chosen)
        numbered = chosen.size and chosen.ndim == 1 and chosen.dtype.kind in "iu"
        if not numbered or chosen.min() < 0 or chosen.max() >= len(self):
            raise ValueError(f"members must pick one or more of the members 0 to {len(self) - 1}")
        return chosen.tolist()

    def _held_out(self, members: list[int]) -> HeldOut:
        if not self.record.held_out:
            raise ValueError("no rows were held out: pass resample= to jreg.population")
        if self.source.train is None:
            raise ValueError("this needs the training rows: pass data=(x, y) to jreg.load")
        places = [self.record.population.members[member][1:] for member in members]
        trained = [part.trained for part in self.ensemble(members).parts]
        return HeldOut(
            trained, [self.record.held_out[place] for place in places], self.source.train
        )


def _known(predictions: np.ndarray) -> np.ndarray:
    return ~np.isnan(predictions).reshape(len(predictions), -1).all(1)
