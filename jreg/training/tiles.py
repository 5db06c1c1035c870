"""Packing the members that are still training into tiles.

A tile trains until some of its members end. Their results are taken out, and the rest are packed
into a new tile with members that have yet to start, or into narrower tiles if none are left.
"""

import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jreg import parallel
from jreg.training import stopping
from jreg.training.epoch import Brief, Data, State
from jreg.training.linen import Variables
from jreg.training.plan import Plan
from jreg.training.programs import Programs
from jreg.training.result import Result


class Lane(NamedTuple):
    """What one device trains with."""

    data: Data
    programs: Programs


class Tile(NamedTuple):
    members: np.ndarray  # indices into the population; -1 fills a spare place
    epoch: np.ndarray  # of each, on the host
    rule: stopping.Rule  # likewise
    brief: Brief
    state: Any  # a `State`, once it has started
    saved_at: np.ndarray  # when each began, or was last handed over
    device: Any = None  # that its state is on


class Job:
    """Members that share their programs, from their start, or their `states`, to their results.

    With `keep`, each result has the member's last state.
    """

    def __init__(
        self,
        members: Sequence[int],
        describe: Callable[[int], tuple[Brief, Variables | None]],
        plan: Plan,
        lanes: Mapping[int, Lane],
        states: Mapping[int, State | None],
        keep: bool,
    ) -> None:
        self.plan, self.lanes, self._describe = plan, lanes, describe
        self.programs = [program for lane in lanes.values() for program in lane.programs.ahead]
        self._states, self._keep = states, keep
        self.cancelled = threading.Event()  # makes `advance` give up a long epoch
        self._unstarted = deque(members)
        self._paused = {device: deque[Tile]() for device in lanes}  # tiles that go on as they are
        self._loose: Tile | None = None  # members between tiles, on the host
        self._records: dict[int, list[np.ndarray]] = defaultdict(list)

    def next_tile(self, device: int) -> Tile | None:
        """A tile for this device to train next, if there is one that no thread has."""
        width, paused = self.plan.widths[0], self._paused[device]
        # Few tiles are under way at once, but the last ones take turns so as to end together.
        last_round = len(self._unstarted) <= width * self.plan.threads
        if paused and not (last_round and (self._unstarted or self._loose)):
            return paused.popleft()
        if self._unstarted and (self._loose is None or len(self._loose.members) < width):
            count = min(width, len(self._unstarted))
            new = self._start([self._unstarted.popleft() for _ in range(count)], device)
            fits = self.plan.width_for(count) == width or not self.plan.ragged
            if self._loose is None and fits:
                return new
            self._loosen(new, np.arange(count))
        if self._loose is None:
            return None
        loose, size = self._loose, len(self._loose.members)
        width = self.plan.width_for(size)
        self._loose = _take(loose, np.arange(width, size)) if size > width else None
        tile = _take(loose, np.minimum(np.arange(width), size - 1))
        return _placed(tile, min(size, width), device)

    def advance(self, tile: Tile) -> tuple[Tile, stopping.Tracker, np.ndarray]:
        """Train a tile for a moment. This is the only method that runs on other threads."""
        real = int((tile.members >= 0).sum())
        # Repacking a wide tile for each member would cost more than to let a few run past their
        # end, which spoils only their last state.
        least = real if self._keep else real - (real - 1) // 8
        data, programs = self.lanes[tile.device]
        state, records = programs.advance(data, tile.brief, tile.state, least, self.cancelled)
        tracker = jax.tree.map(np.array, state.tracker)
        return tile._replace(state=state), tracker, np.asarray(records)

    def collect(
        self, tile: Tile, tracker: stopping.Tracker, records: np.ndarray, stale: float
    ) -> list[tuple[int, Result]]:
        """Take back what `advance` returned, and give the members that have ended.

        If any of the rest was last given before the time `stale`, give all of those too.
        """
        real = np.flatnonzero(tile.members >= 0)
        for place, new in zip(real, (tracker.epoch - tile.epoch)[real], strict=True):
            if new:
                self._records[tile.members[place]].append(records[place, :new].copy())
        tile = tile._replace(epoch=tracker.epoch)
        running = stopping.running(tracker, tile.rule)[real]
        found = list(self._results(tile, real[~running], ended=True))
        if records.size and (tile.saved_at[real[running]] < stale).any():
            found += self._results(tile, real[running], ended=False)
            tile = tile._replace(saved_at=np.full_like(tile.saved_at, time.monotonic()))
        if running.all():
            self._paused[tile.device].append(tile)
        elif running.any():
            self._loosen(tile, real[running])
        return found

    def waiting(self) -> Iterator[tuple[int, Result]]:
        """The members that have trained and not ended, and that no thread has."""
        for tile in filter(None, [self._loose, *itertools.chain(*self._paused.values())]):
            places = [at for at, member in enumerate(tile.members) if member in self._records]
            yield from self._results(tile, np.array(places, int), ended=False)

    def _results(self, tile: Tile, places: np.ndarray, ended: bool) -> Iterator[tuple[int, Result]]:
        if not places.size:
            return
        tracker, whole = jax.tree.map(np.array, tile.state.tracker), self._keep or not ended
        status = stopping.status(tracker, tile.rule)
        wanted = tile.state if whole else tile.state.best
        leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, wanted))
        for place in places:
            member = int(tile.members[place])
            own = jax.tree.unflatten(structure, [np.array(leaf[place]) for leaf in leaves])
            variables, state = (own.best, own) if whole else (own, None)
            history = np.concatenate(self._records.pop(member) if ended else self._records[member])
            best_epoch = int(tracker.best_epoch[place])
            yield member, Result(variables, str(status[place]), best_epoch, history, state, ended)

    def _start(self, members: list[int], device: int) -> Tile:
        data, programs = self.lanes[device]
        spare = self.plan.widths[0] - len(members)
        described = [self._describe(member) for member in members]
        brief, variables = _stack(described + described[-1:] * spare)
        indices = np.array(members + [-1] * spare)
        now = np.full(len(indices), time.monotonic())
        tile = Tile(indices, np.zeros_like(indices), brief.rule, brief, None, now)
        tile = _placed(tile, len(members), device)
        states = [self._states.get(member) for member in members]
        new = None if all(states) else programs.start(data, tile.brief, variables)
        if not any(states):
            return tile._replace(state=new)
        each = [state or _take(new, place) for place, state in enumerate(states)]
        state = _stack(each + each[-1:] * spare)
        return tile._replace(epoch=state.tracker.epoch.copy(), state=state)

    def _loosen(self, tile: Tile, places: np.ndarray) -> None:
        parts = [part for part in (self._loose, _take(tile._replace(device=None), places)) if part]
        self._loose = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def _take(tree: Any, places: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[places], tree)


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


def _placed(tile: Tile, real: int, device: int) -> Tile:
    """The tile, ready to run. The places from `real` on are spare, and have no epochs to run."""
    spare = np.arange(len(tile.members)) >= real
    rule = tile.rule._replace(epochs=np.where(spare, 0, tile.rule.epochs))
    brief = tile.brief._replace(rule=rule)
    if not parallel.on_cpu():
        brief = jax.device_put(brief, parallel.devices()[device])
    members = np.where(spare, -1, tile.members)
    return tile._replace(members=members, rule=rule, brief=brief, device=device)
