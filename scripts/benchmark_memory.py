"""Peak memory and time for bagged 16-64-64-26 MLPs, from `fit` to the ensemble's prediction."""

import argparse
import resource
import sys
from collections.abc import Mapping
from typing import Any

import mlp_peers
import timing

import jreg
from jreg import losses, models, optim


def recipe(h: Mapping[str, Any]) -> jreg.Recipe:
    model = models.MLP(hidden=(64, 64), outputs=26, dropout=0.2)
    return jreg.Recipe(model=model, loss=losses.cross_entropy, optimizer=optim.adam(1e-3))


def report(stage: str, seconds: float) -> None:
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"{stage}: {seconds:.1f} s, peak memory so far {peak / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    x, y = mlp_peers.data(mlp_peers.Task((16, 26), 1, batch_size=1, steps=options.rows))
    members = jreg.population(seeds=options.members, resample=jreg.Bootstrap())
    runs = []
    print(f"{timing.machine()}; {options.members:,} members, {options.rows:,} rows")
    report(
        "fit, one epoch",
        timing.seconds(lambda: runs.append(jreg.fit(recipe, members, x, y, epochs=1))),
    )
    report("ensemble().predict", timing.seconds(lambda: runs[0].ensemble().predict(x)))
    report("predict_held_out", timing.seconds(runs[0].predict_held_out))
