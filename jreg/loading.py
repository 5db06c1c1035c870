"""Opening a saved run."""

import os
from pathlib import Path
from typing import Any

from jreg import provenance, scoring, standard, storage
from jreg.record import Record, read
from jreg.report import Findings
from jreg.run import HELD_OUT_PREDICTIONS, Run
from jreg.source import Source
from jreg.training import casting, dataset
from jreg.training.prediction import Trained
from jreg.training.recipe import Batch, RecipeFunction


def load(
    folder: str | os.PathLike[str],
    recipe: RecipeFunction | None = None,
    *,
    data: tuple[Any, ...] | None = None,
    valid: tuple[Any, ...] | None = None,
    valid_groups: Any = None,
    check_recipe: bool = True,
) -> Run:
    """The run that `Run.save`, `fit(out=...)` or `jreg run` wrote. No code in it is imported.

    Args:
        folder: the run's folder.
        recipe: the function that it was trained with, unless that was the built-in one.
        data, valid: the training and validation rows again, as `(x, y)` or `(x, y, weights)`.
            They are not saved, and what needs them asks for them.
        valid_groups: as for `fit`, for a run of an earlier format.
        check_recipe: refuse a recipe whose model or link traces to another computation than it
            did in training. The variables are checked leaf by leaf in any case.
    """
    folder = Path(folder)
    record, arrays = read(folder)
    if recipe is None and storage.holds_table_model(folder):
        recipe = standard.table_recipe
    if recipe is None and not record.built_in:
        raise ValueError(
            f"{folder} was trained with a recipe of your own, so give it again: "
            "jreg.load(folder, recipe), or --recipe module:function"
        )
    recipe = recipe or standard.recipe
    sizes = record.sizes.tolist()
    casts = casting.cast(recipe, record.population, sizes, record.options, record.schema)
    weights, trained, snapshots = storage.read_weights(folder), [], {}
    for member, cast in enumerate(casts):
        trees = weights.get_trees(member, cast.network.variables)
        if 0 not in trees and not record.keep:
            raise ValueError(f"the run in {folder} is damaged: member {member} has no weights")
        trained.append(Trained.of(cast, trees.pop(0, None)))
        if trees:
            snapshots[member] = trees
    if check_recipe:
        provenance.check_predictions(record, casts)
    rows = None if valid is None else _validation_rows(record, valid)
    groups = scoring.encode_groups("valid_groups", valid_groups, len(rows.y) if rows else 0)
    train = None if data is None else _training_rows(record, *data)
    source = Source(recipe, train, rows, groups=groups)
    held_out, findings = arrays.get(HELD_OUT_PREDICTIONS), Findings.read(folder)
    return Run(record, trained, source, snapshots, held_out, findings)


def _validation_rows(record: Record, valid: Any) -> Batch:
    rows = record.encoding.encode_batch(record.schema, "valid", valid)
    if record.valid_rows not in (None, dataset.digest((rows.x, rows.y))):
        raise ValueError("valid is not the rows, in their order, that this run was validated on")
    if record.valid_rows and record.valid_weights != dataset.digest_weights(rows.weight):
        raise ValueError("valid lacks the weights that this run was validated with, or has others")
    return rows


def _training_rows(record: Record, x: Any, y: Any, sample_weight: Any = None) -> Batch:
    x, y = record.encoding.rows("data", (x, y))
    rows = dataset.training_rows(x, y, sample_weight, None)
    if dataset.digest(rows) != record.rows:
        raise ValueError("data is not the rows, in their order, that this run was trained on")
    return rows
