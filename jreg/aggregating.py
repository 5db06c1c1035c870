"""`aggregate`: one comparison over several data sets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jreg import checks, grouping
from jreg.comparison import Comparison
from jreg.results import SEEDS_AND_ROWS, join_settings
from jreg.run import Run
from jreg.statistics import ALPHA, Scores, aggregation

_REPLICATE_COUNT = 10_000


def aggregate(
    runs: Mapping[Any, Run | Comparison],
    test: Mapping[Any, Any] | None = None,
    *,
    by: str | Sequence[str] | None = None,
    metric: str | None = None,
    baseline: Any = None,
    statistic: str = "iqm",
    normalize: Mapping[Any, tuple[float, float]] | None = None,
    groups: Mapping[Any, Any] | None = None,
    intervals: str = SEEDS_AND_ROWS,
) -> pd.DataFrame:
    """A row per method, best first: a statistic of its scores over all data sets and seeds.

    Intervals are percentiles of a bootstrap that draws seeds and rows within each data set, the
    same for every method. They hold for these data sets. Source: Agarwal et al. 2021.

    Args:
        runs: for each data set, a run or a result of `compare`. All have the same methods.
        test, groups: for each data set, those of `Run.summary`. Default: a comparison's own test
            rows, or else the validation rows.
        by: the keys that name a method. Default: "method", or else those that vary.
        metric, baseline, intervals: as for `Run.summary`.
        statistic: "iqm", the interquartile mean of all runs, or the "mean" or "median" of the data
            sets' means.
        normalize: for each data set, the scores that are to count as 0 and 1.
    """
    checks.choice("statistic", statistic, aggregation.AGGREGATES)
    if not isinstance(runs, Mapping) or not runs:
        raise ValueError("runs must map one or more data sets' names to their runs")
    for name, given in {"test": test, "normalize": normalize}.items():
        if given is not None and (not isinstance(given, Mapping) or given.keys() != runs.keys()):
            raise ValueError(f"{name} must be a dict with the keys of runs: {list(runs)}")
    strata, methods, roles = [], None, set()
    for name, result in runs.items():
        run, rows, own_groups = result, (test or {}).get(name), (groups or {}).get(name)
        if isinstance(run, Comparison):
            rows, own_groups = (rows, own_groups) if rows else (run.test, run.groups)
            run = run.run
        keys = grouping.as_keys(by or ("method" if "method" in run.varied else run.varied))
        labels, shown, sign, scores = run.collect_scores(
            run.score_test(rows, own_groups), metric, keys, intervals
        )
        if np.isnan(scores.values).any():
            raise ValueError(f"the run for {name!r} has members that diverged or have no {shown}")
        methods = methods or labels
        if sorted(map(repr, labels)) != sorted(map(repr, methods)):
            raise ValueError(f"the run for {name!r} has the methods {labels}, not {methods}")
        low, high = normalize[name] if normalize else (0, 1)
        if low == high:
            raise ValueError(f"normalize[{name!r}] needs two different scores, not {low} twice")
        strata.append(_rescale(scores[list(map(labels.index, methods))], low, high))
        roles.add((shown, sign if high > low else -sign))
    if len(roles) > 1:
        raise ValueError(
            f"the runs have different scores or directions, {sorted(roles)}: pass metric="
        )
    assert methods is not None
    (shown, sign), reference = (
        roles.pop(),
        None if baseline is None else grouping.find(methods, keys, baseline),
    )
    table = _bootstrap(strata, aggregation.AGGREGATES[statistic], shown, sign, reference)
    summary, names = join_settings(pd.DataFrame(methods), table)
    summary = summary.iloc[np.argsort(sign * table[shown], kind="stable")].reset_index(drop=True)
    summary.attrs = {
        "labels": list(names.values()),
        "ranked_by": shown,
        "shown": shown,
        "seeds": min(stratum.values.shape[1] for stratum in strata),
        "comparisons": 0 if baseline is None else len(methods) - 1,
        "rows": f"the rows of {len(strata)} data sets"
        * all(s.deviations is not None for s in strata),
    }
    return summary


def _rescale(scores: Scores, low: float, high: float) -> Scores:
    deviations = None if scores.deviations is None else scores.deviations / (high - low)
    first, last = sorted((bound - low) / (high - low) for bound in scores.bounds)
    return Scores((scores.values - low) / (high - low), deviations, scores.design, (first, last))


def _bootstrap(
    strata: Sequence[Scores], function: Any, name: str, sign: int, reference: int | None
) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    values = function([stratum.values for stratum in strata])
    replicates = function([aggregation.resample_runs(rng, s, _REPLICATE_COUNT) for s in strata])
    if min(stratum.values.shape[1] for stratum in strata) < 2:
        replicates = replicates * np.nan

    def describe(
        name: str, values: np.ndarray, replicates: np.ndarray, alpha: float
    ) -> dict[str, Any]:
        low, high = np.quantile(replicates, [alpha / 2, 1 - alpha / 2], axis=0)
        return {
            name: values,
            f"{name}_low": np.minimum(low, values),
            f"{name}_high": np.maximum(high, values),
        }

    table = pd.DataFrame(describe(name, values, replicates, ALPHA))
    if reference is None:
        return table
    test_count = max(len(values) - 1, 1)
    gaps, drawn = values - values[reference], replicates - replicates[:, [reference]]
    paired = pd.DataFrame(describe(f"{name}_diff", gaps, drawn, ALPHA / test_count))
    tails = np.minimum((drawn <= 0).mean(0), (drawn >= 0).mean(0)) + 0 * drawn[0]
    paired["p_value"] = np.minimum(2 * test_count * tails, 1)
    paired["verdict"] = np.where(
        paired["p_value"] < ALPHA, np.where(sign * gaps < 0, "better", "worse"), "unclear"
    )
    each = (
        aggregation.compute_improvement(-sign * s.values, -sign * s.values[reference])
        for s in strata
    )
    paired["probability_better"] = np.mean(list(each), 0)
    return table.join(paired.drop(reference)).fillna({"verdict": "baseline"})
