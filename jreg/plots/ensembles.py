"""Plots of an ensemble's diagnosis."""

from matplotlib.axes import Axes

from jreg import checks, tables
from jreg.ensembles import Diagnosis
from jreg.plots import style
from jreg.plots.style import BLUE, GREY, ORANGE, literal


def ensemble_curve(
    diagnosis: Diagnosis, ax: Axes | None = None, *, score: str = "squared_error"
) -> Axes:
    """A score against the number of members; for the squared error, beside v/k + (k - 1) c/k."""
    curve = diagnosis.curve
    checks.choice("score", score, list(curve.columns[1:]))
    ax = style.axes(ax)
    ax.plot(curve["size"], curve[score], "o-", color=BLUE, label="measured")
    if score == "squared_error":
        label = f"v/k + (k−1)c/k, with c/v = {diagnosis.correlation:.2f}"
        ax.plot(curve["size"], curve["expected_error"], "--", color=ORANGE, label=label)
        style.legend(ax)
    if curve["size"].max() > 2 * len(curve):
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")
    else:
        ax.locator_params("x", integer=True)
    name = f"{diagnosis.stage}_{score}" if diagnosis.stage else score.replace("_", " ")
    ax.set(xlabel="members, k", ylabel=literal(tables.title(name)))
    return ax


def calibration(diagnosis: Diagnosis, ax: Axes | None = None) -> Axes:
    """What was observed against what was predicted, in bins of equally many predictions."""
    if diagnosis.calibration is None:
        raise ValueError("these members give scores, not probabilities, so there is no calibration")
    ax, (table, error) = style.axes(ax), diagnosis.calibration
    both = table[["predicted", "observed"]].to_numpy()
    ends = [both.min(), both.max()]
    ax.plot(ends, ends, "--", color=GREY, linewidth=1, label="perfect")
    ax.plot(*both.T, "o-", color=BLUE, label=f"ensemble, mean gap {error:.3g}")
    ax.set(xlabel="predicted", ylabel="observed")
    style.legend(ax)
    return ax
