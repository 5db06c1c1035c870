"""Writing files so that a crash at any moment leaves the old ones or the new ones, whole."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

_DRAFT, _STAGED = ".draft-", ".staged"
_DRAFT_PATTERN = re.compile(r"\.draft-[0-9a-f]{32}")
_UNSUPPORTED = (
    errno.EINVAL,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.ENOSYS,
    errno.EBADF,
    errno.EACCES,
)


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[BinaryIO]:
    """A draft that replaces the file, with its permissions, or else leaves it as it was."""
    file = file.resolve() if file.is_symlink() else file
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.exists() and not os.access(file, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(file))
    with drafting(file) as draft, _create_like(draft, file) as opened:
        yield opened


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A free name for a file or a folder, which is synced and then renamed to `path`."""
    draft = path.with_name(f"{_DRAFT}{uuid.uuid4().hex}")
    try:
        yield draft
        for written in (*(draft.iterdir() if draft.is_dir() else ()), draft):
            _sync(written)
        draft.replace(path)
        _sync(path.parent)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        text = f"there is no room to write ({error.strerror}). What was saved before is whole"
        raise OSError(error.errno, text, str(path.parent)) from None
    finally:
        _remove(draft)


def write_together(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Put all these files in the folder or none, as far as `locate` can tell."""
    with drafting(folder / _STAGED) as draft:
        draft.mkdir()
        for name, content in contents.items():
            with _create_like(draft / name, folder / name) as file:
                file.write(content)
    settle(folder)


def locate(folder: Path, name: str) -> Path:
    """Where a file is, even if `write_together` was cut short while it moved them into place."""
    return staged if (staged := folder / _STAGED / name).exists() else folder / name


def settle(folder: Path) -> None:
    """Move into place whatever `write_together` has staged."""
    if (staged := folder / _STAGED).is_dir():
        for path in staged.iterdir():
            path.replace(folder / path.name)
        _sync(folder)
        staged.rmdir()


def is_draft(path: Path) -> bool:
    """Whether `drafting` made this name."""
    return bool(_DRAFT_PATTERN.fullmatch(path.name))


def sweep(folder: Path) -> None:
    """Remove the drafts that crashes have left. No other process may be writing there."""
    for draft in filter(is_draft, folder.glob(f"{_DRAFT}*")):
        _remove(draft)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def verify(path: Path, expected: str) -> None:
    with open(path, "rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != expected:
            raise ValueError(f"{path} is damaged: it was cut short or altered after it was saved")


def sealed(fields: Mapping[str, Any]) -> bytes:
    """JSON, with a checksum of its fields."""
    plain = json.loads(json.dumps(fields, default=lambda array: array.tolist()))
    return json.dumps({**plain, "sha256": _seal(plain)}, indent=1).encode()


def unsealed(path: Path, newest: int, first_sealed: int) -> dict[str, Any]:
    """The fields of such a file, whose `format` must be the `newest` or an earlier one."""
    try:
        fields = json.loads(path.read_bytes())
        later, seal = fields["format"] > newest, fields.pop("sha256", None)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if later:
        raise ValueError(
            f"{path} has format {fields['format']}, but this jreg reads up to {newest}: upgrade it"
        )
    if (seal or fields["format"] >= first_sealed) and seal != _seal(fields):
        raise ValueError(f"{path} is damaged: it was altered after it was saved")
    return fields


def _seal(fields: Mapping[str, Any]) -> str:
    return checksum(json.dumps(fields, sort_keys=True).encode())


def _create_like(path: Path, original: Path) -> BinaryIO:
    """Open a new file that, from the start, is as private as `original`, if that exists."""
    if not original.is_file():
        return open(path, "wb")
    about = original.stat()
    file = open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    with contextlib.suppress(OSError):  # some file systems have no owners or modes
        if hasattr(os, "chown"):
            os.chown(path, about.st_uid if os.geteuid() == 0 else -1, about.st_gid)
        path.chmod(stat.S_IMODE(about.st_mode))
    return file


def _sync(path: Path) -> None:
    is_file = path.is_file()
    try:
        descriptor = os.open(path, os.O_RDWR if is_file and os.name != "posix" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows and some network file systems cannot sync a directory.
        if is_file or error.errno not in _UNSUPPORTED:
            raise


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
