"""Turning Ctrl-C and SIGTERM into an exception, at a moment when all can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupted(BaseException):
    """A signal has come. It is delivered again once this has left `caught`."""


class _State(threading.local):
    deferring = False
    received: int | None = None


_state = _State()


@contextlib.contextmanager
def caught() -> Iterator[None]:
    """Hold those signals back from their handlers until the block has cleaned up."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    main = threading.current_thread() is threading.main_thread()
    old = {n: signal.getsignal(n) for n in numbers if main}
    old = {n: handler for n, handler in old.items() if handler not in (None, signal.SIG_IGN)}

    def handle(number: int, frame: Any) -> None:
        first, _state.received = _state.received is None, number
        if first and not _state.deferring:
            raise Interrupted

    try:
        for number in old:
            signal.signal(number, handle)
        yield
    except Interrupted:
        pass
    finally:
        for number, handler in old.items():
            signal.signal(number, handler)
        received, _state.received = _state.received, None
        if received:
            signal.raise_signal(received)
            raise SystemExit(128 + received)  # a handler of the user's own has returned


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A signal interrupts this block only at a `check`, or when it ends."""
    before, _state.deferring = _state.deferring, True
    try:
        yield
    finally:
        _state.deferring = before
    if not before:
        check()


def check() -> None:
    if _state.received:
        raise Interrupted
