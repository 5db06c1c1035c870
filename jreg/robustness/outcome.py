"""What `attack` found, as tables and files."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jreg import files, statistics, storage, tables
from jreg.data.tables import to_csv
from jreg.report.files import write_html
lazy from jreg.report.robustness_page import render


class Sample(NamedTuple):
    """Some rows that a model had right, and the examples that fooled it."""

    clean: np.ndarray
    attacked: np.ndarray
    labels: list[Any]
    predictions: list[Any]
    epsilons: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Robustness:
    """Every accuracy here is an upper bound, as a better attack may exist.

    Attributes:
        epsilons, norm: the radii that were tried, and "inf" or "2".
        rows: a row per member and input: `fooled_at` and `fooled_by`, as in `attacks.WorstCase`.
        transfer: a row per `source` and `target`. Of the `eligible` inputs, which both had right
            and whose examples fool the source, so many `fooled` the target: that is the `rate`.
        samples: some examples for each model, for `plots.adversarial`.
        notes: what to know before the figures are trusted, such as signs of masked gradients.
    """

    epsilons: tuple[float, ...]
    norm: str
    rows: pd.DataFrame
    transfer: pd.DataFrame
    samples: Mapping[str, Sample]
    notes: tuple[str, ...]

    @functools.cached_property
    def curve(self) -> pd.DataFrame:
        """A row per `model` and `epsilon`, from 0: the `accuracy`, with a 95% interval.

        That is `over` "seeds and rows" if there are several seeds, and else Wilson's over "rows".
        """
        epsilons, parts = list(dict.fromkeys((0.0, *self.epsilons))), []
        for model, rows in self.rows.groupby("model", sort=False):
            fooled_at = rows.pivot_table("fooled_at", ["seed", "member"], "row", "first")
            by_seed = np.array([(fooled_at > e).groupby("seed").mean() for e in epsilons])
            has_seeds = by_seed.shape[1] > 1
            columns = statistics.describe_estimate(
                "accuracy", statistics.score_rows(by_seed, (0, 1)).estimate()
            )
            if not has_seeds:
                ends = statistics.wilson(columns["accuracy"], by_seed.shape[2])
                columns["accuracy_low"], columns["accuracy_high"] = ends
            over = "seeds and rows" if has_seeds else "rows"
            part = {
                "model": model,
                "members": len(fooled_at),
                **columns,
                "epsilon": epsilons,
                "over": over,
            }
            parts.append(pd.DataFrame(part))
        return pd.concat(parts, ignore_index=True)

    @property
    def caption(self) -> str:
        """What a reader must know of `table`."""
        norm, over = "∞" if self.norm == "inf" else "2", set(self.curve["over"])
        spread = " or, with one seed, over ".join(sorted(over, reverse=True))
        return (
            f"Accuracy on {self.rows['row'].nunique():,} rows under the worst of several attacks "
            f"in L{norm}; ± is a 95% interval over {spread}."
        )

    def table(self) -> pd.DataFrame:
        """The curve as text: a row per model, and a column per radius."""
        curve = self.curve
        rows = curve[["accuracy", "accuracy_low", "accuracy_high"]].to_numpy()
        texts = [tables.estimate(mean, high, low=low) for mean, low, high in rows]
        cells = np.reshape(texts, (len(self.samples), -1))
        titles = ["clean", *(f"ε = {e}" for e in tables.values(curve["epsilon"].unique())[1:])]
        return pd.DataFrame(cells, pd.Index(list(self.samples), name="model"), titles).reset_index()

    def __repr__(self) -> str:
        return "\n".join([self.table().to_string(index=False), self.caption, *self.notes])

    def _repr_html_(self) -> str:
        return tables.html(self.table(), caption=" ".join([self.caption, *self.notes]))

    def report(self, file: str | os.PathLike[str]) -> Path:
        """Write one self-contained HTML page."""
        return write_html(Path(file), render(self))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the three tables as CSV, and `report.html`, to a new or empty folder."""
        storage.reserve(folder := Path(folder))
        for name in ("curve", "rows", "transfer"):
            with files.replacing(folder / f"{name}.csv") as file:
                file.write(to_csv(getattr(self, name)))
        self.report(folder / storage.REPORT)
