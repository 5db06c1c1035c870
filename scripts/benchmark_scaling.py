"""How a sweep's time grows, and what saving and splitting it cost.

members      100 to 10,000 members
rows         100,000 and a million rows, in memory and streamed from a file
checkpoints  the same fit with and without a folder
processes    one process on one core, against two shards on a core each
commands     a command's first and second time, and its dry run
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mlp_peers
import numpy as np
import timing

import jreg
from jreg import losses, models, optim

SMALL, LARGE = (16, 64, 64, 26), (784, 256, 256, 10)
CONFIG = """
data.source = "digits"
recipe = { hidden = [128, 128], lr = 1e-3 }
sweep.dropout = [0.1, 0.3]
population.seeds = 200
fit = { epochs = 100, batch_size = 64 }
"""


def sample(widths: tuple[int, ...], rows: int) -> tuple[np.ndarray, np.ndarray]:
    return mlp_peers.data(mlp_peers.Task(widths, 1, batch_size=1, steps=rows))


def fitting(widths: tuple[int, ...], members: int, x: Any, y: Any, **options: Any) -> Any:
    def recipe(h: Mapping[str, Any]) -> jreg.Recipe:
        model = models.MLP(hidden=widths[1:-1], outputs=widths[-1], dropout=0.2)
        return jreg.Recipe(model=model, loss=losses.cross_entropy, optimizer=optim.adam(1e-3))

    population = jreg.population(seeds=members, resample=jreg.Bootstrap())
    return functools.partial(jreg.fit, recipe, population, x, y, report=False, **options)


def per_unit(unit: str, fits: Mapping[str, tuple[int, Callable[[], Any]]], rounds: int) -> None:
    times = timing.race({name: fit for name, (_, fit) in fits.items()}, rounds)
    each = {name: times[name].warm / count for name, (count, _) in fits.items()}
    first = next(iter(each.values()))
    rows = [
        [name, f"{times[name].warm:.3g}", f"{own * 1e6:,.1f}", f"{own / first - 1:+.1%}"]
        for name, own in each.items()
    ]
    timing.print_table(["", "s", f"µs per {unit}", "change"], rows)


def members(folder: Path, rounds: int) -> None:
    data = sample(SMALL, 4096)
    fits = {f"{n:,} members": (n, fitting(SMALL, n, *data, epochs=3)) for n in (100, 1000, 10_000)}
    per_unit("member", fits, rounds)


def rows(folder: Path, rounds: int) -> None:
    widths, fits = (100, 64, 64, 26), {}
    for count in (100_000, 1_000_000):
        x, y = sample(widths, count)
        fits[f"{count:,} rows"] = count, fitting(widths, 16, x, y, epochs=3)
    np.save(folder / "x.npy", x)
    fits["the same, streamed"] = (
        count,
        fitting(widths, 16, np.load(folder / "x.npy", "r"), y, epochs=3),
    )
    per_unit("row", fits, rounds)


def checkpoints(folder: Path, rounds: int) -> None:
    def saved(fit: Callable[..., Any]) -> None:
        fit(out=tempfile.mkdtemp(dir=folder))

    for widths, count, epochs in [(SMALL, 2000, 20), (LARGE, 16, 100), (LARGE, 200, 10)]:
        fit = fitting(widths, count, *sample(widths, 4096), epochs=epochs)
        name = f"{count:,} of {'-'.join(map(str, widths))}, {epochs} epochs"
        per_unit(
            "member", {name: (count, fit), "saved": (count, functools.partial(saved, fit))}, rounds
        )


def command(folder: Path, *arguments: Any, core: int | None = None) -> subprocess.Popen[bytes]:
    pinned = [] if core is None else ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[core])]
    environment = os.environ | {"JREG_CACHE": str(folder / "cache")}
    shown = None if "--dry-run" in arguments else subprocess.DEVNULL
    line = [*pinned, sys.executable, "-m", "jreg", *arguments]
    return subprocess.Popen(line, cwd=folder, env=environment, stdout=shown)


def finish(*started: subprocess.Popen[bytes]) -> None:
    if {process.wait() for process in started} != {0}:
        sys.exit("a command failed")


def processes(folder: Path, rounds: int) -> None:
    def shards(count: int) -> None:
        run = "run", "sweep.toml", "--out", tempfile.mkdtemp(dir=folder), "--shard"
        finish(*[command(folder, *run, f"{i}/{count}", core=i) for i in range(count)])

    (folder / "sweep.toml").write_text(CONFIG)
    times = timing.race({"one": lambda: shards(1), "two": lambda: shards(2)}, rounds)
    one, two = times["one"].warm, times["two"].warm
    print(f"One process: {one:.1f} s. Two: {two:.1f} s, which is {one / two:.2f}x.")


def commands(folder: Path, rounds: int) -> None:
    run = "run", Path(__file__).resolve().parents[1] / "configs/digits.toml"
    times = timing.race({"run": lambda: finish(command(folder, *run))}, rounds)["run"]
    print(f"digits.toml: {times.cold:.1f} s, and then {times.warm:.1f} s with the cache.")
    (folder / "sweep.toml").write_text(CONFIG)
    finish(command(folder, "run", "sweep.toml", "--dry-run"))
    took = timing.seconds(lambda: finish(command(folder, "run", "sweep.toml")))
    print(f"The whole command took {took:.0f} s.")


if __name__ == "__main__":
    studies = {study.__name__: study for study in (members, rows, checkpoints, processes, commands)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(timing.machine(), end="\n\n")
    with tempfile.TemporaryDirectory(dir=".") as temporary:  # /tmp may be in memory
        studies[options.study](Path(temporary).resolve(), options.rounds)
