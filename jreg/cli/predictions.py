"""`jreg predict`."""

import sys
from pathlib import Path
from typing import Annotated
lazy from collections.abc import Iterable

import typer
lazy import numpy as np
lazy import pandas as pd

import jreg
from jreg.cli.options import (
    STYLE,
    Dates,
    Decimal,
    Encoding,
    Kept,
    Level,
    Missing,
    RecipeName,
    Sheet,
    given,
    named_recipe,
)
lazy from jreg import files, storage
lazy from jreg.cli import display
lazy from jreg.data import sources, tables
lazy from jreg.ensembles import Ensemble
lazy from jreg.run import Run

_CSV_SUFFIXES = ".csv", ".txt", ""
_OTHER_FORMATS = (
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".parquet", ".feather", ".arrow", ".json"),
    *(".tsv", ".npy", ".npz", ".pkl", ".h5", ".gz", ".bz2", ".xz", ".zip", ".zst", ".html"),
)


def predict(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="A saved run.")],
    source: Annotated[
        str,
        typer.Argument(
            help="A table, for a run of jreg fit. For others, an .npy, .npz or IDX file, an IDX "
            "folder or a named set."
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(help="The CSV file to write. Default: standard output.")
    ] = None,
    top: Annotated[int, typer.Option(help="How many of the best settings predict.")] = 1,
    snapshots: Annotated[bool, typer.Option("--snapshots", help="Use their snapshots.")] = False,
    vote: Annotated[bool, typer.Option("--vote", help="Take a vote, not the mean.")] = False,
    recipe: RecipeName = None,
    keep: Kept = None,
    level: Level = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    decimal: Decimal = None,
    dates: Dates = None,
    missing: Missing = None,
) -> None:
    """Predict each row with a table's model, or with a run's best setting."""
    kept = [Path(source), *(folder / name for name in storage.FILES)]
    if out and out.exists() and any(path.exists() and out.samefile(path) for path in kept):
        raise FileExistsError(f"{out} is the input or a part of the run: choose another file")
    if (
        out
        and (out.is_file() or out.suffix.lower() in _OTHER_FORMATS)
        and out.suffix.lower() not in _CSV_SUFFIXES
    ):
        raise ValueError(f"{out} would be a CSV file: end its name in .csv")
    options = given(context, "keep", "level", *STYLE)
    if storage.holds_table_model(folder):
        if top != 1 or snapshots or vote or recipe:
            raise ValueError("--top, --snapshots, --vote and --recipe are not for a table's model")
        with display.notices(sys.stdout if out else sys.stderr):
            _write(jreg.tabular.load(folder).stream(source, **options), out)
        return
    saved = jreg.load(folder, named_recipe(recipe))
    if options:
        raise ValueError(f"--{next(iter(options))} is for a model that jreg fit made from a table")
    ensemble = saved.ensemble(top=top, snapshots=snapshots, combine="vote" if vote else "mean")
    _write([_table(saved, ensemble, sources.read_inputs(source))], out)


def _write(blocks: Iterable[pd.DataFrame], out: Path | None) -> None:
    """As CSV, to standard output or to a file, which is written whole or not at all."""
    parts = ((len(block), tables.to_csv(block, not at)) for at, block in enumerate(blocks))
    if out is None:
        sys.stdout.writelines(content.decode() for _, content in parts)
        return
    total, is_device = 0, out.exists() and not out.is_file()  # such as a pipe
    with open(out, "wb") if is_device else files.replacing(out.resolve()) as file:
        for rows, content in parts:
            file.write(content)
            total += rows
    print(f"Wrote {total:,} predictions to {out}")


def _table(run: Run, ensemble: Ensemble, x: np.ndarray) -> pd.DataFrame:
    """A row per row of `x`: the ensemble's prediction, then each class's share or score."""
    values = ensemble.predict(x).reshape(len(x), -1)
    classes, schema = run.record.encoding.classes, run.record.schema
    task = pd.json_normalize({"config": run.record.config}).get("config.data.task", [None])[0]
    if task == "multilabel":
        present = pd.DataFrame((values > 0.5).astype(int)).add_prefix("prediction_")
        return present.join(pd.DataFrame(values).add_prefix("p_"))
    # Soft targets have no labels, nor has a run from Python with many outputs for one target.
    if (
        classes is None
        and values.shape[1] > 1
        and (schema.y_shape == () or task == "classification")
    ):
        classes = range(values.shape[1] - ensemble.abstains)
    if classes is None:
        names = [f"prediction_{output}" for output in range(values.shape[1])]
        return pd.DataFrame(values, columns=names if len(names) > 1 else ["prediction"])
    if len(classes) + ensemble.abstains != values.shape[1]:
        raise ValueError(f"the model has {values.shape[1]} outputs for {len(classes)} classes")
    kind = "p" if (values >= 0).all() and np.allclose(values.sum(1), 1, atol=1e-4) else "score"
    names = [f"{kind}_{label}" for label in classes] + ["abstain"] * ensemble.abstains
    labels = np.array([*classes, None]) if ensemble.abstains else np.asarray(classes)
    columns = pd.DataFrame(values, columns=names)
    columns.insert(0, "prediction", labels[values.argmax(1)])
    return columns
