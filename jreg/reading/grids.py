"""Text files and sheets as numbered rows of text, and finding the table in them."""

import csv
import datetime
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import python_calamine
import webencodings

from jreg.reading.blocks import Style, bare, quoted

Row = tuple[int, list[str]]  # its number in the file, and its cells

_HEAD, _HEAD_CELLS = 100, 20_000  # the rows, and cells, among which the header is sought
_SEPARATORS = ",;\t|"
_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


class Grid(NamedTuple):
    header: list[str]
    rows: Iterator[Row]  # each as wide as the header
    unit: str
    separator: str | None = None


def of_text(path: Path, wanted: Sequence[str], style: Style) -> Grid:
    """The separator and the header are those with which most of the `wanted` columns appear."""
    lines = _lines(path, style.encoding)
    head = list(itertools.islice(lines, _HEAD))

    def merit(separator: str) -> tuple[int, ...]:
        # Line by line, so that a wrong separator can't open a quote that swallows the rest.
        rows = (next(csv.reader([line[:100_000]], delimiter=separator), []) for line in head)
        return _header(list(rows), wanted)[0]

    separator = max(_SEPARATORS, key=merit)
    rows = _parsed(itertools.chain(head, lines), separator)
    return _grid(rows, wanted, "line")._replace(separator=separator)


def of_workbook(path: Path, wanted: Sequence[str], style: Style) -> Grid:
    """The sheet is the one that has most of the `wanted` columns."""

    def rows(sheet: Any) -> Iterator[Row]:
        for number, cells in enumerate(sheet.iter_rows() if sheet.height else (), 1):
            yield number, list(map(_text, cells))

    with open(path, "rb") as file:
        book = python_calamine.CalamineWorkbook.from_filelike(file)
    if style.sheet not in (None, *book.sheet_names):
        raise ValueError(f"there is no sheet {style.sheet!r}, only {quoted(book.sheet_names)}")
    names = [style.sheet] if style.sheet else book.sheet_names
    sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    merits = {
        name: _header([cells for _, cells in itertools.islice(rows(sheet), _HEAD)], wanted)[0]
        for name, sheet in sheets.items()
    }
    best = max(merits, key=merits.__getitem__)
    found, width = merits[best]
    rivals = [name for name, (own, cells) in merits.items() if own == found and 2 * cells > width]
    if found and len(rivals) > 1:
        raise ValueError(f"the sheets {quoted(rivals)} could each be the table: give --sheet")
    return _grid(rows(sheets[best]), wanted, "row")


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with pa.input_stream(path) as stream:
        codec = webencodings.decode(stream.read(4), encoding)[1].codec_info.name  # a mark decides
    with io.TextIOWrapper(pa.input_stream(path), codec, newline="") as file:
        try:
            yield file.readline().removeprefix("\ufeff")
            yield from file
        except UnicodeError:
            raise ValueError(
                f"{path} is not {codec} text: save it as CSV UTF-8, or give its --encoding "
                "(Excel in western Europe and the Americas writes windows-1252)"
            ) from None


def _parsed(lines: Iterable[str], separator: str) -> Iterator[Row]:
    ended = "\0"  # comes back as a row of its own, unless a quote was left open
    reader = csv.reader(itertools.chain(lines, [ended]), delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            if cells == [ended]:
                return
            if cells and cells[-1].endswith(f"\n{ended}"):
                break
            yield start, cells
            start = reader.line_num + 1
    except csv.Error:  # a cell past the module's limit of 131,072 characters
        pass
    raise ValueError(f"a quote at line {start} is never closed, or its cell is too long")


def _header(rows: Sequence[list[str]], wanted: Sequence[str]) -> tuple[tuple[int, int], int]:
    """How many wanted names and filled cells the likeliest header has, and its place."""
    names = set(map(bare, wanted))
    rows = rows[: max(8, _HEAD_CELLS // max([1, *map(len, rows)]))]
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    found = [len(names.intersection(map(bare, cells))) for cells in rows]
    # A title or a note may name a column too, but is narrower than the table.
    wide = 0.7 * max(filled, default=0)
    place = max(range(len(rows)), key=lambda at: (found[at], filled[at] >= wide), default=0)
    return ((found[place], filled[place]) if rows else (0, 0)), place


def _grid(rows: Iterator[Row], wanted: Sequence[str], unit: str) -> Grid:
    head = list(itertools.islice(rows, _HEAD))
    (_, filled), place = _header([cells for _, cells in head], wanted)
    if not filled:
        raise ValueError("the file is empty")
    header = head[place][1]
    width = max(at for at, name in enumerate(header, 1) if name.strip())

    def body() -> Iterator[Row]:
        for number, cells in itertools.chain(head[place + 1 :], rows):
            if not any(map(str.strip, cells)):
                continue
            if len(cells) < width or any(map(str.strip, cells[len(header) :])):
                if cells[0].startswith(("#", "```")) and len(cells) < width:
                    continue
                raise ValueError(
                    f"{unit} {number} has {len(cells)} cells, but the header in {unit} "
                    f"{head[place][0]} has {len(header)}: look for a stray separator or quote"
                )
            yield number, cells if len(cells) == len(header) else [*cells, *blank][: len(header)]

    blank = [""] * len(header)
    return Grid(header, body(), unit)


def _text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16:
        return str(int(cell))
    if isinstance(cell, float):  # a true number must not look like thousands
        return f"{cell}0" if _GROUPED.fullmatch(str(cell)) else str(cell)
    if isinstance(cell, datetime.timedelta):
        return str(cell / datetime.timedelta(hours=1))
    return str(cell)
