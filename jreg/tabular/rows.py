"""From a user's table and the columns' roles to the rows that train."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jreg import checks
from jreg.columns import schema, targets
from jreg.columns.schema import Schema
from jreg.reading import cells, dates, numbers
from jreg.reading.blocks import Block, quoted
from jreg.tabular import leaks

MAX_TARGETS, MAX_OUTPUTS = 100, 5_000
LEAST_ROWS = 4
_FEW_ROWS = 100


@dataclasses.dataclass(frozen=True)
class Roles:
    """The columns that `fit` was told of, under the names that the user gave."""

    targets: Sequence[str]
    drop: Sequence[str]
    keep: Sequence[str]
    weight: Sequence[str]  # these three have one name or none
    group: Sequence[str]
    time: Sequence[str]
    read: Mapping[str, str]

    def __post_init__(self) -> None:
        if not 1 <= len(self.targets) <= MAX_TARGETS:
            raise ValueError(f"name 1 to {MAX_TARGETS} targets, not {len(self.targets):,}")
        if max(map(len, (self.weight, self.group, self.time))) > 1:
            raise ValueError("weight, group and time each take one column")

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for names in vars(self).values() for name in names))

    def within(self, block: Block) -> Roles:
        """The same, under the names that the table has."""
        own = {name: block.find([name])[0] for name in self.names}
        lists: Any = {role: [own[name] for name in names] for role, names in vars(self).items()}
        found = Roles(**{**lists, "read": {own[n]: kind for n, kind in self.read.items()}})
        uses = Counter(name for role, names in lists.items() if role != "keep" for name in names)
        if clashes := [name for name in found.targets if uses[name] > 1]:
            raise ValueError(f"the target {quoted(clashes)} is named twice, or has another role")
        return found


class Rows(NamedTuple):
    schema: Schema
    x: np.ndarray  # [row, slot]
    y: np.ndarray  # [row, target], in the targets' own units
    weight: np.ndarray  # with mean 1
    groups: np.ndarray | None
    times: np.ndarray | None
    slots: dict[str, list[int]]  # of each feature
    keep: list[str]
    notes: list[str]


def prepare(block: Block, roles: Roles, task: str | None) -> Rows:
    """Leave out the rows that cannot train, learn the schema from the rest, and encode them.

    This uses up the block, though not the table that it came from.
    """
    checks.choice("task", task or "regression", targets.TASKS)
    roles = roles.within(block)
    schema.check_names(block.names)
    if not len(block):
        raise ValueError("the table has a header, but no rows")
    tasks = {name: task or targets.task_of(block, name) for name in roles.targets}
    weight = weights(block, roles.weight)
    unlabelled = np.any([targets.is_missing(block, *pair) for pair in tasks.items()], 0)
    left_out = {"no target": unlabelled, "a weight of 0": (weight == 0) & ~unlabelled}
    notes = [f"Rows with {why}, left out: {r.sum():,}." for why, r in left_out.items() if r.any()]
    if not (usable := ~unlabelled & (weight > 0)).all():
        block, weight = _only(block, usable), weight[usable]
    if len(block) <= _FEW_ROWS:
        block, weight = _merged(block, weight, roles)
    if len(block) < LEAST_ROWS:
        raise ValueError(
            f"training needs {LEAST_ROWS} rows that have a target and a weight above "
            f"zero, but the table has {len(block)} sample{'s' * (len(block) != 1)}"
        )

    unused = {
        "dropped": roles.drop,
        "kept": roles.keep,
        "weight": roles.weight,
        "group": roles.group,
    }
    reasons = {name: why for why, names in unused.items() for name in names if name not in tasks}
    groups = _groups(block, *roles.group) if roles.group else None
    times = _times(block, *roles.time) if roles.time else None
    found, block = Schema.of(block, tasks, reasons, roles.read)
    if (outputs := len(tasks) * max(t.classes for t in found.targets)) > MAX_OUTPUTS:
        raise ValueError(f"{outputs:,} targets × classes is past the limit of {MAX_OUTPUTS:,}")
    x, y = found.inputs(block)[0], found.outputs(block)
    notes += leaks.find(found, block, y)
    slots, weight = found.slots_of(block), weight / weight.mean()
    # With few rows the folds matter much, so the rows' order is given no say in them.
    order = np.lexsort(np.hstack([x, y]).T) if len(x) <= _FEW_ROWS else slice(None)
    groups, times = (None if own is None else own[order] for own in (groups, times))
    return Rows(
        found, x[order], y[order], weight[order], groups, times, slots, list(roles.keep), notes
    )


def weights(block: Block, names: Sequence[str]) -> np.ndarray:
    """The column of weights, if one is named, and otherwise ones."""
    if not names:
        return np.ones(len(block))
    values = numbers.read(block, names[0])
    if (wrong := ~(values >= 0)).any():
        raise block.fault(names[0], int(wrong.argmax()), "but a weight is a number from 0 up")
    return values


def _only(block: Block, rows: np.ndarray) -> Block:
    """Moves the rows a column at a time, so that a large file's text is never held twice."""
    kept = {name: block.frame.pop(name)[rows] for name in block.names}
    return dataclasses.replace(block, frame=pd.DataFrame(kept, copy=False))


def _groups(block: Block, name: str) -> np.ndarray:
    found = cells.distinct(block, name, ("",))
    if (blank := ~found.filled).any():
        raise block.fault(name, found.first(blank), "but each row needs a group")
    return np.unique(np.array(found.keys, object), return_inverse=True)[1][found.codes]


def _times(block: Block, name: str) -> np.ndarray:
    dated = dates.are_dates(block, name)
    values = dates.read(block, name).days if dated else numbers.read(block, name)
    if np.isnan(values).any():
        raise block.fault(name, int(np.isnan(values).argmax()), "but each row needs a time")
    return values


def _merged(block: Block, weight: np.ndarray, roles: Roles) -> tuple[Block, np.ndarray]:
    """Copies of a row as one row with their total weight.

    Among so few rows, a copy in a held-out fold would decide its score. Where equal inputs have
    unequal targets, though, or little is left, the copies are separate observations.
    """

    def kinds(without: Sequence[str]) -> Any:
        values = block.frame.drop(columns=list(without)).to_numpy(object).tolist()
        return np.unique(list(map(repr, values)), return_index=True, return_inverse=True)[1:]

    first, place = kinds(roles.weight)
    if len(first) < 2 * LEAST_ROWS or len(kinds([*roles.weight, *roles.targets])[0]) < len(first):
        return block, weight
    return block.take(np.sort(first)), np.bincount(place, weight)[np.argsort(first)]
