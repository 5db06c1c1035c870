"""The report of a table's model.

Its plots are SVG from the template: loading Matplotlib would add an eighth to a small table's time.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jreg.report.templates import template

_TITLES = {"rmse": "RMSE", "mae": "MAE", "r2": "R²", "auc": "AUC", "width": "mean width"}
_MOST_COLUMNS = 25  # whose importance is shown


class Axis(NamedTuple):
    """Places run from 0 to 1."""

    title: str
    ticks: list[tuple[float, str]]
    low: float
    high: float

    @classmethod
    def of(cls, title: str, values: Any) -> Axis:
        low, high = float(np.min(values)), float(np.max(values))
        span = high - low or abs(high) or 1
        steps = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(span / 6))
        step = steps[steps >= span / 6][0]
        low, high = low - span / 25, low + span * 1.04
        marks = step * np.arange(np.ceil(low / step), np.floor(high / step) + 1)
        ticks = [((mark - low) / (high - low), f"{mark:z,.10g}") for mark in marks]
        return cls(title, ticks, low, high)

    def places(self, values: Any) -> np.ndarray:
        return (np.asarray(values, float) - self.low) / (self.high - self.low)


class Plot(NamedTuple):
    x: Axis
    y: Axis
    guide: list[tuple[float, float]]  # the ends of a dashed line
    points: list[tuple[float, float, bool]]  # the last says whether it stands out
    joined: bool
    caption: str


def render(columns: pd.DataFrame, notes: Sequence[str], findings: Mapping[str, Any]) -> str:
    targets = [
        {
            "name": target["name"],
            "scores": formatted(pd.DataFrame(target["scores"]).T).rename_axis("model"),
            "score": _title(next(iter(target["scores"]["jreg"]))),
            "plot": _residuals(target, findings["level"])
            if "residuals" in target
            else _calibration(target),
            "importance": _importance(target["importance"]),
            "unshown": max(len(target["importance"]) - _MOST_COLUMNS, 0),
        }
        for target in findings["targets"]
    ]
    return template("table_page.html").render(
        findings=findings,
        caption=held_out_caption(findings),
        notes=notes,
        targets=targets,
        columns=described(columns),
    )


def held_out_caption(findings: Mapping[str, Any]) -> str:
    return f"on {findings['held_out_rows']:,} held-out rows ({findings['held_out']})"


def formatted(scores: pd.DataFrame) -> pd.DataFrame:
    """Scores as text, under their titles."""
    in_units = ("rows", "rmse", "mae", "width")
    texts = {name: own.map(_number if name in in_units else _share) for name, own in scores.items()}
    return pd.DataFrame(texts).rename(columns=_title)


def described(columns: pd.DataFrame) -> pd.DataFrame:
    """How the columns were read, as text."""
    missing = [f"{count:,}" if count else "" for count in columns["missing"]]
    return columns.assign(missing=missing).rename(columns=_title)


def _title(name: str) -> str:
    return _TITLES.get(name, name.replace("_", " "))


def _share(value: float) -> str:
    return "" if np.isnan(value) else f"{value:z.4f}"


def _number(value: float) -> str:
    if np.isnan(value):
        return ""
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:#.4g}"


def _calibration(target: Mapping[str, Any]) -> Plot:
    bins = target["calibration"]
    both = bins["predicted"] + bins["observed"]
    what = f"the chance of {target['of']}" if target["of"] else "the likeliest class's chance"
    x, y = Axis.of("predicted", both), Axis.of("observed", both)
    points = zip(x.places(bins["predicted"]), y.places(bins["observed"]), strict=True)
    caption = f"Calibration: {what} against how often it came true, in bins of equal size."
    return Plot(x, y, [(0, 0), (1, 1)], [(*point, False) for point in points], True, caption)


def _residuals(target: Mapping[str, Any], level: float) -> Plot:
    rows = pd.DataFrame(target["residuals"])
    x = Axis.of("predicted", rows["predicted"])
    y = Axis.of("true − predicted", [*rows["residual"], 0])
    points = zip(
        x.places(rows["predicted"]), y.places(rows["residual"]), rows["outside"], strict=True
    )
    caption = (
        f"Residuals of {len(rows):,} rows. Orange ones fell outside their {level:.1%} intervals."
    )
    zero = float(y.places(0))
    return Plot(x, y, [(0, zero), (1, zero)], list(points), False, caption.replace(".0%", "%"))


def _importance(columns: Mapping[str, Sequence[float]]) -> list[tuple[str, str, float]]:
    """Each column's name, its rise with a 95% margin, and the length of its bar."""
    top = max(max(rise for rise, _ in columns.values()), 1e-300)
    decimals = int(np.clip(2 - np.floor(np.log10(top)), 0, 8))
    return [
        (
            name,
            f"{rise:z,.{decimals}f} ± {1.96 * error:,.{decimals}f}",
            max(rise, 0) / top,
        )
        for name, (rise, error) in list(columns.items())[:_MOST_COLUMNS]
    ]
