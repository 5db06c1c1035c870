"""Training in a folder: going on from what it holds, saving on the way, and leaving a run."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jreg import capacity, checks, files, identity, interruption, loading, locking, record, storage
from jreg.checkpoints import Status, journal, locks, status
from jreg.run import Reporting, Run
from jreg.trainer import Trainer
from jreg.training import hosts, stacking
from jreg.training.result import Result

_OTHER_SHAPES = "whose model, optimiser or scores have other shapes"


class Work(NamedTuple):
    """A call of `fit` or `tune`, checked and ready."""

    trainer: Trainer
    train: Callable[[], Any]
    finish: Callable[[], Run]
    probe: Callable[[], Trainer]  # with members that stand for all, if those are not yet known
    members: int  # at most
    search: Sequence[Any] = ()  # whatever else decides the result
    divisible: bool = True  # whether no member's fate hangs on another's scores
    annex: Callable[[Run, Path], Any] = lambda run, folder: None  # adds any files that it lacks
    enroll_trials: Callable[[Run], Trainer] | None = None  # with the members of a finished search


def complete(work: Work, out: str | os.PathLike[str] | None, report: Reporting) -> Run:
    """The whole run, trained here or by all the hosts, and saved if there is a folder."""
    host = jax.process_index(), jax.process_count()
    if host[1] > 1:
        _agree(
            identity.Identity(work.probe(), work.search).call,
            "make the same call, with the same data",
        )
        work.trainer.session.share, work.trainer.session.together = host, True
    if out is None:
        if not work.search:  # whose members are not known, and would have to be traced for this
            capacity.check(work.trainer, work.members)
        work.train()
        return work.finish()
    folder = _Folder(Path(out), work)
    run = folder.finished()
    _agree(str(run is None), f"share the folder {out}")
    if run is None:
        with folder.claimed("host" if host[1] > 1 else locks.WHOLE, *host):
            run = folder.finished() or folder.trained()
        _agree("", "finish")
    if host[0] == 0:
        folder.tidy()
        if report is not True or not (folder.path / storage.REPORT).exists():
            run.save_report(folder.path, report)
        work.annex(run, folder.path)
    _agree("", "finish")
    return run


def shard(work: Work, out: str | os.PathLike[str], index: int, count: int) -> Status:
    """Train one in `count` of the members, and leave them in the folder's checkpoint."""
    checks.count("the number of shards", count)
    checks.count("the shard", index, least=0)
    if index > count:
        raise ValueError(f"there is no shard {index} of {count}")
    if not work.divisible:
        raise ValueError("this search's rounds depend on each other, so it cannot be sharded")
    folder = _Folder(Path(out), work)
    if not folder.finished():
        work.trainer.session.share = index % count, count
        with folder.claimed("shard", index % count, count) as own:
            work.train()
            own.save(done=work.members)
    return status(out)


def _agree(text: str, duty: str) -> None:
    digests = hosts.each(np.frombuffer(files.checksum(text.encode()).encode(), np.uint8))
    if (digests != digests[0]).any():
        raise ValueError(f"under jax.distributed, every process must {duty}")


