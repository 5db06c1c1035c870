"""Time `summary` on many members and test rows, beside the predictions that it needs."""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np
from timing import print_table, seconds

import jreg

MEMBER_COUNT, ROUNDS = 1000, 2
# Inputs, hidden widths, classes and seeds.
SHAPES = [(20, (64,), 2, 10), (16, (64, 64), 26, 100), (8, (16,), 3, 4)]


def compare(
    features: int, hidden: tuple[int, ...], classes: int, seeds: int, row_count: int
) -> list[str]:
    def recipe(h: Mapping[str, Any]) -> jreg.Recipe:
        model, loss = jreg.models.MLP(hidden=hidden, outputs=classes), jreg.losses.cross_entropy
        return jreg.Recipe(model=model, loss=loss, optimizer=jreg.optim.adam(h["lr"]))

    x = np.random.default_rng(0).standard_normal((512 + row_count, features), np.float32)
    y = (x @ np.random.default_rng(1).standard_normal((features, classes))).argmax(1)
    settings = jreg.grid(lr=np.geomspace(1e-3, 1e-1, MEMBER_COUNT // seeds))
    run = jreg.fit(recipe, jreg.population(settings, seeds=seeds), x[:512], y[:512], epochs=1)
    test, everyone = (x[512:], y[512:]), run.ensemble(range(len(run)))

    def predict() -> None:
        for _ in everyone.predictions(test[0]):  # all at once, they may not fit in memory
            pass

    calls = predict, lambda: run.summary(test, baseline=0)
    predicting, summarizing = np.min([list(map(seconds, calls)) for _ in range(ROUNDS)], 0)
    shape = "-".join(map(str, (features, *hidden, classes)))
    return [
        shape,
        str(seeds),
        f"{predicting:.1f} s",
        f"{summarizing:.1f} s",
        f"{summarizing / predicting:.2f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    rows = [compare(*shape, parser.parse_args().rows) for shape in SHAPES]
    print_table(["Network", "Seeds", "Predictions", "summary", "Ratio"], rows)


if __name__ == "__main__":
    main()
