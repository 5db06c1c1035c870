"""Time full-batch L-BFGS over many L2 strengths, beside scikit-learn's MLPClassifier."""

import argparse
import warnings
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.datasets import load_digits, make_classification
from sklearn.neural_network import MLPClassifier
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import threadpool_limits
from timing import Contenders, machine, print_table, race

import jreg
from jreg import losses, models, optim, parallel, penalties

STRENGTHS = np.geomspace(1e-4, 1e-1, 64).tolist()


def cases() -> dict[str, tuple[np.ndarray, np.ndarray, tuple[int, ...], int]]:
    """Inputs, labels, hidden widths and iterations."""

    def synthetic(rows: int, features: int, classes: int) -> Any:
        return make_classification(
            rows, features, n_informative=features // 2, n_classes=classes, random_state=0
        )

    digits = load_digits()
    return {
        "small": (*synthetic(200, 10, 3), (16,), 100),
        "digits": (digits.data / 16, digits.target, (64,), 50),
        "deep": (*synthetic(2000, 100, 10), (128, 128), 20),
        "long": (*synthetic(20_000, 54, 7), (100,), 10),
    }


def start(widths: tuple[int, ...]) -> dict[str, Any]:
    """The weights that scikit-learn draws for `random_state=0`, so that both start alike."""
    rng, layers = np.random.RandomState(0), {}
    for layer, shape in enumerate(pairwise(widths)):
        bound = np.sqrt(6 / sum(shape))
        kernel, bias = (rng.uniform(-bound, bound, size) for size in (shape, shape[1]))
        layers[f"Dense_{layer}"] = {"kernel": kernel, "bias": bias}
    return {"params": layers}


def contenders(
    x: np.ndarray,
    y: np.ndarray,
    hidden: tuple[int, ...],
    steps: int,
    found: dict[str, Any],
    loops: bool = True,
) -> Contenders:
    """They leave what they train in `found`."""
    classes = int(y.max()) + 1
    init = start((x.shape[1], *hidden, classes))

    def recipe(h: Any) -> jreg.Recipe:
        return jreg.Recipe(
            model=models.MLP(hidden=hidden, outputs=classes),
            loss=losses.cross_entropy,
            optimizer=optim.lbfgs(),
            penalties=[penalties.l2(h["l2"])],
        )

    def with_jreg() -> None:
        members = jreg.population(jreg.grid(l2=STRENGTHS))
        found["jreg"] = jreg.fit(recipe, members, x, y, epochs=steps, batch_size=None, init=init)

    def one(strength: float) -> MLPClassifier:
        # Its alpha is divided by the number of rows.
        options = {"alpha": strength * len(x), "max_iter": steps, "tol": 0, "random_state": 0}
        with warnings.catch_warnings(action="ignore"):
            return MLPClassifier(hidden, solver="lbfgs", **options).fit(x, y)

    def with_sklearn(jobs: int, threads: int | None) -> None:
        with threadpool_limits(threads):
            found["sklearn"] = Parallel(jobs)(map(delayed(one), STRENGTHS))

    serial = {"loop": lambda: with_sklearn(1, None), "one thread": lambda: with_sklearn(1, 1)}
    processes = {"scikit-learn": lambda: with_sklearn(parallel.cores(), None)}
    return {"jreg": with_jreg} | (serial if loops else {}) | processes


def compare(
    x: np.ndarray, y: np.ndarray, hidden: tuple[int, ...], steps: int, rounds: int
) -> list[str]:
    x, found, widths = x.astype(np.float32), {}, (x.shape[1], *hidden, int(y.max()) + 1)
    ours, *peers = race(contenders(x, y, hidden, steps, found), rounds).values()
    run, theirs = found["jreg"], found["sklearn"]
    objectives = [
        losses.cross_entropy(logits, y).mean() + penalties.l2(s)(run.variables(member))
        for member, (s, logits) in enumerate(zip(STRENGTHS, run.predict_members(x), strict=True))
    ]
    quality = np.median(np.divide(objectives, [model.loss_ for model in theirs]))
    share = np.mean([model.n_iter_ for model in theirs]) / steps
    return [
        f"{len(x):,} × {'-'.join(map(str, widths))}",
        str(steps),
        f"{ours.warm:.2f} s",
        f"{ours.cold:.2f} s",
        *(f"{peer.warm / ours.warm:.1f}x" for peer in peers),
        f"{share:.0%}",
        f"{quality:.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--cases", nargs="+", default=list(cases()))
    arguments = parser.parse_args()
    print(machine("scikit-learn"), "\n")
    header = ["Rows × network", "Iterations", "jreg", "Cold", "Loop", "One BLAS thread"]
    rows = [compare(*cases()[name], arguments.rounds) for name in arguments.cases]
    print_table(
        [*header, "A process per core", "Its iterations run", "Objective, ours over its"], rows
    )


if __name__ == "__main__":
    main()
