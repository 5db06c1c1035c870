"""A summary as people read it: as text, Markdown, LaTeX or HTML. Users' text stays text."""

import itertools
import re
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd

Columns = Sequence[str] | None

MISSING_ROWS = (
    "this run was saved without what intervals need of its rows, so it has no intervals or "
    'verdicts: pass data= or valid= to jreg.load and the test rows again, or intervals="seeds"'
)

_STAGES = {"valid_rows": "validation-row", "train_rows": "training-row"}
_SCORE = re.compile(r"(ensemble_)?(valid_rows|train_rows|train|valid|test)_(.+?)(_diff)?")
_LONGEST_VALUE = 60
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # they would continue the \\ before them
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "−": "$-$"}
)


def formatted(summary: pd.DataFrame, columns: Columns = None) -> pd.DataFrame:
    """A summary as strings, with each interval beside its mean.

    By default the `columns` are what tells the rows apart, the score that ranks them, the metric,
    and its difference from the baseline. Any other table keeps all of its own.
    """
    if unknown := [name for name in columns or () if name not in summary]:
        raise ValueError(f"the table has no column {unknown[0]!r}")
    names = columns or _headline(summary)
    cells = {name: _cells(summary, name) for name in names}
    headings = [_heading(summary, name) for name in names]
    for index, name in enumerate(names):  # such as a hyperparameter that is named "test loss"
        if name in summary.attrs.get("labels", ()) and headings.count(headings[index]) > 1:
            headings[index] += " (setting)"
    return pd.DataFrame(cells).set_axis(headings, axis=1)


def caption(summary: pd.DataFrame) -> str:
    """What a reader must know of a summary's ranking, intervals and tests."""
    about = summary.attrs
    seeds, tests, rows = about["seeds"], about["comparisons"], about.get("rows")
    spread = f"± is a 95% interval over {seeds} seeds {f'and {rows}' if rows else 'alone'}"
    ranking = f"Ranked by {title(about['ranked_by'])}; " if about["ranked_by"] else ""
    if about["shown"] in about.get("missing", ()):
        return f"{ranking}{MISSING_ROWS}."
    text = f"{ranking}{spread if seeds > 1 else 'one seed has no interval'}."
    if tests and seeds > 1:
        corrected = f", with Bonferroni's correction for {tests} comparisons" * (tests > 1)
        pairing = "seed and row" if rows else "seed"
        text += f" Differences from the baseline are paired by {pairing}{corrected}."
        if margin := about.get("margin"):
            text += f" One whose interval is inside ± {margin:g} is equivalent."
    return text


def label_rows(summary: pd.DataFrame, separator: str = " ") -> list[str]:
    """A short name for each row: its first hyperparameter, if that is a name already."""
    names = summary.attrs["labels"] or ["setting"]
    if summary.attrs["ranked_by"] is None:  # a table of effects
        pairs = (values(summary[name]) for name in names[1:])
        return list(map("{} {} vs {}".format, summary[names[0]], *pairs, strict=True))
    first = summary[names[0]]
    if first.is_unique and all(isinstance(value, str) for value in first):
        return values(first)
    columns = [
        [f"{name}{separator}{text}" for text in values(summary[name], name)] for name in names
    ]
    return [", ".join(row) for row in zip(*columns, strict=True)]


def markdown(summary: pd.DataFrame, columns: Columns = None) -> str:
    """The `formatted` table in GitHub's Markdown."""
    heading, *rows = (
        [re.sub(r"[\\|*_<>\[\]`&$~]", r"\\\g<0>", cell) for cell in row]
        for row in _rows(summary, columns)
    )
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---:"] * len(heading), *rows))


def latex(summary: pd.DataFrame, columns: Columns = None, *, captioned: bool = False) -> str:
    """The `formatted` table as a `tabular`, for the booktabs package.

    If `captioned`, it is in a `table` with its `caption`.
    """
    table = _rows(summary, columns)
    heading, *rows = (" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in table)
    opening = rf"\begin{{tabular}}{{{'r' * len(table[0])}}}"
    lines = [opening, r"\toprule", heading, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    if captioned:
        text = " ".join(caption(summary).split()).translate(_LATEX)
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{text}}}", *lines, r"\end{table}"]
    return "\n".join(lines) + "\n"


