"""Keeping every thread of every device busy, and handing over each member as it ends."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol

import numpy as np

from jreg import interruption, parallel
from jreg.training import stopping
from jreg.training.result import Result
from jreg.training.tiles import Job

_POLL = 0.1  # seconds between looks for a signal
_GRACE = 2.0  # for tiles that are under way to come back, when the training is cut short


class Saver(Protocol):
    @property
    def interval(self) -> float:
        """The seconds of a member's training that may be lost."""

    def tick(self) -> None:
        """Write what has been noted, if it is time to."""


def train(
    jobs: Sequence[Job],
    take: Callable[[int, Result], Any],
    report: Callable[[int], Any],
    saver: Saver | None,
) -> None:
    """Compile and run the jobs. `report` is given the epochs done or spared so far.

    `take` is given each member that has `ended` its job. With a `saver`, it is also given those
    that have not, every so often and before any exception passes.
    """
    done = 0
    report(done)
    new = {program: None for job in jobs for program in job.programs if not program.compiled}
    list(parallel.spread(lambda program: program.compile(), new))
    threads = max(job.plan.threads for job in jobs)
    lanes = [(job, device) for job in jobs for device in job.lanes]
    room = math.ceil(threads / len({device for _, device in lanes}))
    busy: dict[Future[Any], tuple[Job, int]] = {}

    def hand_over(results: Iterable[tuple[int, Result]]) -> None:
        for member, result in results:
            take(member, result)

    def collect(futures: Iterable[Future[Any]]) -> None:
        nonlocal done
        for future in futures:
            (job, _), (tile, tracker, records) = busy.pop(future), future.result()
            stale = time.monotonic() - saver.interval if saver else -np.inf
            hand_over(job.collect(tile, tracker, records, stale))
            running = stopping.running(tracker, tile.rule)
            reached = np.where(running, tracker.epoch, tile.rule.epochs)
            done += int((reached - tile.epoch)[tile.members >= 0].sum())

    def submit() -> None:
        load = Counter(device for _, device in busy.values())
        for job, device in lanes:
            while load[device] < room and (tile := job.next_tile(device)):
                busy[pool.submit(job.advance, tile)] = job, device
                load[device] += 1

    pool = parallel.pool(max(threads, len(parallel.devices())))
    try:
        with interruption.deferred():
            submit()
            while busy:
                if back := wait(busy, _POLL, FIRST_COMPLETED).done:
                    collect(back)
                    submit()
                    report(done)
                interruption.check()
                if saver:
                    saver.tick()
    except BaseException:
        wait(busy, _GRACE if saver else 0)
        for job in jobs:
            job.cancelled.set()
        if saver:
            collect(future for future in wait(busy, _GRACE).done if not future.exception())
            hand_over(found for job in jobs for found in job.waiting())
        raise
    finally:
        pool.shutdown(wait=not busy)
