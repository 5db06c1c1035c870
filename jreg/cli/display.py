"""What the commands' output shares: the console, tables, a progress bar and notes."""

import contextlib
import warnings
from collections.abc import Callable, Container, Iterator
from typing import Any, TextIO

import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn
from rich.table import Table

from jreg.checks import Notice


def console(stderr: bool = False) -> Console:
    """A console that prints users' text as it is, and doesn't wrap what goes to a file."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 200
    return made


def table(cells: pd.DataFrame, left: Container[Any] = ()) -> None:
    """Print a table, without the characters that a terminal would obey."""
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for title in cells:
        drawn.add_column(title, justify="left" if title in left else "right", overflow="fold")
    for row in cells.itertuples(index=False):
        drawn.add_row(*map(printable, map(str, row)))
    console().print(drawn)


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


@contextlib.contextmanager
def progress(overview: str = "", doing: str = "Training") -> Iterator[Callable[[int, int], None]]:
    """A callback for `fit`. The bar appears on its first call, once the input has been checked."""
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console(stderr=True))
    task = bar.add_task("Compiling", start=False)

    def update(done: int, total: int) -> None:
        if not bar.live.is_started:
            console().print(overview)
            bar.start()
            bar.start_task(task)
        bar.update(task, completed=done, total=total, description=doing if done else None)

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()


@contextlib.contextmanager
def notices(file: TextIO) -> Iterator[None]:
    """Print warnings as notes, once each, when the work is done."""
    with warnings.catch_warnings(record=True, action="always", category=Notice) as caught:
        yield
    for text in dict.fromkeys(str(notice.message) for notice in caught):
        print(f"Note: {text}", file=file)
