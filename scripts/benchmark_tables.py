"""Tables: accuracy and time beside CatBoost and RealMLP, or the commands on a table of any size.

`peers` reads the seven public tables that docs/table-speed.md names from a folder.
"""

import argparse
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import timing
from scipy import stats
from sklearn import metrics

import jreg
from jreg import estimators

type Outcome = tuple[Any, float, Any]  # the model, its seconds to fit, and its predictions

TABLES = {  # the target, and whether it is an amount
    "california_housing": ("median_house_value", True),
    "concrete": ("strength", True),
    "winequality-white": ("quality", True),
    "adult": ("income", False),
    "letter": ("letter", False),
    "phoneme": ("class", False),
    "bank": ("y", False),
}


def with_jreg(x: pd.DataFrame, y: np.ndarray, amount: bool) -> Outcome:
    jreg.clear_cache()
    jax.clear_caches()
    model = (estimators.Regressor if amount else estimators.Classifier)()
    took = timing.seconds(lambda: model.fit(x[: len(y)], y))
    return model, took, (model.predict if amount else model.predict_proba)(x[len(y) :])


def with_peer(python: str, name: str, x: pd.DataFrame, y: np.ndarray, amount: bool) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "job")
        file.write_bytes(pickle.dumps((x.to_dict("list"), y.tolist(), amount)))
        subprocess.check_call([python, Path(__file__).with_name("table_peers.py"), name, file])
        return None, *pickle.loads(file.read_bytes())


def peers(folder: Path, python: str) -> None:
    """Each contender has its defaults, and predicts the rows that come after its targets end."""
    contenders = {"jreg": with_jreg}
    contenders |= {n: functools.partial(with_peer, python, n) for n in ("CatBoost", "RealMLP")}
    names, scores, seconds, rows = list(contenders), {}, {}, []
    for table, (target, amount) in TABLES.items():
        x = pd.read_csv(folder / f"{table}.csv", sep=None, engine="python", skipinitialspace=True)
        x = x.iloc[np.random.RandomState(0).permutation(len(x))].reset_index(drop=True)
        y, cut, cells = x.pop(target).to_numpy(), int(0.8 * len(x)), []
        for name, contender in contenders.items():
            model, seconds[table, name], predicted = contender(x, y[:cut], amount)
            measure = metrics.root_mean_squared_error if amount else metrics.log_loss
            score = measure(y[cut:], predicted)
            scores[table, name] = score
            cells += [f"{score:,.{0 if score > 999 else 4}f}", f"{seconds[table, name]:.1f}"]
            if name == "jreg":
                honesty = _honesty(model, x[cut:], y[cut:], amount)
        rows.append([table, *cells, honesty])
        print(rows[-1], file=sys.stderr, flush=True)
    timing.print_table(["Table", *(t for n in names for t in (n, "s")), "jreg's uncertainty"], rows)
    ratios = pd.Series(scores).unstack()
    ratios = ratios.div(ratios["CatBoost"], axis=0)
    totals = pd.Series(seconds).unstack().sum()
    timing.print_table(
        ["", "score / CatBoost's, geometric mean", "worst", "total seconds"],
        [
            [n, f"{stats.gmean(ratios[n]):.3f}", f"{ratios[n].max():.3f}", f"{totals[n]:.0f}"]
            for n in names
        ],
    )


def _honesty(model: Any, x: pd.DataFrame, y: np.ndarray, amount: bool) -> str:
    if amount:
        lower, upper = model.predict_interval(x).T
        return f"covers {np.mean((lower <= y) & (y <= upper)):.1%}"
    labels = np.searchsorted(model.classes_, y)
    return f"gap {jreg.ensembles.calibration(model.predict_proba(x), labels).error:.3f}"


def shell(rows: int, columns: int, more: list[str]) -> None:
    """The commands on a made-up CSV file, of which a fifth of the columns are categories."""
    with tempfile.TemporaryDirectory() as folder:
        table, run = Path(folder, "table.csv"), Path(folder, "run")
        for start in range(0, rows, 20_000):
            part = made_up(min(20_000, rows - start), columns, start)
            part.to_csv(table, mode="a", header=not start, index=False, float_format="%.6g")
        print(f"{rows:,} rows, {columns} columns, {table.stat().st_size / 1e6:.1f} MB")
        _command("fit", table, "--target", "y", "--out", run, *more)
        _command("predict", run, table, "--out", Path(folder, "predictions.csv"))


def made_up(rows: int, columns: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, columns))
    table = pd.DataFrame(x).add_prefix("c")
    for name in table.columns[4::5]:
        table[name] = pd.Series(np.digitize(table[name], np.linspace(-2, 2, 9))).map(
            "kind{}".format
        )
    signal = np.sin(3 * x[:, 0]) + x[:, 1] * x[:, 2] + abs(x[:, 3]) + (x[:, 4] > 0)
    return table.assign(y=signal + 0.5 * random.normal(size=rows))  # so the best RMSE is 0.5


def _command(*arguments: Any) -> None:
    start, line = time.perf_counter(), [sys.executable, "-m", "jreg", *map(str, arguments)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as child:
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"jreg {arguments[0]} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(*printed.splitlines()[-7:], sep="\n")
    print(f"jreg {arguments[0]}: {time.perf_counter() - start:.1f} s, {peak:.2f} GB\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    mode = modes.add_parser("peers")
    mode.add_argument("folder", type=Path)
    mode.add_argument("python", help="an interpreter that has CatBoost and pytabkit")
    mode = modes.add_parser("shell", epilog="Other options go to jreg fit.")
    mode.add_argument("--rows", type=int, default=1000)
    mode.add_argument("--columns", type=int, default=10)
    options, others = parser.parse_known_args()
    warnings.simplefilter("ignore")
    if options.mode == "peers":
        print(timing.machine(), end="\n\n")
        peers(options.folder, options.python)
    else:
        print(timing.machine())
        shell(options.rows, options.columns, others)
