"""Time jreg's search beside RandomizedSearchCV, and beside Optuna driving PyTorch.

Each of jreg's searches has a new process, so its time includes its compilation.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import search_peers
from joblib.externals.loky import ProcessPoolExecutor
from search_peers import DROPOUT, L2, LR, Outcome, Task
from timing import machine, print_table

import jreg
from jreg import losses, models, optim, parallel, penalties, search

FOLDS = 3
# Training and validation rows, hidden widths, batch size and epochs.
RANDOM = {
    "digits": (1797, 0, (64, 64), 32, 30),
    "letter": (9000, 0, (64, 64), 64, 20),
    "mnist": (3000, 0, (64, 64), 64, 10),
}
OPTUNA = {"letter": (16000, 4000, (128, 128), 128, 20), "mnist": (5000, 2000, (128, 128), 128, 20)}


def with_jreg(task: Task, dropout: bool, **options: Any) -> tuple[Any, float]:
    """The trials, and the seconds that they all took."""

    def recipe(h: Mapping[str, Any]) -> jreg.Recipe:
        rate = h.get("dropout", 0.0)
        return jreg.Recipe(
            model=models.MLP(hidden=task.hidden, outputs=task.widths[-1], dropout=rate),
            loss=losses.cross_entropy,
            optimizer=optim.adam(h["lr"]),
            penalties=[penalties.l2(h["l2"])],
        )

    space = {"lr": search.log_uniform(*LR), "l2": search.log_uniform(*L2)}
    space |= {"dropout": search.uniform(*DROPOUT)} if dropout else {}
    warnings.simplefilter("ignore", jreg.Notice)
    start = time.perf_counter()
    found = jreg.tune(
        recipe, space, *task.train, epochs=task.epochs, batch_size=task.batch_size, **options
    )
    return found.trials, time.perf_counter() - start


def alone(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with ProcessPoolExecutor(1) as process:
        return process.submit(function, *arguments, **options).result()


def against_scikit_learn(tasks: list[Task], trials: int) -> None:
    rows = []
    for task in tasks:
        theirs = search_peers.randomized_search(task, trials, FOLDS, parallel.cores())
        options = {"strategy": "random", "resample": jreg.KFold(FOLDS, stratify=True)}
        found, seconds = alone(with_jreg, task, False, trials=trials, **options)
        times = f"{seconds:.1f} s", f"{theirs.seconds:.1f} s", f"{theirs.seconds / seconds:.1f}x"
        rows.append([task.name, *times, f"{found.valid_loss[0]:.4f}, {theirs.loss:.4f}"])
    print_table(["Data", "jreg", "scikit-learn", "Ratio", "Best loss: jreg, scikit-learn"], rows)


def against_optuna(tasks: list[Task], trials: int, seeds: int, prune: bool) -> None:
    """jreg is given three times the trials, and its progress is read off afterwards."""
    rows = []
    for task in tasks:
        ratios, gaps = [], []
        for seed in range(seeds):
            theirs: Outcome = alone(search_peers.optuna_and_torch, task, trials, seed, prune)
            options = {"strategy": "bayesian", "seed": seed, "seeds": [seed], "valid": task.valid}
            found, seconds = alone(with_jreg, task, True, trials=3 * trials, **options)
            reached = found.seconds[found.valid_loss <= theirs.loss].min()  # NaN if it never did
            tenth = found.valid_loss[found.seconds <= theirs.seconds / 10].min()
            ratios.append(theirs.seconds / reached if reached > 0 else 0)
            gaps.append(tenth / theirs.loss - 1)
            ours = (
                f"{reached:.1f} s ({ratios[-1]:.1f}x)" if ratios[-1] else f"not in {seconds:.0f} s"
            )
            peer = f"{theirs.loss:.4f} in {theirs.seconds:.0f} s"
            rows.append([task.name, seed, peer, ours, f"{tenth:.4f} ({gaps[-1]:+.1%})"])
        medians = f"{statistics.median(ratios):.1f}x", f"{statistics.median(gaps):+.1%}"
        rows.append([task.name, "median", "", *medians])
    print_table(
        ["Data", "Seed", "Optuna", "jreg reaches that", "jreg in a tenth of the time"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["scikit-learn", "optuna"])
    parser.add_argument(
        "--letter", type=Path, help="UCI's letter table as CSV, with the label first"
    )
    parser.add_argument("--mnist", default="mnist", help="a folder of IDX files; default: download")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--prune", action="store_true", help="give Optuna its median pruner")
    given = parser.parse_args()
    tasks = []
    for name, (train, valid, *training) in (OPTUNA if given.peer == "optuna" else RANDOM).items():
        if name != "letter" or given.letter:
            x, y = search_peers.rows(name, given.letter, given.mnist)
            held = slice(train, train + valid)
            tasks.append(Task(name, (x[:train], y[:train]), (x[held], y[held]), *training))
    if given.peer == "optuna":
        print(machine("optuna", "torch"), end="\n\n")
        against_optuna(tasks, 100, given.seeds, given.prune)
    else:
        print(machine("scikit-learn"), end="\n\n")
        against_scikit_learn(tasks, 128)


if __name__ == "__main__":
    main()
