"""Any table as blocks of rows: a CSV, TSV, Parquet or Excel file, a frame or an array."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import python_calamine
lazy from pyarrow import parquet

from jreg import checks
from jreg.reading import grids, numbers
from jreg.reading.blocks import Block, Style, named

MAX_COLUMNS = 5_000
_BLOCK_CELLS, _BLOCK_ROWS = 1_000_000, 32_768
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TOTAL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)


def blocks(table: Any, wanted: Sequence[str], style: Style) -> Iterator[Block]:
    """One or more blocks, each of bounded size. In a file, the `wanted` names find the header."""
    if not isinstance(table, str | os.PathLike):
        whole = of_frame(table, style)
        step = _rows_at_once(whole.names)
        yield from (whole.take(slice(at, at + step)) for at in range(0, len(whole) or 1, step))
        return
    path = Path(table)
    path.open("rb").close()  # for the usual errors about paths
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            yield from _of_parquet(path, style)
        else:
            read = grids.of_workbook if path.suffix.lower() in _WORKBOOKS else grids.of_text
            yield from _of_grid(read(path, wanted, style), style)
    except (pa.ArrowException, python_calamine.CalamineError) as error:
        raise ValueError(f"{path} cannot be read as a {path.suffix} file: {error}") from None


def whole(table: Any, wanted: Sequence[str], style: Style) -> Block:
    """All of a table's rows. A column that it lacks is found out before they are read."""
    if not isinstance(table, str | os.PathLike):
        return of_frame(table, style)
    parts = blocks(table, wanted, style)
    first = next(parts)
    first.find(wanted)
    return dataclasses.replace(first, frame=pd.concat([first.frame, *(p.frame for p in parts)]))


def of_frame(table: Any, style: Style) -> Block:
    """A pandas, Polars or Arrow table, or a 2-D array, whose columns are x0, x1 and so on."""
    if hasattr(table, "to_pandas"):
        table = table.to_pandas()
    if not isinstance(table, pd.DataFrame | dict):
        array = table if isinstance(table, np.ndarray) else np.array(table, object)
        if array.ndim != 2:
            raise ValueError(f"a table has rows and columns, but this has shape {array.shape}")
        table = pd.DataFrame(array, copy=False).add_prefix("x")
    frame = pd.DataFrame(table)
    _rows_at_once(frame.columns)
    frame = frame.set_axis(named(frame.columns), axis=1).reset_index(drop=True)
    return Block(frame, style)


def _of_parquet(path: Path, style: Style) -> Iterator[Block]:
    with parquet.ParquetFile(path) as file:
        schema, start = file.schema_arrow, 1
        batches = file.iter_batches(_rows_at_once(schema.names))
        for batch in batches if file.metadata.num_rows else [schema.empty_table()]:
            # Whole numbers with gaps would become floats, which spoils long identifiers.
            exact = {kind: pd.ArrowDtype(kind) for kind in (pa.int64(), pa.uint64())}
            block = of_frame(batch.to_pandas(ignore_metadata=True, types_mapper=exact.get), style)
            block.frame.index += start
            start += len(block)
            yield block


def _of_grid(grid: grids.Grid, style: Style) -> Iterator[Block]:
    names, rows = named(grid.header), _without_total(grid.rows, grid.unit)
    step, decimal = _rows_at_once(names), None
    for count in itertools.count():
        part = list(itertools.islice(rows, step))
        if count and not part:
            return
        cells = pa.array([cell for _, row in part for cell in row], pa.large_string())
        columns = [cells.take(np.arange(at, len(cells), len(names))) for at in range(len(names))]
        frame = pd.DataFrame(dict(enumerate(pd.array(c, "str") for c in columns)))
        frame = frame.set_axis(names, axis=1).set_axis([number for number, _ in part])
        if not count:
            # Semicolons and tabs are also the separators of those who write decimal commas.
            usual = "point" if grid.separator in (",", None) else None
            decimal = numbers.decimal_mark(cells) or usual
        yield Block(frame, style, grid.unit, decimal)


def _without_total(rows: Iterator[grids.Row], unit: str) -> Iterator[grids.Row]:
    """The rows, less a last one of totals. A word that starts other rows too is only a value."""
    last, usual = None, False
    for row in rows:
        if last:
            usual = usual or _is_total(last[1])
            yield last
        last = row
    if last and (usual or not _is_total(last[1])):
        yield last
    elif last:
        checks.notice(f"{unit} {last[0]} holds totals, and is left out")


def _is_total(cells: list[str]) -> bool:
    return bool(_TOTAL.fullmatch(next(filter(str.strip, cells))))


def _rows_at_once(names: Sequence[Any]) -> int:
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"{len(names):,} columns is past the limit of {MAX_COLUMNS:,}")
    return min(_BLOCK_CELLS // max(len(names), 1), _BLOCK_ROWS)
