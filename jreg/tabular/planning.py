"""The networks' size, their settings and how long they train, from the table's size alone."""

import dataclasses
import math
from typing import Any

import numpy as np

from jreg import parallel
from jreg.columns.schema import Schema

FOLDS = 5
_MOST_SETTINGS, _MOST_STRETCH = 64, 3  # however large the budget; the second is of the epochs
_SMALL, _LARGE = 1500, 25_000  # rows
_BATCHES = (32, 128, 256, 512, 1024)

# `length` is a share of the plan's epochs. The rest are the keys of `standard.table_recipe`.
_KEYS = "length lr momentum decay dropout gain embedding_rate embedding_decay sparsity averaged"
PORTFOLIO = [
    dict(zip(_KEYS.split(), values, strict=True))
    for values in (
        (1.0, 0.017, 0.8, 0.6, 0.03, 0.7, 5.0, 0.03, 0.01, 0.06),  # flexible
        (0.4, 0.03, 0.7, 1.2, 0.12, 0.5, 8.0, 0.05, 0.2, 0.1),  # few columns, and much noise
        (0.7, 0.012, 0.8, 1.2, 0.08, 0.15, 3.0, 0.15, 0.02, 0.08),  # smooth
        (1.0, 0.02, 0.8, 0.35, 0.06, 1.5, 3.0, 0.02, 0.0, 0.08),  # jagged
    )
]


@dataclasses.dataclass(frozen=True)
class Plan:
    width: int
    depth: int
    bins: int
    embedding: int
    batch_size: int
    steps_per_epoch: int
    epochs: int
    settings: int
    restraint: float  # a factor on the weight decay, of which many rows need less

    @property
    def patience(self) -> int:
        return max(3, self.epochs // 2)

    def scaled(self, ratio: float) -> Plan:
        """The plan for `ratio` times the work, which is shared between epochs and settings."""
        settings = int(np.clip(self.settings * ratio ** (2 / 3), 1, _MOST_SETTINGS))
        lengths = [setting["length"] for setting in PORTFOLIO]
        before, after = (np.resize(lengths, count).sum() for count in (self.settings, settings))
        epochs = int(min(ratio * before / after, _MOST_STRETCH) * self.epochs)
        return dataclasses.replace(self, settings=settings, epochs=max(epochs, 1))

    def hyperparameters(self, schema: Schema, seed: int) -> list[dict[str, Any]]:
        """The portfolio, and past its end its settings again, each value moved at random."""
        shared = {
            **schema.layout._asdict(),
            "classes": tuple(target.classes for target in schema.targets),
            **{name: getattr(self, name) for name in ("width", "depth", "bins", "embedding")},
        }
        random, settings = np.random.default_rng(seed), []
        for index in range(self.settings):
            own = dict(PORTFOLIO[index % len(PORTFOLIO)])
            for name in _KEYS.split()[3:] if index >= len(PORTFOLIO) else ():
                own[name] *= 2 ** random.uniform(-1, 1)
            own["decay"] *= self.restraint
            own["epochs"] = epochs = math.ceil(own.pop("length") * self.epochs)
            settings.append(own | {"steps": float(epochs * self.steps_per_epoch)} | shared)
        return settings


def plan(schema: Schema, rows: int) -> Plan:
    """For members that each train on this many rows."""
    amounts, small = max(schema.layout.amounts, 1), rows < _SMALL
    embedding, bins = int(np.clip(192 // amounts, 2, 6)), int(np.clip(1200 // amounts, 8, 48))
    batch = _BATCHES[np.searchsorted([200, _SMALL, 8000, 100_000], rows, "right")]
    inputs = amounts * (1 + embedding) + schema.layout.flags + sum(schema.layout.levels)
    if small:  # its time is mostly a fixed cost for each step, which grows with the inputs
        epochs = np.clip(100 * 300 / (230 + inputs) * min(1, 900 / rows), 30, 100)
    else:  # past a point, time grows only as rows^0.4
        epochs = max(50 * min(1, _LARGE / rows) ** 0.6, 4)
    return Plan(
        width=64 if small else 128,
        depth=3,
        bins=bins,
        embedding=embedding,
        batch_size=batch,
        steps_per_epoch=math.ceil(rows / batch),
        epochs=round(epochs),
        settings=4 if small and inputs <= 100 else 3,
        restraint=min(1, _LARGE / rows) ** 0.5,
    )


def rows_for(schema: Schema, seconds: float) -> int:
    """The most rows that a time budget can make good use of."""
    return max(20_000, int(seconds * 3000 * parallel.cores() / max(1, schema.layout.width / 100)))
