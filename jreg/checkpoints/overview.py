"""How far the work in a folder has come."""

import os
from pathlib import Path
from typing import NamedTuple

from jreg import record, storage
from jreg.checkpoints import journal, locks


class Status(NamedTuple):
    """What `status` found. It prints as a few lines.

    Attributes:
        whole: whether the folder holds a finished run, with nothing under way.
        members: how many there are to be; for a search, at most.
        ended, under_way: how many have been saved so.
        shards: "running", "done", "interrupted" or "not started", for each of the latest division.
    """

    whole: bool
    members: int
    ended: int
    under_way: int
    shards: dict[str, str]

    @property
    def mergeable(self) -> bool:
        """Whether nothing is left to train."""
        return self.ended >= self.members or set(self.shards.values()) == {"done"}

    def __str__(self) -> str:
        if self.whole:
            return f"The run is finished, with {self.members:,} members."
        lines = [
            f"Members: {self.members:,}. Ended: {self.ended:,}. Under way: {self.under_way:,}."
        ]
        for state in dict.fromkeys(self.shards.values()):
            names = ", ".join(name for name, own in self.shards.items() if own == state)
            lines.append(f"{state.capitalize()}{f': {names}' if names else '.'}")
        return "\n".join(lines)


def status(folder: str | os.PathLike[str]) -> Status:
    """Look at a run's folder, without disturbing whatever is training in it."""
    folder = Path(folder)
    checkpoint = folder / storage.CHECKPOINT
    if not (checkpoint / storage.PLAN).exists():
        count = len(record.read(folder)[0].population)
        return Status(True, count, count, 0, {})
    plan = storage.read_json(checkpoint / storage.PLAN)
    saved = {k: s.ended for k, s in journal.furthest(locks.journals(checkpoint)).items()}
    if storage.holds_run(folder):  # which is being extended
        saved |= dict.fromkeys(map(storage.get_member_name, record.read(folder)[0].keys), True)

    def state(own: Path) -> str:
        if not own.is_dir():
            return "not started"
        done = journal.read(own).get("done") == plan["members"]
        return "running" if locks.in_use(own) else "done" if done else "interrupted"

    kind, count = plan["division"]
    names = {f"{i}/{count}": f"{kind}-{i}-of-{count}" for i in range(count)}
    names = {"": locks.WHOLE} if kind == locks.WHOLE else names
    shards, ended = (
        {name: state(checkpoint / own) for name, own in names.items()},
        sum(saved.values()),
    )
    return Status(False, plan["members"], ended, len(saved) - ended, shards)
