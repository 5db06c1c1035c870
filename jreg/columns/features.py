"""The kinds of input column. Each learns from the training rows, and then reads any rows alike.

A column fills slots of four sorts: an `amount` is a number, which the network embeds; a `flag` is
used as it is; a `code` is one of a few levels; and a `bag` holds tokens that each have a vector.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from jreg.reading import cells, dates, numbers
from jreg.reading.blocks import Block

WORDS = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # a Chinese character is a word
_KNOTS = 256
_LEAST_ROWS = {"code": 2, "bag": 5}  # a rarer level or word has no weights of its own
_MOST_TOKENS, _MOST_WORDS = 4096, 48  # in a vocabulary, and in a cell
_DATE_PARTS = ("days", "day of the year", "day of the month", "weekday", "hour")


class Slots(NamedTuple):
    """A column's values for some rows."""

    amounts: Sequence[tuple[np.ndarray, np.ndarray]] = ()  # the rank, and the scaled value
    flags: Sequence[np.ndarray] = ()
    codes: Sequence[tuple[np.ndarray, int]] = ()  # the level, or -1; and how many there are
    bags: Sequence[tuple[np.ndarray, int]] = ()  # likewise, as [row, token]
    unseen: int = 0  # the cells that training did not have


@dataclasses.dataclass
class Scale:
    """A number as its rank from 0 to 1, and as z / √(1 + z²/16) for its robust z-score.

    A missing one counts as the median, and has a flag if training had any.
    Source: Holzmüller, Grinsztajn and Steinwart 2024.
    """

    knots: list[float]
    ranks: list[float]
    median: float
    spread: float
    gaps: bool

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        known = values[~np.isnan(values)]
        knots, counts = np.unique(known, return_counts=True)
        # A value that most rows have would otherwise leave the others no room.
        shares = np.minimum(counts / len(known), 1 / 16)
        ranks = np.cumsum(shares) - shares / 2 - shares[0] / 2
        ranks /= ranks[-1] or 1
        kept = np.unique(np.searchsorted(ranks, np.linspace(0, ranks[-1], _KNOTS)))
        low, median, high = np.quantile(known, [0.25, 0.5, 0.75]).tolist()
        # Wild values must not squash the rest.
        deviation = known.clip(*np.quantile(known, [0.001, 0.999], method="nearest")).std()
        spread = max((high - low) / 1.35, deviation / 2) or knots[-1] - knots[0] or 1
        gaps = len(known) < len(values)
        return cls(knots[kept].tolist(), ranks[kept].tolist(), median, float(spread), gaps)

    def slots(self, values: np.ndarray) -> Slots:
        missing = np.isnan(values)
        values, flags = np.where(missing, self.median, values), [missing] * self.gaps
        rank = np.interp(values, self.knots, self.ranks)
        if len(self.knots) < 3:
            return Slots(flags=[rank - 0.5] * (len(self.knots) - 1) + flags)
        z = (values - self.median) / self.spread
        return Slots([(rank, z / np.hypot(1, z / 4))], flags)


@dataclasses.dataclass
class Number:
    kind: ClassVar[str] = "number"
    name: str
    scale: Scale
    decimal: str | None
    unit: str  # which its cells may end in

    @classmethod
    def of(cls, block: Block, name: str, unit: str) -> Self:
        scale = Scale.of(numbers.read(block, name))
        return cls(name, scale, block.style.decimal or block.decimal, unit)

    def slots(self, block: Block, name: str) -> Slots:
        return self.scale.slots(numbers.read(block, name, self.decimal, self.unit))

    def describe(self) -> str:
        return f"{self.scale.knots[0]:.8g} to {self.scale.knots[-1]:.8g} {self.unit}".strip()


@dataclasses.dataclass
class Date:
    """The time itself, and those parts of it that vary."""

    kind: ClassVar[str] = "date"
    name: str
    parts: dict[str, Scale]
    order: str | None

    @classmethod
    def of(cls, block: Block, name: str) -> Self:
        days, order = dates.read(block, name)
        parts = {part: Scale.of(values) for part, values in _calendar(days).items()}
        varying = {k: s for k, s in parts.items() if len(s.knots) > 1 or k == "days"}
        for part in varying.keys() - {"days"}:
            varying[part].gaps = False  # one flag is enough
        return cls(name, varying, order)

    def slots(self, block: Block, name: str) -> Slots:
        values = _calendar(dates.read(block, name, self.order).days)
        each = [scale.slots(values[part]) for part, scale in self.parts.items()]
        return Slots([a for s in each for a in s.amounts], [f for s in each for f in s.flags])

    def describe(self) -> str:
        first, *_, last = np.repeat(np.floor(self.parts["days"].knots), 2).astype("datetime64[D]")
        return f"{first} to {last}" + f", {self.order}" * bool(self.order)


