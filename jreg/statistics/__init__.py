"""Intervals and tests that cover both the seeds and the scored rows. They need no weights."""

from jreg.statistics.intervals import ALPHA, Estimate, Scores, estimate_ensembles, wilson
from jreg.statistics.row_samples import RowSamples, score_rows
from jreg.statistics.summaries import (
    Source,
    collect_scores,
    compare_scores,
    describe_estimate,
    differences,
    rank,
    summarize,
)

__all__ = [
    "ALPHA",
    "Estimate",
    "RowSamples",
    "Scores",
    "Source",
    "collect_scores",
    "compare_scores",
    "describe_estimate",
    "differences",
    "estimate_ensembles",
    "rank",
    "score_rows",
    "summarize",
    "wilson",
]
