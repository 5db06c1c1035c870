"""Labelled images for a study, and a run's errors on them."""

from typing import Any, NamedTuple

import numpy as np

from jreg import checks
from jreg.data import sources
from jreg.data.sources import Pair
from jreg.run import Run

_VALID_SHARE, _TEST_SHARE = 1 / 6, 1 / 5  # a sixth of MNIST is the usual 10,000 rows


class Images(NamedTuple):
    """Pixels [row, height, width] in [0, 1], with labels that count from 0."""

    train: Pair
    valid: Pair
    test: Pair
    classes: int

    def __str__(self) -> str:
        train, valid, test = (f"{len(y):,}" for _, y in self[:3])
        size = "×".join(map(str, self.train[0].shape[1:]))
        return f"{train} training, {valid} validation and {test} test images of {size}"

    @property
    def untested(self) -> Pair:
        """The training rows, and then the validation rows."""
        x, y = map(np.concatenate, zip(self.train, self.valid, strict=True))
        return x, y


def read_images(source: str, rows: int) -> Images:
    """At most `rows` training images of a source, in a random order, and a fifth as many more.

    The parts that the source lacks are set aside from its training rows.
    """
    checks.count("rows", rows)
    train, valid, test = sources.read(source)
    x, y = train
    if not (x.ndim == 3 or x.shape[3:] == (1,)) or y.size != len(y):
        raise ValueError(
            f"a study needs grey images [row, height, width] with a label each, but {source} has "
            f"inputs of shape {x.shape} and targets of shape {y.shape}"
        )
    if test is None:
        train, test = sources.set_aside(train, _TEST_SHARE, seed=0, stratify=True)
    if valid is None:
        train, valid = sources.set_aside(train, _VALID_SHARE, seed=0, stratify=True)
    labels = np.unique(np.concatenate([part[1].ravel() for part in (train, valid, test)]))
    low, high = float(train[0].min()), float(train[0].max())

    def scaled(part: Pair, most: int | None) -> Pair:
        chosen = np.random.default_rng(0).permutation(len(part[1]))[:most]
        pixels = part[0][chosen].astype(np.float32).reshape(-1, *x.shape[1:3])
        return ((pixels - low) / (high - low)).clip(0, 1), labels.searchsorted(part[1][chosen].flat)

    parts = scaled(train, rows), scaled(valid, -(-rows // 5)), scaled(test, None)
    return Images(*parts, len(labels))


def errors(run: Run, test: Pair, by: str = "method") -> dict[Any, np.ndarray]:
    """For each value of the column `by`, its members' test errors in percent."""
    groups = run.score_members(*test).groupby(by, sort=False)["test_accuracy"]
    return {name: 100 * (1 - accuracy.to_numpy()) for name, accuracy in groups}


def row_errors(run: Run, test: Pair, by: str = "method") -> dict[Any, np.ndarray]:
    """`errors` as [member, row], each 0 or 100, from which intervals cover the rows too."""
    members, wrong = run.members, 100.0 * (run.predict_members(test[0]).argmax(-1) != test[1])
    wrong[members["status"] == "diverged"] = np.nan
    return {name: wrong[group.index] for name, group in members.groupby(by, sort=False)}
