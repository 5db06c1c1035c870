"""`jreg report`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import jreg
lazy from jreg import storage
lazy from jreg.config import assignments


def report(
    folder: Annotated[Path, typer.Argument(help="A saved run.")],
    out: Annotated[
        Path | None, typer.Option(help="The HTML file to write. Default: the run's report.html.")
    ] = None,
    metric: Annotated[str | None, typer.Option(help="The score to rank and compare by.")] = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A value of the baseline. May be repeated."),
    ] = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="A key to group by. May be repeated.")
    ] = None,
    intervals: Annotated[
        Literal["seeds_and_rows", "seeds"] | None, typer.Option(help="What intervals cover.")
    ] = None,
    margin: Annotated[
        float | None, typer.Option(help="Differences that are surely smaller are equivalent.")
    ] = None,
    table: Annotated[
        Literal["markdown", "latex"] | None,
        typer.Option(help="Print the table, and write nothing."),
    ] = None,
) -> None:
    """Make a saved run's report again, or print its table for a paper."""
    if storage.holds_table_model(folder):
        if metric or baseline or by or table or intervals or margin is not None:
            raise ValueError("the report of a table's model takes no option but --out")
        print(f"Wrote {jreg.tabular.load(folder).report(out or storage.get_report_path(folder))}")
        return
    given: dict[str, Any] = {
        "metric": metric,
        "baseline": baseline and assignments(baseline),
        "by": by,
    }
    given |= {"intervals": intervals, "margin": margin}
    options = {name: value for name, value in given.items() if value not in (None, [])}
    if table is None:
        print(f"Wrote {jreg.report.rebuild(folder, out, **options)}\n")
        print(jreg.report.saved_conclusion(folder, **options))
    elif out:
        raise ValueError("--table prints, and takes no --out: redirect it to a file")
    else:
        summary = jreg.report.saved_summary(folder, **options)
        is_latex = table == "latex"
        print(
            jreg.tables.latex(summary, captioned=True)
            if is_latex
            else jreg.tables.markdown(summary),
            end="",
        )
