"""File locks that end with their process, on file systems with or without `flock`."""

import contextlib
import errno
import os
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

DIRECTORY_LOCK = ".jreg-lock"
LEASE_SUFFIX = ".lease"
_LEASE_SECONDS = 20.0
_NO_FLOCK = errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP


def acquire_lock(path: Path, timeout: float) -> filelock.BaseFileLock:
    """Lock `path`, or raise `filelock.Timeout`. A negative `timeout` waits without limit.

    Without `flock` this is a lease, which its holder renews and which expires after a kill.
    """
    if lock := _acquire_flock(path, timeout):
        return lock
    lease = filelock.SoftFileLease(f"{path}{LEASE_SUFFIX}", lease_duration=_LEASE_SECONDS)
    lease.acquire(timeout if timeout < 0 else timeout + 1.5 * _LEASE_SECONDS)
    return lease


def is_locked(path: Path) -> bool:
    """Whether a living process holds the lock."""
    try:
        if path.exists() and (lock := _acquire_flock(path, 0)):
            lock.release()
            return False
        return time.time() - os.stat(f"{path}{LEASE_SUFFIX}").st_mtime < _LEASE_SECONDS
    except filelock.Timeout:
        return True
    except PermissionError, FileNotFoundError:  # the first is for a user who may only read
        return False


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other threads and processes while a directory's contents are checked or changed."""
    if not directory.exists():
        directory.mkdir(parents=True, exist_ok=True)
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        yield
        return
    lock = acquire_lock(path := directory / DIRECTORY_LOCK, -1)
    try:
        yield
    finally:
        # A waiter notices that the file is gone. Windows refuses, and removes it on release.
        with contextlib.suppress(OSError):
            path.unlink()
        lock.release()


def _acquire_flock(path: Path, timeout: float) -> filelock.BaseFileLock | None:
    lock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return None
    return lock
