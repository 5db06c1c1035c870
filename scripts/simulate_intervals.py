"""Measure the coverage, false verdicts, width and power of the intervals, on fresh data sets.

python scripts/simulate_intervals.py test        # fresh test rows and seeds
python scripts/simulate_intervals.py held-out    # fresh training sets, in folds and in bags
"""

import argparse
import dataclasses
import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import stats
from timing import print_table

import jreg
from jreg import scoring, statistics
from jreg.statistics import RowSamples, Scores

SEED_COUNTS, POOL_SEEDS, POOL_ROWS = (3, 10, 30), 120, 200_000
METRICS = {"accuracy": jreg.metrics.accuracy, "roc_auc": jreg.metrics.roc_auc}
SCORES = "loss", *METRICS


class Task(NamedTuple):
    """Two classes, from ten equally useful features. A group shares half of the variance."""

    name: str
    threshold: float = 0.0
    group_size: int = 1

    def draw(self, rng: np.random.Generator, row_count: int) -> tuple[Any, Any, Any]:
        groups = np.arange(row_count) // self.group_size
        shared = rng.standard_normal((groups[-1] + 1, 11))[groups]
        own = rng.standard_normal((row_count, 11)) if self.group_size > 1 else shared
        values = (shared + own) / np.sqrt(2 if self.group_size > 1 else 4)
        y = values[:, :10].sum(1) + 1.5 * values[:, 10] > self.threshold
        return (
            values[:, :10].astype(np.float32),
            y.astype(np.int32),
            groups if self.group_size > 1 else None,
        )


BALANCED, IMBALANCED, GROUPED = (
    Task("balanced"),
    Task("15% positive", 3.63),
    Task("groups of 10", 0.0, 10),
)
# Each task with its rows and its number of data sets.
TEST_CASES = [
    (BALANCED, {100: 600, 1000: 300, 5000: 150}),
    (IMBALANCED, {100: 600, 1000: 300}),
    (GROUPED, {500: 400}),
]
HELD_OUT_CASES = [
    (BALANCED, 100, 200),
    (IMBALANCED, 600, 120),
    (GROUPED, 500, 120),
    (BALANCED, 5000, 60),
]


def make_recipe(model: nn.Module) -> jreg.Recipe:
    optimizer, loss = jreg.optim.adam(0.01), jreg.losses.cross_entropy
    return jreg.Recipe(model=model, loss=loss, optimizer=optimizer, metrics=METRICS)


def with_dropout(h: Mapping[str, Any]) -> jreg.Recipe:
    return make_recipe(jreg.models.MLP(hidden=(32,), outputs=2, dropout=h["dropout"]))


def on_half_of_the_features(h: Mapping[str, Any]) -> jreg.Recipe:
    """Its two settings are equally good, by symmetry."""

    def select(x: Any) -> Any:
        return jnp.where(h["half"] > 0.5, x[:, 5:], x[:, :5])

    return make_recipe(nn.Sequential([select, jreg.models.MLP(hidden=(16,), outputs=2)]))


def split_seeds(
    members: pd.DataFrame, column: str, samples: RowSamples, name: str
) -> Iterator[Any]:
    """For each seed count, the disjoint experiments of that size: the two settings' `Scores`."""
    source = statistics.Source(samples, name)
    scores = statistics.collect_scores(members, column, "setting", source, strict=True)[1]
    assert scores.deviations is not None
    for count in (count for count in SEED_COUNTS if count <= scores.values.shape[1]):
        values = scores.values.reshape(2, -1, count)
        deviations = scores.deviations.reshape(*values.shape, -1)
        yield (
            count,
            [
                dataclasses.replace(scores, values=v, deviations=d)
                for v, d in zip(values, deviations, strict=True)
            ],
        )


class Outcomes:
    """Intervals from many experiments, by any key."""

    def __init__(self) -> None:
        self._intervals: dict[Any, list[np.ndarray]] = defaultdict(list)

    def add(self, key: Any, estimate: statistics.Estimate) -> None:
        self._intervals[key].append(np.stack([estimate.mean, *estimate.compute_interval()]))

    def add_pair(self, key: Any, first: Scores, second: Scores) -> None:
        self.add((*key, "score"), first.estimate())
        self.add((*key, "difference"), (second - first).estimate())

    def measure(self, key: Any, truth: float | None = None) -> dict[str, float]:
        """By default the truth is the mean over the experiments."""
        intervals = np.hstack(self._intervals[key])
        mean, low, high = intervals[:, ~np.isnan(intervals[0])]
        truth, spread = mean.mean() if truth is None else truth, mean.std(ddof=1)
        return {
            "coverage": np.mean((low <= truth) & (truth <= high)),
            "width": np.mean(high - low) / (2 * 1.96 * spread),
            "power": np.mean(low > 0 if truth > 0 else high < 0),
            "best power": stats.norm.sf(1.96 - abs(truth) / spread),
        }