class _Folder:
    def __init__(self, path: Path, work: Work) -> None:
        self.path, self._work, self._probe = path, work, work.probe()
        self._checkpoint = path / storage.CHECKPOINT
        self._plan_path = self._checkpoint / storage.PLAN
        self._identity = identity.Identity(self._probe, work.search)
        is_probe = self._probe is work.trainer
        self._keys = self._identity.keys if is_probe else identity.Keys(work.trainer)
        self._plan = {
            "shared": self._identity.shared,
            "keys": self._identity.keys.all(),
            "versions": storage.versions(),
            "members": work.members,
            "config": work.trainer.config,
            "built_in": work.trainer.built_in,
        }

    def finished(self) -> Run | None:
        """The run that this same call has left."""
        if not storage.holds_run(self.path):
            return None
        with locking.lock_directory(self.path):
            manifest = storage.read_manifest(self.path)
            is_format_3 = identity.is_format_3(manifest["shared"])
            if manifest["call"] != self._identity.call and not is_format_3:
                return None
            if is_format_3:
                self._check_run()
            run = _load(self.path, self._work)
        trainer, keys = self._probe, self._plan["keys"]
        if self._work.enroll_trials:  # the probe does not have every structure that was tried
            trainer = self._work.enroll_trials(run)
            keys = identity.Keys(trainer).all()
        if not is_format_3 and keys != run.record.keys:
            raise _refuse(self.path, identity.describe_change(manifest["versions"]))
        if _get_names(keys) != _get_names(run.record.keys):
            return None
        self._notice_limits(is_format_3)
        return trainer.adopt(run)

    def tidy(self) -> None:
        """Remove the checkpoint of this work, which is whole. Any other work stays."""
        if os.access(self.path, os.W_OK):
            with locking.lock_directory(self.path):
                files.settle(self.path)
                if self._plan_path.exists():
                    keys = storage.read_json(self._plan_path)["keys"]
                    if _get_names(keys) == _get_names(self._plan["keys"]):
                        self._remove_idle_checkpoint()

    @contextlib.contextmanager
    def claimed(self, kind: str, index: int, count: int) -> Iterator[journal.Journal]:
        """Have the trainer recall and save its members, whatever cuts the block short."""
        capacity.check(self._probe, self._work.members, self.path)
        name = kind if kind == locks.WHOLE else f"{kind}-{index}-of-{count}"
        with interruption.caught(), contextlib.ExitStack() as stack:
            with locking.lock_directory(self.path):
                self._check()
                stack.callback(locks.join(self._checkpoint, name).release)
                files.settle(self.path)
                files.sweep(self._checkpoint / name)
                self._journal = own = journal.Journal(self._checkpoint / name)
                old_plan = self._plan_path.read_bytes() if self._plan_path.exists() else None
                archive = _Archive(self.path, self._work, self._keys, own)
                self._write_plan(storage.as_json(self._plan | {"division": (kind, count)}))
            self._work.trainer.session.archive = archive
            try:
                yield own
            except BaseException as error:
                if not isinstance(error, OSError):
                    own.save()
                stack.close()
                self._clean_up_after(error, kind, old_plan)
                raise

    def trained(self) -> Run:
        self._work.train()
        run = self._work.finish()
        known = {
            "call": self._identity.call,
            "shared": self._plan["shared"],
            "keys": self._keys.all(),
        }
        run = dataclasses.replace(run, record=dataclasses.replace(run.record, **known))
        self._journal.save()
        _agree("", "finish")
        if jax.process_index() == 0:
            with locking.lock_directory(self.path):
                files.sweep(self.path)
                run.write(self.path, replace=True)
        return run

    def _check(self) -> None:
        """Refuse a folder that holds anything but some of this work."""
        saved = [self._check_run()] if storage.holds_run(self.path) else []
        if self._plan_path.exists():
            plan = storage.read_json(self._plan_path)
            if cause := self._identity.find_difference(
                plan["shared"], plan["keys"], plan["versions"]
            ):
                raise _refuse(self.path, cause)
            saved.append(plan["shared"])
        if saved:
            storage.check_replaceable(self.path)
            self._notice_limits(any(map(identity.is_format_3, saved)))
        else:
            storage.reserve(self.path)

    def _check_run(self) -> Any:
        """Refuse a saved run that is neither this work nor a part of it. Returns its `shared`."""
        old, versions = record.read(self.path)[0], storage.read_manifest(self.path)["versions"]
        cause = self._identity.find_difference(old.shared, () if old.search else old.keys, versions)
        if old.search and old.call != self._identity.call and not identity.is_format_3(old.shared):
            cause = cause or identity.describe_change(versions)  # a search cannot be extended
        if cause:
            raise _refuse(self.path, cause)
        return old.shared

    def _notice_limits(self, is_format_3: bool) -> None:
        if is_format_3:
            checks.notice(
                f"{self.path} was written in format 3. Its data, options, settings and shapes are "
                "matched with this call's, but its recipe could not be compared"
            )
        elif not self._identity.exact:
            checks.notice(
                f"this call includes Python code, such as a callback or a sampler's function, that "
                f"could not be compared with what trained in {self.path}"
            )

    def _clean_up_after(self, error: BaseException, kind: str, old_plan: bytes | None) -> None:
        """Leave nothing that would stand in the way of a call that has been put right."""
        with locking.lock_directory(self.path):
            diverged = isinstance(error, FloatingPointError) and not storage.holds_run(self.path)
            is_empty = not journal.furthest(locks.journals(self._checkpoint))
            if kind == locks.WHOLE and (diverged or is_empty):
                self._remove_idle_checkpoint()
            elif isinstance(error, FileExistsError) and old_plan:
                self._write_plan(old_plan)

    def _write_plan(self, content: bytes) -> None:
        with files.replacing(self._plan_path) as file:
            file.write(content)

    def _remove_idle_checkpoint(self) -> None:
        if not any(map(locks.in_use, locks.journals(self._checkpoint))):
            journal.remove_checkpoint(self._checkpoint)


class _Archive:
    """A session's memory: all the folder's journals and any run in it, and its own journal."""

    def __init__(self, folder: Path, work: Work, keys: identity.Keys, own: journal.Journal) -> None:
        self._folder, self._session, self._keys, self.saver = (
            folder,
            work.trainer.session,
            keys,
            own,
        )
        self._saved = journal.furthest(locks.journals(folder / storage.CHECKPOINT))
        self._run = _load(folder, work) if storage.holds_run(folder) else None
        names = _get_names(self._run.record.keys if self._run else ())
        self._numbers = {name: number for number, name in enumerate(names)}

    def recall(self, members: Iterable[int]) -> Iterator[tuple[int, Result]]:
        session, journaled = self._session, {}
        for member in members:
            name = storage.get_member_name(self._keys[member])
            if self._run and name in self._numbers:
                yield member, self._run.result(self._numbers[name], session.columns(member))
            elif saved := self._saved.get(name):
                # The plan of a search does not have the keys of its trials.
                if saved.row >= 0 and saved.key != self._keys[member]:
                    raise _refuse(self._folder, identity.describe_change(storage.versions()))
                journaled[member] = saved, session.epochs[member]
        for member, result in journal.load_results(journaled):
            if result is None:
                raise _refuse(self._folder, _OTHER_SHAPES)
            yield member, result

    def note(self, member: int, result: Result) -> None:
        held = jax.tree.leaves((result.state or result.variables, dict(result.snapshots)))
        self.saver.note(self._keys[member], result, sum(leaf.nbytes for leaf in held))

    def revise(self, member: int, result: Result) -> None:
        self.saver.revise(self._keys[member], result)


def _load(folder: Path, work: Work) -> Run:
    try:
        return loading.load(folder, work.trainer.recipe, check_recipe=False)
    except stacking.MismatchError as error:
        raise _refuse(folder, f"{_OTHER_SHAPES} ({error})") from None


def _get_names(keys: Iterable[str]) -> list[str]:
    return list(map(storage.get_member_name, keys))


def _refuse(folder: Path, cause: str) -> FileExistsError:
    return FileExistsError(f"{folder} holds another run, {cause}: choose a new folder")
