"""Cells as numbers: with either decimal mark, thousands, currencies, percentages or a clock."""

import math
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from jreg.reading import cells
from jreg.reading.blocks import Block

_EXPONENT = r"(?:[eE][-+]?\d+)?"
_POINT = re.compile(rf"(?:(?:\d+|[1-9]\d?\d?(?:,\d\d\d?)*,\d\d\d)(?:\.\d*)?|\.\d+){_EXPONENT}")
_COMMA = re.compile(rf"(?:(?:\d+|[1-9]\d?\d?(?:\.\d\d\d)+)(?:,\d*)?|,\d+){_EXPONENT}")
_DECORATION = re.compile(r" ?[$€£¥₹] ?|(?<=\d)[ '](?=\d\d\d\b)")
_SIGNED = re.compile(r"\((.+?)( ?%)?\)|([-+]?)(.+?)( ?%)?(-?)")
_CLOCK = re.compile(r"\d\d?:[0-5]\d(:[0-5]\d(\.\d+)?)?")
_WORDS = {"true": 1.0, "false": 0.0, "inf": math.inf, "infinity": math.inf}
_EVIDENCE = 200_000  # cells


class Reading(NamedTuple):
    """A column's numbers, which are NaN where a cell is missing or is `wrong`."""

    values: np.ndarray
    wrong: np.ndarray


def read(block: Block, name: str, decimal: str | None = None, unit: str = "") -> np.ndarray:
    """The column in float64, with NaN where it is missing. Any other cell is an error."""
    values, wrong = attempt(block, name, decimal, unit)
    if wrong.any():
        raise not_a_number(block, name, wrong)
    return values


def not_a_number(block: Block, name: str, wrong: np.ndarray, remedy: str = "") -> ValueError:
    more = f" (and {wrong.sum() - 1:,} more such cells)" if wrong.sum() > 1 else ""
    problem = f"which is not a number{more}: correct it, or name it with --missing{remedy}"
    return block.fault(name, int(wrong.argmax()), problem)


def attempt(block: Block, name: str, decimal: str | None = None, unit: str = "") -> Reading:
    """`decimal` is the mark that training had. A cell may end in the `unit`."""
    column, values, wrong = block.frame[name], None, np.zeros(len(block), bool)
    if column.dtype.kind == "c":
        raise ValueError(f"column {name!r} has complex numbers")
    if column.dtype.kind == "m":
        column = column / pd.Timedelta(hours=1)
    if column.dtype.kind in "fiub":
        values = column.to_numpy(float, na_value=np.nan)
    elif column.dtype == "str":
        values = _plain(pa.array(column), block.style.decimal or block.decimal)
    if values is None:
        found = cells.distinct(block, name, cells.NOTHINGS)
        each = _parsed(block, name, found, decimal, unit)
        values, wrong = each[found.codes], (np.isnan(each) & found.filled)[found.codes]
    if block.style.missing:
        codes = pd.to_numeric(list(block.style.missing), errors="coerce")
        values = np.where(np.isin(values, codes), np.nan, values)
    if (huge := abs(values) > 1e100).any() and not wrong.any():
        problem = "which is infinite or nearly: correct it, or name it with --missing"
        raise block.fault(name, int(huge.argmax()), problem)
    return Reading(values, wrong)


def decimal_mark(texts: pa.Array) -> str | None:
    """The mark of most of the cells that only one of the two can read, if there are any."""
    texts = compute.utf8_trim(texts[:_EVIDENCE], " -+%$€£()")
    point, comma = (
        compute.sum(compute.match_substring_regex(texts, f"^{form.pattern}$")).as_py() or 0
        for form in (_POINT, _COMMA)
    )
    return "point" if point > comma else "comma" if comma > point else None


def _plain(texts: pa.Array, mark: str | None) -> np.ndarray | None:
    """A quick way for most columns, which have only digits and the table's own decimal mark."""
    texts = compute.ascii_lower(compute.ascii_trim_whitespace(texts))
    if mark != "point" and compute.any(compute.match_substring(texts, ".")).as_py():
        return None
    texts = compute.if_else(compute.is_in(texts, pa.array(cells.NOTHINGS)), "nan", texts)
    try:
        given = compute.replace_substring(texts, ",", ".") if mark == "comma" else texts
        return given.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def _parsed(
    block: Block, name: str, found: cells.Distinct, decimal: str | None, unit: str
) -> np.ndarray:
    """Each distinct text's number, or NaN."""
    both = np.array([_both_ways(text.removesuffix(unit).strip()) for text in found.texts])
    point, comma = both.reshape(-1, 2).T
    lead = np.isnan(comma).sum() - np.isnan(point).sum()
    shown = "point" if lead > 0 else "comma" if lead < 0 else None
    mark = block.style.decimal or shown or block.decimal
    first, second = (comma, point) if (mark or decimal) == "comma" else (point, comma)
    # Another file's mark is trusted to mean decimals here too, but not the other to mean thousands.
    unclear = (abs(first) > abs(second)) | ((abs(first) < abs(second)) & (decimal is None))
    if not mark and unclear.any():
        problem = "where the mark may be for decimals or thousands: give --decimal point or comma"
        raise block.fault(name, found.first(unclear), problem)
    return np.asarray(np.where(np.isnan(first), second, first))


def _both_ways(text: str) -> tuple[float, float]:
    """The number if the decimal mark is a point, and if it is a comma. Either may be NaN."""
    if not (parts := _SIGNED.fullmatch(_DECORATION.sub("", text))):
        return math.nan, math.nan
    digits = parts[1] or parts[4]
    sign = -1 if parts[1] or "-" in (parts[3], parts[6]) else 1
    point = comma = _WORDS.get(digits.lower(), math.nan)
    if _CLOCK.fullmatch(digits):  # in hours
        point = comma = sum(float(part) / 60**at for at, part in enumerate(digits.split(":")))
    if _POINT.fullmatch(digits):
        point = float(digits.replace(",", ""))
    if _COMMA.fullmatch(digits):
        comma = float(digits.replace(".", "").replace(",", "."))
    divisor = 100 if parts[2] or parts[5] else 1
    return sign * point / divisor, sign * comma / divisor
