"""How far members have come, and that as named arrays, for a checkpoint or another host."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jreg.training import stacking
from jreg.training.epoch import Epoch, State
from jreg.training.step import Learner
from jreg.training.stopping import Tracker

STATUSES = ("finished", "stopped", "diverged")
# The saved names of `Tracker`'s fields, in their order.
_STOPPING_NAMES = (
    "epoch",
    "best_epoch",
    "best_score",
    "progress_epoch",
    "progress_score",
    "diverged",
)


class Result(NamedTuple):
    variables: Any  # of its best epoch; None if they were not kept
    status: str
    best_epoch: int
    records: np.ndarray  # [epoch, column]: the training loss, the validation scores, the probes
    state: State | None = None  # to go on from
    ended: bool = True  # else it has only paused
    snapshots: Mapping[int, Any] = {}
    # If its variables were not kept: its scores on blocks of its validation rows.
    samples: Mapping[str, np.ndarray] | None = None

    def as_of(self, epochs: int, epoch: Epoch) -> Result:
        """The scores that it had after fewer epochs. Its variables stay those of the later ones."""
        records = self.records[:epochs]
        scores = epoch.sign * records[:, 1 + epoch.monitor]
        finite = np.isfinite(scores)
        best = int(np.where(finite, scores, np.inf).argmin()) + 1 if finite.any() else 0
        status = "stopped" if best else "diverged"
        return Result(
            self.variables, status, best, records, None, False, self.snapshots, self.samples
        )


def pack_results(results: Sequence[Result]) -> dict[str, np.ndarray]:
    """The results as stacked arrays. docs/resuming.md lists their names."""
    rows = [(STATUSES.index(r.status), r.best_epoch, r.ended, *r.records.shape) for r in results]
    records = [np.empty(0), *(result.records.ravel() for result in results)]
    states = ((i, 0, _name_state(result.state)) for i, result in enumerate(results) if result.state)
    variables = (
        (index, epoch, tree)
        for index, result in enumerate(results)
        for epoch, tree in (
            (0, None if result.state else result.variables),
            *result.snapshots.items(),
        )
    )
    return {
        "outcomes": np.array(rows, np.int64).reshape(-1, 5),
        "records": np.concatenate(records, dtype=np.float32),
        **stacking.stack_trees("samples", ((i, 0, r.samples) for i, r in enumerate(results))),
        **stacking.stack_trees("state", states),
        **stacking.stack_trees("variables", variables),
    }


class PackedResults:
    """Reads what `pack_results` wrote."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._outcomes, self._records = arrays["outcomes"], arrays["records"]
        self._ends = self._outcomes[:, 3:].prod(1).cumsum()
        self._states = stacking.StackedTrees("state", arrays)
        self._samples = stacking.StackedTrees("samples", arrays)
        self._variables = stacking.StackedTrees("variables", arrays)
        self._get_state_template = functools.cache(lambda epoch: _name_state(epoch.state))

    def unpack(self, index: int, epoch: Epoch) -> Result:
        """Result number `index`, of a member that `epoch` trains."""
        status, best_epoch, ended, epoch_count, column_count = self._outcomes[index].tolist()
        records = self._records[self._ends[index] - epoch_count * column_count : self._ends[index]]
        snapshots = self._variables.get_trees(index, epoch.initialize.results)
        variables, state = snapshots.pop(0, None), None
        if named := self._states.get_trees(index, self._get_state_template(epoch)).get(0):
            learner = Learner(named["variables"], named["optimizer"], named["average"])
            tracker = Tracker._make(named["stopping"][name] for name in _STOPPING_NAMES)
            variables = named["best"]
            state = State(learner, named["initial_params"], variables, tracker)
        records = records.reshape(epoch_count, column_count)
        outcome = STATUSES[status], best_epoch, records, state, bool(ended)
        return Result(variables, *outcome, snapshots, self._samples.get_leaves(index))


def _name_state(state: State) -> dict[str, Any]:
    """The state under the names of the file format, which do not follow those of the classes."""
    variables, optimizer, average = state.learner
    return {
        "variables": variables,
        "optimizer": optimizer,
        "average": average,
        "initial_params": state.initial_params,
        "best": state.best,
        "stopping": dict(zip(_STOPPING_NAMES, state.tracker, strict=True)),
    }