def simulate_test_rows(task: Task, sizes: Mapping[int, int]) -> Iterator[dict[str, Any]]:
    """Each data set has fresh test rows, and seeds that are drawn from a large trained pool."""
    rng = np.random.default_rng(0)
    pool = jreg.population(jreg.grid(dropout=[0.0, 0.4]), seeds=POOL_SEEDS)
    run = jreg.fit(with_dropout, pool, *task.draw(rng, 1000)[:2], epochs=25)
    x, y, _ = task.draw(rng, POOL_ROWS)
    everyone = dict(enumerate(np.arange(len(run)).reshape(2, -1).tolist()))
    scorer = scoring.Scorer(jreg.Batch(x, y, np.ones(len(y), np.float32), None), None)
    truths = (
        scorer.score(run.trained, everyone, bootstrap=False)[0]
        .table.groupby(run.members["setting"])
        .mean()
    )
    most = max(SEED_COUNTS)
    members = pd.DataFrame(
        itertools.product(range(2), range(most)), columns=["setting", "seed"]
    ).assign(status="finished")
    for row_count, data_set_count in sizes.items():
        outcomes = Outcomes()
        for _ in range(data_set_count):
            (x, y, groups), seeds = task.draw(rng, row_count), rng.integers(POOL_SEEDS, size=most)
            trained = [run.trained[member] for member in (*seeds, *(POOL_SEEDS + seeds))]
            scorer = scoring.Scorer(jreg.Batch(x, y, np.ones(row_count, np.float32), None), groups)
            # The first three seeds of the first setting are also scored as an ensemble.
            singles = scorer.score(trained, {0: range(most), 1: range(most, 2 * most)})[0]
            ensemble = scorer.score(trained[:3], {0: range(3)}, ensemble_count=1)[1]
            for name in SCORES:
                for count, pair in split_seeds(
                    members.join(singles.table), name, singles.samples, name
                ):
                    outcomes.add_pair((name, count), *pair)
                    if count == 3:
                        deviations, design = ensemble.samples.get_deviations(name, np.zeros(1))
                        own = Scores(
                            ensemble.table[[name]].to_numpy(),
                            deviations[:, None],
                            design,
                            pair[0].bounds,
                        )
                        outcomes.add(
                            name, statistics.estimate_ensembles(own, pair[0][[0]].estimate())
                        )
        for name, count in itertools.product(SCORES, SEED_COUNTS):
            score = outcomes.measure((name, count, "score"), truths[name][0])
            gap = outcomes.measure((name, count, "difference"), truths[name][1] - truths[name][0])
            yield {
                **{"task": task.name, "rows": row_count, "score": name, "seeds": count},
                **{"coverage": score["coverage"], "false verdicts": 1 - gap["coverage"]},
                **{"width": score["width"], "difference's width": gap["width"]},
                **{"power": gap["power"], "best power": gap["best power"]},
                "ensemble's coverage": outcomes.measure(name)["coverage"] if count == 3 else np.nan,
            }


def iterate_held_out_pairs(
    task: Task, row_count: int, data_set_count: int, kind: str, seeds: int
) -> Iterator[Any]:
    """Each data set is a fresh training set, on which two equally good methods are trained."""
    rng = np.random.default_rng(0)
    for index in range(data_set_count):
        x, y, groups = task.draw(rng, row_count)
        resample = (
            jreg.KFold(5, groups=groups) if kind == "5 folds" else jreg.Bootstrap(groups=groups)
        )
        members = jreg.population(
            jreg.grid(half=[0.0, 1.0]),
            seeds=range(index * seeds, (index + 1) * seeds),
            resample=resample,
        )
        options: Any = {
            "epochs": 2 if row_count > 1000 else 8,
            "batch_size": max(row_count // 5, 32) if row_count < 1000 else 200,
        }
        run = jreg.fit(on_half_of_the_features, members, x, y, **options)
        assert run.valid_samples
        for name in SCORES:
            for count, pair in split_seeds(run.members, f"valid_{name}", run.valid_samples, name):
                yield (name, count), pair


def simulate_held_out_rows(
    task: Task, row_count: int, data_set_count: int, kind: str, seeds: int = 30
) -> Iterator[dict[str, Any]]:
    outcomes, keys = Outcomes(), {}
    for key, pair in iterate_held_out_pairs(task, row_count, data_set_count, kind, seeds):
        keys[key] = outcomes.add_pair(key, *pair)  # type: ignore[func-returns-value]
    for name, count in keys:
        score, gap = (
            outcomes.measure((name, count, "score")),
            outcomes.measure((name, count, "difference"), 0),
        )
        yield {
            **{"task": f"{task.name}, {kind}", "rows": row_count, "score": name, "seeds": count},
            **{"coverage": score["coverage"], "false verdicts": 1 - gap["coverage"]},
            **{"width": score["width"], "difference's width": gap["width"]},
        }


def print_results(results: pd.DataFrame) -> None:
    """A row per task, size and score, with a figure for each seed count in each cell."""
    groups, rows = results.drop(columns="seeds").groupby(["task", "rows", "score"], sort=False), []
    for labels, group in groups:
        cells = (
            ", ".join(f"{v:.2f}" if "width" in name else f"{100 * v:.0f}" for v in column.dropna())
            for name, column in group.iloc[:, 3:].items()
        )
        rows.append([*map(str, labels), *cells])
    print_table([name for name in results if name != "seeds"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", choices=["test", "held-out"])
    warnings.simplefilter("ignore", jreg.Notice)
    if parser.parse_args().rows == "test":
        cases = (simulate_test_rows(*case) for case in TEST_CASES)
    else:
        # Bags of groups differ in size, so each would compile.
        kinds = ((case, kind) for case in HELD_OUT_CASES for kind in ("5 folds", "bags"))
        cases = (
            simulate_held_out_rows(*c, kind)
            for c, kind in kinds
            if (c[0], kind) != (GROUPED, "bags")
        )
    print_results(pd.DataFrame(itertools.chain.from_iterable(cases)))


if __name__ == "__main__":
    main()
