"""What a run was trained from. It is kept in memory, and never saved."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jreg.training import streaming
from jreg.training.linen import Variables
from jreg.training.recipe import Batch, RecipeFunction


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """The rows are checked and encoded. A run that was loaded has only those it was given again."""

    recipe: RecipeFunction
    train: Batch | None = None
    valid: Batch | None = None
    initial: Sequence[Variables] | None = None
    groups: np.ndarray | None = None  # of the rows that validate
    # The validation samples of members whose weights were not kept:
    dropped_samples: Mapping[int, Mapping[str, np.ndarray]] | None = None

    def origin(self, x: np.ndarray, y: np.ndarray) -> str | None:
        """ "valid" or "train", if these rows are mostly those.

        Data with few distinct rows repeats them by chance, so only rows that came up once count as
        evidence. Fresh rows match those at most about 1/e of the time (Good 1953).
        """
        given = _hashes(x, y)
        for name, known in self._known.items():
            values, counts = np.unique(known, return_counts=True)
            if np.array_equal(known, given) or np.isin(given, values[counts == 1]).mean() > 0.5:
                return name
        return None

    def includes(self, rows: Batch) -> bool:
        """Whether most of `rows` are training rows."""
        return bool(np.isin(_hashes(rows.x, rows.y), self._known["train"]).mean() > 0.5)

    @functools.cached_property
    def _known(self) -> dict[str, np.ndarray]:
        parts = {"valid": self.valid, "train": self.train}
        return {name: _hashes(p.x, p.y, p.weight > 0) for name, p in parts.items() if p}


def _hashes(x: np.ndarray, y: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """A checksum of each row, sorted."""

    def each(array: np.ndarray) -> Iterator[np.ndarray]:
        for chunk in streaming.chunks(array):
            yield from np.ascontiguousarray(chunk).reshape(len(chunk), -1).view(np.uint8)

    inputs, targets = each(x), each(y)
    sums = map(zlib.crc32, inputs, map(zlib.crc32, targets), strict=True)
    return np.sort(np.fromiter(sums, np.uint32, len(x))[rows])
