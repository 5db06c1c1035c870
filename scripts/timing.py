"""What the benchmarks share: taking turns at the clock, and printing the results."""

import argparse
import math
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any, NamedTuple

import jax

import jreg
from jreg import parallel

type Contenders = dict[str, Callable[[], Any]]


class Timing(NamedTuple):
    cold: float  # the first call, with its compilation
    warm: float  # the median of the later ones


def seconds(function: Callable[[], Any], calls: int = 1) -> float:
    """The mean time of a call. A function that returns a float has timed itself."""
    time.sleep(0.2)  # lets the last contender's threads stop spinning
    start = time.perf_counter()
    for _ in range(calls):
        result = jax.block_until_ready(function())
    return result if type(result) is float else (time.perf_counter() - start) / calls


def race(contenders: Contenders, rounds: int, least: float = 0) -> dict[str, Timing]:
    """Time each contender in turn, round after round, so that all meet the same noise.

    A warm call that takes less than `least` seconds is repeated for about that long.
    """
    jreg.clear_cache()
    jax.clear_caches()
    cold = {name: seconds(run) for name, run in contenders.items()}
    warm: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            took = seconds(run)
            warm[name].append(seconds(run, math.ceil(least / took)) if took < least else took)
    return {name: Timing(cold[name], statistics.median(warm[name])) for name in contenders}


def peak_flops() -> float:
    """The best rate of float32 matrix products, over several sizes and tries."""
    sizes = (960, 1440, 1920, 2880) if parallel.on_cpu() else (16384,)

    def rate(size: int) -> float:
        matrix = jax.random.normal(jax.random.key(0), (size, size))
        repeats = max(2, int(2e10 / size**3))
        took = seconds(lambda: [(matrix @ matrix).block_until_ready() for _ in range(repeats)])
        return 2 * size**3 * repeats / took

    return max(rate(size) for size in sizes for _ in range(3))


def machine(*packages: str) -> str:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", *packages))
    device = jax.devices()[0].device_kind
    return f"{device}, {parallel.cores()} {platform.machine()} cores, {versions}"


def rounds_option(description: str | None, default: int) -> int:
    """The number of warm rounds, from a command line that has no other option."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=default)
    return parser.parse_args().rounds


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()
