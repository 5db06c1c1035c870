"""A table's schema: learned from the training rows, saved, and applied to every later table."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from jreg import checks
from jreg.columns import features, inference, targets
from jreg.columns.features import Feature, Slots
from jreg.columns.targets import Target
from jreg.reading import cells, numbers
from jreg.reading.blocks import Block, bare, quoted

_ONE_HOT_LEVELS, _ONE_HOT_TOTAL = 64, 1024  # more in a column, or in all, get vectors instead
_BLOCK_ROWS = 1 << 17


class Line(NamedTuple):
    """How one column was read, in words."""

    column: str
    read_as: str
    missing: int
    details: str


class Layout(NamedTuple):
    """A row of inputs is the amounts' ranks, their scaled values, the flags, codes and bags."""

    amounts: int
    flags: int
    levels: tuple[int, ...]  # of each code
    bags: tuple[tuple[int, int], ...]  # each one's width, and the size of its vocabulary

    @property
    def width(self) -> int:
        return 2 * self.amounts + self.flags + len(self.levels) + sum(w for w, _ in self.bags)


@dataclasses.dataclass
class Schema:
    """`features` are in the order of their names, so that of the columns doesn't matter.

    Attributes:
        lines: a line for every column of the training table, used or not.
        layout: the inputs' slots.
        missing: the user's own spellings of a missing value.
    """

    features: list[Feature]
    targets: list[Target]
    lines: list[Line]
    layout: Layout
    missing: list[str]

    @classmethod
    def of(
        cls,
        block: Block,
        tasks: Mapping[str, str],
        roles: Mapping[str, str],
        kinds: Mapping[str, str],
    ) -> tuple[Self, Block]:
        """The schema, and the block with its numbers parsed.

        `tasks` has the targets; `roles` says why some others are no input; `kinds` overrule.
        """
        for kind in kinds.values():
            checks.choice("the way to read a column", kind, features.KINDS)
        aims = [targets.BY_TASK[task].of(block, name) for name, task in tasks.items()]
        verdicts = {
            name: inference.Verdict(kinds[name]) if name in kinds else inference.infer(block, name)
            for name in block.names
            if name not in tasks and name not in roles
        }
        kinds = {name: v.kind for name, v in verdicts.items() if v.kind in features.KINDS}
        if not kinds:
            why = ", ".join(f"{n!r} ({v.kind})" for n, v in list(verdicts.items())[:8])
            raise ValueError(f"no column is left to predict from{': ' * bool(why)}{why}")
        parsed = {name: v.values for name, v in verdicts.items() if v.values is not None}
        frame = pd.DataFrame({**block.frame, **parsed}, block.frame.index, copy=False)
        block = dataclasses.replace(block, frame=frame)
        categories = Counter(kinds.values())["category"]
        few = int(np.clip(_ONE_HOT_TOTAL / max(categories, 1), 16, _ONE_HOT_LEVELS))
        fitted = {name: _fit(block, name, verdicts[name], few) for name in sorted(kinds, key=bare)}

        lines = {name: Line(name, role, 0, "") for name, role in roles.items()}
        lines |= {aim.name: Line(aim.name, "target", 0, aim.describe()) for aim in aims}
        for name, (kind, remark, *_) in verdicts.items():
            details = [fitted[name].describe(), remark] if name in fitted else ["left out"]
            gaps = _gaps(block, name, kind)
            lines[name] = Line(name, kind, gaps, "; ".join(filter(None, details)))
        row = block.take(slice(1))
        layout = _layout([feature.slots(row, name) for name, feature in fitted.items()])
        ordered = [lines[name] for name in block.names]
        return cls(list(fitted.values()), aims, ordered, layout, list(block.style.missing)), block

    @property
    def names(self) -> list[str]:
        """The columns that a later table must have."""
        return [feature.name for feature in self.features]

    @property
    def columns(self) -> pd.DataFrame:
        return pd.DataFrame(self.lines).set_index("column")

    def inputs(self, block: Block) -> tuple[np.ndarray, Counter[str]]:
        """The block's rows as [row, slot], and for each column its cells that are new."""
        names, unseen = block.find(self.names), Counter[str]()
        x = np.zeros((len(block), self.layout.width), np.float32)
        for start in range(0, len(block), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            part, filled = block.take(rows), _Filler(self.layout)
            for feature, name in zip(self.features, names, strict=True):
                slots = feature.slots(part, name)
                unseen[feature.name] += slots.unseen
                for place, values in filled.places(slots):
                    x[rows, place] = values
        return x, +unseen

    def outputs(self, block: Block) -> np.ndarray:
        """The targets in their own units, as [row, target], with NaN where one is missing."""
        names = block.find(target.name for target in self.targets)
        return np.stack([t.read(block, n) for t, n in zip(self.targets, names, strict=True)], 1)

    def encoded(self, y: np.ndarray) -> np.ndarray:
        """`outputs` as the network sees them."""
        return np.stack([t.encode(own) for t, own in zip(self.targets, y.T, strict=True)], 1)

    def slots_of(self, block: Block) -> dict[str, list[int]]:
        """The places that each feature fills, found from a block of training rows."""
        filled, row = _Filler(self.layout), block.take(slice(1))
        return {
            feature.name: [place for place, _ in filled.places(feature.slots(row, feature.name))]
            for feature in self.features
        }

    def stored(self) -> dict[str, Any]:
        return {
            "features": [features.stored(feature) for feature in self.features],
            "targets": [{"task": t.task, **dataclasses.asdict(t)} for t in self.targets],
            "lines": self.lines,
            "layout": self.layout,
            "missing": self.missing,
        }

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        amounts, flags, levels, bags = stored["layout"]
        return cls(
            [features.restored(fields) for fields in stored["features"]],
            [targets.BY_TASK[own.pop("task")](**own) for own in map(dict, stored["targets"])],
            [Line(*line) for line in stored["lines"]],
            Layout(amounts, flags, tuple(levels), tuple(map(tuple, bags))),
            stored["missing"],
        )


def check_names(names: Sequence[str]) -> None:
    """Refuse columns that a later table could not tell apart."""
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"more than one column is named {quoted(repeated)}: rename them")


