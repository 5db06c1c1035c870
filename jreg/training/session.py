"""Members in training on one set of data. They may join at any time, pause and go on."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jreg import parallel
from jreg.training import hosts, plan, resampling, scheduler, stacking, stopping, tracing
from jreg.training.casting import Cast
from jreg.training.epoch import Brief, Data, Epoch, Layout
from jreg.training.linen import Variables
from jreg.training.programs import Programs
from jreg.training.result import PackedResults, Result, pack_results
from jreg.training.streaming import Fetcher, Streamed
from jreg.training.tiles import Job, Lane


class Entry(NamedTuple):
    """What one member is to do."""

    cast: Cast
    seed: int
    size: int  # of its training rows
    rows: Callable[[], np.ndarray]  # draws them, when they are needed
    held_out: np.ndarray | None  # a bit per row: those of `Data.valid`, or else of `Data.train`
    initial: Variables | None
    total_steps: int
    last_step: int | None = None
    target: float = -np.inf
    marks: tuple[int, ...] = ()  # the epochs after which it has a snapshot taken
    min_epochs: int = 0  # `Session.add` sets it, from the options and the recipe's warm-up

    def rule(self, epochs: int) -> stopping.Rule:
        options = self.cast.options
        patience = np.int32(options.patience or options.epochs)
        limits = np.float32(options.min_delta), np.float32(self.target)
        return stopping.Rule(np.int32(epochs), patience, *limits, np.int32(self.min_epochs))


class Archive(Protocol):
    """Where members outlive the process."""

    @property
    def saver(self) -> scheduler.Saver: ...

    def recall(self, members: Iterable[int]) -> Iterator[tuple[int, Result]]:
        """The furthest that those of these members which it knows had come."""

    def note(self, member: int, result: Result) -> None: ...

    def revise(self, member: int, result: Result) -> None:
        """What to save in place of what was noted, if there is still time."""


class Session:
    """Members are numbered in the order that they join.

    A member that pauses and goes on ends as it would have without the pause. The programs that
    train a structure's first members train all its later ones.

    Attributes:
        entries, epochs: each member's, the second being the functions that train it.
        results: those of the members that have trained, so far.
        share: (i, n), to train only every n-th member, from the i-th.
        together: whether other hosts train the rest, and all exchange their results.
        archive: what saves members, and spares the training that it has already.
        on_end: is called with each member that has ended.
    """

    def __init__(self, data: Data, usual: int | None = None) -> None:
        """Tiles are planned for at most the `usual` number of members that train at once."""
        self.data, self._usual = data, usual
        self.entries: list[Entry] = []
        self.epochs: list[Epoch] = []
        self.results: dict[int, Result] = {}
        self.share, self.together = (0, 1), False
        self.archive: Archive | None = None
        self.on_end: Callable[[int], Any] = lambda member: None
        self._ahead: dict[int, Result] = {}  # recalled, with more epochs than have been asked for
        self._lanes: dict[Epoch, tuple[plan.Plan, dict[int, Lane]]] = {}
        self._traced: dict[Any, Epoch] = {}
        self._distinct: dict[Hashable, Epoch] = {}
        self._placed: dict[int, Data] = {}
        self._turns = itertools.count()  # small groups take the devices in turn

    def add(self, entries: Sequence[Entry]) -> range:
        """Trace the training step once for each structure and layout, and number the members."""

        def get_kind(entry: Entry) -> Any:
            """Members of one kind share a layout, with padding if their sizes differ."""
            network, options = entry.cast.network, entry.cast.options
            size = entry.size if network.needs_exact_batches else None
            return network, size, self._count_validation_rows(entry), options.monitor

        kinds = list(map(get_kind, entries))
        by_size = sorted(zip(kinds, entries, strict=True), key=lambda pair: pair[1].size)
        traced = {kind: self._trace(entry, kind[2]) for kind, entry in dict(by_size).items()}
        for kind, entry in zip(kinds, entries, strict=True):
            cast, epoch = entry.cast, traced[kind]
            lengths = (cast.warmup_steps if steps is None else steps for steps in epoch.warmups)
            warmup_epochs = math.ceil(max(lengths, default=0) / cast.steps - 1e-6)
            min_epochs = min(max(cast.options.min_epochs, warmup_epochs), cast.options.epochs)
            self.entries.append(entry._replace(min_epochs=min_epochs) if min_epochs else entry)
            self.epochs.append(epoch)
        return range(len(self.entries) - len(entries), len(self.entries))

    def groups(self, members: Any) -> dict[Epoch, list[int]]:
        """Those of `members` that one set of programs can train."""
        groups: dict[Epoch, list[int]] = defaultdict(list)
        for member in members:
            groups[self.epochs[member]].append(member)
        return groups

    def reached(self, member: int) -> int:
        """The epochs that a member has trained for."""
        return len(self.results[member].records) if member in self.results else 0

    def ended(self, member: int) -> bool:
        return member in self.results and self.results[member].ended

    def progress(self) -> tuple[int, int]:
        """The epochs that are done or spared, and those of all the members."""
        epochs = [entry.cast.options.epochs for entry in self.entries]
        done = (own if self.ended(m) else self.reached(m) for m, own in enumerate(epochs))
        return sum(done), sum(epochs)

    def end(self, member: int) -> None:
        """Leave a member where it has paused."""
        if not self.ended(member):
            result = self._ahead.pop(member, self.results[member])
            self._set(member, result._replace(state=None, ended=True))

    def forget(self, member: int, samples: Mapping[str, np.ndarray] | None) -> None:
        """Free the variables of a member that has ended, and keep its `samples` instead."""
        result = self.results[member]
        self.results[member] = result._replace(variables=None, snapshots={}, samples=samples)
        if self.archive:
            self.archive.revise(member, self.results[member])

    def train(
        self, until: Mapping[int, int], report: Callable[[int, int], Any] | None = None
    ) -> None:
        """Train members up to these epochs, unless they end sooner. `report` gets `progress`."""
        until = {m: e for m, e in until.items() if not self.ended(m) and e > self.reached(m)}
        own = {m: e for m, e in until.items() if m % self.share[1] == self.share[0]}
        # Planned for all of them, so that a resumed run has the programs of an unbroken one.
        sizes = {epoch: len(group) for epoch, group in self.groups(own).items()}
        with hosts.in_step() if self.together else contextlib.nullcontext():
            self._recall(own)
            while stops := {m: self._stop(m, e) for m, e in own.items() if self._short(m, e)}:
                self._advance(stops, sizes, report)
        if self.together:
            self._exchange(until)

    def plan(self, epoch: Epoch, member: int, count: int, pauses: bool = False) -> plan.Plan:
        """How to train so many members like this one."""
        held = self._brief(self.entries[member], epoch.layout, 1), epoch.state
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(held))
        chosen = plan.choose(epoch, min(count, self._usual or count), size)
        options = {entry.cast.options for entry in self.entries}
        stops = any(o.patience for o in options)
        stops |= any(e.marks or e.target > -np.inf for e in self.entries)
        return chosen._replace(ragged=pauses or stops or len({o.epochs for o in options}) > 1)

    def columns(self, member: int) -> list[str]:
        """The names of the columns of a member's records."""
        scores = [f"valid_{name}" for name in self.entries[member].cast.network.scores]
        return ["train_loss", *scores, *self.epochs[member].probes]

    def history(self) -> tuple[tuple[str, ...], np.ndarray]:
        """The names of all members' scores, then probes, and the records. NaN fills the gaps."""
        networks = {entry.cast.network: m for m, entry in enumerate(self.entries)}
        own = {network: self.columns(member) for network, member in networks.items()}
        found = dict.fromkeys(name for columns in own.values() for name in columns)
        names = sorted(found, key=lambda name: not name.startswith(("train_", "valid_")))
        places = {network: list(map(names.index, columns)) for network, columns in own.items()}
        blocks = []
        for member, entry in enumerate(self.entries):
            blocks.append(np.full((self.reached(member), len(names)), np.nan, np.float32))
            blocks[-1][:, places[entry.cast.network]] = self.results[member].records
        return tuple(names), np.concatenate(blocks)

    def _short(self, member: int, epochs: int) -> bool:
        return not self.ended(member) and self.reached(member) < epochs

    def _stop(self, member: int, epochs: int) -> int:
        """Where a member next pauses on its way to so many epochs."""
        return min(e for e in (*self.entries[member].marks, epochs) if e > self.reached(member))

    def _set(self, member: int, result: Result) -> None:
        self.results[member] = result
        if result.ended:
            self.on_end(member)

    def _recall(self, until: Mapping[int, int]) -> None:
        """Take members as far as the archive can. A search sees again the scores that it saw."""
        new = [member for member in until if member not in self.results]
        held = [(member, self._ahead.pop(member)) for member in until if member in self._ahead]
        for member, saved in itertools.chain(
            held, self.archive.recall(new) if self.archive else ()
        ):
            if len(saved.records) > until[member]:
                self._ahead[member], saved = saved, saved.as_of(until[member], self.epochs[member])
            self._set(member, saved)

    def _advance(self, stops: Mapping[int, int], sizes: Mapping[Epoch, int], report: Any) -> None:
        entries, archive = self.entries, self.archive
        keep = any(e < entries[m].cast.options.epochs or entries[m].marks for m, e in stops.items())
        jobs = [
            self._job(e, group, sizes[e], stops, keep) for e, group in self.groups(stops).items()
        ]
        done, total = self.progress() if report else (0, 0)

        def take(member: int, stretch: Result) -> None:
            result = self._extended(member, stretch)
            if archive:
                archive.note(member, result)
            if stretch.ended:
                self._set(member, result)

        def tell(more: int) -> None:
            if report:
                report(done + more, total)

        scheduler.train(jobs, take, tell, archive.saver if archive else None)

    def _extended(self, member: int, stretch: Result) -> Result:
        """A member's result after one more stretch of its training."""
        entry, before, state = self.entries[member], self.results.get(member), stretch.state
        epochs, snapshots = entry.cast.options.epochs, dict(before.snapshots if before else {})
        records = np.concatenate([before.records, stretch.records]) if before else stretch.records
        if state and len(records) in entry.marks and not state.tracker.diverged:
            snapshots[len(records)] = jax.tree.map(np.asarray, state.learner.deployed)
        ended = not (state and stopping.running(state.tracker, entry.rule(epochs)))
        short = stretch.status == "finished" and len(records) < epochs
        status, state = "stopped" if short else stretch.status, None if ended else state
        return Result(
            stretch.variables, status, stretch.best_epoch, records, state, ended, snapshots
        )

    def _exchange(self, members: Iterable[int]) -> None:
        """Give every host the others' results. A state stays with the host that goes on from it."""
        (own, count), ordered = self.share, sorted(members)
        shares = [[member for member in ordered if member % count == h] for h in range(count)]
        arrays = pack_results([self.results[m]._replace(state=None) for m in shares[own]])
        for host, content in enumerate(hosts.gathered(stacking.serialize_arrays(arrays))):
            if host != own:
                packed = PackedResults(stacking.deserialize_arrays(content))
                for index, member in enumerate(shares[host]):
                    self._set(member, packed.unpack(index, self.epochs[member]))

    def _on_device(self, device: int) -> Data:
        def place(leaf: Any) -> Any:
            if isinstance(leaf, Streamed):
                return Fetcher(leaf)
            return jax.device_put(leaf, parallel.devices()[device])

        if device not in self._placed:
            self._placed[device] = jax.tree.map(place, self.data)
        return self._placed[device]

    def _count_validation_rows(self, entry: Entry) -> int:
        """The rows that its dataset metrics are traced for, or 0 if it computes none."""
        network = entry.cast.network
        if not network.dataset_scores or (entry.held_out is None and self.data.valid is None):
            return 0
        if entry.held_out is not None and network.needs_exact_validation_rows:
            return int(np.bitwise_count(entry.held_out).sum())
        return len((self.data.valid or self.data.train).y)

    def _trace(self, entry: Entry, validation_rows: int) -> Epoch:
        """Its epoch, which is one object for all members that are the same computation."""
        network, options = entry.cast.network, entry.cast.options
        batch_size = min(options.batch_size or entry.size, entry.size)
        if isinstance(self.data.train.x, Streamed) and options.batch_size is None:
            raise ValueError("these inputs are too large to load, so they need a batch_size")
        tail = entry.size % batch_size if network.needs_exact_batches else 0
        sign = network.get_sign(options.monitor)
        layout = Layout(entry.cast.steps, batch_size, tail, validation_rows)
        arguments = layout, network.scores.index(options.monitor), sign
        if (network, arguments) not in self._traced:
            epoch = Epoch.trace(network, self.data, *arguments)
            self._traced[network, arguments] = self._distinct.setdefault(epoch.key, epoch)
        return self._traced[network, arguments]

    def _job(
        self, epoch: Epoch, members: list[int], size: int, until: Mapping[int, int], keep: bool
    ) -> Job:
        """Plan a group's training, and trace its programs unless an earlier fit has."""

        def describe(member: int) -> tuple[Brief, Variables | None]:
            entry = self.entries[member]
            return self._brief(entry, epoch.layout, until[member]), entry.initial

        def lane(chosen: plan.Plan, index: int) -> Lane:
            shapes = self._on_device(index), *describe(members[0])
            key = epoch.key, chosen, tracing.signature(shapes), devices[index]
            made = tracing.remember(key, lambda: Programs(epoch, chosen, *shapes, devices[index]))
            return Lane(shapes[0], made)

        if epoch not in self._lanes:
            chosen, devices = self.plan(epoch, members[0], size, keep), parallel.devices()
            count = min(math.ceil(size / chosen.widths[0]), len(devices))
            indices = [next(self._turns) % len(devices) for _ in range(count)]
            self._lanes[epoch] = chosen, {index: lane(chosen, index) for index in indices}
        states = {
            member: self.results[member].state for member in members if member in self.results
        }
        return Job(members, describe, *self._lanes[epoch], states, keep)

    def _brief(self, entry: Entry, layout: Layout, epochs: int) -> Brief:
        held_out, held_out_size = None, None
        if entry.held_out is not None:
            held = resampling.unpack(entry.held_out)
            held_out = _filled(held, len((self.data.valid or self.data.train).x))
            held_out_size = np.int32(len(held))
        return Brief(
            floats=dict(entry.cast.floats),
            seed=np.uint32(entry.seed),
            rule=entry.rule(epochs),
            rows=_filled(entry.rows(), layout.steps * layout.batch_size),
            size=np.int32(entry.size),
            held_out=held_out,
            held_out_size=held_out_size,
            total_steps=np.float32(entry.total_steps),
            last_step=None if entry.last_step is None else np.int32(entry.last_step),
        )


def _filled(rows: np.ndarray, length: int) -> np.ndarray:
    room = np.zeros(length, np.int32)
    room[: len(rows)] = rows
    return room
