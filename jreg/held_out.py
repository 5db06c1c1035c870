"""Predictions for training rows by the members that held them out of their bags or folds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jreg.ensembles import combining, diagnosis
from jreg.ensembles.diagnosis import Block, Diagnosis
from jreg.ensembles.ensemble import in_blocks
from jreg.training import prediction, resampling
from jreg.training.prediction import Trained
from jreg.training.recipe import Batch


class HeldOut(NamedTuple):
    """Some members, each with a bit per training row, and those rows."""

    trained: Sequence[Trained]
    bits: Sequence[np.ndarray]
    data: Batch

    def predict(self) -> np.ndarray:
        """The mean linked outputs for each row, or NaN where no member held it out."""
        like = self.trained[0].network.predictions
        total, count = np.zeros((len(self.data.x), *like.shape[1:])), np.zeros(len(self.data.x))
        for rows, output in self._outputs(np.ones(len(count), bool)):
            total[rows] += output
            count[rows] += 1
        with np.errstate(invalid="ignore"):
            return (total.T / count).T.astype(np.promote_types(like.dtype, "float32"))

    def diagnose(self, most_rows: int | None = None) -> Diagnosis:
        """As if each row's ensemble were the first k members that held it out.

        k is the median number that did, and rows with fewer are left out. Bags and folds are drawn
        blindly, so the rest are a fair sample.
        """
        counts = np.zeros(len(self.data.x), int)
        for bits in self.bits:
            counts[resampling.unpack(bits)] += 1
        size, judge = int(np.median(counts[counts > 0])), self.trained[0]
        usable = np.random.default_rng(0).permutation(np.flatnonzero(counts >= size))[:most_rows]

        def block(rows: np.ndarray) -> Block:
            each = np.empty((size, len(rows), *judge.network.predictions.shape[1:]), np.float32)
            wanted, filled = np.zeros(len(counts), bool), np.zeros(len(rows), int)
            wanted[rows] = True
            for held, output in self._outputs(wanted):
                places = np.searchsorted(rows, held)
                room = filled[places] < size
                each[filled[places][room], places[room]] = output[room]
                filled[places] += 1
            return Block(each, combining.mean(each), self.data.y[rows], self.data.weight[rows])

        blocks = map(block, in_blocks(np.sort(usable), size, judge))
        return diagnosis.diagnose(blocks, judge, combining.mean)

    def _outputs(self, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each member, the `wanted` rows that it held out, and its linked outputs on them."""
        mask = np.packbits(wanted)
        places = [place for place, bits in enumerate(self.bits) if (bits & mask).any()]

        def rows(index: int) -> np.ndarray:
            return resampling.unpack(self.bits[places[index]] & mask)

        trained = [self.trained[place] for place in places]
        outputs = prediction.outputs(trained, self.data.x, linked=True, rows=rows)
        return ((rows(index), output) for index, output in enumerate(outputs))
