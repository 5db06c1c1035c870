"""`jreg reproduce`."""

import ast
import runpy
import sys
import textwrap
import time
from pathlib import Path
from typing import Annotated

import typer

from jreg import studies
from jreg.cli.options import Out, output_folder
lazy from jreg import checks, storage
lazy from jreg.cli import display
lazy from jreg.config import assignments


def reproduce(
    name: Annotated[
        str | None, typer.Argument(help="A study, or your copy of its script. Default: list them.")
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Take up to 20 minutes, in place of about one.")
    ] = False,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="Labelled images, as a config names them; 'digits' needs no download. Default: "
            "mnist. For the sparse study, a PNG file or a folder of them.",
        ),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="SIZE=VALUE", help="Such as seeds=10. May be repeated."),
    ] = None,
    out: Out = None,
) -> None:
    """Run a textbook study, and show its figures beside the published ones, with a plot."""
    if name is None:
        for known in studies.NAMES:
            about = ast.get_docstring(ast.parse(_script(known).read_bytes()))
            print(f"{known:16}{str(about).splitlines()[0]}")
        return
    script = _script(name)
    text, defined = script.read_bytes(), runpy.run_path(str(script))
    if not defined.keys() >= {"study", "QUICK", "FULL"}:
        raise ValueError(f"{script} is no study: it must define study, QUICK and FULL")
    size = _resized(defined["FULL" if full else "QUICK"], sizes or [])
    with output_folder(out, script.stem) as folder, display.notices(sys.stdout):
        storage.check_free(folder)
        print(f"{script.stem}:", ", ".join(f"{key}={value}" for key, value in size.items()))
        start = time.perf_counter()
        with display.console(stderr=True).status("Running"):
            found = defined["study"](*[data] * (data is not None), **size)
        for caption, cells in found.formatted().items():
            print(f"\n{caption}\n")
            display.table(cells, left=("",))
        print(f"\n{textwrap.fill(found.protocol, 100)}\n")
        found.save(folder)
        (folder / script.name).write_bytes(text)
    took = time.perf_counter() - start
    print(f"That took {took:.0f} s. The results, figure.png and the script are in {folder}")


def _script(name: str) -> Path:
    if name.endswith(".py"):
        return Path(name)
    if name not in studies.NAMES:
        raise ValueError(f"there is no study {name!r}: choose from {', '.join(studies.NAMES)}")
    return Path(studies.__file__).with_name(f"{name.replace('-', '_')}.py")


def _resized(size: dict[str, object], texts: list[str]) -> dict[str, object]:
    """A size is a count, or a tuple of them."""
    changed = dict(size)
    for key, value in assignments(texts).items():
        checks.choice("--set", key, size)
        several = isinstance(size[key], tuple)
        counts = tuple(value) if several and isinstance(value, list | tuple) else (value,)
        for count in counts:
            checks.count(key, count, least=int(size[key] != 0))
        changed[key] = counts if several else value
    return changed
