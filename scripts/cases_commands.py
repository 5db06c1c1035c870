"""The cases of `benchmark_all.py` for tables and commands.

A command is timed from start to exit. Cold, its cache of programs is empty.
"""

import itertools
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import benchmark_tables
import numpy as np
from cases_functions import noisy_image
from cases_training import labelled
from PIL import Image
from timing import Contenders

from jreg import estimators

PEER_PYTHON = "JREG_PEER_PYTHON"  # names an interpreter that has CatBoost
HERE = Path(__file__).resolve().parent


def process(*line: Any) -> None:
    environment = os.environ | {"JREG_CACHE": "cache"}
    subprocess.run(list(map(str, line)), check=True, capture_output=True, env=environment)


def command(*line: Any) -> Callable[[], None]:
    """A command whose last argument is `--out`, to which each call adds a new name."""
    names = map("out{}".format, itertools.count())
    return lambda: process(sys.executable, "-m", "jreg", *line, next(names))


def peer(*line: Any) -> Callable[[], None]:
    return lambda: process(sys.executable, HERE / "shell_peers.py", *line)


def run(large: bool) -> Contenders:
    rows, width, members, epochs = (20_000, 160, 16, 15) if large else (600, 32, 4, 20)
    x, y = labelled(rows * 5 // 4, 45, 6)
    np.savez("data.npz", x=x[:rows], y=y[:rows], x_test=x[rows:], y_test=y[rows:])
    tables = {
        "data": 'source = "data.npz"',
        "recipe": f"hidden = [{width}]",
        "population": f"seeds = {members}",
        "fit": f"epochs = {epochs}",
    }
    Path("run.toml").write_text("".join(f"[{name}]\n{text}\n" for name, text in tables.items()))
    return {
        "jreg": command("run", "run.toml", "--out"),
        "scikit-learn": peer("run", width, members, epochs),
    }


def _trained(large: bool) -> None:
    for train in run(large).values():
        train()
    Path("out0").rename("run")


def predict(large: bool) -> Contenders:
    _trained(large)
    return {"jreg": command("predict", "run", "data.npz", "--out"), "scikit-learn": peer("predict")}


def attack(large: bool) -> Contenders:
    _trained(large)
    threat = "--epsilon", 0.1, "--bounds", -9, 9
    return {"jreg": command("attack", "run", *threat, "--out"), "Foolbox": peer("attack", 0.1)}


def denoise(large: bool) -> Contenders:
    Image.fromarray(noisy_image(large).clip(0, 255).astype(np.uint8)).save("noisy.png")
    line = "denoise", "noisy.png", "clean.png", "--sigma", 15
    return {
        "jreg": lambda: process(sys.executable, "-m", "jreg", *line),
        "SPAMS": peer("denoise", 15),
    }


def _catboost(table: Any, whole_process: bool) -> Contenders:
    """Nothing, if no interpreter has it. RealMLP, the other peer on tables, is slower."""
    if not (python := os.environ.get(PEER_PYTHON)):
        return {}
    x, y = table.drop(columns="y"), table["y"].to_numpy()[:-1]

    def fit() -> float | None:
        seconds = benchmark_tables.with_peer(python, "CatBoost", x, y, amount=True)[1]
        return None if whole_process else seconds

    return {"CatBoost": fit}


def _table(large: bool) -> Any:
    return benchmark_tables.made_up(*((12_000, 25) if large else (400, 7)), seed=1)


def regressor(large: bool) -> Contenders:
    table = _table(large)
    x, y = table.drop(columns="y"), table["y"]
    return {"jreg": lambda: estimators.Regressor().fit(x, y)} | _catboost(table, False)


def fit(large: bool) -> Contenders:
    (table := _table(large)).to_csv("table.csv", index=False)
    return {"jreg": command("fit", "table.csv", "--target", "y", "--out")} | _catboost(table, True)


CASES = {
    "`Regressor.fit`": regressor,
    "`jreg fit`": fit,
    "`jreg run`": run,
    "`jreg predict`": predict,
    "`jreg attack`": attack,
    "`jreg denoise`": denoise,
}
