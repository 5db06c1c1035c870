"""Writing tables that are safe to open in a spreadsheet."""

from typing import Any

import pandas as pd


def to_csv(table: pd.DataFrame, header: bool = True) -> bytes:
    """The table as CSV. Text that a spreadsheet would run as a formula gets a leading quote."""
    safe = table.copy(deep=False)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        safe[name] = table[name].map(_as_text)
    return safe.rename(columns=_as_text).to_csv(index=False, header=header).encode()


def _as_text(cell: Any) -> Any:
    if not isinstance(cell, str) or not cell.lstrip().startswith(("=", "+", "-", "@")):
        return cell
    return cell if cell[1:].replace(".", "", 1).isdecimal() and cell[0] in "+-" else f"'{cell}"
