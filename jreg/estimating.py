"""What a population would take, from a moment of its training."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import psutil

from jreg import capacity, parallel
from jreg.resuming import Work
from jreg.training import plan
from jreg.training.epoch import Data
from jreg.training.session import Entry, Session

_TIMED_STRUCTURES, _TIMED_SECONDS, _MOST_EPOCHS = 3, 0.5, 1000
_MOST_ELEMENTS = 1e10  # in a tile's epoch that is timed whole: about a second on a CPU


class Estimate(NamedTuple):
    """What `estimate` found. It prints as a few lines.

    Attributes:
        structures, compilations: the groups of members that share programs, and the programs.
        memory, disk: bytes in this process, and in the saved run.
        compiling, training: seconds here. The second is for all epochs, as if none stopped early.
    """

    members: int
    structures: int
    compilations: int
    memory: int
    disk: int
    compiling: float
    training: float

    def __str__(self) -> str:
        return (
            f"Members: {self.members:,}. Structures: {self.structures:,}. "
            f"Compilations: {self.compilations:,}.\n"
            f"Memory: about {capacity.in_words(self.memory)}. "
            f"Disk: about {capacity.in_words(self.disk)}.\n"
            f"Time: about {_in_words(self.compiling)} to compile, and {_in_words(self.training)} "
            "to train if no member stops early."
        )


def of(work: Work) -> Estimate:
    """Time the costliest structures, and take the rest to be as quick for the work that they do."""
    trainer = work.probe()
    session, scale = trainer.session, work.members / len(trainer.population)
    capacity.check(trainer, work.members)
    groups = session.groups(range(len(trainer.population)))
    epochs = {
        e: scale * sum(session.entries[m].cast.options.epochs for m in g) for e, g in groups.items()
    }
    cost = {epoch: epochs[epoch] * epoch.layout.steps * plan.cost(epoch) for epoch in groups}
    plans = {e: session.plan(e, g[0], math.ceil(scale * len(g))) for e, g in groups.items()}
    timed, compiling, training = sorted(cost, key=cost.__getitem__)[-_TIMED_STRUCTURES:], 0.0, 0.0
    for epoch in timed:
        width, entries = plans[epoch].widths[0], [session.entries[m] for m in groups[epoch]]
        count = min(width * plans[epoch].threads, math.ceil(scale * len(entries)))
        budget = _MOST_ELEMENTS if parallel.on_cpu() else 100 * _MOST_ELEMENTS
        steps = max(int(budget / (width * plan.cost(epoch))), 1)
        once, each = _timed(session.data, (entries * count)[:count], steps, epoch.layout.batch_size)
        compiling, training = compiling + once, training + each * epochs[epoch]
    needs = capacity.needs(trainer, work.members)
    return Estimate(
        members=work.members,
        structures=len(groups),
        compilations=sum(chosen.programs for chosen in plans.values()),
        memory=_in_use() + 3 * needs.kept + needs.history + needs.tiles,
        disk=needs.kept + 4 * needs.history,
        compiling=compiling * len(groups) / len(timed),
        training=training
        * sum(cost.values())
        / sum(map(cost.__getitem__, timed))
        / jax.process_count(),
    )


def _timed(data: Data, entries: Sequence[Entry], steps: int, batch: int) -> tuple[float, float]:
    """The seconds to compile, and for one member's epoch, from at most so many `steps` of each."""
    share = min(steps / entries[0].cast.steps, 1)

    def endless(entry: Entry) -> Entry:
        options = dataclasses.replace(entry.cast.options, epochs=2 * _MOST_EPOCHS, patience=None)
        entry = entry._replace(cast=entry.cast._replace(options=options), marks=())
        if share == 1:
            return entry
        size, rows = steps * batch, entry.rows
        cast = entry.cast._replace(steps=steps)
        return entry._replace(cast=cast, size=size, rows=lambda: rows()[:size], held_out=None)

    session = Session(data if share == 1 else Data(data.train, None))
    members = session.add(list(map(endless, entries)))

    def seconds(epochs: int) -> tuple[float, int]:
        before, began = sum(map(session.reached, members)), time.perf_counter()
        session.train(dict.fromkeys(members, epochs))
        return time.perf_counter() - began, sum(map(session.reached, members)) - before

    first, second = seconds(1), seconds(2)
    more = min(int(_TIMED_SECONDS / second[0]), _MOST_EPOCHS)
    took, trained = max(second, seconds(2 + more), key=lambda pair: pair[1])
    return max(first[0] - second[0], 0), took / max(trained, 1) / share


def _in_use() -> int:
    """This process's bytes, less the pages of mapped files, which the system can take back."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _in_words(seconds: float) -> str:
    unit, name = (3600, "h") if seconds > 5400 else (60, "min") if seconds > 90 else (1, "s")
    return (
        f"{seconds / unit:,.1f} {name}" if seconds < 10 * unit else f"{seconds / unit:,.0f} {name}"
    )