@dataclasses.dataclass
class Category:
    """`levels` are in order of frequency, with "" for missing. The first `learned` have weights.

    Attributes:
        counts: for a many-valued column, whose levels have vectors, the rows of each level.
    """

    kind: ClassVar[str] = "category"
    name: str
    levels: list[str]
    learned: int
    counts: list[int] | None

    @classmethod
    def of(cls, block: Block, name: str, few: int) -> Self:
        """A column with more than a `few` levels that repeat is many-valued."""
        found = cells.distinct(block, name)
        totals = cells.tally(cls._keys(found), found.counts)
        counts = np.array(list(totals.values()))
        if (learned := int((counts >= _LEAST_ROWS["code"]).sum())) <= few:
            return cls(name, list(totals), max(learned, 1), None)
        learned = int(np.clip((counts >= _LEAST_ROWS["bag"]).sum(), 1, _MOST_TOKENS))
        return cls(name, list(totals), learned, counts.tolist())

    def slots(self, block: Block, name: str) -> Slots:
        found = cells.distinct(block, name)
        # Some programs read "None" as missing, and some write it for missing.
        *own, blank, none = cells.lookup([*self._keys(found), "", "none"], self.levels)
        nothing = np.array([text.lower() in cells.NOTHINGS for text in found.texts], bool)
        places = np.array(own, int)
        unseen = int(found.counts[(places < 0) & ~nothing].sum())
        places[(places < 0) & nothing] = none if blank < 0 else blank
        codes = np.where(places < self.learned, places, -1)[found.codes]
        if self.counts is None:
            return Slots(codes=[(codes, self.learned)], unseen=unseen)
        # How common a level is says something even of rare ones. A training row counted itself.
        common = np.log(np.append(self.counts, 1)[places]) / np.log(self.counts[0] + 1)
        return Slots(
            (), [2 * common[found.codes] - 1], (), [(codes[:, None], self.learned)], unseen
        )

    def describe(self) -> str:
        levels = [level[:20] for level in self.levels if level]
        return f"{len(levels):,} levels: {', '.join(levels[:3])}" + ", …" * (len(levels) > 3)

    @staticmethod
    def _keys(found: cells.Distinct) -> list[str]:
        return found.keys


@dataclasses.dataclass
class Boolean(Category):
    """A category for which yes, Y, TRUE and 1 are one level."""

    kind: ClassVar[str] = "boolean"

    def describe(self) -> str:
        return "yes or no"

    @staticmethod
    def _keys(found: cells.Distinct) -> list[str]:
        return [cells.TRUTHS.get(key.lower(), key) for key in found.keys]


@dataclasses.dataclass
class Text:
    """The length, and a bag of the first `width` distinct words that are among the usual ones."""

    kind: ClassVar[str] = "text"
    name: str
    words: list[str]
    width: int
    length: Scale

    @classmethod
    def of(cls, block: Block, name: str) -> Self:
        found = cells.distinct(block, name)
        rows = Counter[str]()
        for text, count in zip(found.texts, found.counts.tolist(), strict=True):
            rows.update(dict.fromkeys(_words(text), count))
        ranked = cells.tally(rows, rows.values())
        usual = [word for word, n in ranked.items() if n >= _LEAST_ROWS["bag"]][:_MOST_TOKENS]
        known = set(usual)
        longest = max(len(known.intersection(_words(text))) for text in found.texts[:20_000])
        return cls(name, usual, min(max(longest, 1), _MOST_WORDS), Scale.of(_lengths(found)))

    def slots(self, block: Block, name: str) -> Slots:
        found, places = cells.distinct(block, name), {w: at for at, w in enumerate(self.words)}
        bags = np.full((len(found.texts), self.width), -1, np.int16)
        for bag, text in zip(bags, found.texts, strict=True):
            tokens = [places[word] for word in _words(text) if word in places][: self.width]
            bag[: len(tokens)] = tokens
        filled = bags[found.codes], max(len(self.words), 1)
        return self.length.slots(_lengths(found))._replace(bags=[filled])

    def describe(self) -> str:
        return f"its length, and {len(self.words):,} words that recur"


Feature = Number | Date | Category | Text
KINDS: dict[str, Any] = {kind.kind: kind for kind in (Number, Date, Category, Boolean, Text)}


def stored(feature: Feature) -> dict[str, Any]:
    return {"kind": feature.kind, **dataclasses.asdict(feature)}


def restored(fields: dict[str, Any]) -> Feature:
    own: Any = fields | {
        name: Scale(**fields[name]) for name in ("scale", "length") if name in fields
    }
    if "parts" in own:
        own["parts"] = {part: Scale(**scale) for part, scale in own["parts"].items()}
    return KINDS[own.pop("kind")](**own)


def _calendar(days: np.ndarray) -> dict[str, np.ndarray]:
    stamps = pd.DatetimeIndex((days * 86_400).round().astype("datetime64[s]"))
    parts = (
        days,
        stamps.day_of_year,
        stamps.day,
        stamps.day_of_week,
        stamps.hour + stamps.minute / 60,
    )
    return {name: np.asarray(part, float) for name, part in zip(_DATE_PARTS, parts, strict=True)}


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(WORDS.findall(text[:2000].lower())))


def _lengths(found: cells.Distinct) -> np.ndarray:
    return np.array(list(map(len, found.texts)), float)[found.codes]