def html(summary: pd.DataFrame, columns: Columns = None, *, caption: str = "") -> str:
    """The `formatted` table in HTML, with a paragraph above it if there is a `caption`."""
    table = formatted(summary, columns).to_html(index=False, border=0, justify="right")
    # Notebooks would otherwise read what is between dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(caption)}</p>{table}</div>'


def title(score: str) -> str:
    """A score's column name in words, such as "test accuracy, ensemble"."""
    if not (match := _SCORE.fullmatch(score)):
        return score
    ensemble, stage, name, difference = match.groups()
    words = f"{_STAGES.get(stage, stage)} {name.replace('_', ' ')}"
    return words + ", ensemble" * bool(ensemble) + ", difference" * bool(difference)


def values(column: Any, name: str = "") -> list[str]:
    """Hyperparameters as text, with enough digits to keep different numbers apart."""
    column = list(column)
    floats = {value for value in column if isinstance(value, float) and np.isfinite(value)}
    digits = next(
        n for n in itertools.count(3) if len({f"{v:.{n}g}" for v in floats}) == len(floats)
    )

    def text(value: Any) -> str:
        if value is None or (isinstance(value, float) and np.isnan(value)):
            return "full" if name == "batch_size" else "-"
        if isinstance(value, float):
            return f"{value:.{max(digits, 6) if abs(value) >= 100 else digits}g}"
        words = " ".join(str(value).split())
        return words if len(words) <= _LONGEST_VALUE else f"{words[: _LONGEST_VALUE - 1]}…"

    return list(map(text, column))


def estimate(
    mean: float, high: float = np.nan, signed: bool = False, decimals: int = 4, low: float = np.nan
) -> str:
    """A mean ± the longer side of its interval, or with both ends if that would cross a bound."""
    plain = mean == 0 or (1e-4 if signed else 1e-3) <= abs(mean) < 1e4
    style = f".{decimals}f" if plain else ".3g"
    if np.isnan(mean):
        return "-"
    text, half_width = (
        re.sub("^-", "−", f"{mean:{'+' * signed}{style}}"),
        np.fmax(high - mean, mean - low),
    )
    if np.isnan(half_width):
        return text
    if not signed and (
        mean - half_width < 0 <= low or any(high <= b < mean + half_width for b in (1, 100))
    ):
        return f"{text} [{low:{style}}, {high:{style}}]"
    return f"{text} ± {half_width:{style}}"


def _headline(summary: pd.DataFrame) -> list[str]:
    if "shown" not in summary.attrs:
        bounds = {f"{name}_{end}" for name in summary for end in ("low", "high")}
        return [name for name in summary if name not in bounds]
    about, shown = summary.attrs, summary.attrs["shown"]
    diverged = ["diverged"] * bool("diverged" in summary and summary["diverged"].any())
    ensemble = [f"ensemble_{shown}"] * _has_ensembles(summary)
    scores = [about["ranked_by"], shown, *ensemble, f"{shown}_diff", "p_value", "verdict"]
    names = dict.fromkeys([*(about["labels"] or ["setting"]), *diverged, *scores])
    return [name for name in names if name in summary]


def _has_ensembles(summary: pd.DataFrame) -> bool:
    return bool("members" not in summary or summary["members"].max() > 1)


def _is_score(summary: pd.DataFrame, name: Any) -> bool:
    label = name in summary.attrs.get("labels", ()) or summary[name].dtype.kind != "f"
    return not label and bool(_SCORE.fullmatch(str(name)))


def _heading(summary: pd.DataFrame, name: Any) -> str:
    if _is_score(summary, name):
        return title(name) + ", one member" * (
            f"ensemble_{name}" in summary and _has_ensembles(summary)
        )
    return "p-value" if name == "p_value" else " ".join(str(name).split())


def _cells(summary: pd.DataFrame, name: Any) -> list[str]:
    if name == "p_value":
        return ["-" if np.isnan(p) else "<0.001" if p < 1e-3 else f"{p:.3f}" for p in summary[name]]
    if not _is_score(summary, name):
        return values(summary[name], name)
    lows, highs = (summary.get(f"{name}_{end}", [np.nan] * len(summary)) for end in ("low", "high"))
    rows = zip(summary[name], lows, highs, strict=True)
    return [estimate(mean, high, name.endswith("_diff"), low=low) for mean, low, high in rows]


def _rows(summary: pd.DataFrame, columns: Columns) -> list[list[str]]:
    table = formatted(summary, columns)
    return [list(table.columns), *table.to_numpy().tolist()]
