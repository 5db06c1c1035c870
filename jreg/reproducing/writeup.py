"""A study's tables beside the published figures, its protocol and its figure."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jreg import statistics, storage, tables
from jreg.data.tables import to_csv
from jreg.plots import style

_PANEL_INCHES = 4.8, 3.9


class Writeup:
    """What a study returns.

    Attributes:
        protocol: what was done, and how that differs from the source.
        tables: by title, a row for each method: `ours`, with `ours_low` and `ours_high`, and
            perhaps `ours_diff` with its interval, and `published`.
        figure, axes: a row of `panels` to draw on.
    """

    def __init__(self, protocol: str, panels: int = 1) -> None:
        self.protocol = " ".join(protocol.split())
        self.tables: dict[str, pd.DataFrame] = {}
        width, height = _PANEL_INCHES
        self.figure = Figure((width * panels, height), layout="constrained")
        self.axes = [style.axes(ax) for ax in self.figure.subplots(1, panels, squeeze=False)[0]]
        for ax in self.axes:
            ax.set_prop_cycle(style.LINES)

    def add(
        self,
        title: str,
        scores: Mapping[str, Any],
        published: Mapping[str, float] | None = None,
        *,
        baseline: str | None = None,
        over: str = "seeds",
        ax: Axes | None = None,
    ) -> None:
        """Add a table of each method's mean score with its 95% interval, and draw it on `ax`.

        Each method's `scores` are [seed] or [seed, row], where a seed is any of the independent
        things that they vary `over`. All are in the same order, so that differences from a
        `baseline` are paired. Intervals cover the rows if there are any. NaN is a divergence.
        """
        each = {name: _collect(np.asarray(own, float)[None]) for name, own in scores.items()}
        rows = (
            pd.DataFrame(statistics.describe_estimate("ours", s.estimate())) for s in each.values()
        )
        table = pd.concat(rows).set_axis(pd.Index(list(each), name="method"))
        table.insert(0, "members", [own.values.size for own in each.values()])
        table.insert(1, "diverged", [np.isnan(own.values).sum() for own in each.values()])
        if baseline is not None and (others := [name for name in each if name != baseline]):
            gaps = _collect(np.array([scores[name] for name in others], float)) - each[baseline]
            paired = statistics.compare_scores("ours_diff", gaps, 1).set_axis(others)
            table = table.join(paired.filter(like="ours"))
        table["published"] = pd.Series(published, dtype=float)
        row_counts = sorted({own.design.row_count for own in each.values() if own.design})
        and_rows = f" and {' or '.join(map('{:,}'.format, row_counts))} rows" * bool(row_counts)
        table.attrs = {"baseline": baseline, "over": f"{table['members'].max():,} {over}{and_rows}"}
        self.tables[title] = table
        if ax is not None:
            _draw(ax, table, title)

    def curve(self, ax: Axes, x: Any, scores: Any, label: str) -> None:
        """Draw the mean of `scores` [seed, x] or [seed, x, row], with its 95% band.

        Without rows, both are taken on the scale of `ax`.
        """
        values = np.asarray(scores, float).swapaxes(0, 1)
        scale = ax.yaxis.get_transform()
        if values.ndim == 2:
            least = 1e-9 if ax.get_yscale() == "log" else None  # a loss may round to 0
            values = scale.transform(values.clip(least).ravel()).reshape(values.shape)
        columns = statistics.describe_estimate("", _collect(values).estimate()).values()
        middle, low, high = (
            map(scale.inverted().transform, columns) if values.ndim == 2 else columns
        )
        (line,) = ax.plot(x, middle, label=label)
        ax.fill_between(x, low, high, color=line.get_color(), alpha=0.15, lw=0)
        self.legend(ax)

    def legend(self, ax: Axes) -> None:
        """Name the lines of `ax`, above it."""
        style.legend(ax, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, columnspacing=1)

    def formatted(self) -> dict[str, pd.DataFrame]:
        """The tables as strings, by caption."""
        return {
            f"{title}; ± is a 95% interval over {table.attrs['over']}.": _cells(table)
            for title, table in self.tables.items()
        }

    def markdown(self) -> str:
        parts = [f"{text}\n\n{tables.markdown(cells)}" for text, cells in self.formatted().items()]
        return "\n".join([*parts, f"{self.protocol}\n"])

    def save(self, folder: Path) -> None:
        """Write `results.md`, `results.csv` and `figure.png` to a new or empty folder."""
        storage.reserve(folder)
        every = pd.concat(self.tables, names=["table"]).reset_index()
        (folder / "results.csv").write_bytes(to_csv(every))
        (folder / "results.md").write_text(self.markdown() + "\n![](figure.png)\n", "utf-8")
        for axis in (axis for ax in self.axes for axis in (ax.xaxis, ax.yaxis)):
            if axis.get_scale() == "log":
                style.label_logs(axis)
        self.figure.savefig(folder / "figure.png", dpi=100)


def _collect(values: np.ndarray) -> statistics.Scores:
    """From [method, seed] or [method, seed, row]. Rows that are all 0 or 100 are percentages."""
    if values.ndim == 2:
        return statistics.Scores(values)
    is_percentage = np.isin(values[~np.isnan(values)], (0, 100)).all()
    return statistics.score_rows(values, (0, 100) if is_percentage else None)


def _cells(table: pd.DataFrame) -> pd.DataFrame:
    def column(name: str, signed: bool = False) -> list[str]:
        rows = table[[name, f"{name}_low", f"{name}_high"]].to_numpy(float)
        return [tables.estimate(mean, high, signed, 2, low) for mean, low, high in rows]

    cells = {"": table.index, "jreg": column("ours")}
    if table["published"].notna().any():
        cells["published"] = ["-" if np.isnan(v) else f"{v:.4g}" for v in table["published"]]
    if (baseline := table.attrs["baseline"]) and "ours_diff" in table:
        cells[f"paired difference from {baseline}"] = column("ours_diff", signed=True)
    if table["diverged"].any():
        cells["diverged"] = table["diverged"].to_numpy()
    return pd.DataFrame(cells)


def _draw(ax: Axes, table: pd.DataFrame, title: str) -> None:
    style.rows(ax, [style.literal(name, 24) for name in table.index])
    rows = np.arange(len(table))
    style.intervals(ax, table, "ours", rows, style.BLUE, "jreg")
    if table["published"].notna().any():
        ax.plot(table["published"], rows, "D", color=style.ORANGE, label="published")
        style.legend_above(ax)
    ax.set_xlabel(style.literal(title, 32))
