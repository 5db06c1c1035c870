"""A column as its distinct texts, so that each is read once; and the spellings of a missing one."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jreg.reading.blocks import Block

BLANKS = ("", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "#n/a", "?", r"\n")
"""Missing in any column."""

GAPS = (*BLANKS, "-", "--", "—", ".", "missing", "#value!", "#div/0!", "#ref!", "#num!")
"""Missing too, except as a target's label."""

NOTHINGS = (*GAPS, "none", "nil", "unknown")
"""Missing too, among numbers or dates."""

TRUTHS = dict.fromkeys(("true", "yes", "t", "y", "1"), "1")
TRUTHS |= dict.fromkeys(("false", "no", "f", "n", "0"), "0")

_PLAINER = str.maketrans("’−‐‑–\0", "'---- ", "\u200b\u200e\u200f\ufeff")
_NUMERAL = re.compile(r"(-?)0*(\d+)(?:[.,]0{1,2}|[.,](\d{1,2}))?")


class Distinct(NamedTuple):
    """Row i of a column has `texts[codes[i]]`, which is tidy, and "" if it is missing."""

    codes: np.ndarray
    texts: list[str]
    written: list[str]  # likewise, with no change but to the outer spaces

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.texts))

    @property
    def filled(self) -> np.ndarray:
        return np.array(list(map(bool, self.texts)), bool)

    @property
    def keys(self) -> list[str]:
        return list(map(key, self.texts))

    def first(self, chosen: Any) -> int:
        """The first row that has one of the `chosen` texts."""
        return int(np.asarray(chosen)[self.codes].argmax())


def distinct(block: Block, name: str, missing: Iterable[str] = GAPS) -> Distinct:
    column = block.frame[name]
    if column.dtype == object:  # among objects, 1 and True would be one value
        column = column.astype("str")
    codes, values = pd.factorize(column)
    written = [str(value).strip() for value in values.tolist()]
    if (codes < 0).any():
        codes, written = np.where(codes < 0, len(written), codes), [*written, ""]
    spellings = set(missing)
    texts = ["" if text.lower() in spellings else text for text in map(tidy, written)]
    if own := {key(tidy(text)) for text in block.style.missing}:
        texts = ["" if key(text) in own else text for text in texts]
    return Distinct(codes, texts, written)


def tidy(text: str) -> str:
    """With one form for each accent and dash, single spaces, and no invisible marks."""
    if not text.isascii() or "\0" in text:
        text = unicodedata.normalize("NFKC", text).translate(_PLAINER)
    return " ".join(text.split())


def key(text: str) -> str:
    """What tells tidy texts apart as levels. 020, 20 and 20.0 are one, as are Paris and PARIS.

    In codes of one or two letters, such as the genotypes Aa and AA, the case counts.
    """
    if numeral := _NUMERAL.fullmatch(text):
        return numeral[1] + numeral[2] + (f".{numeral[3]}" if numeral[3] else "")
    return text.lower() if len(text) > 2 or text.lower() == "no" else text


def lookup(keys: Iterable[str], levels: Sequence[str]) -> np.ndarray:
    """The place of each key among `levels`, or -1. Failing all else, letter case is ignored."""
    places = {level: place for place, level in enumerate(levels)}
    short = [level for level in levels if len(level) <= 2]
    counts = Counter(map(str.lower, short))
    alike = {level.lower(): places[level] for level in short if counts[level.lower()] == 1}
    return np.array([places.get(own, alike.get(own.lower(), -1)) for own in keys], int)


def tally(keys: Iterable[str], counts: Iterable[int]) -> dict[str, int]:
    """Each key's total, largest first. Ties are in the keys' order, never in the rows'."""
    totals = Counter[str]()
    for own, count in zip(keys, counts, strict=True):
        totals[own] += int(count)
    return dict(sorted(totals.items(), key=lambda item: (-item[1], item[0])))
