"""`jreg attack`."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import jreg
from jreg.cli.options import (
    Out,
    RecipeName,
    given,
    named_recipe,
    output_folder,
)
lazy from jreg import preparation, storage
lazy from jreg.cli import display
lazy from jreg.config import Config
lazy from jreg.data import sources
lazy from jreg.run import Run


def attack(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="A saved run.")],
    source: Annotated[
        str | None,
        typer.Argument(help="Labelled rows, as a config names them. Default: the run's test rows."),
    ] = None,
    epsilon: Annotated[
        list[float] | None,
        typer.Option(help="A radius, in the inputs' units. May be repeated. Default: the run's."),
    ] = None,
    bounds: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="What an input can be. Default: the run's."),
    ] = None,
    norm: Annotated[
        Literal["inf", "2"] | None, typer.Option(help="Default: the run's, or else inf.")
    ] = None,
    rows: Annotated[int, typer.Option(help="The most rows to attack, drawn at random.")] = 1000,
    top: Annotated[int | None, typer.Option(help="Only so many of the best settings.")] = None,
    ensembles: Annotated[
        bool, typer.Option("--ensembles", help="Attack each setting's ensemble, not its members.")
    ] = False,
    seed: Annotated[int, typer.Option(help="Fixes the rows and the attacks' draws.")] = 0,
    recipe: RecipeName = None,
    out: Out = None,
) -> None:
    """Find each setting's accuracy under the worst of several attacks, and save a report."""
    if storage.holds_table_model(folder):
        raise ValueError("a table's model has categories and gaps, which no radius can measure")
    saved = jreg.load(folder, named_recipe(recipe))
    x, y = _rows(saved, source)
    options = _threat(saved, x, given(context, "epsilon", "bounds", "norm"))
    options |= given(context, "rows", "top", "ensembles", "seed")
    place = output_folder(out, f"{folder.resolve().name}-attack")
    with place as target, display.notices(sys.stdout):
        storage.check_free(target)
        with display.progress(f"Rows: {min(rows, len(x)):,} of {len(x):,}.", "Attacking") as bar:
            found = jreg.attack(saved, x, y, progress=bar, **options)
        print()
        display.table(found.table(), left=("model",))
        print(f"\n{found.caption}")
        found.save(target)
    print(f"The findings are in {target}, with their report.html")


def _rows(run: Run, source: str | None) -> sources.Pair:
    """A source's test rows, or else its only ones. By default, those of the run's config."""
    if source is not None:
        parts = sources.read(source)
        return parts.test or parts.train
    config = run.record.config
    if not isinstance(config, dict) or not config.keys() >= {"data", "fit"}:
        raise ValueError("this run has no config that names its data: give the rows to attack")
    parts = preparation.rows_of(Config.restored(config))
    if parts.test is None:
        raise ValueError("this run's config sets no test rows aside: give the rows to attack")
    if run.origin(*parts.train) != "training":
        name = config["data"]["source"]
        raise ValueError(f"{name} has changed since the run was trained: give the rows to attack")
    return parts.test


def _threat(run: Run, x: Any, chosen: dict[str, Any]) -> dict[str, Any]:
    """The `chosen` epsilon, bounds and norm, or else those that the run was trained for."""
    settings, found = run.record.population.settings, {"norm": "inf"}
    for name in ("bounds", "norm"):
        if len(own := {setting[name] for setting in settings if name in setting}) == 1:
            found[name] = own.pop()
    radii = [s[name] for s in settings for name in ("epsilon", "robust_epsilon") if name in s]
    if any(radii) and chosen.get("norm", found["norm"]) == found["norm"]:
        found["epsilon"] = max(radii)
    found |= {name: v[0] if name == "epsilon" and len(v) == 1 else v for name, v in chosen.items()}
    usage = {"epsilon": "--epsilon RADIUS", "bounds": "--bounds LOW HIGH"}
    if missing := [text for name, text in usage.items() if name not in found]:
        raise ValueError(
            f"give {' and '.join(missing)}, in the inputs' own units: these rows have values from "
            f"{x.min():g} to {x.max():g}"
        )
    return found
