"""Telling what a column holds, from its training rows. docs/table-files.md has the rules."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from jreg.columns.features import WORDS
from jreg.reading import cells, dates, numbers
from jreg.reading.blocks import Block

_IDENTIFYING = re.compile(
    r"(^|[\W_])(u?u?id|idx|index|key|pid|row ?(names?|num(ber)?)?|unnamed|serial)($|[\W_])"
    r"|(?-i:[a-z]I[dD])$",
    re.IGNORECASE,
)
_TEMPORAL = re.compile(r"year|month|week|day|hour|time|date|period|step|^[tx]?\d*$", re.IGNORECASE)
_DATED = re.compile(r"date|day|time|dt|dob|datum|fecha", re.IGNORECASE)
_CODE = re.compile(r"\s*[A-Z\d-]+\s*")
_MEASURE = re.compile(r"[-+]?[\d.,]+ ?([^\W\d][\w/]*|°[CF]?)")
_ENOUGH_ROWS = 30  # for values that are all different to mean anything


class Verdict(NamedTuple):
    kind: str  # one of `features.KINDS`, or why the column is left out
    remark: str = ""
    values: np.ndarray | None = None  # of a number, so that it is parsed only once
    unit: str = ""


def infer(block: Block, name: str) -> Verdict:
    column = block.frame[name]
    if column.dtype.kind in "fmc":
        return _numeric(block, name, numbers.read(block, name))
    sample = block.take(slice(None, None, len(block) // 2000 + 1)) if len(block) > 4000 else block
    texts = cells.distinct(sample, name).texts
    digits = all(map(str.isdecimal, filter(None, texts)))  # 20240131 is a date only by its name
    if (not digits or _DATED.search(name)) and dates.are_dates(sample, name):
        return _unless_constant(dates.read(block, name).days, "date")
    coded = digits and are_codes(texts)
    truths = not digits and all(text.lower() in cells.TRUTHS for text in texts if text)
    if coded or truths or column.dtype == "category":
        return _textual(block, name, "codes with leading zeros" * coded)
    unit = _unit(texts)
    values, wrong = numbers.attempt(block, name, unit=unit)
    if not wrong.any():
        return _numeric(block, name, values)._replace(unit=unit)
    if is_mistyped(block, name, values, wrong):
        raise numbers.not_a_number(block, name, wrong, f", or give --read '{name}=category'")
    share = 1 - wrong.sum() / (wrong | ~np.isnan(values)).sum()
    return _textual(
        block, name, f"though {share:.0%} of its cells are numbers" if share > 0.5 else ""
    )


def are_codes(texts: list[str]) -> bool:
    """Whether some of these texts are whole numbers with leading zeros."""
    return any(len(text) > 1 and text[0] == "0" and text.isdecimal() for text in texts)


def is_mistyped(block: Block, name: str, values: np.ndarray, wrong: np.ndarray) -> bool:
    """Whether a column is numbers with some faults, not levels of which some look like numbers."""
    known = values[~np.isnan(values)]
    if len(known) <= wrong.sum():
        return False
    words = set(block.frame[name][wrong].astype("str"))
    if len(words) > 10 and not (known % 1).any() and all(map(_CODE.fullmatch, words)):
        return False
    measured = len(np.unique(known)) > 20 and len(words) <= 5  # such as "<0.5", however often
    return bool(wrong.sum() <= max(2, 0.02 * len(known)) or measured)


def _unit(texts: list[str]) -> str:
    """The unit that most of these texts end in, as "kg" in "12.5 kg", if there is one."""
    units = Counter(found[1] for found in map(_MEASURE.fullmatch, texts) if found)
    return next((unit for unit, count in units.items() if count > max(5, 0.8 * len(texts))), "")


def _numeric(block: Block, name: str, values: np.ndarray) -> Verdict:
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) == len(values) >= _ENOUGH_ROWS and not (distinct % 1).any():
        counts_rows = distinct[0] >= 0 and distinct[-1] - distinct[0] < 1.5 * len(values)
        counts_rows &= distinct[0] < 10 or (np.diff(values) == 1).all()
        if _IDENTIFYING.search(name) or (counts_rows and not _TEMPORAL.search(name)):
            return Verdict("identifier")
    refers = _IDENTIFYING.search(name) and name.lower().endswith("id")
    if refers and len(distinct) > 2 and not (distinct % 1).any():
        return _textual(block, name, "by its name")
    return _unless_constant(values, "number")._replace(values=values)


def _unless_constant(values: np.ndarray, kind: str) -> Verdict:
    if np.isnan(values).all():
        return Verdict("empty")
    return Verdict("constant" if (values == values[0]).all() else kind)


def _textual(block: Block, name: str, remark: str) -> Verdict:
    found = cells.distinct(block, name)
    levels, rows = set(found.keys), found.counts[found.filled].sum()
    if len(levels) == 1:
        return Verdict("constant" if rows else "empty")
    levels.discard("")
    # F, T and N together are more likely the codes of something else.
    letters = {level.lower() for level in levels if len(level) == 1 and level.isalpha()}
    if all(level.lower() in cells.TRUTHS for level in levels) and not {"f", "n"} <= letters:
        return Verdict("boolean")
    words = np.array([len(WORDS.findall(text[:200])) for text in found.texts])
    spaced = any(" " in text or not text.isascii() for text in found.texts)
    if (
        rows >= _ENOUGH_ROWS
        and len(levels) > 0.3 * rows
        and spaced
        and words @ found.counts >= 2 * rows
    ):
        return Verdict("text")
    if rows >= _ENOUGH_ROWS and len(levels) > 0.95 * rows:
        return Verdict("identifier")
    return Verdict("category", remark)
