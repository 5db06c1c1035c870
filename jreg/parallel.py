"""Spreading compiled work over cores.

Compiled code releases the interpreter lock, so plain threads on the one CPU device fill the
machine, and no global JAX setting is needed.
"""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

NARROW = 32
"""An axis shorter than this wastes much of each vector register if it comes last."""

force_cpu_kernels: Any = jax.make_user_context(False)

_thread = threading.local()


def cores() -> int:
    """The number of cores that this process may use."""
    return os.process_cpu_count() or 1


def on_cpu() -> bool:
    """Whether JAX computes on the CPU."""
    return jax.default_backend() == "cpu"


def use_cpu_kernels() -> bool:
    """Whether traced code takes its CPU form. It must not branch on the device in any other way.

    A run is identified by that form on every device, which `force_cpu_kernels` selects.
    """
    return force_cpu_kernels.value or on_cpu()


def devices() -> list[Any]:
    """The devices that train: all of this process's, unless the user has chosen a default."""
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen) if isinstance(chosen, str | None) else [chosen]


def device_memory() -> tuple[int, int]:
    """The bytes that an accelerator has, and those of them that are in use."""
    memory = devices()[0].memory_stats() or {}
    return memory.get("bytes_limit", 8 << 30), memory.get("bytes_in_use", 0)


def compiler_options(crowded: bool, short_sums: bool = False) -> dict[str, Any]:
    """XLA options for one program, which is `crowded` if each core will be running a copy.

    `short_sums` are accurate enough when they are not split into trees, and then compile sooner.
    """
    if not on_cpu():
        return {}
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if not jax.config.read("jax_disable_most_optimizations"):
        options["xla_backend_optimization_level"] = 1  # more compiles slower, and runs no faster
    skipped = ["cpu-parallel-task-assigner"] * crowded + ["tree_reduction_rewriter"] * short_sums
    return options | ({"xla_disable_hlo_passes": ",".join(skipped)} if skipped else {})


def same_sums() -> dict[str, Any]:
    """XLA options for a CPU's sums to round alike in a `vmap` of any width, as its library's don't.

    The option is experimental, so a later XLA may not know it.
    """
    if not on_cpu():
        return {}
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT"}
    return options if _accepted(*options.items()) else {}


@functools.cache
def _accepted(option: tuple[str, Any]) -> bool:
    try:
        jax.jit(lambda: None).lower().compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return False
    return True


def pool(threads: int) -> ThreadPoolExecutor:
    """Threads that compute in the caller's precision, which JAX keeps apart for each thread."""
    return _pool(threads, _precision())


def spread[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """`map` on a thread per core: in order, and never more than a few results ahead."""
    if getattr(_thread, "spreading", False) or (isinstance(items, Sized) and len(items) == 1):
        yield from map(function, items)  # a worker that waited for the others could wait for ever
        return

    def work(item: Item) -> Result:
        _thread.spreading = True
        return function(item)

    ahead, threads = deque[Future[Result]](), _shared_pool(cores(), _precision(), os.getpid())
    try:
        for item in items:
            ahead.append(threads.submit(work, item))
            if len(ahead) > cores():
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        for future in ahead:
            future.cancel()


def _precision() -> tuple[Any, ...]:
    return jax.enable_x64.value, jax.default_matmul_precision.value


def _pool(threads: int, precision: tuple[Any, ...]) -> ThreadPoolExecutor:
    def adopt() -> None:
        settings: Any = jax.enable_x64, jax.default_matmul_precision
        for setting, value in zip(settings, precision, strict=True):
            setting(value).__enter__()  # for the life of the thread

    return ThreadPoolExecutor(threads, initializer=adopt)


@functools.cache
def _shared_pool(threads: int, precision: tuple[Any, ...], process: int) -> ThreadPoolExecutor:
    """Starting threads takes longer than a small job does. A forked `process` has none of them."""
    return _pool(threads, precision)
