"""Cells as dates, in days since 1970. A time with a zone is taken in UTC."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from jreg.reading import cells
from jreg.reading.blocks import Block

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"(?:,?[ T]\d{1,2}:\d\d.*)?"
_YEAR_FIRST = r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|(?:19|20)\d\d-(?:0\d|1[0-2])"
_COMPACT = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_YEAR_LAST = r"(\d{1,2})([-/.])(\d{1,2})[-/.](?:\d{4}|\d\d)"
_NAMED = (
    rf"(?:[a-z]+day,? |[a-z]{{3}}, )?(?:\d{{1,2}}(?:st|nd|rd|th|\.)?[ -]{_MONTH},?[ -]\d{{2,4}}"
    rf"|{_MONTH} (?:\d{{1,2}}(?:st|nd|rd|th)?,? )?\d{{4}})"
)
_ANY = re.compile(rf"(?:{_YEAR_FIRST}|{_COMPACT}|{_YEAR_LAST}|{_NAMED}){_TIME}", re.IGNORECASE)
_SAMPLE = 1000


class Reading(NamedTuple):
    days: np.ndarray  # NaN where a cell is missing
    order: str | None  # "day-first" or "month-first", if the cells needed one


def are_dates(block: Block, name: str) -> bool:
    """Whether most of the filled cells look like dates."""
    if block.frame[name].dtype.kind == "M":
        return True
    found = cells.distinct(block, name, cells.NOTHINGS)
    places = np.flatnonzero(found.filled)[:_SAMPLE]
    dated = [bool(_ANY.fullmatch(cells.key(found.texts[place]))) for place in places]
    return bool(dated and np.average(dated, weights=found.counts[places]) > 0.8)


def read(block: Block, name: str, order: str | None = None) -> Reading:
    """`order` is that to assume for 01/02/2024, if no other cell shows it."""
    if block.frame[name].dtype.kind == "M":
        return Reading(_days(pd.to_datetime(block.frame[name], utc=True)), None)
    found = cells.distinct(block, name, cells.NOTHINGS)
    texts = pd.Series(
        [key.upper() if _ANY.fullmatch(key) else None for key in found.keys], dtype=object
    )
    days = _days(pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce"))
    rest = texts[np.isnan(days)].dropna()
    parts = rest.str.extract(f"^{_YEAR_LAST}").dropna()
    order = _order(block, name, found, parts, order) if len(parts) else None
    for day_first, own in rest.groupby(rest.index.isin(parts.index) & (order == "day-first")):
        parsed = pd.to_datetime(own, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
        days[own.index] = _days(parsed)
    if (wrong := np.isnan(days) & found.filled).any():
        problem = "which is not a date such as 2024-01-31: correct it, or name it with --missing"
        raise block.fault(name, found.first(wrong), problem)
    return Reading(days[found.codes], order)


def _order(
    block: Block, name: str, found: cells.Distinct, parts: pd.DataFrame, usual: str | None
) -> str | None:
    def fault(chosen: pd.Series, problem: str) -> ValueError:
        marked = np.isin(range(len(found.texts)), parts.index[chosen])
        return block.fault(name, found.first(marked), problem)

    first, second = parts[0].astype(int), parts[2].astype(int)
    shown = "day-first" if (first > 12).any() else "month-first" if (second > 12).any() else None
    order = block.style.dates or shown or ("day-first" if (parts[1] == ".").all() else usual)
    if order is None and (first != second).any():
        problem = "where the day or the month may be first: give --dates day-first or month-first"
        raise fault(first != second, problem)
    if (unfit := (second if order == "day-first" else first) > 12).any():
        raise fault(unfit, f"which is not {order} like the column's other dates")
    return order


def _days(stamps: pd.Series) -> np.ndarray:
    since = stamps.dt.tz_localize(None).to_numpy().astype("datetime64[ms]") - np.datetime64(0, "ms")
    return since / np.timedelta64(1, "D")
