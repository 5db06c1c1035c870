"""`fit`: read the table, train on folds, and calibrate on the rows that each fold held out."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from time import monotonic as now
from typing import Any

import pyarrow

from jreg import checks, storage
from jreg.reading import tables
from jreg.reading.blocks import Style, listed, named
from jreg.tabular import calibrating, findings, planning, training
from jreg.tabular.folds import UNUSED, Folds
from jreg.tabular.held_out import HeldOut
from jreg.tabular.model import Model
from jreg.tabular.rows import Roles, Rows, prepare
from jreg.trainer import Progress


def fit(
    table: Any,
    target: Any,
    *,
    task: str | None = None,
    drop: Any = None,
    keep: Any = None,
    weight: str | None = None,
    group: str | None = None,
    time: str | None = None,
    read: Mapping[str, str] | None = None,
    level: float = 0.9,
    time_budget: float | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    report: bool = True,
    on_read: Callable[[Rows], Any] | None = None,
    progress: Progress | None = None,
    **style: Any,
) -> Model:
    """Train a calibrated ensemble that predicts some columns of a table from the others.

    docs/tables.md gives the method and its sources.

    Args:
        table: a CSV, TSV, Parquet or Excel file; a pandas or Polars frame; or a 2-D array.
        target: a column's name, or a list of them.
        task: "classification" or "regression". Default: whichever each target looks like.
        drop: columns to ignore.
        keep: columns to copy into the predictions. They are no inputs.
        weight: a column of row weights.
        group: a column whose equal values are held out together. It is no input.
        time: a column of dates or numbers. The latest rows are held out, and then trained on too.
        read: for some columns, "number", "category", "boolean", "date" or "text".
        level: the share of amounts that the intervals are to cover, unless `predict` is told.
        time_budget: about how many seconds to take. The result then depends on the machine.
        seed: fixes the folds and the members' draws.
        out: a new or empty folder to save in.
        report: whether to work out the baselines and the importances, which a report needs.
        on_read: called with the rows once they have been read, before any training.
        progress: called with the epochs done and their total, over all members.
        style: `encoding`, `sheet`, `decimal`, `dates` and `missing`; see docs/table-files.md.
    """
    checks.count("seed", seed, least=0)
    calibrating.checked_level(level)
    deadline = None
    if time_budget is not None:
        checks.positive("the time budget", time_budget)
        checks.non_negative("the time budget", time_budget)
        deadline = now() + time_budget
    if out is not None:
        storage.check_free(Path(out))
    given = {"targets": target, "drop": drop, "keep": keep, "weight": weight, "group": group}
    names = {role: named(listed(own)) for role, own in {**given, "time": time}.items()}
    roles = Roles(**names, read=dict(zip(named(read or {}), (read or {}).values(), strict=True)))
    rows = prepare(tables.whole(table, roles.names, Style(**style)), roles, task)
    pyarrow.default_memory_pool().release_unused()  # a large file's text, before training grows
    folds = Folds.of(rows, planning.FOLDS, seed)
    if out is not None:
        storage.reserve(Path(out))
    if on_read:
        on_read(rows)
    else:
        for note in rows.notes:
            checks.notice(note)

    validated, final, used = training.train(rows, folds, seed, deadline, progress)
    notes = list(rows.notes)
    if rows.times is None and (spared := (used.of_row == UNUSED).sum()):
        notes.append(f"Rows that the time budget had no room for: {spared:,}.")
        checks.notice(notes[-1])
    held = HeldOut.of(rows, used, validated)
    weights = held.weights().tolist()
    model = Model(
        rows.schema,
        dataclasses.replace(final.record, held_out={}, resample=used.held_out),
        [trained.variables for trained in final.trained],
        weights,
        held.calibrations(weights),
        rows.keep,
        level,
        notes,
    )
    if report:
        model.findings = findings.find(model, held)
    if out is not None:
        model.save(out)
    return model
