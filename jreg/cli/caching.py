"""Keeping compiled programs between commands."""

import contextlib
import hashlib
import os
import platform
import time
from compression import zstd
from pathlib import Path

import jax
import jaxlib
import numpy as np
import platformdirs

_MOST_BYTES = 1 << 30
_CLOCK_SLACK_NANOSECONDS = 2_000_000_000  # file systems keep coarser time than the clock


def keep_compilations() -> None:
    """Use a folder under $JREG_CACHE, or none if that is empty. A cache of JAX's own goes first."""
    root = os.environ.get("JREG_CACHE", platformdirs.user_cache_path("jreg") / "compiled")
    if not root or jax.config.jax_compilation_cache_dir:
        return
    folder = Path(root, f"jaxlib-{jaxlib.__version__}-{_processor()}")
    with contextlib.suppress(OSError):  # the command does without
        folder.mkdir(0o700, parents=True, exist_ok=True)
        about = folder.lstat()
        # What is in it gets run, so no one else may have written there.
        if os.name != "posix" or (about.st_uid == os.getuid() and not about.st_mode & 0o077):
            _remove_truncated_entries(folder)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _remove_truncated_entries(directory: Path) -> None:
    """JAX writes an entry in place and never replaces it, so one that a kill cut short would stay.

    Each entry is checked once, by the next command.
    """
    marker, started = directory / "verified", time.time_ns() - _CLOCK_SLACK_NANOSECONDS
    verified = marker.stat().st_mtime_ns if marker.exists() else 0
    for entry in directory.glob("*-cache"):
        access_time = entry.with_name(entry.name.removesuffix("cache") + "atime")
        with contextlib.suppress(FileNotFoundError):  # another command has evicted it
            if entry.stat().st_ctime_ns >= verified and not (
                access_time.exists() and _is_complete(entry)
            ):
                entry.unlink()
                access_time.unlink()
    marker.touch()
    os.utime(marker, ns=(started, started))


def _is_complete(entry: Path) -> bool:
    try:
        return bool(zstd.decompress(entry.read_bytes()))
    except zstd.ZstdError:
        return False


def _processor() -> str:
    """Machines that share a home folder may differ in their instructions."""
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    return hashlib.sha256(repr((platform.machine(), features)).encode()).hexdigest()[:12]
