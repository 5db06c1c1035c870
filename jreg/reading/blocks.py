"""Some rows of a table, with what is needed to read their cells and to say where a fault is."""

import dataclasses
import difflib
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd

from jreg import checks

_SHOWN_NAMES = 12


@dataclasses.dataclass(frozen=True)
class Style:
    """How a table is written, where its cells can't tell.

    Attributes:
        encoding: of a text file that has no byte-order mark.
        sheet: of a workbook. Default: the one that has the wanted columns.
        decimal: "point" or "comma", for numbers such as 1,234.
        dates: "day-first" or "month-first", for dates such as 01/02/2024.
        missing: further spellings of a missing value.
    """

    encoding: str = "utf-8"
    sheet: str | None = None
    decimal: str | None = None
    dates: str | None = None
    missing: Sequence[str] = ()

    def __post_init__(self) -> None:
        checks.choice("decimal", self.decimal or "point", ("point", "comma"))
        checks.choice("dates", self.dates or "day-first", ("day-first", "month-first"))
        object.__setattr__(self, "missing", tuple(map(str, listed(self.missing))))


@dataclasses.dataclass(frozen=True)
class Block:
    """`frame` has text for its column names, and its index numbers the rows as their source does.

    Attributes:
        unit: what the index counts, such as "line".
        decimal: the decimal mark that the table as a whole seems to use, if any.
    """

    frame: pd.DataFrame
    style: Style
    unit: str = "row"
    decimal: str | None = "point"

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def names(self) -> list[str]:
        return list(self.frame.columns)

    def take(self, rows: Any) -> Block:
        return dataclasses.replace(self, frame=self.frame.iloc[rows])

    def fault(self, name: str, place: int, problem: str) -> ValueError:
        """An error about the cell of column `name` in the block's row number `place`."""
        cell = str(self.frame[name].iloc[place])[:60]
        where = f"{self.unit} {self.frame.index[place]}"
        return ValueError(f"column {name!r} has {cell!r} in {where}, {problem}")

    def find(self, wanted: Iterable[str]) -> list[str]:
        """The names that the table has for these columns. Case and spacing may differ."""
        wanted = list(wanted)
        found = match(wanted, self.names)
        if absent := [name for name in wanted if name not in found]:
            spare = [name for name in self.names if name not in found.values()]
            near = difflib.get_close_matches(absent[0], spare, 1)
            hint = f"did you mean {near[0]!r}?" if near else f"it has {quoted(self.names)}"
            raise ValueError(f"the table has no column {quoted(absent)}: {hint}")
        return [found[name] for name in wanted]


def match(wanted: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Pair names off: equal ones first, then those that differ in case, then in punctuation."""
    found: dict[str, str] = {}
    forms: list[Callable[[str], str]] = [str, _folded, bare]
    for form in forms:
        taken, candidates = set(found.values()), dict[str, list[str]]()
        for name in names:
            if name not in taken:
                candidates.setdefault(form(name), []).append(name)
        for name in wanted:
            if name not in found and (same := candidates.pop(form(name), None)):
                if len(same) > 1:
                    raise ValueError(
                        f"{quoted(same)} could each be the column {name!r}: rename one"
                    )
                found[name] = same[0]
    return found


def bare(name: str) -> str:
    """A name without case, spacing or brackets."""
    return re.sub(r"[\s_.()\[\]-]+", "", _folded(name)) or name


def named(header: Iterable[Any]) -> list[str]:
    """Column names as text. One that is blank is named for its place."""
    names = (" ".join(unicodedata.normalize("NFC", str(name)).split()) for name in header)
    return [name or f"column {place}" for place, name in enumerate(names, 1)]


def quoted(names: Sequence[str]) -> str:
    """Users' names or labels for a message."""
    more = f" and {len(names) - _SHOWN_NAMES:,} more" if len(names) > _SHOWN_NAMES else ""
    return ", ".join(repr(name[:60]) for name in names[:_SHOWN_NAMES]) + more


def listed(values: Any) -> list[Any]:
    """None, one value or several, as a list."""
    if values is None:
        return []
    return list(values) if pd.api.types.is_list_like(values) else [values]


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
