"""The arguments that several commands take, and how they are read."""

import contextlib
import itertools
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

ConfigPath = Annotated[Path, typer.Argument(help="A TOML file; 'jreg examples' writes some.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="TABLE.KEY=VALUE",
        help="Override a value, or remove it with TABLE.KEY=. May be repeated.",
    ),
]
RecipeName = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FUNCTION", help="A recipe of your own, not the built-in one."),
]


Kept = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="A column to copy into predictions. May be repeated."),
]
Level = Annotated[
    float | None,
    typer.Option(help="The share that intervals cover. Default: as in jreg fit, where it is 0.9."),
]
Weight = Annotated[str | None, typer.Option(metavar="COLUMN", help="A column of row weights.")]
Encoding = Annotated[str | None, typer.Option(help="A text file's, if it is not UTF-8.")]
Sheet = Annotated[str | None, typer.Option(help="A workbook's sheet, if several would fit.")]
Decimal = Annotated[Literal["point", "comma"] | None, typer.Option(help="The decimal mark.")]
Dates = Annotated[
    Literal["day-first", "month-first"] | None, typer.Option(help="How to read 01/02/2024.")
]
Missing = Annotated[
    list[str] | None,
    typer.Option(metavar="TEXT", help="Another way to write a missing value. May be repeated."),
]
Out = Annotated[
    Path | None, typer.Option(help="The folder to save in. Default: a new one under runs/.")
]
STYLE = ("encoding", "sheet", "decimal", "dates", "missing")
"""The options that say how a table's file is written."""


def given(context: typer.Context, *names: str) -> dict[str, Any]:
    """Those of the named options that the user set."""
    return {
        name: context.params[name] for name in names if context.params[name] not in (None, (), [])
    }


@contextlib.contextmanager
def output_folder(out: Path | None, name: str) -> Iterator[Path]:
    """`out`, or else the first free runs/NAME-N, claimed so that no other command takes it."""
    if out:
        yield out
        return
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", f"{name}-{number}")).mkdir()
            break
    try:
        yield folder
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()


def named_recipe(name: str | None, *folders: Path) -> Any:
    """The function that "module:function" names, from here, `folders` or what is installed."""
    if name is None:
        return None
    if ":" not in name:
        raise ValueError(f"--recipe looks like module:function, not {name!r}")
    sys.path[:0] = [str(folder.resolve()) for folder in (Path(), *folders)]
    try:
        return pkgutil.resolve_name(name.replace(".py:", ":"))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import the recipe {name}: {error}") from error
