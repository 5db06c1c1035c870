"""What one process has saved of its members: parts that never change, and an index of them."""

import contextlib
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jreg import files, interruption, locking, storage
from jreg.checkpoints import format_3, locks
from jreg.training import stacking
from jreg.training.epoch import Epoch
from jreg.training.result import PackedResults, Result, pack_results

INDEX = "index.json"
_PART_PATTERN = re.compile(r"[0-9a-f]{32}\.safetensors")
_SHORTEST, _LONGEST = 1.0, 60.0  # seconds between saves
_AGE_SHARE, _COST_SHARE = 0.1, 0.02  # of the time so far that may be lost, and that saving may take
_MOST_PENDING = 256 << 20  # bytes


class Saved(NamedTuple):
    """Where a member is, and how far it had come."""

    epochs: int
    ended: bool
    path: Path
    checksum: str
    key: str
    row: int = -1  # in its part; -1 in a part of format 3


def read(folder: Path) -> dict[str, Any]:
    """A journal's index. It is empty until something has been saved."""
    return storage.read_json(folder / INDEX) if (folder / INDEX).exists() else {"parts": {}}


def furthest(folders: Iterable[Path]) -> dict[str, Saved]:
    """For each member's name, the furthest that any of these journals has it."""
    found: dict[str, Saved] = {}
    for folder in folders:
        for part_name, part in read(folder)["parts"].items():
            path = folder / part_name
            for key, (epochs, ended, *row) in part["members"].items():
                saved = Saved(epochs, ended, path, part["sha256"], key, *row)
                name = storage.get_member_name(key)
                found[name] = max(found.get(name, saved), saved)
    return found


def load_results(members: Mapping[int, tuple[Saved, Epoch]]) -> Iterator[tuple[int, Result | None]]:
    """These members' results. Each part is checked, and read once.

    A result is None if it is of format 3 and does not have the shapes of its epoch.
    """
    parts = defaultdict(list)
    for member, (saved, epoch) in members.items():
        parts[saved.path, saved.checksum, saved.row < 0].append((member, saved, epoch))
    for (path, checksum, is_format_3), own in parts.items():
        files.verify(path, checksum)
        arrays = storage.read_arrays(path)
        if is_format_3:
            for member, saved, epoch in own:
                yield member, format_3.unpack_result(arrays[saved.key].tobytes(), epoch)
        else:
            packed = PackedResults(arrays)
            yield from ((member, packed.unpack(saved.row, epoch)) for member, saved, epoch in own)


def remove_checkpoint(checkpoint: Path) -> None:
    """Remove the files that jreg wrote there, and the directories that this leaves empty.

    Indexes go before their parts, and the plan goes last, so a crash leaves a valid checkpoint.
    """
    lock_names = locks.LOCK, locks.LOCK + locking.LEASE_SUFFIX
    for directory in locks.journals(checkpoint):
        (directory / INDEX).unlink(missing_ok=True)
        _remove_parts(directory, keep=())
        _remove_files(directory, lock_names)
    old_lock = checkpoint / locks.LOCK  # format 3 has an empty lock file here
    if old_lock.is_file() and not old_lock.stat().st_size:
        old_lock.unlink()
    _remove_files(checkpoint, [storage.PLAN])


def _remove_parts(directory: Path, keep: Container[str]) -> None:
    for path in directory.glob("*.safetensors"):
        if _PART_PATTERN.fullmatch(path.name) and path.name not in keep:
            path.unlink()


def _remove_files(directory: Path, names: Iterable[str]) -> None:
    files.sweep(directory)
    for name in names:
        (directory / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # it holds a user's files
        directory.rmdir()


class Journal:
    """Gathers members as they end or pause, and saves them from time to time."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._parts = folder, read(folder)["parts"]
        self._pending: dict[str, Result] = {}
        self._started = self._saved_at = time.monotonic()
        self._cost = self._round_cost = self._bytes = 0.0

    @property
    def interval(self) -> float:
        """The seconds between saves of a member that is under way."""
        age = time.monotonic() - self._started
        return max(_SHORTEST, min(_AGE_SHARE * age, _LONGEST), self._round_cost / _COST_SHARE)

    def note(self, key: str, result: Result, size: int) -> None:
        """A member's latest result, of about so many bytes."""
        self._pending[key] = result
        self._bytes += size

    def revise(self, key: str, result: Result) -> None:
        """What to save of a member in place of what was noted, if that is still to be saved."""
        if key in self._pending:
            self._pending[key] = result

    def tick(self) -> None:
        waited = time.monotonic() - self._saved_at
        due = waited > max(_SHORTEST, self._cost / _COST_SHARE, self.interval / 4)
        if self._pending and (due or self._bytes > _MOST_PENDING):
            self.save()

    def save(self, **about: Any) -> None:
        """Write new parts, then the index, and only then remove the parts that they replace."""
        if not (self._pending or about):
            return
        with interruption.deferred():
            began, parts = time.monotonic(), {}
            replaced = set(map(storage.get_member_name, self._pending))
            for name, part in self._parts.items():
                members = part["members"].items()
                if left := {k: v for k, v in members if storage.get_member_name(k) not in replaced}:
                    parts[name] = part | {"members": left}
            # Those that go on are apart from the rest, so that their part can soon be removed.
            for ended in (True, False):
                if results := {k: r for k, r in self._pending.items() if r.ended == ended}:
                    parts |= self._written(results)
            with files.replacing(self._folder / INDEX) as index:
                index.write(storage.as_json({"parts": parts, **about}))
            under_way = not all(result.ended for result in self._pending.values())
            self._parts, self._pending, self._bytes = parts, {}, 0
            _remove_parts(self._folder, keep=parts)
            self._saved_at = time.monotonic()
            self._cost = self._saved_at - began
            if under_way:
                self._round_cost = self._cost

    def _written(self, results: Mapping[str, Result]) -> dict[str, Any]:
        name = f"{uuid.uuid4().hex}.safetensors"
        content = stacking.serialize_arrays(pack_results(list(results.values())))
        with files.replacing(self._folder / name) as file:
            file.write(content)
        rows = enumerate(results.items())
        members = {key: (len(result.records), result.ended, row) for row, (key, result) in rows}
        return {name: {"sha256": files.checksum(content), "members": members}}
