"""Which processes may work in a folder: one on the whole of a run, or one on each shard."""

import contextlib
import re
from pathlib import Path

import filelock

from jreg import locking

WHOLE = "whole"
LOCK = "lock"
_JOURNAL_PATTERN = re.compile(r"whole|(shard|host)-\d+-of-\d+")
_LOCK_TIMEOUT_SECONDS = 0.5  # `in_use` holds a lock for a moment


def journals(checkpoint: Path) -> list[Path]:
    """The folder of each process that has worked there."""
    paths = checkpoint.glob("*")
    return sorted(p for p in paths if _JOURNAL_PATTERN.fullmatch(p.name) and p.is_dir())


def in_use(journal: Path) -> bool:
    """Whether a living process has this journal."""
    return locking.is_locked(journal / LOCK)


def join(checkpoint: Path, name: str) -> filelock.BaseFileLock:
    """Take the lock of the journal `name`, such as "shard-1-of-4", under `lock_directory`.

    It may work beside the other shards of the same division, and no one else.
    """

    def division(name: str) -> list[str]:
        return name.split("-")[::3]

    others = [j for j in journals(checkpoint) if division(j.name) != division(name)]
    busy = next((journal.name for journal in others if in_use(journal)), None)
    if busy is None:
        with contextlib.suppress(filelock.Timeout):
            (checkpoint / name).mkdir(parents=True, exist_ok=True)
            return locking.acquire_lock(checkpoint / name / LOCK, _LOCK_TIMEOUT_SECONDS)
    part = "" if (busy or name) == WHOLE else f", as {(busy or name).replace('-', ' ')}"
    raise BlockingIOError(f"another process is training in {checkpoint.parent}{part}")
