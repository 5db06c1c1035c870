"""1-NN by tangent distance beside scikit-learn's Euclidean one: error, time and memory."""

import argparse
import resource
from typing import Any

import numpy as np
import timing
from sklearn.neighbors import KNeighborsClassifier

from jreg import tangent
from jreg.data import sources
from jreg.estimators import TangentNeighbors


def neighbours(parts: sources.Parts, options: Any) -> None:
    (x, y), (x_test, y_test), errors = parts.train, parts.test, {}
    flat, flat_test = (rows.reshape(len(rows), -1) for rows in (x, x_test))
    ways = {
        "`nearest`": lambda: y[tangent.nearest(x, x_test)[:, 0]],
        "`nearest`, one-sided": lambda: y[tangent.nearest(x, x_test, sides=1)[:, 0]],
        "`TangentNeighbors`": lambda: TangentNeighbors().fit(x, y).predict(x_test),
        "scikit-learn, Euclidean": lambda: (
            KNeighborsClassifier(1).fit(flat.astype("f4"), y).predict(flat_test.astype("f4"))
        ),
    }
    table = []
    for name, predict in ways.items():

        def classify(name: str = name, predict: Any = predict) -> None:
            errors[name] = np.mean(predict() != y_test)

        cold, warm = timing.race({name: classify}, options.rounds)[name]
        table.append([name, f"{errors[name]:.2%}", f"{warm:.2f}", f"{cold:.1f}"])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(f"After {name}, the process has reached {peak:.2f} GB")
    timing.print_table(["", "error", "warm, s", "cold, s"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="mnist", help="as a config's data.source")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(timing.machine("scikit-learn"), end="\n\n")
    neighbours(sources.read(options.source), options)
