"""Means, intervals and paired differences of score tables, which have a row per member.

A table has the columns `seed` and `status`, the scores, and a `group` such as the setting. A
score's intervals cover the rows too if its `Source` has samples, and else the seeds alone.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jreg.statistics import aggregation
from jreg.statistics.intervals import ALPHA, UNBOUNDED, Estimate, Scores
from jreg.statistics.row_samples import RowSamples

_EXTRA_SEEDS = 2  # that a t-test needs beyond what a known variance would (Guenther 1981)


class Source(NamedTuple):
    """What is known of a score besides its values.

    Attributes:
        samples, name: its rows, for the table's members in order, and its name there.
        bounds: for a score without `samples`.
        is_missing: whether it was to have `samples`, and so gets no interval and no verdict.
    """

    samples: RowSamples | None = None
    name: str = ""
    bounds: tuple[float, float] = UNBOUNDED
    is_missing: bool = False


def collect_scores(
    members: pd.DataFrame, score: str, group: str, source: Source, strict: bool = False
) -> tuple[pd.Index, Scores]:
    """The sorted groups, and their scores by seed. Members of one group and seed are averaged.

    Diverged members are left out, and if `strict`, so are all the others of their group and seed.
    """
    group_index, groups = pd.factorize(members[group], sort=True)
    seed_index, seeds = pd.factorize(members["seed"], sort=True)
    shape, cells = (len(groups), len(seeds)), group_index * len(seeds) + seed_index
    is_used = (members["status"] != "diverged").to_numpy()
    if strict:
        is_used = ~np.isin(cells, cells[~is_used])
    used = np.flatnonzero(is_used)
    counts = np.bincount(cells[used], minlength=shape[0] * shape[1])
    means = sparse.csr_array(
        (1 / counts[cells[used]], (cells[used], used)), (len(counts), len(cells))
    )
    values = np.where(counts, means @ members[score].to_numpy(float), np.nan).reshape(shape)
    if source.samples is None or source.name not in source.samples:
        return groups, Scores(values, bounds=source.bounds)
    settings = pd.factorize(members.get("setting", members[group]))[0]
    folds = np.where(is_used, settings * len(seeds) + seed_index, -1)
    deviations, design = source.samples.get_deviations(source.name, folds)
    by_seed = (means.astype(deviations.dtype) @ deviations).reshape(*shape, -1)
    return groups, Scores(values, by_seed, design, source.samples.get_bounds(source.name))


def summarize(
    members: pd.DataFrame,
    scores: Sequence[str],
    group: str = "setting",
    sources: Mapping[str, Source] | None = None,
) -> pd.DataFrame:
    """A row per group: its `members`, how many `diverged`, and each score's mean and interval.

    The interval is that of `Estimate.compute_interval`. Over the seeds alone it is
    mean ± t₀.₉₇₅ · s / √n (Student 1908). It is NaN for one seed.
    """
    diverged = members["status"] == "diverged"
    table = diverged.groupby(members[group]).agg(members="size", diverged="sum")
    for score in scores:
        source = (sources or {}).get(score, Source())
        estimate = collect_scores(members, score, group, source)[1].estimate()
        table = table.assign(**describe_estimate(score, estimate, source.is_missing))
    return table


def describe_estimate(name: str, estimate: Estimate, is_missing: bool = False) -> dict[str, Any]:
    """The columns `name`, `name_low` and `name_high`."""
    low, high = (np.nan, np.nan) if is_missing else estimate.compute_interval()
    return {name: estimate.mean, f"{name}_low": low, f"{name}_high": high}


def differences(
    members: pd.DataFrame,
    score: str,
    sign: int,
    baseline: Any,
    group: str = "setting",
    source: Source | None = None,
    margin: float | None = None,
) -> pd.DataFrame:
    """A row per group: `compare_scores` against the baseline, and its `probability_better`.

    That is the probability that one of its seeds beats one of the baseline's. A seed is paired only
    if none of its members diverged on either side.
    """
    source = source or Source()
    groups, scores = collect_scores(members, score, group, source, strict=True)
    index = groups.get_loc(baseline)
    others, reference = scores[np.arange(len(groups)) != index], scores[[index]]
    rates = (members["status"] == "diverged").groupby(members[group]).mean()
    excess = (rates.drop(baseline) - rates[baseline]).to_numpy()
    table = compare_scores(
        f"{score}_diff", others - reference, sign, excess, margin, source.is_missing
    )
    is_run = pd.crosstab(members[group], members["seed"]).to_numpy() > 0
    outcomes = np.where(is_run, np.nan_to_num(-sign * scores.values, nan=-np.inf), np.nan)
    better = aggregation.compute_improvement(np.delete(outcomes, index, 0), outcomes[index])
    table = table.assign(probability_better=better).set_axis(groups.drop(baseline))
    return table.reindex(groups).fillna({"verdict": "baseline"})


def compare_scores(
    name: str,
    gaps: Scores,
    sign: int,
    excess_divergence: Any = 0.0,
    margin: float | None = None,
    is_missing: bool = False,
) -> pd.DataFrame:
    """A row per paired difference: its interval, test and verdict. Lower `sign` × gap is better.

    For m differences each interval is at 1 - 0.05 / m and p is m times its own, so all hold
    together at 95%, and exclude 0 just when p < 0.05 (Dunn 1961). One inside ± `margin` is
    "equivalent". A side that diverged more often is never better or equivalent.
    """
    estimate = gaps.estimate()
    mean, pairs, test_count = estimate.mean, estimate.seed_count, max(len(gaps.values), 1)
    (low, high), p = estimate.compute_interval(test_count), estimate.compute_p_value()
    # Accuracy can differ by the same few rows on every seed by chance. Over the seeds alone that
    # leaves no spread to go by, so the sign test is used, and there is no interval.
    is_constant = estimate.standard_error <= 1e-4 * abs(mean)
    if estimate.design is not None:
        is_constant &= mean == 0
    p = np.where(is_constant, np.where(mean == 0, 1, 2.0 ** (1 - pairs)), p)
    has_interval = ~(is_constant & (mean != 0)) & (not is_missing)
    low, high = (np.where(has_interval, end, np.nan) for end in (low, high))
    p = np.minimum(test_count * p, 1) + (np.nan if is_missing else 0)
    verdict = np.full(len(mean), "unknown" if is_missing else "unclear", object)
    verdict[(p < ALPHA) & (sign * mean < 0) & (excess_divergence <= 0)] = "better"
    verdict[(p < ALPHA) & (sign * mean > 0) & (excess_divergence >= 0)] = "worse"
    if margin is not None:
        # If no row differs, the rule of three bounds the share of rows that might.
        upper_bound = 3 / estimate.design.unit_count if estimate.design else 0
        max_magnitude = np.where(is_constant & (mean == 0), upper_bound, np.maximum(-low, high))
        verdict[(max_magnitude < margin) & has_interval & (excess_divergence == 0)] = "equivalent"
    columns = {name: mean, f"{name}_low": low, f"{name}_high": high, "pairs": pairs, "p_value": p}
    table = pd.DataFrame(columns).assign(verdict=pd.array(verdict, "str"))
    if estimate.design is None:
        return table
    by_seeds, by_rows, by_both = estimate.get_required_growth(test_count)
    is_unclear = (verdict == "unclear") & (p >= ALPHA)
    is_known, is_seeds = estimate.standard_error > 0, estimate.seed_variance > estimate.row_variance
    return table.assign(
        limited_by=pd.array(np.where(is_known, np.where(is_seeds, "seeds", "rows"), None), "str"),  # type: ignore[call-overload]
        seeds_needed=np.where(
            is_unclear, np.ceil(np.maximum(by_seeds, 1) * pairs) + _EXTRA_SEEDS, np.nan
        ),
        rows_needed=np.where(
            is_unclear,
            np.where(by_rows > 1, np.ceil(by_rows * estimate.design.row_count), np.inf),
            np.nan,
        ),
        growth_needed=np.where(is_unclear, np.maximum(by_both, 1), np.nan),
    )


def rank(table: pd.DataFrame, score: str, sign: int) -> pd.DataFrame:
    """Best first: by the share of members that diverged, then by `sign` × the score, NaN last."""
    return table.iloc[np.lexsort((sign * table[score], table["diverged"] / table["members"]))]
