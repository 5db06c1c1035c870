"""Scoring members again on their validation rows, for intervals that cover those rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jreg import scoring
from jreg.record import Record
from jreg.source import Source
from jreg.statistics import RowSamples
from jreg.training.prediction import Trained


def compute_samples(
    record: Record, trained: Sequence[Trained], source: Source, teams: Mapping[int, Sequence[int]]
) -> RowSamples | None:
    """Those of the members in `teams`, or None if the run has no validation rows at hand."""
    if record.valid_rows:
        rows, groups, held_out = source.valid, source.groups, None
    else:
        rows, groups = source.train if record.held_out else None, source.groups
        held_out = [record.held_out.get(member[1:]) for member in record.population]
    if rows is None:
        return None
    is_loaded = record.population.resample is None
    if held_out and is_loaded and any(member.fold for member in record.population):
        groups = _infer_groups(record.held_out, len(rows.y))
    scorer = scoring.Scorer(rows, groups)
    return scorer.score(trained, teams, held_out, known=source.dropped_samples)[0].samples


def _infer_groups(held_out: Mapping[Any, np.ndarray], row_count: int) -> np.ndarray:
    """Folds' groups are not saved, but rows that always share a fold include every group whole."""
    bits = np.unpackbits(np.array(list(held_out.values())), axis=1, count=row_count)
    return np.unique(np.packbits(bits, axis=0), axis=1, return_inverse=True)[1]
