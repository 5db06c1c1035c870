"""Passing results between the processes of `jax.distributed`."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
lazy from jax.experimental import multihost_utils

_PIECE = 1 << 24  # bytes from each host in one exchange
_PULSE = 20.0  # seconds


def each(value: Any) -> np.ndarray:
    """Every host's `value`, an array of the same shape on all: [host, ...]."""
    if jax.process_count() == 1:
        return np.asarray(value)[None]
    return np.asarray(multihost_utils.process_allgather(np.asarray(value)))


@contextlib.contextmanager
def in_step() -> Iterator[None]:
    """Leave the block once every host has. They meet meanwhile, so that no wait times out."""
    left, outcome = threading.Event(), Future[None]()

    def meet() -> None:
        try:
            while not each(left.wait(_PULSE)).all():
                pass
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=meet, daemon=True).start()
    yield
    left.set()
    outcome.result()


def gathered(content: bytes) -> list[bytes]:
    """Every host's `content`."""
    lengths = each(np.array([len(content)], np.int64).view(np.int32)).view(np.int64)[:, 0]
    piece = min(1 << int(lengths.max()).bit_length(), _PIECE)  # few sizes make few programs
    padded = np.frombuffer(content.ljust(-(-int(lengths.max()) // piece) * piece), np.uint8)
    wholes = np.hstack([each(part) for part in padded.reshape(-1, piece)])
    return [whole[:length].tobytes() for whole, length in zip(wholes, lengths, strict=True)]
