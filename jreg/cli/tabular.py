"""`jreg fit` and `jreg evaluate`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
lazy import pandas as pd

from jreg.cli.options import (
    STYLE,
    Dates,
    Decimal,
    Encoding,
    Kept,
    Level,
    Missing,
    Out,
    Sheet,
    Weight,
    given,
    output_folder,
)
lazy from jreg import tabular
lazy from jreg.cli import display
lazy from jreg.report import table_page
lazy from jreg.tabular.rows import Rows


def fit(
    context: typer.Context,
    table: Annotated[Path, typer.Argument(help="A CSV, TSV, Parquet or Excel file.")],
    target: Annotated[
        list[str], typer.Option(metavar="COLUMN", help="The column to predict. May be repeated.")
    ],
    out: Out = None,
    task: Annotated[
        Literal["classification", "regression"] | None,
        typer.Option(help="Default: whichever each target looks like."),
    ] = None,
    drop: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="A column to ignore. May be repeated."),
    ] = None,
    keep: Kept = None,
    weight: Weight = None,
    group: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Hold out its equal values together.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Hold out the rows that are latest in it.")
    ] = None,
    read: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN=KIND",
            help="Read it as a number, category, boolean, date or text. May be repeated.",
        ),
    ] = None,
    level: Level = None,
    time_budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="About how long to take.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Fixes the folds and the members' draws.")] = 0,
    encoding: Encoding = None,
    sheet: Sheet = None,
    decimal: Decimal = None,
    dates: Dates = None,
    missing: Missing = None,
) -> None:
    """Train a calibrated ensemble on a table, and save it with a report."""
    options = given(context, "task", "drop", "keep", "weight", "group", "time", *STYLE)
    options |= given(context, "level", "time_budget", "seed")
    if wrong := [text for text in read or () if "=" not in text]:
        raise ValueError(f"--read looks like COLUMN=category, not {wrong[0]!r}")
    options |= {"read": dict(text.rsplit("=", 1) for text in read or ()), "on_read": _show_reading}
    with (
        output_folder(out, table.stem) as folder,
        display.notices(sys.stdout),
        display.progress() as progress,
    ):
        model = tabular.fit(table, target, out=folder, progress=progress, **options)
    assert model.findings
    for found in model.findings["targets"]:
        print(
            f"\n{display.printable(found['name'])}, {table_page.held_out_caption(model.findings)}"
        )
        _show(table_page.formatted(pd.DataFrame(found["scores"]).T).rename_axis("model"))
    print(f"\nThe model is in {folder}, with its report.html")


def evaluate(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="What jreg fit saved.")],
    table: Annotated[Path, typer.Argument(help="A table that has the targets.")],
    level: Level = None,
    weight: Weight = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    decimal: Decimal = None,
    dates: Dates = None,
    missing: Missing = None,
) -> None:
    """Score a table's model on labelled rows."""
    options = given(context, "level", "weight", *STYLE)
    with display.notices(sys.stdout):
        _show(table_page.formatted(tabular.load(folder).evaluate(table, **options)))


def _show_reading(rows: Rows) -> None:
    _show(table_page.described(rows.schema.columns), left=("read as", "details"))
    print(f"\nRows: {len(rows.y):,}.")
    for note in rows.notes:
        print(f"Note: {note}", flush=True)


def _show(cells: pd.DataFrame, left: tuple[str, ...] = ()) -> None:
    display.table(cells.reset_index(), left=(cells.index.name, *left))