class _Filler:
    """Hands out the places in a row of inputs, feature after feature."""

    def __init__(self, layout: Layout) -> None:
        starts = np.cumsum([0, layout.amounts, layout.amounts, layout.flags, len(layout.levels)])
        self._free = [iter(range(start, layout.width)) for start in starts]

    def places(self, slots: Slots) -> list[tuple[int, np.ndarray]]:
        sorts = (
            [rank for rank, _ in slots.amounts],
            [scaled for _, scaled in slots.amounts],
            slots.flags,
            [codes for codes, _ in slots.codes],
            [column for tokens, _ in slots.bags for column in tokens.T],
        )
        return [(next(f), v) for f, values in zip(self._free, sorts, strict=True) for v in values]


def _fit(block: Block, name: str, verdict: inference.Verdict, few: int) -> Feature:
    if _gaps(block, name, verdict.kind) == len(block):
        raise ValueError(f"column {name!r} is empty, so it cannot be read as a {verdict.kind}")
    more: dict[str, list[Any]] = {"number": [verdict.unit], "category": [few], "boolean": [few]}
    return features.KINDS[verdict.kind].of(block, name, *more.get(verdict.kind, []))


def _gaps(block: Block, name: str, kind: str) -> int:
    if kind == "number":
        return int(np.isnan(numbers.read(block, name)).sum())
    found = cells.distinct(block, name, cells.NOTHINGS if kind == "date" else cells.GAPS)
    return int(found.counts[~found.filled].sum())


def _layout(slots: Sequence[Slots]) -> Layout:
    return Layout(
        sum(len(own.amounts) for own in slots),
        sum(len(own.flags) for own in slots),
        tuple(levels for own in slots for _, levels in own.codes),
        tuple((tokens.shape[1], size) for own in slots for tokens, size in own.bags),
    )
